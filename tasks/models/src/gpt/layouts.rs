//! The names and layouts that GPT-2's tensors have in Hugging Face's files and in nanoGPT's.

use burn::tensor::{Tensor, TensorData};
use manynode_base::{Error, Result};
use manynode_train::weights::Weights;

use super::GptConfig;
use crate::lora::matrix;

const POSITIONS: &str = "positions.weight";

/// Theirs, and ours.
const NAMES: [(&str, &str); 9] = [
    ("wte.", "tokens."),
    ("wpe.", "positions."),
    ("ln_f.", "final_norm."),
    ("ln_1.", "attention_norm."),
    ("ln_2.", "mlp_norm."),
    ("attn.c_attn.", "qkv."),
    ("attn.c_proj.", "projection."),
    ("mlp.c_fc.", "up."),
    ("mlp.c_proj.", "down."),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    Ours,
    /// GPT-2's names, with matrices as `[outputs, inputs]` like ours.
    NanoGpt,
    /// GPT-2's names, with the matrices of blocks as `[inputs, outputs]`.
    HuggingFace,
}

impl Layout {
    /// Goes by the matrix that makes queries, keys and values, which is not square.
    pub(super) fn of(weights: &Weights) -> Self {
        let mut tensors = weights.tensors.iter();
        let qkv = tensors.find(|(name, _)| name.ends_with("attn.c_attn.weight"));
        match qkv.map(|(_, data)| data.shape().as_slice()) {
            None => Self::Ours,
            Some([rows, columns]) if rows > columns => Self::NanoGpt,
            Some(_) => Self::HuggingFace,
        }
    }
}

/// Gives `weights` our names and layout, and cuts GPT-2's positions to the context.
pub(super) fn translate(weights: &mut Weights, config: &GptConfig) -> Result<()> {
    let layout = Layout::of(weights);
    if layout != Layout::Ours {
        rename_and_transpose(weights, layout)?;
    }
    if let Some(positions) = weights.tensors.get_mut(POSITIONS)
        && positions.shape().first().is_some_and(|&rows| rows > config.context)
    {
        change(positions, |positions| positions.narrow(0, 0, config.context));
    }
    Ok(())
}

fn rename_and_transpose(weights: &mut Weights, layout: Layout) -> Result<()> {
    weights.rename(our_name);
    // These two are stored causal masks.
    let is_mask = |name: &str| name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
    weights.tensors.retain(|name, _| !is_mask(name));
    if let Some(head) = weights.tensors.remove("lm_head.weight")
        && *weights.tensors.entry("tokens.weight".into()).or_insert_with(|| head.clone()) != head
    {
        let problem = "has an output layer that is not tied to its embedding";
        return Err(Error::setting("model.init", problem));
    }
    if layout == Layout::HuggingFace {
        transpose_blocks(weights);
    }
    Ok(())
}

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

/// Gives the weights of a model without adapters Hugging Face's names and layout.
pub(crate) fn for_hugging_face(weights: &mut Weights) {
    // Its GPT-2 always has biases.
    let mut zeros = Vec::new();
    for (name, data) in &weights.tensors {
        if let Some(layer) = name.strip_suffix(".weight")
            && !["tokens", "positions"].contains(&layer)
            && let Some(&outputs) = data.shape().first()
        {
            zeros.push((format!("{layer}.bias"), TensorData::zeros::<f32, _>([outputs])));
        }
    }
    for (name, bias) in zeros {
        weights.tensors.entry(name).or_insert(bias);
    }
    transpose_blocks(weights);
    weights.rename(their_name);
}

pub(crate) fn their_name(name: &str) -> String {
    let name = name.strip_prefix("blocks.").map_or(name.into(), |rest| format!("h.{rest}"));
    let renamed = NAMES.iter().fold(name, |name, (theirs, ours)| name.replace(ours, theirs));
    format!("transformer.{renamed}")
}

fn our_name(name: &str) -> String {
    let name = name.strip_prefix("transformer.").unwrap_or(name);
    let name = name.strip_prefix("h.").map_or(name.into(), |rest| format!("blocks.{rest}"));
    NAMES.iter().fold(name, |name, (theirs, ours)| name.replace(theirs, ours))
}

fn transpose_blocks(weights: &mut Weights) {
    for (name, data) in &mut weights.tensors {
        if name.starts_with("blocks.") && name.ends_with(".weight") {
            change(data, Tensor::transpose);
        }
    }
}

/// Leaves what is no matrix as it is.
fn change(data: &mut TensorData, change: impl FnOnce(Tensor<2>) -> Tensor<2>) {
    if let Some(matrix) = matrix(data.clone()) {
        *data = change(matrix).into_data();
    }
}
