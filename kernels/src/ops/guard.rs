//! Gradient norms, clipping and the finiteness check, all of which stay on the device.

use burn::tensor::Device;
use cubecl::prelude::*;
use rayon::prelude::*;

use crate::cpu::{TASK, math, vectorised};
use crate::launch::{Buffer, Gpu, Kernel, LANES, Lanes, THREADS, launch};
use crate::{Error, Result, Rows};

/// Watches the gradients of every row, and tells the optimizer how to scale them.
///
/// The first loss or gradient that is not finite sets a flag. From then on the optimizer leaves
/// every row alone, so the host may look at the flag as rarely as it likes.
#[derive(Clone, Debug)]
pub struct Guard {
    rows: usize,
    /// For each row, the factor on its gradient, or [`HELD`].
    pub(super) factors: Buffer,
    norms: Buffer,
    /// The row plus one, or zero; then the step's low and high 24 bits.
    flag: Buffer,
}

/// Where a loss or gradient was first not finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The lowest row that was affected.
    pub row: usize,
    /// The step that was being inspected.
    pub step: u64,
}

/// In place of a factor: this row must not be updated.
const HELD: f32 = -1.0;
/// A float holds whole numbers of this many bits exactly.
const EXACT_BITS: u32 = 24;
/// Threads that add up one part of a row.
const SUMMING_THREADS: usize = 64;

impl Guard {
    /// A guard over `rows` rows that has seen nothing yet.
    pub fn new(rows: usize, device: &Device) -> Self {
        let zeros = |len| Buffer::zeros(len, device);
        Self { rows, factors: zeros(rows), norms: zeros(rows), flag: zeros(3) }
    }

    /// Takes each row's norm, checks it and the row's loss, and sets its factor to
    /// `min(1, max_norm / (norm + 1e-6))`. A norm too large for `f32` counts as not finite.
    ///
    /// # Shapes
    /// - `losses`: `[rows, 1]`
    pub fn inspect(
        &mut self,
        gradients: &Rows,
        losses: &Rows,
        step: u64,
        max_norm: Option<f32>,
    ) -> Result<()> {
        let rows = self.rows;
        let shapes = [gradients.rows(), losses.rows(), losses.width()];
        if shapes != [rows, rows, 1] || gradients.width() == 0 {
            let expected = format!("gradients and one loss for each of {rows} rows");
            return Err(Error::mismatch("inspect", expected, format!("{shapes:?}")));
        }
        // Few wide rows are cut into parts, to give every processor of a GPU something to add up.
        let parts = gradients.segments[0].stride.div_ceil(8192).min(2048usize.div_ceil(rows));
        let mut squares = Buffer::scratch(rows * parts, gradients.device());
        for (index, segment) in gradients.segments.iter().enumerate() {
            let kernel = SumSquares { rows, parts, stride: segment.stride, add: index > 0 };
            launch(kernel, [&mut squares], [&segment.buffer]);
        }
        let losses = &losses.segments[0];
        let kernel = Judge {
            rows,
            parts,
            loss_stride: losses.stride,
            max_norm: max_norm.unwrap_or(0.0),
            step: [step % (1 << EXACT_BITS), step >> EXACT_BITS].map(|half| half as f32),
        };
        launch(
            kernel,
            [&mut self.factors, &mut self.norms, &mut self.flag],
            [&squares, &losses.buffer],
        );
        Ok(())
    }

    /// Multiplies each row of `gradients` by its factor, for an optimizer that does not do so itself.
    pub fn clip(&self, gradients: &mut Rows) -> Result<()> {
        let factors = self.factors.tensor().clamp_min(0.0).unsqueeze_dim::<2>(1);
        gradients.map(|values| values * factors.clone())
    }

    /// The norms that the last inspection saw. Waits for the device.
    pub fn norms(&self) -> Result<Vec<f32>> {
        self.norms.read()
    }

    /// The first fault so far. Waits for the device.
    pub fn fault(&self) -> Result<Option<Fault>> {
        let flag = self.flag.read()?;
        let step = flag[1] as u64 | (flag[2] as u64) << EXACT_BITS;
        Ok((flag[0] as usize).checked_sub(1).map(|row| Fault { row, step }))
    }

    pub(super) fn rows(&self) -> usize {
        self.rows
    }
}

/// Sums the squares of each of `parts` runs of each row.
struct SumSquares {
    rows: usize,
    parts: usize,
    stride: usize,
    add: bool,
}

impl Kernel<1, 1> for SumSquares {
    fn cpu(&self, [squares]: [&mut [f32]; 1], [data]: [&[f32]; 1]) {
        let len = self.stride.div_ceil(self.parts).next_multiple_of(16);
        squares.par_iter_mut().enumerate().with_min_len(TASK / len).for_each(|(index, out)| {
            let row = &data[index / self.parts * self.stride..][..self.stride];
            let part = row.chunks(len).nth(index % self.parts).unwrap_or_default();
            let mut sum = if self.add { f64::from(*out) } else { 0.0 };
            vectorised!({
                for run in part.chunks(4096) {
                    sum += f64::from(math::dot(run, run));
                }
            });
            *out = sum as f32;
        });
    }

    fn gpu(&self, gpu: &Gpu, [squares]: [BufferArg; 1], [data]: [BufferArg; 1]) {
        let Self { rows, parts, stride, add } = *self;
        let (count, dim) = (gpu.workgroups(rows * parts), CubeDim::new_1d(SUMMING_THREADS as u32));
        // SAFETY: the kernel stays below `rows`, `parts` and the vectors of a row.
        unsafe {
            sum_squares_kernel::launch_unchecked(
                &gpu.client,
                count,
                dim,
                squares,
                data,
                rows,
                parts,
                stride / LANES,
                add,
            );
        }
    }
}

#[cube(launch_unchecked)]
fn sum_squares_kernel(
    squares: &mut [f32],
    data: &[Lanes],
    rows: usize,
    parts: usize,
    vectors: usize,
    #[comptime] add: bool,
) {
    let row = CUBE_POS / parts;
    let mut sum = Lanes::new(0.0f32);
    if row < rows {
        let first = CUBE_POS % parts * SUMMING_THREADS + UNIT_POS as usize;
        for column in range_stepped(first, vectors, parts * SUMMING_THREADS) {
            let value = data[row * vectors + column];
            sum += value * value;
        }
    }
    let mut sums = Shared::<[f32]>::new_slice(SUMMING_THREADS);
    sums[UNIT_POS as usize] = sum.vector_sum();
    sync_cube();
    if UNIT_POS == 0 && row < rows {
        let mut total = 0.0f32;
        if add {
            total = squares[CUBE_POS];
        }
        for at in 0..SUMMING_THREADS {
            total += sums[at];
        }
        squares[CUBE_POS] = total;
    }
}

/// Turns the sums into norms and factors, and sets the flag.
struct Judge {
    rows: usize,
    parts: usize,
    loss_stride: usize,
    /// Zero for no clipping.
    max_norm: f32,
    step: [f32; 2],
}

impl Kernel<3, 2> for Judge {
    fn cpu(&self, [factors, norms, flag]: [&mut [f32]; 3], [squares, losses]: [&[f32]; 2]) {
        for (row, parts) in squares.chunks_exact(self.parts).enumerate() {
            let norm = (parts.iter().map(|&part| f64::from(part)).sum::<f64>() as f32).sqrt();
            norms[row] = norm;
            let clipped = (self.max_norm / (norm + 1e-6)).min(1.0);
            factors[row] = if self.max_norm > 0.0 { clipped } else { 1.0 };
            if flag[0] == 0.0 && !(norm.is_finite() && losses[row * self.loss_stride].is_finite()) {
                flag.copy_from_slice(&[(row + 1) as f32, self.step[0], self.step[1]]);
            }
        }
        if flag[0] != 0.0 {
            factors.fill(HELD);
        }
    }

    fn gpu(
        &self,
        gpu: &Gpu,
        [factors, norms, flag]: [BufferArg; 3],
        [squares, losses]: [BufferArg; 2],
    ) {
        let Self { rows, parts, loss_stride, max_norm, step: [low, high] } = *self;
        let case = CaseLaunch::new(rows, parts, loss_stride, max_norm, low, high);
        let (count, dim) = gpu.threads(1);
        // SAFETY: the kernel stays below `rows` and `parts`, by which the buffers were sized.
        unsafe {
            judge_kernel::launch_unchecked(
                &gpu.client,
                count,
                dim,
                factors,
                norms,
                flag,
                squares,
                losses,
                case,
            );
        }
    }
}

#[derive(CubeLaunch, CubeType)]
struct Case {
    rows: usize,
    parts: usize,
    loss_stride: usize,
    max_norm: f32,
    step_low: f32,
    step_high: f32,
}

/// Shader compilers may assume that floats are finite, so this looks at the bits.
#[cube]
fn is_finite(value: f32) -> bool {
    (u32::reinterpret(value) & 0x7f80_0000u32) != 0x7f80_0000u32
}

/// Runs as one workgroup, so that all rows can learn of a fault in any.
#[cube(launch_unchecked)]
fn judge_kernel(
    factors: &mut [f32],
    norms: &mut [f32],
    flag: &mut [f32],
    squares: &[f32],
    losses: &[f32],
    case: &Case,
) {
    let unit = UNIT_POS as usize;
    let mut first_bad = case.rows;
    for row in range_stepped(unit, case.rows, THREADS) {
        let mut sum = 0.0f32;
        for part in 0..case.parts {
            sum += squares[row * case.parts + part];
        }
        norms[row] = sum.sqrt();
        if !(is_finite(sum) && is_finite(losses[row * case.loss_stride])) && row < first_bad {
            first_bad = row;
        }
    }
    let mut verdicts = Shared::<[usize]>::new_slice(THREADS + 1);
    verdicts[unit] = first_bad;
    sync_cube();
    if unit == 0 {
        for other in 1..THREADS {
            first_bad = first_bad.min(verdicts[other]);
        }
        if flag[0] == 0.0f32 && first_bad < case.rows {
            flag[0] = (first_bad + 1) as f32;
            flag[1] = case.step_low;
            flag[2] = case.step_high;
        }
        verdicts[THREADS] = flag[0] as usize;
    }
    sync_cube();
    for row in range_stepped(unit, case.rows, THREADS) {
        let mut factor = 1.0f32;
        if verdicts[THREADS] != 0 {
            factor = HELD;
        } else if case.max_norm > 0.0f32 {
            factor = (case.max_norm / (norms[row] + 1e-6f32)).min(1.0f32);
        }
        factors[row] = factor;
    }
}
