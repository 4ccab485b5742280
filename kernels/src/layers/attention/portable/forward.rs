use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::super::{BEFORE_ANY_KEY, QueryTile, Sizes};
use super::loading::{Met, output_rows, own_tile, query_rows};
use super::workspace::{Workspace, own_column, own_row};
use super::{HeadSums, Tiles};
use crate::lanes::{LOWEST, fill_outside, largest, vector_size};
use crate::launch::{Gpu, Lanes};

/// By how much a score may exceed its row's reference. The weight, e^5, still fits any type.
const SLACK: f32 = 5.0;

pub(in super::super) fn forward<T: HeadSums>(
    gpu: &Gpu,
    sizes: Sizes,
    tiles: Tiles,
    [output, log_sums, qkv]: [BufferArg; 3],
) {
    let [dtype] = gpu.types();
    // SAFETY: the kernel stays within `sizes`, by which the buffers were sized, and the
    // statistics have room for whole tiles.
    unsafe {
        attention_kernel::launch_unchecked::<T>(
            &gpu.client,
            gpu.workgroups(sizes.sequences * sizes.heads * sizes.length.div_ceil(tiles.own)),
            CubeDim::new_1d(tiles.threads() as u32),
            vector_size([sizes.head_width]),
            output,
            log_sums,
            qkv,
            sizes.arg(),
            tiles,
            [dtype, tiles.factors],
        );
    }
}

/// A workgroup takes one tile of a head's queries through all tiles of keys that they see. A query's
/// sums are relative to one of its large scores, and shrink only when a far larger one comes.
#[cube(launch_unchecked)]
fn attention_kernel<T: HeadSums, E: Float, S: Float, N: Size>(
    output: &mut [Vector<E, N>],
    log_sums: &mut [f32],
    qkv: &[Vector<E, N>],
    sizes: &Sizes,
    #[comptime] tiles: Tiles,
    #[define(E, S)] _types: [ElemType; 2],
) {
    let tile = QueryTile::of_workgroup(sizes, tiles.own);
    let query = tile.first_query + own_row(tiles);
    let queries = own_tile::<S, E, N>(qkv, &query_rows(&tile, sizes), sizes, tiles);
    let mut met = Met::<S, E>::new(tiles);
    let mut work = Workspace::<S>::new(tiles);

    let mut sums = T::zeros(tiles);
    let mut own_total = 0.0f32;
    let mut reference = BEFORE_ANY_KEY.runtime();
    let own_start = sizes.first_key(&*log_sums, tile.sequence, query);
    let start_key = sizes.first_key(&*log_sums, tile.sequence, tile.first_query);
    let end_key = sizes.length.min(tile.first_query + tiles.own);
    met.fetch_keys_and_values::<N>(qkv, &tile, start_key, sizes);
    for first_key in range_stepped(start_key, end_key, tiles.met) {
        met.advance_to_keys::<N>(qkv, &tile, first_key, end_key, sizes);
        T::score::<S>(&mut work, &queries, &met.first, tiles);

        let mut scores = Array::<Lanes>::new(comptime!(tiles.own_scores()));
        let mut own_largest = LOWEST.runtime();
        #[unroll]
        for vector in 0..comptime!(tiles.own_scores()) {
            let scaled = work.own_result(vector) * Lanes::new(sizes.scale);
            let key = first_key + own_column(vector, tiles);
            scores[vector] = fill_outside(scaled, key, own_start, query + 1, LOWEST);
            own_largest = own_largest.max(largest(scores[vector]));
        }
        let row_largest = work.row_max(own_largest);
        let next_reference = select(row_largest > reference + SLACK, row_largest, reference);
        let shrink = select(first_key == start_key, 1.0f32, (reference - next_reference).exp());
        reference = next_reference;
        own_total *= shrink;
        #[unroll]
        for vector in 0..comptime!(tiles.own_scores()) {
            let weights = (scores[vector] - Lanes::new(reference)).exp();
            own_total += weights.vector_sum();
            work.set_own_weights(vector, weights);
        }
        T::scale_rows::<S>(&mut sums, &mut work, shrink, tiles);
        T::add_mixed::<S>(&mut sums, &mut work, &met.second, tiles);
    }

    let total = work.row_sum(own_total);
    T::scale_rows::<S>(&mut sums, &mut work, 1.0f32 / total, tiles);
    T::store::<S, E, N>(&sums, &mut work, output, &output_rows(&tile, sizes), sizes, tiles);
    if own_column(0usize, tiles) == 0 {
        log_sums[sizes.statistics_start(tile.sequence, tile.head) + query] = reference + total.ln();
    }
}
