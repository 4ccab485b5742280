//! The registers that a warpgroup's products sum into.
//!
//! A product has 64 rows, 16 for each warp. Four neighbouring threads share two of those rows, and
//! each has two neighbouring columns out of every eight.

use cubecl::prelude::*;

use super::{Factor, Generation, PANEL, WARP, WARP_ROWS, WARPGROUP, lane, mma, wgmma};

/// The part of the inner dimension that one instruction takes.
pub(super) const STEP: usize = 16;

/// Eight half-precision values in four registers.
pub(crate) type Halves = Vector<u32, Const<4>>;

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

/// CubeCL's assembly has no operands that are both read and written, so the registers are declared
/// in PTX, under a name.
#[derive(CubeType)]
pub(crate) struct Sums {
    #[cube(comptime)]
    pub(super) name: &'static str,
    #[cube(comptime)]
    pub(super) columns: usize,
    #[cube(comptime)]
    pub(super) half_type: &'static str,
    #[cube(comptime)]
    generation: Generation,
}

/// Some of the registers, as an operand.
pub(super) fn registers(name: &str, values: std::ops::Range<usize>) -> String {
    let names: Vec<_> = values.map(|value| format!("{name}{value}")).collect();
    format!("{{{}}}", names.join(", "))
}

fn clearing(name: &str, len: usize) -> String {
    (0..len).map(|value| format!("mov.f32 {name}{value}, 0f00000000;")).collect()
}

#[cube]
impl Sums {
    /// With arbitrary values. Call it at the top of a kernel, once for each name.
    pub(crate) fn declare(
        #[comptime] name: &'static str,
        #[comptime] columns: usize,
        #[comptime] half_type: &'static str,
        #[comptime] generation: Generation,
    ) -> Sums {
        let len = comptime!(columns / 2);
        gpu_asm!(".reg .f32 {name}<{len}>;", options(nomem));
        Sums { name, columns, half_type, generation }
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
        if comptime!(self.generation.is_hopper()) {
            wgmma::multiply(self, left, right, add, inner);
        } else {
            self.clear_unless(add);
            mma::multiply(self, left, right, inner);
        }
    }

    /// As [`multiply`](Self::multiply), with the [`rounded`](Self::rounded) values of an earlier product on the left.
    pub(crate) fn multiply_held(&self, left: &Array<Halves>, right: &Factor, add: bool) {
        if comptime!(self.generation.is_hopper()) {
            wgmma::multiply_held(self, left, right, add);
        } else {
            self.clear_unless(add);
            mma::multiply_held(self, left, right);
        }
    }

    pub(crate) fn clear_unless(&self, keep: bool) {
        let instructions = comptime!(clearing(self.name, self.columns / 2));
        if !keep {
            gpu_asm!("{instructions}", options(nomem));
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
