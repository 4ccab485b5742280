use pulp::Simd;
use rayon::prelude::*;

use super::{BothWays, KeysAndValues, OfQueries, QueryBlock, SIDE, Sizes, Tile, block_scratch};
use crate::cpu::copy::copy_rows;
use crate::cpu::line::{Lines, with_lines};
use crate::cpu::matmul::{Factors, Onto, Product, Triangle};
use crate::cpu::{Floats, lookahead};

/// What the forward pass took and gave, and the gradient of its result.
#[derive(Clone, Copy)]
pub(in crate::layers::attention) struct Recorded<'a> {
    pub(in crate::layers::attention) qkv: &'a [f32],
    pub(in crate::layers::attention) output: &'a [f32],
    pub(in crate::layers::attention) upstream: &'a [f32],
    /// To the base of two, unlike a GPU's.
    pub(in crate::layers::attention) log_sums: &'a [f32],
}

pub(in crate::layers::attention) fn backward(
    sizes: Sizes,
    factors: Factors,
    gradient: &mut [f32],
    all: Recorded,
    limits: &[f32],
) {
    let gradients = gradient.par_chunks_mut(sizes.queries_start(1, 0));
    gradients.enumerate().for_each(|(sequence, gradient)| {
        let recorded = Recorded {
            qkv: &all.qkv[sizes.queries_start(sequence, 0)..],
            output: &all.output[sizes.output_start(sequence, 0)..],
            upstream: &all.upstream[sizes.output_start(sequence, 0)..],
            log_sums: &all.log_sums[sizes.statistics_start(sequence, 0)..],
        };
        let mut pass = BackwardPass::new(sizes, factors);
        for kv_head in 0..sizes.kv_heads {
            for block in QueryBlock::all(sizes, limits, sequence, kv_head) {
                pass.add(&block, recorded, gradient);
            }
            let mut put = |start: usize, head: &[f32], factor: f32| {
                let shape @ [_, width] = [sizes.length, sizes.head_width];
                copy_rows(&mut gradient[start..], sizes.columns(), head, width, shape, |_| factor);
            };
            // The keys' gradient was made of queries that were multiplied by log₂e.
            put(sizes.keys_start(0, kv_head), &pass.of_head.keys, std::f32::consts::LN_2);
            put(sizes.values_start(0, kv_head), &pass.of_head.values, 1.0);
        }
    });
}

struct BackwardPass {
    factors: Factors,
    head: KeysAndValues,
    of_head: KeysAndValues,
    queries: BothWays,
    upstream: BothWays,
    /// `[queries, head_width]`
    of_queries: Floats,
    weights: Floats,
    slopes: Floats,
}

/// What turns the scores of a block's queries into weights, and the slopes of those into the scores' own.
struct Softmax {
    log_sums: OfQueries,
    /// The weighted mean of the slopes of a query's weights: its output times that one's gradient.
    mean_slopes: OfQueries,
}

impl BackwardPass {
    fn new(sizes: Sizes, factors: Factors) -> Self {
        Self {
            factors,
            head: KeysAndValues::scratch(sizes),
            of_head: KeysAndValues::scratch(sizes),
            queries: BothWays::scratch(sizes),
            upstream: BothWays::scratch(sizes),
            of_queries: block_scratch(sizes),
            weights: Floats::scratch(SIDE * SIDE),
            slopes: Floats::scratch(SIDE * SIDE),
        }
    }

    /// Writes the gradients of a block's queries, and adds its share to those of the keys and values.
    fn add(&mut self, block: &QueryBlock, recorded: Recorded, gradient: &mut [f32]) {
        let sizes = block.sizes;
        let upstream = &recorded.upstream[block.output_start()..];
        block.gather_queries(recorded.qkv, &mut self.queries);
        block.gather(upstream, sizes.width(), 1.0, &mut self.upstream);
        if block.leads_group() {
            self.head.gather(block, recorded.qkv);
        }
        let softmax = Softmax::of(block, recorded);
        let next = block.next();
        let [queries, keys, values] = next.in_qkv(recorded.qkv);
        let [of_queries, of_keys, of_values] = next.in_qkv(gradient);
        lookahead::expect(&[
            queries,
            keys,
            values,
            next.in_output(recorded.upstream),
            next.in_output(recorded.output),
            of_queries,
            of_keys,
            of_values,
        ]);
        block.tiles().for_each(|tile| self.add_tile(block, &tile, &softmax));
        let shape @ [_, width] = block.shape();
        let out = &mut gradient[block.queries_start()..];
        copy_rows(out, sizes.columns(), &self.of_queries, width, shape, |_| sizes.scale);
    }

    fn add_tile(&mut self, block: &QueryBlock, tile: &Tile, softmax: &Softmax) {
        let width = block.sizes.head_width;
        let keys = tile.rows_of(&self.head.keys, width);
        let values = tile.rows_of(&self.head.values, width);
        let of_scores = |out, left, right| Product {
            out,
            stride: SIDE,
            left,
            right,
            onto: Onto::Zeros,
            triangle: tile.if_masked(Triangle::UpperResult),
        };
        self.factors.multiply(of_scores(&mut self.weights, keys, block.columns_of(&self.queries)));
        self.factors.multiply(of_scores(
            &mut self.slopes,
            values,
            block.columns_of(&self.upstream),
        ));
        with_lines!(|lines| { softmax.apply(lines, tile, &mut self.weights, &mut self.slopes) });

        let weights = tile.matrix(&self.weights);
        let slopes = tile.matrix(&self.slopes);
        let meets_keys_first = tile.is_on_diagonal && block.leads_group();
        let of_head = |out, left, right| Product {
            out,
            stride: width,
            left,
            right,
            onto: Onto::itself_if(!meets_keys_first),
            triangle: tile.if_masked(Triangle::UpperLeft),
        };
        let of_values = &mut self.of_head.values[tile.keys.start * width..];
        let of_keys = &mut self.of_head.keys[tile.keys.start * width..];
        self.factors.multiply(of_head(of_values, weights, block.rows_of(&self.upstream)));
        self.factors.multiply(of_head(of_keys, slopes, block.rows_of(&self.queries)));
        self.factors.multiply(Product {
            out: &mut self.of_queries,
            stride: width,
            left: slopes.transpose(),
            right: keys,
            onto: Onto::itself_if(!tile.is_first),
            triangle: tile.if_masked(Triangle::LowerLeft),
        });
    }
}

impl Softmax {
    fn of(block: &QueryBlock, recorded: Recorded) -> Self {
        let Sizes { head_width, .. } = block.sizes;
        let mut log_sums = [0.0; SIDE];
        log_sums[..block.queries.len()].copy_from_slice(&recorded.log_sums[block.statistics()]);
        let mut mean_slopes = [0.0; SIDE];
        with_lines!(|lines| {
            for (query, mean) in mean_slopes[..block.queries.len()].iter_mut().enumerate() {
                let start = block.output_start() + query * block.sizes.width();
                let output = &recorded.output[start..start + head_width];
                let upstream = &recorded.upstream[start..start + head_width];
                *mean = lines.dot(output, upstream);
            }
        });
        Self { log_sums, mean_slopes }
    }

    /// `weights` holds the scores at first.
    #[inline(always)]
    fn apply<S: Simd>(
        &self,
        lines: Lines<S>,
        tile: &Tile,
        weights: &mut [f32],
        slopes: &mut [f32],
    ) {
        for at in tile.lines() {
            let log_sums = lines.read(&self.log_sums[at]);
            let means = lines.read(&self.mean_slopes[at]);
            let (weights, unseen_weights) = tile.split_seen(weights, at);
            let (slopes, unseen_slopes) = tile.split_seen(slopes, at);
            tile.mask(lines, weights, at, lines.splat(f32::NEG_INFINITY));
            tile.mask(lines, slopes, at, lines.splat(0.0));
            for (weights, slopes) in weights.iter_mut().zip(slopes) {
                let weight = (lines.read(&weights[at]) - log_sums).exp2();
                weight.write(&mut weights[at]);
                (weight * (lines.read(&slopes[at]) - means)).write(&mut slopes[at]);
            }
            for (weights, slopes) in unseen_weights.iter_mut().zip(unseen_slopes) {
                weights[at].fill(0.0);
                slopes[at].fill(0.0);
            }
        }
    }
}
