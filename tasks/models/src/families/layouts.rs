//! The ways in which the tensors of a published model differ from ours.

use std::collections::HashMap;

use burn::tensor::{Tensor, TensorData};
use manynode_train::weights::Weights;

use crate::decoder::lora::matrix;

pub(super) const HEAD: &str = "lm_head.weight";

/// Gives the tensors of each layer in `paths` its new path.
pub(crate) fn rename_layers(weights: &mut Weights, paths: impl Iterator<Item = (String, String)>) {
    let paths: HashMap<_, _> = paths.collect();
    let renamed = |name: &str| {
        let mut parts = name.rmatch_indices('.').map(|(at, _)| name.split_at(at));
        parts.find_map(|(layer, rest)| Some(paths.get(layer)?.clone() + rest))
    };
    weights.rename(|name| renamed(name).unwrap_or_else(|| name.into()));
}

/// Keeps a tied output layer once, under the name of the embedding's `table`. False if the two differ.
#[must_use]
pub(super) fn tie(weights: &mut Weights, table: &str) -> bool {
    let Some(head) = weights.tensors.remove(HEAD) else { return true };
    if let Some(table) = weights.tensors.get(table) {
        return *table == head;
    }
    weights.tensors.insert(table.into(), head);
    true
}

/// Gives a bias of zeros to each layer that needs one and has none.
pub(super) fn add_zero_biases(weights: &mut Weights, needs_one: impl Fn(&str) -> bool) {
    let bias = |(name, weight): (&String, &TensorData)| {
        let layer = name.strip_suffix(".weight").filter(|layer| needs_one(layer))?;
        Some((format!("{layer}.bias"), TensorData::zeros::<f32, _>([*weight.shape().first()?])))
    };
    for (name, zeros) in Vec::from_iter(weights.tensors.iter().filter_map(bias)) {
        weights.tensors.entry(name).or_insert(zeros);
    }
}

/// Leaves what is no matrix as it is.
pub(crate) fn change(data: &mut TensorData, change: impl FnOnce(Tensor<2>) -> Tensor<2>) {
    if let Some(matrix) = matrix(data.clone()) {
        *data = change(matrix).into_data();
    }
}
