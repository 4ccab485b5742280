//! The squared norm of every row.

use cubecl::prelude::*;
use rayon::prelude::*;

use crate::cpu::TASK;
use crate::cpu::line::{LINE, with_lines};
use crate::hardware::is_cpu;
use crate::launch::{Buffer, Gpu, Kernel, LANES, Lanes, dispatch, launch};
use crate::{Error, Result, Rows, Storage};

/// Threads that add up one part of a row.
const SUMMING_THREADS: usize = 64;

/// `[rows, parts]` partial sums of squares. Few wide rows are cut into many parts, to give every
/// processor of a GPU something to add up.
pub(super) struct Squares {
    pub(super) sums: Buffer,
    pub(super) parts: usize,
}

impl Squares {
    pub(super) fn of(values: &Rows, rows: usize) -> Result<Self> {
        values.require_values("norm")?;
        if values.rows() != rows || values.width() == 0 {
            let got = format!("[{}, {}]", values.rows(), values.width());
            return Err(Error::mismatch("norm", format!("{rows} rows with values"), got));
        }
        if values.waiting().is_some() {
            return Self::of_waiting(values);
        }
        // The parts decide how a sum is rounded. A GPU needs more for fewer rows, or it would idle.
        let sharing = if is_cpu(values.device()) { values.peers() } else { rows };
        Ok(Self::in_parts(values, 2048usize.div_ceil(sharing)))
    }

    fn in_parts(values: &Rows, most_parts: usize) -> Self {
        let rows = values.rows();
        let parts = values.segments()[0].stride.div_ceil(8192).min(most_parts);
        let mut sums = Buffer::scratch(rows * parts, values.device());
        for (index, segment) in values.segments().iter().enumerate() {
            let kernel = SumSquares { rows, parts, stride: segment.stride, add: index > 0 };
            launch(kernel, [&mut sums], [&segment.buffer]);
        }
        Self { sums, parts }
    }

    /// Pieces of columns would change the order of the sums, so the device gets a row at a time.
    fn of_waiting(values: &Rows) -> Result<Self> {
        let mut of_rows = vec![Vec::new(); values.rows()];
        for identical in values.identical_rows() {
            let row = values.fetch(identical[0]..identical[0] + 1)?;
            let sums = Self::in_parts(&row, 2048usize.div_ceil(values.peers())).sums.read()?;
            identical.iter().for_each(|&row| of_rows[row].clone_from(&sums));
        }
        let sums = Buffer::from_values(&of_rows.concat(), values.device());
        Ok(Self { sums, parts: of_rows[0].len() })
    }
}

/// A row's norm from its partial sums.
pub(super) fn norm(parts: &[f32]) -> f32 {
    (parts.iter().map(|&part| f64::from(part)).sum::<f64>() as f32).sqrt()
}

/// A row's squared norm from the partial sums of all rows.
#[cube]
pub(super) fn squared_norm(sums: &[f32], row: usize, parts: usize) -> f32 {
    let mut total = 0.0f32;
    for part in 0..parts {
        total += sums[row * parts + part];
    }
    total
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
        let len = self.stride.div_ceil(self.parts).next_multiple_of(LINE);
        squares.par_iter_mut().enumerate().with_min_len(TASK / len).for_each(|(index, out)| {
            let row = &data[index / self.parts * self.stride..][..self.stride];
            let part = row.chunks(len).nth(index % self.parts).unwrap_or_default();
            let mut sum = if self.add { f64::from(*out) } else { 0.0 };
            with_lines!(|lines| {
                for run in part.chunks(4096) {
                    sum += f64::from(lines.dot(run, run));
                }
            });
            *out = sum as f32;
        });
    }

    fn gpu(&self, gpu: &Gpu, [squares]: [BufferArg; 1], [data]: [BufferArg; 1]) {
        let Self { rows, parts, stride, add } = *self;
        let threads = (gpu.workgroups(rows * parts), CubeDim::new_1d(SUMMING_THREADS as u32));
        // SAFETY: the kernel stays below `rows`, `parts` and the vectors of a row.
        unsafe {
            dispatch!(
                gpu,
                threads,
                sum_squares_kernel(squares, data, rows, parts, stride / LANES, add)
            )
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
