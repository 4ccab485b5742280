//! Attention from whole products and Burn's softmax, for a GPU on which no tile fits. It stores the scores.

use burn::tensor::{Bool, DType, Device, Int, Tensor, activation};

use super::Sizes;
use super::limits::Limits;
use crate::Precision;
use crate::lanes::LOWEST;
use crate::layers::{Weight, linear, linear_transposed};

pub(super) fn attention(
    qkv: Tensor<3>,
    sizes: Sizes,
    limits: &Limits,
    precision: Precision,
) -> Tensor<3> {
    let Sizes { sequences, length, heads, kv_heads, head_width, scale, .. } = sizes;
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
    let is_hidden = is_hidden(limits, length, &qkv.device()).expand(scores.dims());
    let weights = activation::softmax(scores.mask_fill(is_hidden, LOWEST), 4).cast(qkv.dtype());
    let mixed = linear(weights, values, None);
    mixed.permute([0, 3, 1, 2, 4]).reshape([sequences, length, sizes.width()])
}

/// `[sequences or 1, 1, 1, queries, keys]`
fn is_hidden(limits: &Limits, length: usize, device: &Device) -> Tensor<5, Bool> {
    let places = Tensor::<1, Int>::arange(0..length as i64, device);
    let queries = places.clone().reshape([1, length]);
    let positions = limits.packing.as_ref().map_or(&queries, |packing| &packing.positions);
    let reaches = positions.clone().cast(queries.dtype()).clamp_max(limits.reach(length) as i64);
    let distances = queries.reshape([1, 1, 1, length, 1]) - places.reshape([1, 1, 1, 1, length]);
    let shape = [reaches.dims()[0], 1, 1, length, length];
    let distances = distances.expand(shape);
    let is_too_far = distances.clone().greater(reaches.reshape([shape[0], 1, 1, length, 1]));
    distances.lower_elem(0).bool_or(is_too_far)
}
