//! Attention from whole products and Burn's softmax, for a GPU on which no tile fits. It stores the scores.

use burn::tensor::{DType, Int, Tensor, activation};

use super::Sizes;
use crate::Precision;
use crate::lanes::LOWEST;
use crate::layers::{Weight, linear, linear_transposed};

pub(super) fn attention(qkv: Tensor<3>, sizes: Sizes, precision: Precision) -> Tensor<3> {
    let Sizes { sequences, length, heads, kv_heads, head_width, scale } = sizes;
    // Each part is `[sequences, kv_heads, heads that share them, length, head_width]`.
    let part = |first_head: usize, group: usize| {
        let part = qkv.clone().narrow(2, first_head * head_width, kv_heads * group * head_width);
        part.reshape([sequences, length, kv_heads, group, head_width]).permute([0, 2, 3, 1, 4])
    };
    // Burn's own product would round `f32` to TF32 on CUDA. Ours takes each head for a node's weight.
    let as_weight = |first_head: usize| {
        let heads = part(first_head, 1).reshape([sequences * kv_heads, length * head_width]);
        Weight::stack(heads, &[length, head_width]).with_products_at(precision)
    };
    let queries = part(0, sizes.group());
    let keys = as_weight(heads);
    let values = as_weight(heads + kv_heads);

    let scores = linear_transposed(queries, keys).cast(DType::F32) * scale;
    let positions = Tensor::<1, Int>::arange(0..length as i64, &qkv.device());
    let of_keys = positions.clone().reshape([1, 1, 1, 1, length]);
    let is_future = of_keys.greater(positions.reshape([1, 1, 1, length, 1])).expand(scores.dims());
    let weights = activation::softmax(scores.mask_fill(is_future, LOWEST), 4).cast(qkv.dtype());
    let mixed = linear(weights, values, None);
    mixed.permute([0, 3, 1, 2, 4]).reshape([sequences, length, sizes.width()])
}
