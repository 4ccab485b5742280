//! Initial weights from keys.

use burn::module::Param;
use burn::nn::Linear;
use burn::tensor::{DType, Device, Tensor, TensorData};
use manynode_base::Key;
use rayon::prelude::*;

/// The tensor whose value at each index is `draw` of that.
pub(crate) fn param<const D: usize>(
    dims: [usize; D],
    device: &Device,
    draw: impl Fn(u64) -> f64 + Sync,
) -> Param<Tensor<D>> {
    let indices = (0..dims.iter().product::<usize>()).into_par_iter().with_min_len(1 << 14);
    let values: Vec<_> = indices.map(|index| draw(index as u64) as f32).collect();
    Param::from_tensor(Tensor::from_data(TensorData::new(values, dims), (device, DType::F32)))
}

pub(crate) fn normal<const D: usize>(
    dims: [usize; D],
    deviation: f64,
    key: Key,
    device: &Device,
) -> Param<Tensor<D>> {
    param(dims, device, |index| deviation * key.at(index).normal())
}

/// PyTorch's default for a layer with `inputs` inputs: uniform within `±1/√inputs`.
pub(crate) fn uniform<const D: usize>(
    dims: [usize; D],
    inputs: usize,
    key: Key,
    device: &Device,
) -> Param<Tensor<D>> {
    param(dims, device, |index| (2.0 * key.at(index).uniform() - 1.0) / (inputs as f64).sqrt())
}

/// Linear layers from each of `sizes` to the next.
pub(crate) fn linear_layers(sizes: &[usize], key: Key, device: &Device) -> Vec<Linear> {
    let layer = |(index, sizes): (usize, &[usize])| {
        let inputs = sizes[0];
        let outputs = sizes[1];
        let key = key.at(index as u64);
        Linear {
            weight: uniform([inputs, outputs], inputs, key.with("weight"), device),
            bias: Some(uniform([outputs], inputs, key.with("bias"), device)),
        }
    };
    sizes.windows(2).enumerate().map(layer).collect()
}

/// The number of parameters in [`linear_layers`].
pub(crate) fn linear_params(sizes: &[usize]) -> usize {
    sizes.windows(2).map(|it| (it[0] + 1).saturating_mul(it[1])).fold(0, usize::saturating_add)
}
