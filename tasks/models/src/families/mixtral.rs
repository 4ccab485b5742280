//! Mixtral: a Mistral whose MLPs are mixtures of experts, each of `mlp_width`.

use manynode_base::settings::check;
use manynode_base::{Result, settings};
use serde_json::{Value as Json, json};

use super::experts::{ExpertFiles, Mixture};
use super::like_llama::Variant;
use super::llama::LlamaConfig;
use super::windows::Windows;
use crate::check_size;
use crate::config_file::ConfigFile;
use crate::decoder::Architecture;

settings! {
    #[open]
    #[derive(Debug)]
    pub(super) struct Mixtral {
        /// How many experts there are, and how they are trained.
        mixture: Mixture = Mixture::default(), read Mixture::read;
        /// The tokens that each token sees, itself among them, if those are not all before it.
        sliding_window: Option<usize> = None, check check::if_set(check_size);
    }
}

impl Variant for Mixtral {
    const KIND: &str = "mixtral";
    const MODEL_TYPE: &str = "mixtral";
    const CLASS: &str = "MixtralForCausalLM";
    const EXPERT_FILES: Option<ExpertFiles> =
        Some(ExpertFiles { mixture: "block_sparse_moe", gate: "w1", up: "w3", down: "w2" });

    fn change(&self, llama: &LlamaConfig, architecture: &mut Architecture) -> Result<()> {
        for block in &mut architecture.blocks {
            self.mixture.replace_mlp(block, llama.width, llama.mlp_width, true)?;
        }
        Windows::everywhere(self.sliding_window).apply(architecture)
    }

    fn read_config(config: &mut ConfigFile) -> Result<()> {
        config.add_defaults(&json!({
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
        }));
        config.take_if_given::<usize>("model.sliding_window", "sliding_window")?;
        Mixture::read_config(config, 8, 2)
    }

    fn write_config(&self, _: &LlamaConfig, config: &mut Json) {
        config["sliding_window"] = json!(self.sliding_window);
        self.mixture.write_config("num_local_experts", config);
    }
}
