//! OLMo 2: a Llama whose norms follow attention and the MLP, with one more on all queries and on all keys.

use manynode_base::Result;
use manynode_base::settings::{Section, Settings};
use serde_json::{Value as Json, json};

use super::like_llama::{Variant, add_head_norms};
use super::llama::LlamaConfig;
use crate::config_file::ConfigFile;
use crate::decoder::{Architecture, Layer, Role};

/// It has no settings beside the Llama's.
#[derive(Clone, Debug, Default)]
pub(super) struct Olmo2;

impl Settings for Olmo2 {
    fn read_settings(self, _: &mut Section) -> Self {
        self
    }
}

impl Variant for Olmo2 {
    const KIND: &str = "olmo2";
    const MODEL_TYPE: &str = "olmo2";
    const CLASS: &str = "Olmo2ForCausalLM";

    fn change(&self, llama: &LlamaConfig, architecture: &mut Architecture) -> Result<()> {
        let norms = [
            Layer::rms_norm(Role::AttentionOutputNorm, "post_attention_layernorm", llama.width),
            Layer::rms_norm(Role::MlpOutputNorm, "post_feedforward_layernorm", llama.width),
        ];
        for block in &mut architecture.blocks {
            block.replace(&[Role::AttentionNorm, Role::MlpNorm], norms.clone());
            add_head_norms(
                block,
                llama.heads * llama.head_width(),
                llama.kv_heads * llama.head_width(),
            );
        }
        Ok(())
    }

    fn read_config(config: &mut ConfigFile) -> Result<()> {
        config.add_defaults(&json!({ "max_position_embeddings": 2048, "rms_norm_eps": 1e-5 }));
        Ok(())
    }

    fn write_config(&self, _: &LlamaConfig, _: &mut Json) {}
}
