//! Attention from Burn's own operations, for a GPU on which no tile fits. It stores the scores.

use burn::tensor::{DType, Int, Tensor, activation};

use super::Sizes;
use crate::lanes::LOWEST;

pub(super) fn attention(qkv: Tensor<3>, sizes: Sizes) -> Tensor<3> {
    let Sizes { sequences, length, heads, kv_heads, head_width, scale } = sizes;
    // Each part is `[sequences, kv_heads, heads that share them, length, head_width]`.
    let part = |first_head: usize, group: usize| {
        let part = qkv.clone().narrow(2, first_head * head_width, kv_heads * group * head_width);
        part.reshape([sequences, length, kv_heads, group, head_width]).permute([0, 2, 3, 1, 4])
    };
    let queries = part(0, sizes.group());
    let keys = part(heads, 1);
    let values = part(heads + kv_heads, 1);

    let scores = queries.matmul(keys.transpose()).cast(DType::F32) * scale;
    let positions = Tensor::<1, Int>::arange(0..length as i64, &qkv.device());
    let of_keys = positions.clone().reshape([1, 1, 1, 1, length]);
    let is_future = of_keys.greater(positions.reshape([1, 1, 1, length, 1])).expand(scores.dims());
    let weights = activation::softmax(scores.mask_fill(is_future, LOWEST), 4).cast(qkv.dtype());
    weights.matmul(values).permute([0, 3, 1, 2, 4]).reshape([sequences, length, sizes.width()])
}
