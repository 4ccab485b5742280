use burn::tensor::{Int, Tensor, activation};
use rayon::prelude::*;

use super::fused::{self, Layer, Operands};
use crate::cpu::matmul::{Matrix, matmul};
use crate::cpu::{Floats, math, vectorised};

/// Scaled dot-product attention in which each position sees itself and those before it.
///
/// # Shapes
/// - `qkv`: `[sequences, length, 3 * width]`: queries, keys and values, each with its heads side by side
/// - result: `[sequences, length, width]`
pub fn causal_attention(qkv: Tensor<3>, heads: usize) -> Tensor<3> {
    let [sequences, length, columns] = qkv.dims();
    assert!(
        columns > 0 && columns.is_multiple_of(3 * heads),
        "attention: {columns} columns do not hold queries, keys and values of {heads} heads",
    );
    let (width, head_width) = (columns / 3, columns / 3 / heads);
    let scale = 1.0 / (head_width as f32).sqrt();

    if fused::is_fusable(&qkv) {
        let weights = Floats::scratch(sequences * heads * length * length);
        let layer = Attention { sizes: Sizes { length, width, head_width, scale }, weights };
        return fused::apply(layer, Some(qkv), Vec::new(), [sequences, length, width]);
    }
    let positions = Tensor::<1, Int>::arange(0..length as i64, &qkv.device());
    let is_future =
        positions.clone().reshape([1, 1, 1, length]).greater(positions.reshape([1, 1, length, 1]));
    let [queries, keys, values] = [0, 1, 2].map(|part| {
        let part = qkv.clone().narrow(2, part * width, width);
        part.reshape([sequences, length, heads, head_width]).swap_dims(1, 2)
    });
    let scores = queries.matmul(keys.transpose()) * scale;
    let is_future = is_future.expand(scores.dims());
    // Finite, because shader compilers may assume that every float is.
    let weights = activation::softmax(scores.mask_fill(is_future, -3e4), 3);
    weights.matmul(values).swap_dims(1, 2).reshape([sequences, length, width])
}

#[derive(Clone, Copy)]
struct Sizes {
    length: usize,
    width: usize,
    head_width: usize,
    scale: f32,
}

impl Sizes {
    /// The columns at which a head's queries, keys and values start.
    fn starts(self, head: usize) -> [usize; 3] {
        [0, 1, 2].map(|part| part * self.width + head * self.head_width)
    }

    fn head(self, qkv: &[f32], head: usize) -> [Matrix<'_>; 3] {
        let stride = 3 * self.width;
        self.starts(head)
            .map(|start| Matrix::strided(&qkv[start..], self.length, self.head_width, stride))
    }
}

struct Attention {
    sizes: Sizes,
    /// `[sequences, heads, length, length]`, after the softmax.
    weights: Floats,
}

impl Layer for Attention {
    const KEEPS_INPUT: bool = true;

    fn forward(&mut self, operands: &Operands) -> Floats {
        let sizes @ Sizes { length, width, head_width, scale } = self.sizes;
        let mut output = Floats::scratch(operands.input().len() / 3);
        let weights = self.weights.par_chunks_mut(width / head_width * length * length);
        let inputs = operands.input().par_chunks(3 * length * width);
        output.par_chunks_mut(length * width).zip(weights).zip(inputs).for_each(
            |((out, weights), qkv)| {
                for (head, weights) in weights.chunks_exact_mut(length * length).enumerate() {
                    let [queries, keys, values] = sizes.head(qkv, head);
                    matmul(weights, length, queries, keys.transpose(), false);
                    vectorised!({ causal_softmax(weights, length, scale) });
                    let weights = Matrix::new(weights, length, length);
                    matmul(&mut out[head * head_width..], width, weights, values, false);
                }
            },
        );
        output
    }

    fn input_gradient(&self, operands: &Operands, upstream: &[f32]) -> Floats {
        let sizes @ Sizes { length, width, head_width, scale } = self.sizes;
        let mut gradient = Floats::scratch(operands.input().len());
        let weights = self.weights.par_chunks(width / head_width * length * length);
        let inputs = operands
            .input()
            .par_chunks(3 * length * width)
            .zip(upstream.par_chunks(length * width));
        let outputs = gradient.par_chunks_mut(3 * length * width);
        outputs.zip(weights).zip(inputs).for_each(|((out, weights), (qkv, upstream))| {
            let mut scores = Floats::scratch(length * length);
            for (head, weights) in weights.chunks_exact(length * length).enumerate() {
                let [queries, keys, values] = sizes.head(qkv, head);
                let upstream =
                    Matrix::strided(&upstream[head * head_width..], length, head_width, width);
                matmul(&mut scores, length, upstream, values.transpose(), false);
                vectorised!({
                    for (scores, weights) in
                        scores.chunks_exact_mut(length).zip(weights.chunks_exact(length))
                    {
                        let mean = math::dot(scores, weights);
                        for (score, weight) in scores.iter_mut().zip(weights) {
                            *score = scale * weight * (*score - mean);
                        }
                    }
                });
                let [scores, weights] =
                    [&scores, weights].map(|it| Matrix::new(it, length, length));
                let products = [
                    (scores, keys),
                    (scores.transpose(), queries),
                    (weights.transpose(), upstream),
                ];
                for (start, (left, right)) in sizes.starts(head).into_iter().zip(products) {
                    matmul(&mut out[start..], 3 * width, left, right, false);
                }
            }
        });
        gradient
    }
}

/// Turns a square of scores into weights. Whole rows are processed, which vectorises better than
/// stopping at the diagonal.
#[inline(always)]
fn causal_softmax(scores: &mut [f32], length: usize, scale: f32) {
    for (position, row) in scores.chunks_exact_mut(length).enumerate() {
        for (other, score) in row.iter_mut().enumerate() {
            *score =
                if other as u32 > position as u32 { f32::NEG_INFINITY } else { *score * scale };
        }
        let largest = math::max(row);
        row.iter_mut().for_each(|score| *score -= largest);
    }
    for score in scores.iter_mut() {
        *score = math::exp(*score);
    }
    for row in scores.chunks_exact_mut(length) {
        let share = 1.0 / math::sum(row);
        row.iter_mut().for_each(|weight| *weight *= share);
    }
}
