//! Attention's products without tensor cores. Each thread keeps its part of its own row's sums.

use cubecl::prelude::*;

use super::super::Sizes;
use super::loading::{HeadRows, HeadTile, Quad};
use super::tiles::MULTIPLE;
use super::workspace::{Workspace, own_column, own_row};
use super::{HeadSums, Tiles};
use crate::lanes::store;
use crate::launch::{LANES, Lanes};

#[derive(CubeType)]
pub(in super::super) struct PlainSums {
    own: Array<Lanes>,
}

#[cube]
impl HeadSums for PlainSums {
    fn zeros(#[comptime] tiles: Tiles) -> Self {
        let mut own = Array::<Lanes>::new(comptime!(tiles.own_columns()));
        #[unroll]
        for vector in 0..comptime!(tiles.own_columns()) {
            own[vector] = Lanes::new(0.0f32);
        }
        PlainSums { own }
    }

    fn score<S: Float>(
        work: &mut Workspace<S>,
        own: &HeadTile<S>,
        met: &HeadTile<S>,
        #[comptime] tiles: Tiles,
    ) {
        let shape = comptime!(ProductShape {
            inner: tiles.width,
            columns: tiles.met,
            left_stride: tiles.head_stride(),
            is_right_transposed: true,
        });
        multiply::<S>(&mut work.results, own, met, shape, tiles);
    }

    fn add_mixed<S: Float>(
        sums: &mut Self,
        work: &mut Workspace<S>,
        met: &HeadTile<S>,
        #[comptime] tiles: Tiles,
    ) {
        let shape = comptime!(ProductShape {
            inner: tiles.met,
            columns: tiles.width,
            left_stride: tiles.weight_stride(),
            is_right_transposed: false,
        });
        multiply::<S>(&mut work.results, &work.weights, met, shape, tiles);
        #[unroll]
        for vector in 0..comptime!(tiles.own_columns()) {
            sums.own[vector] += work.own_result(vector);
        }
    }

    fn scale_rows<S: Float>(
        sums: &mut Self,
        _work: &mut Workspace<S>,
        factor: f32,
        #[comptime] tiles: Tiles,
    ) {
        #[unroll]
        for vector in 0..comptime!(tiles.own_columns()) {
            sums.own[vector] *= Lanes::new(factor);
        }
    }

    fn store<S: Float, E: Float, N: Size>(
        sums: &Self,
        _work: &mut Workspace<S>,
        buffer: &mut [Vector<E, N>],
        rows: &HeadRows,
        sizes: &Sizes,
        #[comptime] tiles: Tiles,
    ) {
        let start = rows.row_start(own_row(tiles));
        let columns = rows.columns(own_row(tiles), sizes);
        #[unroll]
        for vector in 0..comptime!(tiles.own_columns()) {
            store(buffer, start, own_column(vector, tiles), columns, sums.own[vector]);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct ProductShape {
    inner: usize,
    columns: usize,
    left_stride: usize,
    is_right_transposed: bool,
}

/// Each thread computes one vector of several rows at a time, and keeps their sums in registers.
/// All that is between two barriers.
#[cube]
fn multiply<S: Float>(
    results: &mut Shared<[Lanes]>,
    left: &Shared<[Quad<S>]>,
    right: &Shared<[Quad<S>]>,
    #[comptime] shape: ProductShape,
    #[comptime] tiles: Tiles,
) {
    let right_stride = comptime!(tiles.head_stride());
    let rows = comptime!(tiles.own / MULTIPLE);
    let blocks = comptime!(MULTIPLE * shape.columns / LANES);
    sync_cube();
    for block in range_stepped(UNIT_POS as usize, blocks, comptime!(tiles.threads())) {
        let first_row = block % MULTIPLE;
        let vector = block / MULTIPLE;
        let mut sums = Array::<Lanes>::new(rows);
        #[unroll]
        for row in 0..rows {
            sums[row] = Lanes::new(0.0f32);
        }
        for inner in 0..comptime!(shape.inner / LANES) {
            let mut rights = Array::<Lanes>::new(LANES);
            #[unroll]
            for lane in 0..LANES {
                let at = if comptime!(shape.is_right_transposed) {
                    (vector * LANES + lane) * right_stride + inner
                } else {
                    (inner * LANES + lane) * right_stride + vector
                };
                rights[lane] = Lanes::cast_from(right[at]);
            }
            #[unroll]
            for row in 0..rows {
                let at = (first_row + row * MULTIPLE) * shape.left_stride + inner;
                let lefts = Lanes::cast_from(left[at]);
                let mut sum = sums[row];
                #[unroll]
                for lane in 0..LANES {
                    if comptime!(shape.is_right_transposed) {
                        sum.insert(lane, sum.extract(lane) + (lefts * rights[lane]).vector_sum());
                    } else {
                        sum += Lanes::new(lefts.extract(lane)) * rights[lane];
                    }
                }
                sums[row] = sum;
            }
        }
        #[unroll]
        for row in 0..rows {
            let at = (first_row + row * MULTIPLE) * comptime!(tiles.result_stride()) + vector;
            results[at] = sums[row];
        }
    }
    sync_cube();
}
