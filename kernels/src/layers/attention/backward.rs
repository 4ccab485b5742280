//! The gradient of attention on a GPU.
//!
//! With `p` a weight and `d` the upstream gradient times the weight's value, the gradient of a score
//! is `scale · p · (d - delta)`, where `delta` is the query's upstream gradient times its result.
//! One kernel sums over keys for each query, and another over queries for each key, so no two
//! workgroups add to one place and the sums repeat to the bit.

use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::tiles::*;
use super::{Plan, QueryTile, Sizes, cpu, ptx};
use crate::cpu::matmul::Factors;
use crate::lanes::{fill_from, load, vector_size};
use crate::launch::{Gpu, Kernel, LANES, Lanes, again};

pub(super) struct Backward {
    pub(super) sizes: Sizes,
    /// On the CPU.
    pub(super) factors: Factors,
    /// A GPU has one.
    pub(super) plan: Option<Plan>,
}

impl Kernel<2, 4> for Backward {
    fn cpu(&self, [gradient, _]: [&mut [f32]; 2], [qkv, output, upstream, log_sums]: [&[f32]; 4]) {
        let recorded = cpu::Recorded { qkv, output, upstream, log_sums };
        cpu::backward(self.sizes, self.factors, gradient, recorded);
    }

    fn gpu(
        &self,
        gpu: &Gpu,
        [gradient, deltas]: [BufferArg; 2],
        [qkv, output, upstream, log_sums]: [BufferArg; 4],
    ) {
        let sizes = self.sizes;
        let tiles = match self.plan.expect("a GPU without a plan does not get here") {
            Plan::Portable(passes) => passes.backward,
            Plan::Hopper => {
                return ptx::backward(
                    gpu,
                    sizes,
                    [gradient, deltas, qkv, output, upstream, log_sums],
                );
            }
        };
        let tiles_per_head = sizes.sequences * sizes.length.div_ceil(tiles.side);
        let dim = CubeDim::new_1d(tiles.threads() as u32);
        let size = vector_size([sizes.head_width]);
        let [dtype] = gpu.types();
        // SAFETY: the kernels stay within `sizes`, by which the buffers were sized, and the
        // statistics have room for whole tiles.
        unsafe {
            query_gradient_kernel::launch_unchecked(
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
                dtype,
            );
            key_gradient_kernel::launch_unchecked(
                &gpu.client,
                gpu.workgroups(sizes.kv_heads * tiles_per_head),
                dim,
                size,
                gradient,
                qkv,
                upstream,
                log_sums,
                deltas,
                sizes.arg(),
                tiles,
                dtype,
            );
        }
    }
}

/// A workgroup takes one tile of a head's queries. It also leaves their deltas for the next kernel.
#[cube(launch_unchecked)]
fn query_gradient_kernel<E: Float, N: Size>(
    gradient: &mut [Vector<E, N>],
    deltas: &mut [f32],
    qkv: &[Vector<E, N>],
    output: &[Vector<E, N>],
    upstream: &[Vector<E, N>],
    log_sums: &[f32],
    sizes: &Sizes,
    #[comptime] tiles: Tiles,
    #[define(E)] _dtype: ElemType,
) {
    let tile = QueryTile::of_workgroup(sizes, tiles.side);
    let sequence = tile.sequence;
    let head = tile.head;
    let first_query = tile.first_query;
    let query = first_query + own_row();
    let stride = sizes.columns();
    let query_rows = HeadRows { start: sizes.queries_start(sequence, head), stride };
    let key_rows = HeadRows { start: sizes.keys_start(sequence, head / sizes.group()), stride };
    let value_rows = HeadRows { start: sizes.values_start(sequence, head / sizes.group()), stride };
    let output_rows = HeadRows { start: sizes.output_start(sequence, head), stride: sizes.width() };

    let mut queries = head_tile::<E>(tiles);
    let mut upstreams = head_tile::<E>(tiles);
    let mut keys_or_values = head_tile::<E>(tiles);
    let mut weights = weight_tile::<E>(tiles);
    let mut results = result_tile(tiles);
    let mut shared = Shared::<[f32]>::new_slice(comptime!(tiles.threads()));
    load_tile(&mut queries, qkv, &query_rows, first_query, sizes, tiles);
    load_tile(&mut upstreams, upstream, &output_rows, first_query, sizes, tiles);

    let start = output_rows.start + query * output_rows.stride;
    let columns = select(query < sizes.length, sizes.head_width, 0usize);
    let mut own_delta = Lanes::new(0.0f32);
    #[unroll]
    for vector in 0..comptime!(tiles.own_columns()) {
        let column = own_column(vector);
        own_delta += load(upstream, start, column, columns) * load(output, start, column, columns);
    }
    let delta = exchange(own_delta.vector_sum(), &mut shared).vector_sum();
    let statistic = sizes.statistics_start(sequence, head) + query;
    if own_column(0usize) == 0 {
        deltas[statistic] = delta;
    }
    let log_sum = Lanes::new(log_sums[statistic]);
    let scale = Lanes::new(sizes.scale);

    let mut sums = own_sums(tiles);
    for first_key in range_stepped(0usize, first_query + 1, tiles.side) {
        load_tile(&mut keys_or_values, qkv, &value_rows, first_key, sizes, tiles);
        score::<E>(&mut results, &upstreams, &keys_or_values, tiles);
        let mut slopes = Array::<Lanes>::new(comptime!(tiles.own_scores()));
        #[unroll]
        for vector in 0..comptime!(tiles.own_scores()) {
            slopes[vector] = (own_result(&results, vector, tiles) - Lanes::new(delta)) * scale;
        }

        load_tile(&mut keys_or_values, qkv, &key_rows, first_key, sizes, tiles);
        score::<E>(&mut results, &queries, &keys_or_values, tiles);
        #[unroll]
        for vector in 0..comptime!(tiles.own_scores()) {
            let weight = (own_result(&results, vector, tiles) * scale - log_sum).exp();
            let key = first_key + own_column(vector);
            let slope = fill_from(weight * slopes[vector], key, query + 1, 0.0f32);
            set_own_weights::<E>(&mut weights, slope, vector, tiles);
        }

        mix::<E>(&mut results, &weights, &keys_or_values, tiles);
        add_results(&mut sums, &results, tiles);
    }
    store_sums(gradient, &sums, &query_rows, query, sizes, tiles);
}

/// The values of four queries from `first` on, with zeros for those that do not see `key`.
#[cube]
fn if_seeing(values: Lanes, first: usize, key: usize, length: usize) -> Lanes {
    let mut seeing = values;
    #[unroll]
    for lane in 0..LANES {
        let sees = first + lane >= key && first + lane < length;
        seeing.insert(lane, select(sees, values.extract(lane), 0.0f32));
    }
    seeing
}

/// A workgroup takes one tile of keys and values through the queries of all heads that share them.
/// Its tiles of scores have a row for each key.
#[cube(launch_unchecked)]
fn key_gradient_kernel<E: Float, N: Size>(
    gradient: &mut [Vector<E, N>],
    qkv: &[Vector<E, N>],
    upstream: &[Vector<E, N>],
    log_sums: &[Lanes],
    deltas: &[Lanes],
    sizes: &Sizes,
    #[comptime] tiles: Tiles,
    #[define(E)] _dtype: ElemType,
) {
    let first_key = CUBE_POS / sizes.kv_heads / sizes.sequences * tiles.side;
    if first_key >= sizes.length {
        terminate!();
    }
    let key = first_key + own_row();
    let sequence = CUBE_POS / sizes.kv_heads % sizes.sequences;
    let kv_head = CUBE_POS % sizes.kv_heads;
    let stride = sizes.columns();
    let key_rows = HeadRows { start: sizes.keys_start(sequence, kv_head), stride };
    let value_rows = HeadRows { start: sizes.values_start(sequence, kv_head), stride };
    let scale = Lanes::new(sizes.scale);

    let mut keys = head_tile::<E>(tiles);
    let mut values = head_tile::<E>(tiles);
    let mut queries = head_tile::<E>(tiles);
    let mut upstreams = head_tile::<E>(tiles);
    let mut weights = weight_tile::<E>(tiles);
    let mut results = result_tile(tiles);
    load_tile(&mut keys, qkv, &key_rows, first_key, sizes, tiles);
    load_tile(&mut values, qkv, &value_rows, first_key, sizes, tiles);

    let mut key_sums = own_sums(tiles);
    let mut value_sums = own_sums(tiles);
    for head in kv_head * sizes.group()..(kv_head + 1) * sizes.group() {
        let query_rows = HeadRows { start: sizes.queries_start(sequence, head), stride };
        let output_rows =
            HeadRows { start: sizes.output_start(sequence, head), stride: sizes.width() };
        let statistics = sizes.statistics_start(sequence, head);
        for first_query in range_stepped(first_key, sizes.length, tiles.side) {
            load_tile(&mut queries, qkv, &query_rows, first_query, sizes, tiles);
            load_tile(&mut upstreams, upstream, &output_rows, first_query, sizes, tiles);
            score::<E>(&mut results, &keys, &queries, tiles);
            let mut own_weights = Array::<Lanes>::new(comptime!(tiles.own_scores()));
            #[unroll]
            for vector in 0..comptime!(tiles.own_scores()) {
                let query = first_query + own_column(vector);
                let log_sum = log_sums[(statistics + query) / LANES];
                let weight = (own_result(&results, vector, tiles) * scale - log_sum).exp();
                own_weights[vector] = if_seeing(weight, query, key, sizes.length);
                set_own_weights::<E>(&mut weights, own_weights[vector], vector, tiles);
            }
            mix::<E>(&mut results, &weights, &upstreams, tiles);
            add_results(&mut value_sums, &results, tiles);

            score::<E>(&mut results, &values, &upstreams, tiles);
            #[unroll]
            for vector in 0..comptime!(tiles.own_scores()) {
                let delta = deltas[(statistics + first_query + own_column(vector)) / LANES];
                let slope =
                    own_weights[vector] * (own_result(&results, vector, tiles) - delta) * scale;
                set_own_weights::<E>(&mut weights, slope, vector, tiles);
            }
            mix::<E>(&mut results, &weights, &queries, tiles);
            add_results(&mut key_sums, &results, tiles);
        }
    }
    store_sums(gradient, &key_sums, &key_rows, key, sizes, tiles);
    store_sums(gradient, &value_sums, &value_rows, key, sizes, tiles);
}
