//! Attention's products on tensor cores. A crew's sums stay in fragments from the first tile to the last.

use cubecl::prelude::*;

use super::super::Sizes;
use super::loading::{HeadRows, HeadTile};
use super::workspace::{Workspace, own_column, own_row, sync_rows};
use super::{HeadSums, Tiles};
use crate::fragments::{Cores, Layout, Sums, own_crew, subgroup_size};
use crate::lanes::store;
use crate::launch::LANES;

#[derive(CubeType)]
pub(in super::super) struct FragmentSums {
    block: Sums,
}

fn cores_of(tiles: Tiles) -> Cores {
    tiles.cores.expect("only tiles for tensor cores get these sums")
}

fn layout(rows_are_outer: bool, stride: usize) -> Layout {
    Layout { rows_are_outer, vector: LANES, stride }
}

/// The first own row of this thread's crew.
#[cube]
fn top(#[comptime] tiles: Tiles) -> usize {
    let cores = comptime!(cores_of(tiles));
    own_crew(cores) * cores.fragment.m
}

#[cube]
impl HeadSums for FragmentSums {
    fn zeros(#[comptime] tiles: Tiles) -> Self {
        let cores = comptime!(cores_of(tiles));
        FragmentSums { block: Sums::zeros(cores.fragment.m, tiles.width, cores) }
    }

    fn score<S: Float>(
        work: &mut Workspace<S>,
        own: &HeadTile<S>,
        met: &HeadTile<S>,
        #[comptime] tiles: Tiles,
    ) {
        let cores = comptime!(cores_of(tiles));
        let heads = comptime!(layout(true, tiles.head_stride()));
        let scores = Sums::zeros(cores.fragment.m, tiles.met, cores);
        let own_rows = &own[top(tiles) * heads.stride..own.len()];
        scores.add_product(own_rows, &met[0..met.len()], heads, heads, tiles.width);

        let stride = comptime!(tiles.result_stride());
        let end = work.results.len();
        sync_rows(tiles);
        scores.store(&mut work.results[top(tiles) * stride..end], stride);
        sync_rows(tiles);
    }

    fn add_mixed<S: Float>(
        sums: &mut Self,
        work: &mut Workspace<S>,
        met: &HeadTile<S>,
        #[comptime] tiles: Tiles,
    ) {
        let weights = comptime!(layout(true, tiles.weight_stride()));
        let heads = comptime!(layout(false, tiles.head_stride()));
        let own_rows = &work.weights[top(tiles) * weights.stride..work.weights.len()];
        sync_rows(tiles);
        sums.block.add_product(own_rows, &met[0..met.len()], weights, heads, tiles.met);
    }

    /// The sums have to go through shared memory for it, which is spared while all factors are one.
    fn scale_rows<S: Float>(
        sums: &mut Self,
        work: &mut Workspace<S>,
        factor: f32,
        #[comptime] tiles: Tiles,
    ) {
        if own_column(0usize, tiles) == 0 {
            work.factors[own_row(tiles)] = factor;
        }
        sync_rows(tiles);
        // All threads that wait for each other must decide alike.
        let cores = comptime!(cores_of(tiles));
        let is_alone = comptime!(cores.is_crew_one_subgroup());
        let first = if is_alone { top(tiles) } else { 0usize.runtime() };
        let mut distance = 0.0f32;
        #[unroll]
        for row in 0..comptime!(if is_alone { cores.fragment.m } else { tiles.own }) {
            distance += (work.factors[first + row] - 1.0f32).abs();
        }
        if distance != 0.0f32 {
            let factors = &work.factors[top(tiles)..work.factors.len()];
            sums.block.scale_rows(factors, &mut work.window);
        }
    }

    fn store<S: Float, E: Float, N: Size>(
        sums: &Self,
        work: &mut Workspace<S>,
        buffer: &mut [Vector<E, N>],
        rows: &HeadRows,
        sizes: &Sizes,
        #[comptime] tiles: Tiles,
    ) {
        let cores = comptime!(cores_of(tiles));
        #[unroll]
        for at in 0..comptime!(sums.block.count) {
            if sums.block.any_has(at) {
                let vectors = sums.block.show(at, &mut work.window);
                for vector in range_stepped(UNIT_POS_PLANE as usize, vectors, subgroup_size(cores))
                {
                    let shown = sums.block.shown(at, vector);
                    let row = top(tiles) + shown.row;
                    let values = work.window[shown.index];
                    store(
                        buffer,
                        rows.row_start(row),
                        shown.column,
                        rows.columns(row, sizes),
                        values,
                    );
                }
            }
        }
    }
}
