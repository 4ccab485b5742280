//! Sums over all pixels of each node.
//!
//! Runs of pixels are summed first, and then their sums. That keeps a GPU busy, and the rounding small.

use burn::tensor::{DType, Tensor};
use cubecl::ir::ElemType;
use cubecl::prelude::*;
use rayon::prelude::*;

use crate::cpu::TASK;
use crate::cpu::line::{for_lines, with_lines};
use crate::lanes::{load, store, vector_size};
use crate::launch::{Buffer, Gpu, Kernel, LANES, Lanes, dispatch, launch, thread};
use crate::matrices::{Grid, Matrices};
use crate::ops::column_sums::column_sums;

const SHORTEST_RUN: usize = 32;
const MOST_RUNS: usize = 4096;

/// `Σ f` and `Σ f · (value - centre)`, where `f` is a value's counterpart in `factors`, or else `value - centre`.
///
/// # Shapes
/// - `centres` and results: `[nodes, channels]`
pub(super) fn channel_sums(
    values: &Matrices,
    centres: Tensor<2>,
    factors: Option<&Buffer>,
) -> [Tensor<2>; 2] {
    let Grid { nodes, rows, columns, .. } = values.grid;
    let device = values.buffer.device();
    let run = rows.div_ceil(MOST_RUNS).max(SHORTEST_RUN);
    let grid = Grid::dense(nodes, rows.div_ceil(run), 2 * columns);
    let mut of_runs = Matrices::scratch(grid, DType::F32, &device);
    let kernel = SumRuns { from: values.grid, run, has_factors: factors.is_some() };
    let reads = [&values.buffer, factors.unwrap_or(&values.buffer), &Buffer::flat(centres)];
    launch(kernel, [&mut of_runs.buffer], reads);
    let mut sums = Matrices::scratch(Grid { rows: 1, ..grid }, DType::F32, &device);
    column_sums(sums.target(), &of_runs);
    let sums = sums.buffer.take().reshape([nodes, 2 * columns]);
    [0, columns].map(|start| sums.clone().narrow(1, start, columns))
}

struct SumRuns {
    from: Grid,
    run: usize,
    has_factors: bool,
}

impl Kernel<1, 3> for SumRuns {
    fn cpu(&self, [sums]: [&mut [f32]; 1], [values, factors, centres]: [&[f32]; 3]) {
        let Self { from, run, has_factors } = *self;
        let runs = from.rows.div_ceil(run);
        let tasks = sums.par_chunks_mut(2 * from.columns).enumerate();
        tasks.with_min_len(8 * TASK / (run * from.columns)).for_each(|(number, sums)| {
            let (node, first) = (number / runs, number % runs * run);
            let (plain, weighted) = sums.split_at_mut(from.columns);
            with_lines!(|lines| {
                for_lines!(at in from.columns => {
                    let centre = lines.read(&centres[at.after(node * from.columns)]);
                    let [mut sum, mut dot] = [lines.splat(0.0); 2];
                    for row in first..from.rows.min(first + run) {
                        let at = at.after(from.row_start(node, row));
                        let centred = lines.read(&values[at]) - centre;
                        let factor = if has_factors { lines.read(&factors[at]) } else { centred };
                        sum = sum + factor;
                        dot = factor.mul_add(centred, dot);
                    }
                    sum.write(&mut plain[at]);
                    dot.write(&mut weighted[at]);
                });
            });
        });
    }

    fn gpu(&self, gpu: &Gpu, [sums]: [BufferArg; 1], [values, factors, centres]: [BufferArg; 3]) {
        let Self { from, run, has_factors } = *self;
        let threads =
            gpu.threads(from.nodes * from.rows.div_ceil(run) * from.columns.div_ceil(LANES));
        let size = vector_size([from.columns]);
        let [_, dtype] = gpu.types();
        // SAFETY: the kernel stays inside the grid, which the factors have too, and writes two rows for each run.
        unsafe {
            dispatch!(
                gpu,
                threads,
                sum_runs_kernel(
                    size,
                    sums,
                    values,
                    factors,
                    centres,
                    from.arg(),
                    run,
                    has_factors,
                    dtype
                )
            )
        }
    }
}

#[cube(launch_unchecked)]
fn sum_runs_kernel<E: Float, N: Size>(
    sums: &mut [Vector<f32, N>],
    values: &[Vector<E, N>],
    factors: &[Vector<E, N>],
    centres: &[Vector<f32, N>],
    from: &Grid,
    run: usize,
    #[comptime] has_factors: bool,
    #[define(E)] _dtype: ElemType,
) {
    let vectors = from.columns.div_ceil(LANES);
    let channel = thread() % vectors * LANES;
    let number = thread() / vectors;
    let runs = from.rows.div_ceil(run);
    let node = number / runs;
    if node < from.nodes {
        let centre = load(centres, node * from.columns, channel, from.columns);
        let first = number % runs * run;
        let mut sum = Lanes::new(0.0f32);
        let mut dot = Lanes::new(0.0f32);
        for row in first..from.rows.min(first + run) {
            let start = from.row_start(node, row);
            let centred = load(values, start, channel, from.columns) - centre;
            let factor =
                if has_factors { load(factors, start, channel, from.columns) } else { centred };
            sum += factor;
            dot += factor * centred;
        }
        store(sums, 2 * number * from.columns, channel, from.columns, sum);
        store(sums, (2 * number + 1) * from.columns, channel, from.columns, dot);
    }
}
