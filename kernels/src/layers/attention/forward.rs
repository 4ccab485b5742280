use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::tiles::*;
use super::{Plan, QueryTile, Sizes, cpu, ptx};
use crate::cpu::matmul::Factors;
use crate::lanes::{LOWEST, fill_from, largest, vector_size};
use crate::launch::{Gpu, Kernel, Lanes};

pub(super) struct Forward {
    pub(super) sizes: Sizes,
    /// On the CPU.
    pub(super) factors: Factors,
    /// A GPU has one.
    pub(super) plan: Option<Plan>,
}

impl Kernel<2, 1> for Forward {
    fn cpu(&self, [output, log_sums]: [&mut [f32]; 2], [qkv]: [&[f32]; 1]) {
        cpu::forward(self.sizes, self.factors, output, log_sums, qkv);
    }

    fn gpu(&self, gpu: &Gpu, [output, log_sums]: [BufferArg; 2], [qkv]: [BufferArg; 1]) {
        let sizes = self.sizes;
        let tiles = match self.plan.expect("a GPU without a plan does not get here") {
            Plan::Portable(passes) => passes.forward,
            Plan::Hopper => return ptx::forward(gpu, sizes, [output, log_sums, qkv]),
        };
        let [dtype] = gpu.types();
        // SAFETY: the kernel stays within `sizes`, by which the buffers were sized, and the
        // statistics have room for whole tiles.
        unsafe {
            attention_kernel::launch_unchecked(
                &gpu.client,
                gpu.workgroups(sizes.sequences * sizes.heads * sizes.length.div_ceil(tiles.side)),
                CubeDim::new_1d(tiles.threads() as u32),
                vector_size([sizes.head_width]),
                output,
                log_sums,
                qkv,
                sizes.arg(),
                tiles,
                dtype,
            );
        }
    }
}

/// A workgroup takes one tile of a head's queries through all tiles of keys that they see. Its sums
/// are relative to each query's largest score so far, and shrink when a larger one comes.
#[cube(launch_unchecked)]
fn attention_kernel<E: Float, N: Size>(
    output: &mut [Vector<E, N>],
    log_sums: &mut [f32],
    qkv: &[Vector<E, N>],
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

    let mut queries = head_tile::<E>(tiles);
    let mut keys_or_values = head_tile::<E>(tiles);
    let mut weights = weight_tile::<E>(tiles);
    let mut results = result_tile(tiles);
    let mut shared = Shared::<[f32]>::new_slice(comptime!(tiles.threads()));
    load_tile(&mut queries, qkv, &query_rows, first_query, sizes, tiles);

    let mut sums = own_sums(tiles);
    let mut own_total = 0.0f32;
    let mut row_largest = LOWEST.runtime();
    for first_key in range_stepped(0usize, first_query + 1, tiles.side) {
        load_tile(&mut keys_or_values, qkv, &key_rows, first_key, sizes, tiles);
        score::<E>(&mut results, &queries, &keys_or_values, tiles);
        load_tile(&mut keys_or_values, qkv, &value_rows, first_key, sizes, tiles);

        let mut scores = Array::<Lanes>::new(comptime!(tiles.own_scores()));
        let mut own_largest = row_largest;
        #[unroll]
        for vector in 0..comptime!(tiles.own_scores()) {
            let scaled = own_result(&results, vector, tiles) * Lanes::new(sizes.scale);
            scores[vector] = fill_from(scaled, first_key + own_column(vector), query + 1, LOWEST);
            own_largest = own_largest.max(largest(scores[vector]));
        }
        let next_largest = largest(exchange(own_largest, &mut shared));
        let shrink = (row_largest - next_largest).exp();
        row_largest = next_largest;
        own_total *= shrink;
        #[unroll]
        for vector in 0..comptime!(tiles.own_scores()) {
            let values = (scores[vector] - Lanes::new(row_largest)).exp();
            own_total += values.vector_sum();
            set_own_weights::<E>(&mut weights, values, vector, tiles);
        }

        mix::<E>(&mut results, &weights, &keys_or_values, tiles);
        #[unroll]
        for vector in 0..comptime!(tiles.own_columns()) {
            sums[vector] = sums[vector] * Lanes::new(shrink) + own_result(&results, vector, tiles);
        }
    }

    let total = exchange(own_total, &mut shared).vector_sum();
    #[unroll]
    for vector in 0..comptime!(tiles.own_columns()) {
        sums[vector] *= Lanes::new(1.0f32 / total);
    }
    let output_rows = HeadRows { start: sizes.output_start(sequence, head), stride: sizes.width() };
    store_sums(output, &sums, &output_rows, query, sizes, tiles);
    if own_column(0usize) == 0 {
        log_sums[sizes.statistics_start(sequence, head) + query] = row_largest + total.ln();
    }
}
