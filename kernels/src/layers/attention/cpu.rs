//! Attention on the CPU: a block of queries at a time, against all the keys that they see.

use std::ops::Range;

use rayon::prelude::*;

use super::{LARGEST_SIDE, Sizes};
use crate::cpu::matmul::{Matrix, matmul};
use crate::cpu::{Floats, math, vectorised};

/// Some queries of one head, in buffers that hold one sequence.
struct QueryBlock {
    sizes: Sizes,
    head: usize,
    queries: Range<usize>,
}

impl QueryBlock {
    fn all(sizes: Sizes) -> impl Iterator<Item = Self> {
        (0..sizes.heads).flat_map(move |head| {
            let starts = (0..sizes.length).step_by(LARGEST_SIDE);
            starts.map(move |at| Self {
                sizes,
                head,
                queries: at..sizes.length.min(at + LARGEST_SIDE),
            })
        })
    }

    /// The number of keys that its last query sees.
    fn seen(&self) -> usize {
        self.queries.end
    }

    fn queries_start(&self) -> usize {
        self.sizes.queries_start(0, self.head) + self.queries.start * self.sizes.columns()
    }

    fn keys_start(&self) -> usize {
        self.sizes.keys_start(0, self.head / self.sizes.group())
    }

    fn values_start(&self) -> usize {
        self.sizes.values_start(0, self.head / self.sizes.group())
    }

    fn output_start(&self) -> usize {
        self.sizes.output_start(0, self.head) + self.queries.start * self.sizes.width()
    }

    fn statistics_start(&self) -> usize {
        self.sizes.statistics_start(0, self.head) + self.queries.start
    }

    fn queries<'a>(&self, qkv: &'a [f32]) -> Matrix<'a> {
        self.head_rows(&qkv[self.queries_start()..], self.queries.len(), self.sizes.columns())
    }

    fn keys<'a>(&self, qkv: &'a [f32]) -> Matrix<'a> {
        self.head_rows(&qkv[self.keys_start()..], self.seen(), self.sizes.columns())
    }

    fn values<'a>(&self, qkv: &'a [f32]) -> Matrix<'a> {
        self.head_rows(&qkv[self.values_start()..], self.seen(), self.sizes.columns())
    }

    fn head_rows<'a>(&self, data: &'a [f32], rows: usize, stride: usize) -> Matrix<'a> {
        Matrix::strided(data, rows, self.sizes.head_width, stride)
    }

    /// `[queries, seen]`
    fn square<'a>(&self, data: &'a [f32]) -> Matrix<'a> {
        Matrix::new(data, self.queries.len(), self.seen())
    }

    /// The scaled scores, with minus infinity for keys that lie ahead of a query.
    fn scores<'a>(&self, qkv: &[f32], scratch: &'a mut [f32]) -> &'a mut [f32] {
        let scores = &mut scratch[..self.queries.len() * self.seen()];
        matmul(scores, self.seen(), self.queries(qkv), self.keys(qkv).transpose(), false);
        let scale = self.sizes.scale;
        vectorised!({
            for (query, row) in self.queries.clone().zip(scores.chunks_exact_mut(self.seen())) {
                // Going on past the diagonal vectorises better than stopping there.
                for (key, score) in row.iter_mut().enumerate() {
                    *score =
                        if key as u32 > query as u32 { f32::NEG_INFINITY } else { *score * scale };
                }
            }
        });
        scores
    }
}

fn scores_scratch(sizes: Sizes) -> Floats {
    Floats::scratch(LARGEST_SIDE.min(sizes.length) * sizes.length)
}

pub(super) fn forward(sizes: Sizes, output: &mut [f32], log_sums: &mut [f32], qkv: &[f32]) {
    let outputs = output.par_chunks_mut(sizes.output_start(1, 0));
    let log_sums = log_sums.par_chunks_mut(sizes.statistics_start(1, 0));
    let inputs = qkv.par_chunks(sizes.queries_start(1, 0));
    (outputs, log_sums, inputs).into_par_iter().for_each(|(output, log_sums, qkv)| {
        let mut scratch = scores_scratch(sizes);
        for block in QueryBlock::all(sizes) {
            let weights = block.scores(qkv, &mut scratch);
            let log_sums = &mut log_sums[block.statistics_start()..];
            vectorised!({ softmax(weights, block.seen(), log_sums) });
            let out = &mut output[block.output_start()..];
            matmul(out, sizes.width(), block.square(weights), block.values(qkv), false);
        }
    });
}

#[inline(always)]
fn softmax(scores: &mut [f32], columns: usize, log_sums: &mut [f32]) {
    for (row, log_sum) in scores.chunks_exact_mut(columns).zip(&mut *log_sums) {
        let largest = math::max(row);
        row.iter_mut().for_each(|score| *score -= largest);
        *log_sum = largest;
    }
    for score in scores.iter_mut() {
        *score = math::exp(*score);
    }
    for (row, log_sum) in scores.chunks_exact_mut(columns).zip(log_sums) {
        let sum = math::sum(row);
        let share = 1.0 / sum;
        row.iter_mut().for_each(|weight| *weight *= share);
        *log_sum += math::ln(sum);
    }
}

pub(super) fn backward(
    sizes: Sizes,
    gradient: &mut [f32],
    qkv: &[f32],
    upstream: &[f32],
    log_sums: &[f32],
) {
    let gradients = gradient.par_chunks_mut(sizes.queries_start(1, 0));
    let inputs = qkv.par_chunks(sizes.queries_start(1, 0));
    let upstreams = upstream.par_chunks(sizes.output_start(1, 0));
    let log_sums = log_sums.par_chunks(sizes.statistics_start(1, 0));
    let sequences = (gradients, inputs, upstreams, log_sums).into_par_iter();
    sequences.for_each(|(gradient, qkv, upstream, log_sums)| {
        gradient.fill(0.0);
        let mut scratch = scores_scratch(sizes);
        let mut slopes = scores_scratch(sizes);
        for block in QueryBlock::all(sizes) {
            let seen = block.seen();
            let weights = block.scores(qkv, &mut scratch);
            let upstream = &upstream[block.output_start()..];
            let upstream = block.head_rows(upstream, block.queries.len(), sizes.width());
            matmul(&mut slopes, seen, upstream, block.values(qkv).transpose(), false);
            vectorised!({
                let rows = weights.chunks_exact_mut(seen).zip(slopes.chunks_exact_mut(seen));
                for ((weights, slopes), log_sum) in rows.zip(&log_sums[block.statistics_start()..])
                {
                    weights.iter_mut().for_each(|score| *score = math::exp(*score - log_sum));
                    let mean = math::dot(slopes, weights);
                    for (slope, weight) in slopes.iter_mut().zip(&*weights) {
                        *slope = sizes.scale * weight * (*slope - mean);
                    }
                }
            });
            let slopes = block.square(&slopes);
            let mut add = |start: usize, left, right| {
                matmul(&mut gradient[start..], sizes.columns(), left, right, true);
            };
            add(block.queries_start(), slopes, block.keys(qkv));
            add(block.keys_start(), slopes.transpose(), block.queries(qkv));
            add(block.values_start(), block.square(weights).transpose(), upstream);
        }
    });
}
