//! Arithmetic on each value of a buffer, with NumPy's rules for operands of one row or one column.

use cubecl::prelude::*;
use rayon::prelude::*;

use crate::cpu::{TASK, vectorised};
use crate::launch::{Buffer, Gpu, Kernel, dispatch, launch, thread};
use crate::rows::{Piece, Reach, for_pieces};
use crate::{Error, Result, Rows, Storage};

/// Lists the operations once, for their enum and for the loops that the CPU has for each.
macro_rules! operations {
    ($($(#[$doc:meta])+ $name:ident,)+) => {
        /// What [`apply`] makes of a value `x` and its operand `y`. A comparison gives 1 or 0.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Operation {
            $($(#[$doc])+ $name,)+
        }

        impl Operation {
            /// Every one.
            pub const ALL: &[Self] = &[$(Self::$name),+];

            /// The name of its variant.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)+
                }
            }
        }

        #[inline(always)]
        pub(super) fn apply_to_run(operation: Operation, values: &mut [f32], operands: &[f32]) {
            let pairs = values.iter_mut().zip(operands);
            match operation {
                $(Operation::$name => {
                    for (x, &y) in pairs {
                        *x = compute(*x, y, Operation::$name);
                    }
                })+
            }
        }
    };
}

operations! {
    /// `x + y`
    Add,
    /// `x − y`
    Subtract,
    /// `y − x`
    SubtractFrom,
    /// `x · y`
    Multiply,
    /// `x / y`
    Divide,
    /// `y / x`
    DivideInto,
    /// `xʸ`
    Power,
    /// `yˣ`
    Exponent,
    /// The greater of the two.
    Maximum,
    /// The lesser of the two.
    Minimum,
    /// `x < y`
    Less,
    /// `x ≤ y`
    LessEqual,
    /// `x > y`
    Greater,
    /// `x ≥ y`
    GreaterEqual,
    /// `x = y`
    Equal,
    /// `x ≠ y`
    NotEqual,
    /// `x` where `y` is not zero, and else zero, even if `x` is not finite.
    KeepIf,
    /// `|x|`
    Abs,
    /// −1, 0 or 1.
    Sign,
    /// `√x`
    Sqrt,
    /// `eˣ`
    Exp,
    /// The natural logarithm of `x`.
    Log,
    /// The hyperbolic tangent of `x`.
    Tanh,
    /// The greatest whole number that is at most `x`.
    Floor,
    /// The nearest whole number, and of two the even one.
    Round,
}

/// The `y` of an [`Operation`]. One that has none takes any.
#[derive(Clone, Copy, Debug)]
pub enum Operand<'a> {
    /// The same for every value.
    Number(f32),
    /// A buffer of the same shape. If it has one row, that serves every row, and likewise one column.
    Rows(&'a Rows),
}

/// Replaces each value of `rows` by the result of `operation`.
pub fn apply(rows: &mut Rows, operation: Operation, operand: Operand) -> Result<()> {
    const NAME: &str = "arithmetic";
    let height = rows.rows();
    let kernel = |Piece { columns, stride }, source| Apply {
        operation,
        rows: height,
        width: columns.len(),
        stride,
        source,
    };
    let other = match operand {
        Operand::Rows(other) => other,
        Operand::Number(number) => {
            let device = rows.device().clone();
            return for_pieces([rows], [], Reach::alike, |piece, own, []| {
                launch(kernel(piece, Source::Number(number)), own, [&Buffer::unused(&device)]);
            });
        }
    };
    let is_shared = other.rows() == 1;
    if other.width() != 1 || rows.width() == 1 {
        rows.check_like(NAME, other, if is_shared { 1 } else { height })?;
        return for_pieces([rows], [other], Reach::alike, |piece, own, other| {
            let row_step = if is_shared { 0 } else { piece.stride };
            launch(kernel(piece, Source::Values { row_step }), own, other);
        });
    }
    if !(is_shared || other.rows() == height) || other.device() != rows.device() {
        let describe = |it: &Rows| format!("[{}, 1] on {:?}", it.rows(), it.device());
        return Err(Error::mismatch(NAME, describe(rows), describe(other)));
    }
    if !rows.has_values() {
        return Ok(());
    }
    let column = other.fetch(0..other.rows())?;
    let column = column.only_segment(NAME)?;
    let source = Source::Column { row_step: if is_shared { 0 } else { column.stride } };
    let reach =
        |operands: &[&Rows]| Reach::by_row(operands, |row| Some((!is_shared).then_some(row)));
    for_pieces([rows], [], reach, |piece, own, []| {
        launch(kernel(piece, source), own, [&column.buffer]);
    })
}

/// It is compiled both as plain Rust and by CubeCL.
#[cube]
#[inline(always)]
pub(super) fn compute(x: f32, y: f32, #[comptime] operation: Operation) -> f32 {
    match operation {
        Operation::Add => x + y,
        Operation::Subtract => x - y,
        Operation::SubtractFrom => y - x,
        Operation::Multiply => x * y,
        Operation::Divide => x / y,
        Operation::DivideInto => y / x,
        Operation::Power => x.powf(y),
        Operation::Exponent => y.powf(x),
        // If neither comparison holds, one of the two is NaN, and so is their sum.
        Operation::Maximum => either(x > y, x, either(x <= y, y, x + y)),
        Operation::Minimum => either(x < y, x, either(x >= y, y, x + y)),
        Operation::Less => truth(x < y),
        Operation::LessEqual => truth(x <= y),
        Operation::Greater => truth(x > y),
        Operation::GreaterEqual => truth(x >= y),
        Operation::Equal => truth(x == y),
        Operation::NotEqual => truth(x != y),
        Operation::KeepIf => either(y == 0.0f32, 0.0f32, x),
        Operation::Abs => x.abs(),
        Operation::Sign => either(x > 0.0f32, 1.0f32, either(x < 0.0f32, -1.0f32, x)),
        Operation::Sqrt => x.sqrt(),
        Operation::Exp => x.exp(),
        Operation::Log => x.ln(),
        // Some drivers overflow on the way to a result of 1.
        Operation::Tanh => either(x > 10.0f32, 10.0f32, either(x < -10.0f32, -10.0f32, x)).tanh(),
        Operation::Floor => x.floor(),
        Operation::Round => round_ties_even(x),
    }
}

#[cube]
#[inline(always)]
fn either(condition: bool, chosen: f32, other: f32) -> f32 {
    if condition { chosen } else { other }
}

#[cube]
#[inline(always)]
fn truth(condition: bool) -> f32 {
    either(condition, 1.0f32, 0.0f32)
}

/// The devices' own functions differ in their ties.
#[cube]
#[inline(always)]
fn round_ties_even(x: f32) -> f32 {
    let below = x.floor();
    let is_odd = (0.5f32 * below).floor() != 0.5f32 * below;
    below + truth(x - below > 0.5f32 || (x - below == 0.5f32 && is_odd))
}

/// Where a kernel finds its operands. Those of a row start `row_step` after those of the row before.
#[derive(Clone, Copy)]
enum Source {
    Number(f32),
    Column { row_step: usize },
    Values { row_step: usize },
}

/// It leaves the padding alone, which an operation could turn into anything.
struct Apply {
    operation: Operation,
    rows: usize,
    width: usize,
    stride: usize,
    source: Source,
}

/// The copies of a single operand that the CPU's loops take at a time.
const REPEATS: usize = 256;

impl Kernel<1, 1> for Apply {
    fn cpu(&self, [data]: [&mut [f32]; 1], [other]: [&[f32]; 1]) {
        let rows = data.par_chunks_mut(self.stride).enumerate().with_min_len(TASK / self.stride);
        rows.for_each(|(row, data)| {
            data[..self.width].par_chunks_mut(TASK).enumerate().for_each(|(task, values)| {
                let repeated;
                let operands = match self.source {
                    Source::Values { row_step } => &other[row * row_step + task * TASK..],
                    Source::Column { row_step } => {
                        repeated = [other[row * row_step]; REPEATS];
                        &repeated
                    }
                    Source::Number(number) => {
                        repeated = [number; REPEATS];
                        &repeated
                    }
                };
                vectorised!({
                    for run in values.chunks_mut(operands.len()) {
                        apply_to_run(self.operation, run, operands);
                    }
                });
            });
        });
    }

    fn gpu(&self, gpu: &Gpu, [data]: [BufferArg; 1], [other]: [BufferArg; 1]) {
        let Self { operation, rows, width, stride, source } = *self;
        let (number, row_step, column_step) = match source {
            Source::Number(number) => (Some(number), 0, 0),
            Source::Column { row_step } => (None, row_step, 0),
            Source::Values { row_step } => (None, row_step, 1),
        };
        let sizes = SizesLaunch::new(rows, width, stride, row_step, column_step);
        let is_number = number.is_some();
        // SAFETY: the kernel stays below `rows` and `width`, and the operand's shape was checked against them.
        unsafe {
            dispatch!(
                gpu,
                gpu.threads(rows * width),
                apply_kernel(data, other, number.unwrap_or(0.0), sizes, is_number, operation)
            )
        }
    }
}

#[derive(CubeLaunch, CubeType)]
struct Sizes {
    rows: usize,
    width: usize,
    stride: usize,
    row_step: usize,
    column_step: usize,
}

#[cube(launch_unchecked)]
fn apply_kernel(
    data: &mut [f32],
    other: &[f32],
    number: f32,
    sizes: &Sizes,
    #[comptime] is_number: bool,
    #[comptime] operation: Operation,
) {
    let row = thread() / sizes.width;
    let column = thread() % sizes.width;
    if row < sizes.rows {
        let mut operand = number;
        if !is_number {
            operand = other[row * sizes.row_step + column * sizes.column_step];
        }
        let at = row * sizes.stride + column;
        data[at] = compute(data[at], operand, operation);
    }
}
