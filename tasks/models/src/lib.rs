//! Built-in models. Their initial weights follow from a seed and are the same on every device.

mod activation;
mod cnn;
mod config_file;
pub mod decoder;
pub mod families;
pub mod hugging_face;
mod init;
mod kind;
mod mlp;

pub use activation::Activation;
pub use cnn::{Cnn, CnnConfig};
pub use config_file::ConfigFile;
pub use decoder::{ChoiceScores, Decoder, Family, Lora, Sampling};
pub use families::{Gpt, GptConfig, Llama, LlamaConfig, RopeScaling, Yarn};
pub use kind::ModelKind;
pub use mlp::{Mlp, MlpConfig};

use manynode_base::settings::{Section, Settings};
use manynode_base::{Result, require};

/// Reads a table that turns something on by being there, if it is not `on` already.
fn read_optional<S: Settings + Default>(
    on: Option<S>,
    section: &mut Section,
    key: &'static str,
) -> Option<S> {
    let defaults = on.or_else(|| section.peek(key).map(|_| S::default()));
    section.section(key, |table| defaults.map(|defaults| defaults.read_settings(table)))
}

/// The largest size of any one dimension, so that no product of two overflows.
const LARGEST: usize = 1 << 24;

fn check_size(key: &str, size: usize) -> Result<()> {
    require((1..=LARGEST).contains(&size), key, format!("from 1 to {LARGEST}"), size)
}

fn check_sizes(key: &str, sizes: Vec<usize>) -> Result<()> {
    sizes.into_iter().try_for_each(|size| check_size(key, size))
}
