//! What the families that differ from the Llama in a few places have in common.

use std::fmt::Debug;

use manynode_base::settings::{Section, Settings};
use manynode_base::{Result, require};
use manynode_train::weights::Weights;
use serde_json::Value as Json;

use super::experts::{self, ExpertFiles};
use super::llama::{self, LlamaConfig};
use crate::config_file::{ConfigFile, Shape};
use crate::decoder::{Architecture, Block, Family, Layer, Lora, Role};

/// The settings that a family has beside the Llama's, and how it differs from one.
pub(super) trait Variant: Settings + Default + Debug + Send + Sync + 'static {
    /// Its `model.kind`.
    const KIND: &str;
    /// Its `model_type` in a `config.json`.
    const MODEL_TYPE: &str;
    /// Its class in `transformers`.
    const CLASS: &str;
    /// The layers that get adapters unless others are named.
    const USUAL_TARGETS: &[&str] = &llama::USUAL_TARGETS;
    /// What its files call the tensors of experts, if it has any.
    const EXPERT_FILES: Option<ExpertFiles> = None;

    /// Makes it of a Llama with these settings.
    fn change(&self, llama: &LlamaConfig, architecture: &mut Architecture) -> Result<()>;

    /// Reads its own keys of a `config.json`, and adds its defaults for those of the Llama, which are read next.
    fn read_config(config: &mut ConfigFile) -> Result<()>;

    /// Adds its own keys to those of the Llama.
    fn write_config(&self, llama: &LlamaConfig, config: &mut Json);
}

/// All settings of a [`Variant`].
#[derive(Clone, Debug)]
pub(super) struct LikeLlama<V> {
    llama: LlamaConfig,
    own: V,
}

impl<V: Variant> Default for LikeLlama<V> {
    fn default() -> Self {
        Self { llama: LlamaConfig { is_shared: true, ..LlamaConfig::default() }, own: V::default() }
    }
}

impl<V: Variant> Settings for LikeLlama<V> {
    fn read_settings(mut self, section: &mut Section) -> Self {
        self.llama.lora = Lora::defaults(self.llama.lora, section, V::USUAL_TARGETS);
        Self { llama: self.llama.read_settings(section), own: self.own.read_settings(section) }
    }

    fn check_settings(&self, section: &str) -> Result<()> {
        self.llama.check_settings(section)?;
        self.own.check_settings(section)
    }
}

impl<V: Variant> Family for LikeLlama<V> {
    fn kind(&self) -> &'static str {
        V::KIND
    }

    fn model_types(&self) -> Vec<&'static str> {
        vec![V::MODEL_TYPE]
    }

    fn context_length(&self) -> usize {
        self.llama.context
    }

    fn adapters(&self) -> Option<&Lora> {
        self.llama.lora.as_ref()
    }

    fn architecture(&self, vocab: usize) -> Result<Architecture> {
        self.own.check_settings("model")?;
        let mut architecture = self.llama.architecture(vocab)?;
        self.own.change(&self.llama, &mut architecture)?;
        Ok(architecture)
    }

    fn read_config(&self, mut config: ConfigFile) -> Result<Shape> {
        config.require("attention_bias", false)?;
        config.require("mlp_bias", false)?;
        V::read_config(&mut config)?;
        let max_context = LlamaConfig::read_shared(&mut config)?;
        Ok(config.finish(max_context))
    }

    fn import(&self, architecture: &Architecture, weights: &mut Weights) -> Result<()> {
        self.llama.import(architecture, weights)?;
        V::EXPERT_FILES.iter().try_for_each(|files| experts::stack(weights, files))
    }

    fn export(&self, weights: &mut Weights, _: Option<&str>) -> Json {
        V::EXPERT_FILES.iter().for_each(|files| experts::unstack(weights, files));
        let mut config = self.llama.write_shared(V::MODEL_TYPE, V::CLASS);
        // Some families have a default, which would name a token of another vocabulary.
        config["pad_token_id"] = Json::Null;
        self.own.write_config(&self.llama, &mut config);
        config
    }
}

/// Adds the norms of queries and of keys to a block.
pub(super) fn add_head_norms(block: &mut Block, of_queries: usize, of_keys: usize) {
    block.layers.push(Layer::rms_norm(Role::QueryNorm, "self_attn.q_norm", of_queries));
    block.layers.push(Layer::rms_norm(Role::KeyNorm, "self_attn.k_norm", of_keys));
}

/// Refuses a list of blocks, counted from 0, that names one which the model lacks.
pub(super) fn check_blocks(key: &str, blocks: Option<&[usize]>, layers: usize) -> Result<()> {
    let allowed = format!("numbers of blocks, from 0 to {}", layers - 1);
    blocks.unwrap_or_default().iter().try_for_each(|&it| require(it < layers, key, &allowed, it))
}

/// The number of blocks in a `config.json`, for a family that lists something of each.
pub(super) fn read_layers(config: &ConfigFile) -> Result<usize> {
    let layers = config.read("num_hidden_layers", None)?;
    super::check_layers("model.layers", layers)?;
    Ok(layers)
}
