use pulp::Simd;
use rayon::prelude::*;

use super::{BothWays, KeysAndValues, OfQueries, QueryBlock, SIDE, Sizes, Tile, block_scratch};
use crate::cpu::copy::copy_rows;
use crate::cpu::line::{Lines, for_lines, with_lines};
use crate::cpu::matmul::{Factors, Onto, Product, Triangle};
use crate::cpu::{Floats, lookahead, math, vectorised};

pub(in crate::layers::attention) fn forward(
    sizes: Sizes,
    factors: Factors,
    output: &mut [f32],
    log_sums: &mut [f32],
    qkv: &[f32],
    limits: &[f32],
) {
    let outputs = output.par_chunks_mut(sizes.output_start(1, 0));
    let log_sums = log_sums.par_chunks_mut(sizes.statistics_start(1, 0));
    let inputs = qkv.par_chunks(sizes.queries_start(1, 0));
    let sequences = (0..sizes.sequences, outputs, log_sums, inputs).into_par_iter();
    sequences.for_each(|(sequence, output, log_sums, qkv)| {
        let mut pass = ForwardPass {
            factors,
            head: KeysAndValues::scratch(sizes),
            queries: BothWays::scratch(sizes),
            scores: Floats::scratch(SIDE * SIDE),
            mixed: block_scratch(sizes),
        };
        for kv_head in 0..sizes.kv_heads {
            for block in QueryBlock::all(sizes, limits, sequence, kv_head) {
                block.gather_queries(qkv, &mut pass.queries);
                if block.leads_group() {
                    pass.head.gather(&block, qkv);
                }
                let next = block.next();
                let [queries, keys, values] = next.in_qkv(qkv);
                lookahead::expect(&[queries, keys, values, next.in_output(output)]);
                pass.attend(&block, output, log_sums);
            }
        }
    });
}

struct ForwardPass {
    factors: Factors,
    head: KeysAndValues,
    queries: BothWays,
    scores: Floats,
    /// `[queries, head_width]`: the weighted sum of the values so far.
    mixed: Floats,
}

impl ForwardPass {
    fn attend(&mut self, block: &QueryBlock, output: &mut [f32], log_sums: &mut [f32]) {
        let width = block.sizes.head_width;
        let mixed = &mut self.mixed[..block.queries.len() * width];
        // A finite start keeps a tile of hidden keys from giving NaN.
        let mut softmax = RunningSoftmax { largest: [f32::MIN; SIDE], sums: [0.0; SIDE] };
        for tile in block.tiles() {
            self.factors.multiply(Product {
                out: &mut self.scores,
                stride: SIDE,
                left: tile.rows_of(&self.head.keys, width),
                right: block.columns_of(&self.queries),
                onto: Onto::Zeros,
                triangle: tile.if_masked(Triangle::UpperResult),
            });
            with_lines!(|lines| {
                let shrinks = softmax.take_in(lines, &tile, &mut self.scores);
                if !tile.is_first {
                    shrink_rows(lines, mixed, width, &shrinks);
                }
            });
            self.factors.multiply(Product {
                out: mixed,
                stride: width,
                left: tile.matrix(&self.scores).transpose(),
                right: tile.rows_of(&self.head.values, width),
                onto: Onto::itself_if(!tile.is_first),
                triangle: tile.if_masked(Triangle::LowerLeft),
            });
        }
        let RunningSoftmax { largest, sums } = softmax;
        let out = &mut output[block.output_start()..];
        copy_rows(out, block.sizes.width(), mixed, width, block.shape(), |row| 1.0 / sums[row]);
        vectorised!({
            for ((out, largest), sum) in
                log_sums[block.statistics()].iter_mut().zip(largest).zip(sums)
            {
                *out = math::ln(sum).mul_add(std::f32::consts::LOG2_E, largest);
            }
        });
    }
}

/// For each query, the largest score so far, and the sum of the weights that follow from it.
struct RunningSoftmax {
    largest: OfQueries,
    sums: OfQueries,
}

impl RunningSoftmax {
    /// Turns a tile's scores into weights. It gives the factors that bring earlier weights to the same scale.
    #[inline(always)]
    fn take_in<S: Simd>(&mut self, lines: Lines<S>, tile: &Tile, scores: &mut [f32]) -> OfQueries {
        let mut shrinks = [1.0; SIDE];
        for at in tile.lines() {
            let (seen, unseen) = tile.split_seen(scores, at);
            tile.mask(lines, seen, at, lines.splat(f32::NEG_INFINITY));
            let before = lines.read(&self.largest[at]);
            let mut largest = before;
            for row in seen.iter() {
                largest = largest.max(lines.read(&row[at]));
            }
            let shrink = (before - largest).exp2();
            let mut sums = shrink * lines.read(&self.sums[at]);
            for row in seen {
                let weights = (lines.read(&row[at]) - largest).exp2();
                weights.write(&mut row[at]);
                sums = sums + weights;
            }
            unseen.iter_mut().for_each(|row| row[at].fill(0.0));
            largest.write(&mut self.largest[at]);
            sums.write(&mut self.sums[at]);
            shrink.write(&mut shrinks[at]);
        }
        shrinks
    }
}

#[inline(always)]
fn shrink_rows<S: Simd>(lines: Lines<S>, rows: &mut [f32], width: usize, factors: &OfQueries) {
    for (row, &factor) in rows.chunks_exact_mut(width).zip(factors) {
        for_lines!(at in width => {
            (lines.read(&row[at]) * lines.splat(factor)).write(&mut row[at]);
        });
    }
}
