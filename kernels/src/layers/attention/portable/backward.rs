//! The gradient of attention on any GPU.
//!
//! With `p` a weight and `d` the upstream gradient times the weight's value, the gradient of a score
//! is `scale · p · (d - delta)`, where `delta` is the query's upstream gradient times its result.
//! One kernel sums over keys for each query, and another over queries for each key, so no two
//! workgroups add to one place and the sums repeat to the bit.

use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::super::{KeyTile, QueryTile, Sizes};
use super::loading::{HeadRows, Met, output_rows, own_tile, query_rows};
use super::workspace::{Workspace, own_column, own_row};
use super::{HeadSums, Tiles};
use crate::lanes::{fill_outside, load, vector_size};
use crate::launch::{Gpu, LANES, Lanes, again};

/// The gradients that one launch of the kernel for keys and values gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Wanted {
    keys: bool,
    values: bool,
}

const TOGETHER: &[Wanted] = &[Wanted { keys: true, values: true }];
const APART: &[Wanted] =
    &[Wanted { keys: true, values: false }, Wanted { keys: false, values: true }];

pub(in super::super) fn backward<T: HeadSums>(
    gpu: &Gpu,
    sizes: Sizes,
    tiles: Tiles,
    [gradient, deltas, qkv, output, upstream, log_sums]: [BufferArg; 6],
) {
    let tiles_per_head = sizes.sequences * sizes.length.div_ceil(tiles.own);
    let dim = CubeDim::new_1d(tiles.threads() as u32);
    let size = vector_size([sizes.head_width]);
    let [dtype] = gpu.types();
    // SAFETY: the kernels stay within `sizes`, by which the buffers were sized, and the
    // statistics have room for whole tiles.
    unsafe {
        query_gradient_kernel::launch_unchecked::<T>(
            &gpu.client,
            gpu.workgroups(sizes.heads * tiles_per_head),
            dim,
            size,
            again(&gradient),
            again(&deltas),
            again(&qkv),
            output,
            again(&upstream),
            again(&log_sums),
            sizes.arg(),
            tiles,
            [dtype, tiles.factors],
        );
        for &wanted in if tiles.holds_two_sums() { TOGETHER } else { APART } {
            key_gradient_kernel::launch_unchecked::<T>(
                &gpu.client,
                gpu.workgroups(sizes.kv_heads * tiles_per_head),
                dim,
                size,
                again(&gradient),
                again(&qkv),
                again(&upstream),
                again(&log_sums),
                again(&deltas),
                again(&log_sums),
                sizes.arg(),
                tiles,
                wanted,
                [dtype, tiles.factors],
            );
        }
    }
}

/// A workgroup takes one tile of a head's queries. It also leaves their deltas for the next kernel.
#[cube(launch_unchecked)]
fn query_gradient_kernel<T: HeadSums, E: Float, S: Float, N: Size>(
    gradient: &mut [Vector<E, N>],
    deltas: &mut [f32],
    qkv: &[Vector<E, N>],
    output: &[Vector<E, N>],
    upstream: &[Vector<E, N>],
    log_sums: &[f32],
    sizes: &Sizes,
    #[comptime] tiles: Tiles,
    #[define(E, S)] _types: [ElemType; 2],
) {
    let tile = QueryTile::of_workgroup(sizes, tiles.own);
    let query = tile.first_query + own_row(tiles);
    let query_rows = query_rows(&tile, sizes);
    let output_rows = output_rows(&tile, sizes);
    let queries = own_tile::<S, E, N>(qkv, &query_rows, sizes, tiles);
    let upstreams = own_tile::<S, E, N>(upstream, &output_rows, sizes, tiles);
    let mut met = Met::<S, E>::new(tiles);
    let mut work = Workspace::<S>::new(tiles);

    let start = output_rows.row_start(own_row(tiles));
    let columns = output_rows.columns(own_row(tiles), sizes);
    let mut own_delta = Lanes::new(0.0f32);
    #[unroll]
    for vector in 0..comptime!(tiles.own_columns()) {
        let column = own_column(vector, tiles);
        own_delta += load(upstream, start, column, columns) * load(output, start, column, columns);
    }
    let delta = work.row_sum(own_delta.vector_sum());
    let statistic = sizes.statistics_start(tile.sequence, tile.head) + query;
    if own_column(0usize, tiles) == 0 {
        deltas[statistic] = delta;
    }
    let log_sum = Lanes::new(log_sums[statistic]);
    let scale = Lanes::new(sizes.scale);

    let mut sums = T::zeros(tiles);
    let own_start = sizes.first_key(log_sums, tile.sequence, query);
    let start_key = sizes.first_key(log_sums, tile.sequence, tile.first_query);
    let end_key = sizes.length.min(tile.first_query + tiles.own);
    met.fetch_keys_and_values::<N>(qkv, &tile, start_key, sizes);
    for first_key in range_stepped(start_key, end_key, tiles.met) {
        met.advance_to_keys::<N>(qkv, &tile, first_key, end_key, sizes);
        T::score::<S>(&mut work, &upstreams, &met.second, tiles);
        let mut slopes = Array::<Lanes>::new(comptime!(tiles.own_scores()));
        #[unroll]
        for vector in 0..comptime!(tiles.own_scores()) {
            slopes[vector] = (work.own_result(vector) - Lanes::new(delta)) * scale;
        }

        T::score::<S>(&mut work, &queries, &met.first, tiles);
        #[unroll]
        for vector in 0..comptime!(tiles.own_scores()) {
            let weight = (work.own_result(vector) * scale - log_sum).exp();
            let key = first_key + own_column(vector, tiles);
            let slope = fill_outside(weight * slopes[vector], key, own_start, query + 1, 0.0f32);
            work.set_own_weights(vector, slope);
        }
        T::add_mixed::<S>(&mut sums, &mut work, &met.first, tiles);
    }
    T::store::<S, E, N>(&sums, &mut work, gradient, &query_rows, sizes, tiles);
}

/// A workgroup takes one tile of keys and values through the queries of all heads that share them.
/// Its tiles of scores have a row for each key. `limits` is the buffer of `log_sums` again, as single values.
#[cube(launch_unchecked)]
fn key_gradient_kernel<T: HeadSums, E: Float, S: Float, N: Size>(
    gradient: &mut [Vector<E, N>],
    qkv: &[Vector<E, N>],
    upstream: &[Vector<E, N>],
    log_sums: &[Lanes],
    deltas: &[Lanes],
    limits: &[f32],
    sizes: &Sizes,
    #[comptime] tiles: Tiles,
    #[comptime] wanted: Wanted,
    #[define(E, S)] _types: [ElemType; 2],
) {
    let tile = KeyTile::of_workgroup(sizes, limits, tiles.own, tiles.met);
    let key = tile.first_key + own_row(tiles);
    let own_end = sizes.query_end(limits, tile.sequence, key);
    let head = sizes.heads + tile.kv_head;
    let key_rows = HeadRows::of_qkv(sizes, tile.sequence, head, tile.first_key);
    let value_rows = HeadRows::of_qkv(sizes, tile.sequence, head + sizes.kv_heads, tile.first_key);
    let keys = own_tile::<S, E, N>(qkv, &key_rows, sizes, tiles);
    let values = own_tile::<S, E, N>(qkv, &value_rows, sizes, tiles);
    let mut met = Met::<S, E>::new(tiles);
    let mut work = Workspace::<S>::new(tiles);
    let scale = Lanes::new(sizes.scale);

    let mut key_sums = T::zeros(tiles);
    let mut value_sums = T::zeros(tiles);
    let is_ahead = comptime!(tiles.loads_queries_ahead());
    if is_ahead {
        met.fetch_queries::<N>(qkv, upstream, &tile.queries(0usize, sizes, tiles.met), sizes);
    }
    for turn in 0..tile.turns {
        let queries = tile.queries(turn, sizes, tiles.met);
        if is_ahead {
            met.advance();
        } else {
            met.load_queries::<N>(qkv, upstream, &queries, sizes);
        }
        if is_ahead && turn + 1 < tile.turns {
            met.fetch_queries::<N>(qkv, upstream, &tile.queries(turn + 1, sizes, tiles.met), sizes);
        }
        let statistics = sizes.statistics_start(queries.sequence, queries.head);

        T::score::<S>(&mut work, &keys, &met.first, tiles);
        let mut weights = Array::<Lanes>::new(comptime!(tiles.own_scores()));
        #[unroll]
        for vector in 0..comptime!(tiles.own_scores()) {
            let query = queries.first_query + own_column(vector, tiles);
            let log_sum = log_sums[(statistics + query) / LANES];
            let weight = (work.own_result(vector) * scale - log_sum).exp();
            weights[vector] = fill_outside(weight, query, key, own_end, 0.0f32);
            work.set_own_weights(vector, weights[vector]);
        }
        if comptime!(wanted.values) {
            T::add_mixed::<S>(&mut value_sums, &mut work, &met.second, tiles);
        }
        if comptime!(wanted.keys) {
            T::score::<S>(&mut work, &values, &met.second, tiles);
            #[unroll]
            for vector in 0..comptime!(tiles.own_scores()) {
                let query = queries.first_query + own_column(vector, tiles);
                let delta = deltas[(statistics + query) / LANES];
                let slope = weights[vector] * (work.own_result(vector) - delta) * scale;
                work.set_own_weights(vector, slope);
            }
            T::add_mixed::<S>(&mut key_sums, &mut work, &met.first, tiles);
        }
    }
    if comptime!(wanted.keys) {
        T::store::<S, E, N>(&key_sums, &mut work, gradient, &key_rows, sizes, tiles);
    }
    if comptime!(wanted.values) {
        T::store::<S, E, N>(&value_sums, &mut work, gradient, &value_rows, sizes, tiles);
    }
}
