//! The tensors in which Hugging Face's Llama differs from ours.

use burn::tensor::TensorData;
use manynode_base::{Error, Result};
use manynode_train::weights::Weights;

use super::{HEAD, LlamaConfig, TABLE};
use crate::hugging_face::Shape;

/// Keeps a tied output layer once, under the embedding's name.
pub(super) fn tie(weights: &mut Weights) -> Result<()> {
    let Some(head) = weights.tensors.remove(HEAD) else { return Ok(()) };
    if weights.tensors.get(TABLE).is_some_and(|table| *table != head) {
        let problem = format!(
            "has an `{HEAD}` that is not its embedding, whatever `tie_word_embeddings` says; set `model.tie_embeddings = false`"
        );
        return Err(Error::input(weights.origin(), problem));
    }
    weights.tensors.insert(TABLE.into(), head);
    Ok(())
}

/// `attention_bias` gives `o_proj` a bias too. Where that is zero, the model is ours with `qkv_bias`.
pub(super) fn remove_output_biases(weights: &mut Weights) -> Result<()> {
    let is_zero_bias = |name: &String, bias: &mut TensorData| {
        name.ends_with("o_proj.bias") && bias.iter::<f32>().all(|value| value == 0.0)
    };
    let removed = weights.tensors.extract_if(.., is_zero_bias).count();
    let layers = weights.tensors.keys().filter(|name| name.ends_with("o_proj.weight")).count();
    if removed == layers || weights.note.is_some() {
        return Ok(());
    }
    let shape = Shape::of(weights.origin()).ok().flatten();
    let Some(file) = shape.as_ref().and_then(Shape::file_with_attention_bias) else {
        return Ok(());
    };
    let problem = "has `attention_bias` = true, and manynode implements that only where the bias of `o_proj` is zero";
    Err(Error::input(file, problem))
}

/// Undoes [`remove_output_biases`].
pub(crate) fn add_output_biases(weights: &mut Weights, config: &LlamaConfig) {
    for layer in 0..config.layers {
        let name = format!("model.layers.{layer}.self_attn.o_proj.bias");
        weights.tensors.insert(name, TensorData::zeros::<f32, _>([config.width]));
    }
}
