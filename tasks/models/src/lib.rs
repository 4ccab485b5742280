//! Built-in models. Their initial weights follow from a seed and are the same on every device.

mod cnn;
mod decoder;
mod gpt;
#[doc(hidden)]
pub mod hugging_face;
mod init;
mod kind;
mod llama;
mod lora;
mod mlp;
mod sample;

pub use cnn::{Cnn, CnnConfig};
pub use gpt::{Gpt, GptConfig};
pub use kind::ModelKind;
pub use llama::{Llama, LlamaConfig, RopeScaling};
pub use lora::Lora;
pub use mlp::{Mlp, MlpConfig};
pub use sample::Sampling;

use burn::tensor::Tensor;
use manynode_base::settings::{Section, Settings};
use manynode_base::{Result, require};
use manynode_train::layers;

/// The function between two layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `max(0, x)`
    Relu,
    /// The hyperbolic tangent.
    Tanh,
    /// The exact GELU.
    Gelu,
    /// GELU's approximation by `tanh`, which GPT-2 was trained with.
    GeluTanh,
}

manynode_base::choices!(Activation {
    "relu" => Relu,
    "tanh" => Tanh,
    "gelu" => Gelu,
    "gelu-tanh" => GeluTanh,
});

impl Activation {
    fn apply<const D: usize>(self, input: Tensor<D>) -> Tensor<D> {
        match self {
            Self::Relu => layers::relu(input),
            Self::Tanh => layers::tanh(input),
            Self::Gelu => layers::gelu(input),
            Self::GeluTanh => layers::gelu_tanh(input),
        }
    }
}

/// Reads a table that turns something on by being there, if it is not `on` already.
fn read_optional<S: Settings + Default>(
    on: Option<S>,
    section: &mut Section,
    key: &'static str,
) -> Option<S> {
    let defaults = on.or_else(|| section.peek(key).map(|_| S::default()));
    section.section(key, |table| defaults.map(|defaults| defaults.read_settings(table)))
}

fn check_dropout(probability: f64) -> Result<()> {
    require(
        (0.0..1.0).contains(&probability),
        "model.dropout",
        "at least 0 and below 1",
        probability,
    )
}

/// The largest size of any one dimension, so that no product of two overflows.
const LARGEST: usize = 1 << 24;

fn check_sizes(key: &str, sizes: &[usize]) -> Result<()> {
    let allowed = format!("from 1 to {LARGEST}");
    sizes.iter().try_for_each(|&size| require((1..=LARGEST).contains(&size), key, &allowed, size))
}
