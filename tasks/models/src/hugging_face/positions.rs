//! The positions of a GPT-2 that a run with a shorter context leaves aside.

use burn::tensor::{Tensor, TensorData};
use manynode_train::weights::Weights;

use crate::decoder::lora::matrix;
use crate::families::{POSITIONS, change};

/// A GPT's table of positions, in a file of any layout.
pub fn positions(weights: &Weights) -> Option<&TensorData> {
    let is_table = |name: &str| name == POSITIONS || name.ends_with("wpe.weight");
    weights.tensors.iter().find_map(|(name, table)| is_table(name).then_some(table))
}

/// Gives a GPT that was trained on a shorter context the later rows of `all` its base's positions back.
pub fn restore_positions(weights: &mut Weights, all: &TensorData) {
    let (Some(own), Some(all)) = (weights.tensors.get_mut(POSITIONS), matrix(all.clone())) else {
        return;
    };
    change(own, |own| {
        let ([trained, width], [rows, base_width]) = (own.dims(), all.dims());
        if rows <= trained || width != base_width {
            return own;
        }
        Tensor::cat(vec![own, all.narrow(0, trained, rows - trained)], 0)
    });
}
