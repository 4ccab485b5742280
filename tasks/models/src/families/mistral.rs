//! Mistral: a Llama whose blocks may all have a sliding window.

use manynode_base::settings::check;
use manynode_base::{Result, settings};
use serde_json::{Value as Json, json};

use super::like_llama::Variant;
use super::llama::LlamaConfig;
use super::windows::Windows;
use crate::check_size;
use crate::config_file::ConfigFile;
use crate::decoder::Architecture;

settings! {
    #[open]
    #[derive(Debug)]
    pub(super) struct Mistral {
        /// The tokens that each token sees, itself among them, if those are not all before it.
        sliding_window: Option<usize> = None, check check::if_set(check_size);
    }
}

impl Variant for Mistral {
    const KIND: &str = "mistral";
    const MODEL_TYPE: &str = "mistral";
    const CLASS: &str = "MistralForCausalLM";

    fn change(&self, _: &LlamaConfig, architecture: &mut Architecture) -> Result<()> {
        Windows::everywhere(self.sliding_window).apply(architecture)
    }

    fn read_config(config: &mut ConfigFile) -> Result<()> {
        config.add_defaults(&json!({ "num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096 }));
        // With this key, `transformers` takes it for another family.
        config.require("layer_types", Json::Null)?;
        config.take_if_given::<usize>("model.sliding_window", "sliding_window").map(drop)
    }

    fn write_config(&self, _: &LlamaConfig, config: &mut Json) {
        config["sliding_window"] = json!(self.sliding_window);
    }
}
