//! Products of a warpgroup (`wgmma`), which run in the background and sum into registers.
//!
//! A product has 64 rows, 16 for each warp. Four neighbouring threads share two of those rows, and
//! each has two neighbouring columns out of every eight.

use cubecl::prelude::*;

use super::{PANEL, PANEL_ALIGNMENT, PANEL_BYTES, ROW_BYTES, WARP, WARP_ROWS, WARPGROUP, lane};

/// The part of the inner dimension that one instruction takes.
const STEP: usize = 16;
/// The upper half of an operand's descriptor: the distance from eight rows to the next eight, in
/// pieces of 16 bytes, and the layout that the copy engine writes.
const LAYOUT: usize = (PANEL_ALIGNMENT / 16) | (1 << 30);

/// Eight half-precision values in four registers.
type Halves = Vector<u32, Const<4>>;

/// Whether a thread's value number `value` lies in its first row or its second.
pub(crate) fn row_of(value: usize) -> usize {
    value / 2 % 2
}

/// That row's place among the 64.
#[cube]
pub(crate) fn own_row(#[comptime] row: usize) -> usize {
    UNIT_POS as usize % WARPGROUP / WARP * WARP_ROWS + lane() / 4 + comptime!(8 * row)
}

/// The column of a thread's value number `value`.
#[cube]
pub(crate) fn own_column(#[comptime] value: usize) -> usize {
    lane() % 4 * 2 + comptime!(value / 4 * 8 + value % 2)
}

/// Eight values from `first` on, rounded to a half type. A warp's make a square of 16 x 16.
#[cube]
pub(crate) fn halves(
    values: &Array<f32>,
    #[comptime] first: usize,
    #[comptime] half_type: &'static str,
) -> Halves {
    let mut halves = Halves::new(0u32);
    #[unroll]
    for pair in 0..4usize {
        let packed: u32;
        gpu_asm!(
            "cvt.rn.{half_type}x2.f32 {packed}, {upper}, {lower};",
            packed = out(_) packed,
            lower = in(_) values[comptime!(first + 2 * pair)],
            upper = in(_) values[comptime!(first + 2 * pair + 1)],
            options(nomem),
        );
        halves.insert(pair, packed);
    }
    halves
}

/// Panels that follow each other in shared memory, as a factor.
#[derive(CubeType)]
pub(crate) struct Factor {
    address: usize,
    /// Whether the rows of a panel are rows of the left factor or columns of the right one. Otherwise
    /// they are values of the inner dimension, of which there is then one panel's worth.
    #[cube(comptime)]
    rows_are_outer: bool,
}

#[cube]
impl Factor {
    pub(crate) fn new(address: usize, #[comptime] rows_are_outer: bool) -> Factor {
        Factor { address, rows_are_outer }
    }

    /// The lower half of the descriptor for one step, in pieces of 16 bytes: its address, and the
    /// distance between panels.
    fn descriptor(&self, #[comptime] step: usize) -> usize {
        let inner = comptime!(step * STEP);
        let offset = comptime!(if self.rows_are_outer {
            inner / PANEL * PANEL_BYTES + inner % PANEL * 2
        } else {
            inner * ROW_BYTES
        });
        self.address / 16 + comptime!(offset / 16 + ((PANEL_BYTES / 16) << 16))
    }
}

/// The registers that products sum into. CubeCL's assembly has no operands that are both read and
/// written, so they are declared in PTX, under a name.
#[derive(CubeType)]
pub(crate) struct Sums {
    #[cube(comptime)]
    name: &'static str,
    #[cube(comptime)]
    columns: usize,
    #[cube(comptime)]
    half_type: &'static str,
}

/// The instruction and its first operand.
fn wgmma(name: &str, columns: usize, half_type: &str) -> String {
    let registers: Vec<_> = (0..columns / 2).map(|value| format!("{name}{value}")).collect();
    let registers = registers.join(", ");
    format!(
        "wgmma.mma_async.sync.aligned.m64n{columns}k{STEP}.f32.{half_type}.{half_type} {{{registers}}}"
    )
}

#[cube]
impl Sums {
    /// With arbitrary values. Call it at the top of a kernel, once for each name.
    pub(crate) fn declare(
        #[comptime] name: &'static str,
        #[comptime] columns: usize,
        #[comptime] half_type: &'static str,
    ) -> Sums {
        let len = comptime!(columns / 2);
        gpu_asm!(".reg .f32 {name}<{len}>;", options(nomem));
        Sums { name, columns, half_type }
    }

    /// Begins `left · right` over `inner` values. It is added to the sums if `add` holds, and
    /// otherwise replaces them.
    pub(crate) fn multiply(
        &self,
        left: &Factor,
        right: &Factor,
        add: bool,
        #[comptime] inner: usize,
    ) {
        let instruction = comptime!(wgmma(self.name, self.columns, self.half_type));
        let turn_left = comptime!(u8::from(!left.rows_are_outer));
        let turn_right = comptime!(u8::from(!right.rows_are_outer));
        #[unroll]
        for step in 0..comptime!(inner / STEP) {
            gpu_asm!(
                "{{ .reg .b64 left, right; .reg .pred adds; setp.ne.u32 adds, {add}, 0;",
                "mov.b64 left, {{{left}, {LAYOUT}}}; mov.b64 right, {{{right}, {LAYOUT}}};",
                "{instruction}, left, right, adds, 1, 1, {turn_left}, {turn_right}; }}",
                left = in(_) left.descriptor(step), right = in(_) right.descriptor(step),
                add = in(_) adds_in_step(add, step),
            );
        }
    }

    /// As [`multiply`](Self::multiply), with the [`rounded`](Self::rounded) values of an earlier product on the left.
    pub(crate) fn multiply_held(&self, left: &Array<Halves>, right: &Factor, add: bool) {
        let instruction = comptime!(wgmma(self.name, self.columns, self.half_type));
        let turn_right = comptime!(u8::from(!right.rows_are_outer));
        #[unroll]
        for step in 0..comptime!(PANEL / STEP) {
            gpu_asm!(
                "{{ .reg .b64 right; .reg .pred adds; setp.ne.u32 adds, {add}, 0;",
                "mov.b64 right, {{{right}, {LAYOUT}}};",
                "{instruction}, {left}, right, adds, 1, 1, {turn_right}; }}",
                left = in(_) left[step], right = in(_) right.descriptor(step),
                add = in(_) adds_in_step(add, step),
            );
        }
    }

    /// This thread's values of a square of 64 x 64, in the type that these sums multiply.
    pub(crate) fn rounded(&self, values: &Array<f32>) -> Array<Halves> {
        let mut rounded = Array::<Halves>::new(comptime!(PANEL / STEP));
        #[unroll]
        for step in 0..comptime!(PANEL / STEP) {
            rounded[step] = halves(values, comptime!(8 * step), comptime!(self.half_type));
        }
        rounded
    }

    /// This thread's values. No product may be running on them.
    pub(crate) fn values(&self) -> Array<f32> {
        let name = comptime!(self.name);
        let mut values = Array::<f32>::new(comptime!(self.columns / 2));
        #[unroll]
        for at in 0..comptime!(self.columns / 2) {
            let value: f32;
            gpu_asm!("mov.f32 {value}, {name}{at};", value = out(_) value, options(nomem));
            values[at] = value;
        }
        values
    }

    /// Sets this thread's value number `at`. No product may be running on them.
    pub(crate) fn set(&self, #[comptime] at: usize, value: f32) {
        let name = comptime!(self.name);
        gpu_asm!("mov.f32 {name}{at}, {};", in(_) value, options(nomem));
    }

    /// Multiplies each of this thread's two rows by its factor. No product may be running on them.
    pub(crate) fn scale_rows(&self, factors: &Array<f32>) {
        let name = comptime!(self.name);
        #[unroll]
        for at in 0..comptime!(self.columns / 2) {
            let factor = factors[comptime!(row_of(at))];
            gpu_asm!("mul.f32 {name}{at}, {name}{at}, {};", in(_) factor, options(nomem));
        }
    }
}

/// Only a product's first step may replace the sums.
#[cube]
fn adds_in_step(add: bool, #[comptime] step: usize) -> u32 {
    if comptime!(step == 0) { u32::cast_from(add) } else { 1u32.runtime() }
}

/// Comes before a batch of products, after the last change to the registers that they use.
#[cube]
pub(crate) fn start_products() {
    gpu_asm!("wgmma.fence.sync.aligned;");
}

/// Closes a batch of products.
#[cube]
pub(crate) fn finish_products() {
    gpu_asm!("wgmma.commit_group.sync.aligned;");
}

/// Waits until at most the last `running` batches are not done.
#[cube]
pub(crate) fn wait_for_products(#[comptime] running: usize) {
    gpu_asm!("wgmma.wait_group.sync.aligned {running};");
}
