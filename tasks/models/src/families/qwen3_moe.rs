//! Qwen3-MoE: a Qwen3 whose MLPs are mixtures of experts.

use manynode_base::settings::{Setting, check};
use manynode_base::{Result, settings};
use serde_json::{Value as Json, json};

use super::experts::{ExpertFiles, Mixture};
use super::like_llama::{Variant, add_head_norms, check_blocks, read_layers};
use super::llama::LlamaConfig;
use super::windows::Windows;
use crate::check_size;
use crate::config_file::ConfigFile;
use crate::decoder::Architecture;

settings! {
    #[open]
    #[derive(Debug)]
    pub(super) struct Qwen3Moe {
        /// How many experts there are, and how they are trained.
        mixture: Mixture = Mixture::default(), read Mixture::read;
        /// The width inside each expert, if that is not `mlp_width`.
        expert_width: Option<usize> = None, check check::if_set(check_size);
        /// Whether the weights of a token's experts are scaled to add up to 1.
        renormalise: bool = true;
        /// The blocks that have one MLP, of `mlp_width`.
        dense_layers: Vec<usize> = Vec::new();
        /// The tokens that each token sees, itself among them, if those are not all before it.
        sliding_window: Option<usize> = None, check check::if_set(check_size);
    }
}

impl Variant for Qwen3Moe {
    const KIND: &str = "qwen3-moe";
    const MODEL_TYPE: &str = "qwen3_moe";
    const CLASS: &str = "Qwen3MoeForCausalLM";
    const EXPERT_FILES: Option<ExpertFiles> =
        Some(ExpertFiles { mixture: "mlp", gate: "gate_proj", up: "up_proj", down: "down_proj" });

    fn change(&self, llama: &LlamaConfig, architecture: &mut Architecture) -> Result<()> {
        check_blocks("model.dense_layers", Some(&self.dense_layers), llama.layers)?;
        let expert_width = self.expert_width.unwrap_or(llama.mlp_width);
        for (index, block) in architecture.blocks.iter_mut().enumerate() {
            add_head_norms(block, llama.head_width(), llama.head_width());
            if !self.dense_layers.contains(&index) {
                self.mixture.replace_mlp(block, llama.width, expert_width, self.renormalise)?;
            }
        }
        Windows::everywhere(self.sliding_window).apply(architecture)
    }

    fn read_config(config: &mut ConfigFile) -> Result<()> {
        config.add_defaults(&json!({ "num_key_value_heads": 4, "max_position_embeddings": 32_768, "sliding_window": 4096 }));
        if config.read("use_sliding_window", Some(false))? {
            config.take_if_given::<usize>("model.sliding_window", "sliding_window")?;
        }
        config.take("model.expert_width", "moe_intermediate_size", Some(768usize))?;
        config.take("model.renormalise", "norm_topk_prob", Some(false))?;
        let listed: Vec<usize> = config.read("mlp_only_layers", Some(Vec::new()))?;
        let period: usize = config.read("decoder_sparse_step", Some(1))?;
        let is_dense =
            |block: &usize| listed.contains(block) || !(block + 1).is_multiple_of(period);
        let dense: Vec<_> = (0..read_layers(config)?).filter(is_dense).collect();
        config.state("model.dense_layers", dense.to_toml(), "mlp_only_layers");
        Mixture::read_config(config, 128, 8)
    }

    fn write_config(&self, llama: &LlamaConfig, config: &mut Json) {
        config["use_sliding_window"] = self.sliding_window.is_some().into();
        config["sliding_window"] = json!(self.sliding_window);
        config["moe_intermediate_size"] = self.expert_width.unwrap_or(llama.mlp_width).into();
        config["norm_topk_prob"] = self.renormalise.into();
        config["mlp_only_layers"] = json!(self.dense_layers);
        config["decoder_sparse_step"] = 1.into();
        self.mixture.write_config("num_experts", config);
    }
}
