//! A product in tiles that any GPU can run.
//!
//! A workgroup computes one square tile of the result. It brings [`DEPTH`] values of the inner
//! dimension at a time into shared memory, and each thread keeps blocks of 4 x 4 sums in registers.

use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::Multiply;
use super::groups::Stacked;
use super::jobs::{self, Jobs};
use crate::lanes::{load, store, vector_size};
use crate::launch::{Gpu, LANES, LOOP_TURNS, Lanes, again};
use crate::matrices::Grid;

const DEPTH: usize = 16;
const STEPS_OF_LAUNCH: usize = LOOP_TURNS / DEPTH;
/// The largest tiles are used only if there are this many, which keeps a large GPU busy.
const MANY_TILES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Tile {
    /// The threads along each side.
    threads: usize,
    /// Each thread's blocks along each side.
    blocks: usize,
}

impl Tile {
    /// It is no higher than `most_rows`, if that is the side of any tile.
    fn for_result(out: Grid, most_rows: usize) -> Self {
        let largest = Self { threads: 16, blocks: 2 };
        let shortest = most_rows.min(out.columns);
        if shortest >= largest.side() && largest.count(out) >= MANY_TILES {
            largest
        } else if shortest > 32 {
            Self { threads: 16, blocks: 1 }
        } else {
            Self { threads: 8, blocks: 1 }
        }
    }

    fn vectors(self) -> usize {
        self.threads * self.blocks
    }

    fn side(self) -> usize {
        self.vectors() * LANES
    }

    fn of_job(self) -> jobs::Tile {
        jobs::Tile { height: self.side(), width: self.side(), depth: DEPTH }
    }

    fn count(self, out: Grid) -> usize {
        out.nodes * out.rows.div_ceil(self.side()) * out.columns.div_ceil(self.side())
    }
}

/// The part of the sums that one launch computes.
#[derive(CubeLaunch, CubeType)]
struct Piece {
    /// Both count from a job's first step.
    first_step: usize,
    end_step: usize,
    /// One to add to the result, and zero to overwrite it.
    add: u32,
}

impl Multiply {
    pub(super) fn launch_plain(
        &self,
        gpu: &Gpu,
        [out, _, left, right, bias, starts]: [&BufferArg; 6],
    ) {
        let [most_rows, longest_sum] = match self.groups {
            None => [self.out.rows, self.left.columns()],
            Some(it) if self.stacked() == Stacked::Result => [self.rows_of_matrix(), it.longest],
            Some(it) => [it.multiple, self.left.columns()],
        };
        let tile = Tile::for_result(self.out, most_rows);
        let jobs = Jobs::new(self, tile.of_job());
        let [out_type, _, factor_type] = gpu.types();
        let no_bias = Grid::dense(0, 0, 0);
        let grids = [self.out, self.left.grid, self.right.grid, self.bias.unwrap_or(no_bias)];
        for first_step in (0..longest_sum.div_ceil(DEPTH)).step_by(STEPS_OF_LAUNCH) {
            let end_step = first_step + STEPS_OF_LAUNCH;
            let is_first = first_step == 0;
            // SAFETY: the kernel stays inside the four grids.
            unsafe {
                product_kernel::launch_unchecked(
                    &gpu.client,
                    gpu.workgroups(jobs.count),
                    CubeDim::new_1d((tile.threads * tile.threads) as u32),
                    vector_size(grids.into_iter().flat_map(Grid::sizes)),
                    again(out),
                    again(left),
                    again(right),
                    again(bias),
                    again(starts),
                    self.out.arg(),
                    self.left.grid.arg(),
                    self.right.grid.arg(),
                    self.bias.filter(|_| is_first).unwrap_or(no_bias).arg(),
                    jobs.arg(),
                    PieceLaunch::new(first_step, end_step, u32::from(self.add || !is_first)),
                    tile,
                    !self.left.is_transposed,
                    self.right.is_transposed,
                    [out_type, factor_type],
                );
            }
        }
    }
}

/// Where a workgroup is in one factor.
#[derive(CubeType)]
struct Corner {
    node: usize,
    /// A row of the left factor, or a column of the right one.
    outer: usize,
    inner: usize,
}

/// Copies block number `block` of 4 x 4 values into `stage`, which has a row for each inner index.
#[cube]
fn stage_block<E: Float, N: Size>(
    stage: &mut Shared<[Lanes]>,
    factor: &[Vector<E, N>],
    grid: &Grid,
    corner: Corner,
    block: usize,
    #[comptime] tile: Tile,
    #[comptime] rows_are_outer: bool,
) {
    let vectors = comptime!(tile.vectors());
    let depth_vectors = comptime!(DEPTH / LANES);
    if block < vectors * depth_vectors {
        // Neighbouring threads read neighbouring addresses.
        let outer = if rows_are_outer { block / depth_vectors } else { block % vectors };
        let inner = if rows_are_outer { block % depth_vectors } else { block / vectors };
        let first_outer = corner.outer + outer * LANES;
        let first_inner = corner.inner + inner * LANES;
        let top = if rows_are_outer { first_outer } else { first_inner };
        let column = if rows_are_outer { first_inner } else { first_outer };

        let mut rows = Array::<Lanes>::new(LANES);
        #[unroll]
        for row in 0..LANES {
            let columns = select(top + row < grid.rows, grid.columns, 0usize);
            rows[row] = load(factor, grid.row_start(corner.node, top + row), column, columns);
        }
        #[unroll]
        for at in 0..LANES {
            let mut values = rows[at];
            if rows_are_outer {
                #[unroll]
                for lane in 0..LANES {
                    values.insert(lane, rows[lane].extract(at));
                }
            }
            stage[(inner * LANES + at) * vectors + outer] = values;
        }
    }
}

#[cube(launch_unchecked)]
fn product_kernel<O: Float, E: Float, N: Size>(
    out: &mut [Vector<O, N>],
    left: &[Vector<E, N>],
    right: &[Vector<E, N>],
    bias: &[Vector<f32, N>],
    starts: &[u32],
    out_grid: &Grid,
    left_grid: &Grid,
    right_grid: &Grid,
    bias_grid: &Grid,
    jobs: &Jobs,
    piece: &Piece,
    #[comptime] tile: Tile,
    #[comptime] left_rows_are_outer: bool,
    #[comptime] right_rows_are_outer: bool,
    #[define(O, E)] _types: [ElemType; 2],
) {
    if CUBE_POS >= jobs.count {
        terminate!();
    }
    let job = jobs.job(CUBE_POS, starts, comptime!(tile.of_job()));
    if jobs.skips(&job, job.top) {
        terminate!();
    }
    let node = job.node;
    let vectors = comptime!(tile.vectors());
    let unit = UNIT_POS as usize;
    let own_row = unit / tile.threads;
    let own_column = unit % tile.threads;
    // The first half of the threads stages the left factor, and the second half the right one.
    let threads = comptime!(tile.threads * tile.threads);
    let right_block = (unit + threads / 2) % threads;

    let mut left_stage = Shared::<[Lanes]>::new_slice(comptime!(DEPTH * vectors));
    let mut right_stage = Shared::<[Lanes]>::new_slice(comptime!(DEPTH * vectors));
    let sum_count = comptime!(tile.blocks * tile.blocks * LANES);
    let mut sums = Array::<Lanes>::new(sum_count);
    #[unroll]
    for at in 0..sum_count {
        sums[at] = Lanes::new(0.0f32);
    }
    let end_step = job.end_step.min(job.first_step + piece.end_step);
    for step in job.first_step + piece.first_step..end_step {
        let corner = Corner { node, outer: job.left.outer, inner: job.left.inner + step * DEPTH };
        stage_block(&mut left_stage, left, left_grid, corner, unit, tile, left_rows_are_outer);
        let corner = Corner { node, outer: job.right.outer, inner: job.right.inner + step * DEPTH };
        stage_block(
            &mut right_stage,
            right,
            right_grid,
            corner,
            right_block,
            tile,
            right_rows_are_outer,
        );
        sync_cube();
        for depth in 0..DEPTH {
            #[unroll]
            for down in 0..tile.blocks {
                let lefts = left_stage[depth * vectors + down * tile.threads + own_row];
                #[unroll]
                for across in 0..tile.blocks {
                    let rights = right_stage[depth * vectors + across * tile.threads + own_column];
                    #[unroll]
                    for row in 0..LANES {
                        let at = comptime!((down * tile.blocks + across) * LANES + row);
                        sums[at] += Lanes::new(lefts.extract(row)) * rights;
                    }
                }
            }
        }
        sync_cube();
    }

    #[unroll]
    for at in 0..sum_count {
        let down = comptime!(at / LANES / tile.blocks);
        let across = comptime!(at / LANES % tile.blocks);
        let row = job.top + (down * tile.threads + own_row) * LANES + comptime!(at % LANES);
        let column = job.first_column + (across * tile.threads + own_column) * LANES;
        let columns = select(row < job.end_row, out_grid.columns, 0usize);
        let start = out_grid.row_start(node, row);
        let mut values = sums[at];
        values += load(bias, bias_grid.row_start(node, 0usize), column, bias_grid.columns);
        if piece.add != 0 {
            values += load(&*out, start, column, columns);
        }
        store(out, start, column, columns, values);
    }
}
