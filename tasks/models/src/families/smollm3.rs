//! SmolLM3: a Llama in which some blocks have no rotary positions.

use manynode_base::settings::{Setting, check};
use manynode_base::{Result, settings};
use serde_json::{Value as Json, json};

use super::like_llama::{Variant, check_blocks, read_layers};
use super::llama::LlamaConfig;
use super::windows::Windows;
use crate::check_size;
use crate::config_file::ConfigFile;
use crate::decoder::Architecture;

settings! {
    #[open]
    #[derive(Debug)]
    pub(super) struct SmolLm3 {
        /// The blocks without rotary positions, if those are not every fourth.
        no_rope_layers: Option<Vec<usize>> = None;
        /// The tokens that each token sees, itself among them, if those are not all before it.
        sliding_window: Option<usize> = None, check check::if_set(check_size);
        /// The blocks that have this window, if not all do.
        sliding_layers: Option<Vec<usize>> = None;
    }
}

impl SmolLm3 {
    fn has_positions(&self, block: usize) -> bool {
        self.no_rope_layers.as_ref().map_or(block % 4 != 3, |blocks| !blocks.contains(&block))
    }

    fn windows(&self) -> Windows<'_> {
        Windows { window: self.sliding_window, blocks: self.sliding_layers.as_deref() }
    }
}

impl Variant for SmolLm3 {
    const KIND: &str = "smollm3";
    const MODEL_TYPE: &str = "smollm3";
    const CLASS: &str = "SmolLM3ForCausalLM";

    fn change(&self, llama: &LlamaConfig, architecture: &mut Architecture) -> Result<()> {
        check_blocks("model.no_rope_layers", self.no_rope_layers.as_deref(), llama.layers)?;
        for (index, block) in architecture.blocks.iter_mut().enumerate() {
            block.rotary.take_if(|_| !self.has_positions(index));
        }
        self.windows().apply(architecture)
    }

    fn read_config(config: &mut ConfigFile) -> Result<()> {
        config.add_defaults(&json!({
            "num_key_value_heads": 4,
            "max_position_embeddings": 32_768,
            "rope_theta": 2e6,
            "tie_word_embeddings": true,
        }));
        let layers = read_layers(config)?;
        let interval: usize = config.read("no_rope_layer_interval", Some(4))?;
        let usual =
            (1..=layers).map(|count| usize::from(!count.is_multiple_of(interval))).collect();
        // Despite its name, this has a 1 for each block with positions.
        let has_positions: Vec<usize> = config.read("no_rope_layers", Some(usual))?;
        if has_positions.len() < layers {
            return Err(config.unsupported("no_rope_layers", "a 0 or a 1 for each layer"));
        }
        let without: Vec<_> = (0..layers).filter(|&block| has_positions[block] == 0).collect();
        config.state("model.no_rope_layers", without.to_toml(), "no_rope_layers");
        if config.get("sliding_window").is_none() {
            return Ok(());
        }
        let slides = config.read("use_sliding_window", Some(false))?;
        Windows::read(config, |block| slides && without.contains(&block))
    }

    fn write_config(&self, llama: &LlamaConfig, config: &mut Json) {
        config["no_rope_layers"] =
            (0..llama.layers).map(|it| u8::from(self.has_positions(it))).collect();
        self.windows().write(llama.layers, config);
    }
}
