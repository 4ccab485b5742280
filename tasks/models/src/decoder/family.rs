//! What a family of decoders provides.

use std::fmt::Debug;

use manynode_base::Result;
use manynode_train::weights::Weights;
use serde_json::Value as Json;

use super::{Architecture, Lora};
use crate::config_file::{ConfigFile, Shape};

/// The settings of one family of decoders. With [`Settings`](manynode_base::settings::Settings) it is a
/// [`ModelKind`](crate::ModelKind).
pub trait Family: Debug + Send + Sync + 'static {
    /// Its `model.kind`.
    fn kind(&self) -> &'static str;

    /// The values of `model_type` in a `config.json` that it reads.
    fn model_types(&self) -> Vec<&'static str>;

    /// The length of the sequences that it trains on.
    fn context_length(&self) -> usize;

    /// Its `model.lora`.
    fn adapters(&self) -> Option<&Lora>;

    /// Its layers for a vocabulary of this size, if the settings can work.
    fn architecture(&self, vocab: usize) -> Result<Architecture>;

    /// The settings that a `config.json` decides. A key that is left out has the default of `transformers`.
    fn read_config(&self, config: ConfigFile) -> Result<Shape>;

    /// Gives the tensors of a file the names and layouts of our own files.
    /// In place of transposing them, it may say so with [`Weights::mark_inputs_first`], for loading alone.
    fn import(&self, architecture: &Architecture, weights: &mut Weights) -> Result<()>;

    /// Gives our tensors the layouts of a published model, and returns its `config.json`. The names are
    /// changed afterwards. `base_type` is the `model_type` that it started as, if it still has that tokenizer.
    fn export(&self, weights: &mut Weights, base_type: Option<&str>) -> Json;
}
