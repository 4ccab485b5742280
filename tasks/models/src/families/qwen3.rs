//! Qwen3: a Llama with a norm on each head of queries and keys.

use manynode_base::settings::check;
use manynode_base::{Result, settings};
use serde_json::{Value as Json, json};

use super::like_llama::{Variant, add_head_norms};
use super::llama::LlamaConfig;
use super::windows::Windows;
use crate::check_size;
use crate::config_file::ConfigFile;
use crate::decoder::Architecture;

settings! {
    #[open]
    #[derive(Debug)]
    pub(super) struct Qwen3 {
        /// The tokens that each token sees, itself among them, if those are not all before it.
        sliding_window: Option<usize> = None, check check::if_set(check_size);
        /// The blocks that have this window, if not all do.
        sliding_layers: Option<Vec<usize>> = None;
    }
}

impl Qwen3 {
    fn windows(&self) -> Windows<'_> {
        Windows { window: self.sliding_window, blocks: self.sliding_layers.as_deref() }
    }
}

impl Variant for Qwen3 {
    const KIND: &str = "qwen3";
    const MODEL_TYPE: &str = "qwen3";
    const CLASS: &str = "Qwen3ForCausalLM";

    fn change(&self, llama: &LlamaConfig, architecture: &mut Architecture) -> Result<()> {
        for block in &mut architecture.blocks {
            add_head_norms(block, llama.head_width(), llama.head_width());
        }
        self.windows().apply(architecture)
    }

    fn read_config(config: &mut ConfigFile) -> Result<()> {
        config.add_defaults(&json!({
            "num_key_value_heads": 32,
            "head_dim": 128,
            "max_position_embeddings": 32_768,
            "sliding_window": 4096,
        }));
        if !config.read("use_sliding_window", Some(false))?
            || config.get("sliding_window").is_none()
        {
            return Ok(());
        }
        let first: usize = config.read("max_window_layers", Some(28))?;
        Windows::read(config, |block| block >= first)
    }

    fn write_config(&self, llama: &LlamaConfig, config: &mut Json) {
        self.windows().write(llama.layers, config);
    }
}
