//! A product in tiles that any GPU can run.
//!
//! A workgroup computes one square tile of the result. It brings [`DEPTH`] values of the inner
//! dimension at a time into shared memory, and each thread keeps blocks of 4 x 4 sums in registers.

use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::Multiply;
use crate::lanes::{load, store, vector_size};
use crate::launch::{Gpu, LANES, LOOP_TURNS, Lanes, again};
use crate::matrices::Grid;

const DEPTH: usize = 16;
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
    fn for_result(out: Grid) -> Self {
        let largest = Self { threads: 16, blocks: 2 };
        let shortest = out.rows.min(out.columns);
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

    fn count(self, out: Grid) -> usize {
        out.nodes * out.rows.div_ceil(self.side()) * out.columns.div_ceil(self.side())
    }
}

/// The part of the sums that one launch computes.
#[derive(CubeLaunch, CubeType)]
struct Piece {
    inner_start: usize,
    inner_end: usize,
    /// One to add to the result, and zero to overwrite it.
    add: u32,
}

impl Multiply {
    pub(super) fn launch_plain(&self, gpu: &Gpu, [out, left, right, bias]: [&BufferArg; 4]) {
        let tile = Tile::for_result(self.out);
        let inner = self.left.columns();
        let no_bias = Grid::dense(0, 0, 0);
        let grids = [self.out, self.left.grid, self.right.grid, self.bias.unwrap_or(no_bias)];
        for inner_start in (0..inner).step_by(LOOP_TURNS) {
            let inner_end = inner.min(inner_start + LOOP_TURNS);
            let is_first = inner_start == 0;
            // SAFETY: the kernel stays inside the four grids.
            unsafe {
                product_kernel::launch_unchecked(
                    &gpu.client,
                    gpu.workgroups(tile.count(self.out)),
                    CubeDim::new_1d((tile.threads * tile.threads) as u32),
                    vector_size(grids.into_iter().flat_map(Grid::sizes)),
                    again(out),
                    again(left),
                    again(right),
                    again(bias),
                    self.out.arg(),
                    self.left.grid.arg(),
                    self.right.grid.arg(),
                    self.bias.filter(|_| is_first).unwrap_or(no_bias).arg(),
                    PieceLaunch::new(inner_start, inner_end, u32::from(self.add || !is_first)),
                    tile,
                    !self.left.is_transposed,
                    self.right.is_transposed,
                    gpu.types(),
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
    out_grid: &Grid,
    left_grid: &Grid,
    right_grid: &Grid,
    bias_grid: &Grid,
    piece: &Piece,
    #[comptime] tile: Tile,
    #[comptime] left_rows_are_outer: bool,
    #[comptime] right_rows_are_outer: bool,
    #[define(O, E)] _types: [ElemType; 2],
) {
    let side = comptime!(tile.side());
    let vectors = comptime!(tile.vectors());
    let across = out_grid.columns.div_ceil(side);
    let down = out_grid.rows.div_ceil(side);
    let node = CUBE_POS / across / down;
    if node >= out_grid.nodes {
        terminate!();
    }
    let top = CUBE_POS / across % down * side;
    let first_column = CUBE_POS % across * side;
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
    for inner in range_stepped(piece.inner_start, piece.inner_end, DEPTH) {
        let corner = Corner { node, outer: top, inner };
        stage_block(&mut left_stage, left, left_grid, corner, unit, tile, left_rows_are_outer);
        let corner = Corner { node, outer: first_column, inner };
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
        let row = top + (down * tile.threads + own_row) * LANES + comptime!(at % LANES);
        let column = first_column + (across * tile.threads + own_column) * LANES;
        let columns = select(row < out_grid.rows, out_grid.columns, 0usize);
        let start = out_grid.row_start(node, row);
        let mut values = sums[at];
        values += load(bias, bias_grid.row_start(node, 0usize), column, bias_grid.columns);
        if piece.add != 0 {
            values += load(&*out, start, column, columns);
        }
        store(out, start, column, columns, values);
    }
}
