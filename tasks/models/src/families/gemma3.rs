//! Gemma 3, for text. Most of its blocks have a sliding window, and rotary positions of their own. It has norms
//! before and after attention and the MLP and on each head, whose gains are stored less 1, and a gate of GELU.

use manynode_base::settings::check;
use manynode_base::{Result, settings};
use manynode_train::layers::Rotary;
use serde_json::{Value as Json, json};

use super::like_llama::{Variant, add_head_norms};
use super::llama::LlamaConfig;
use super::rope_scaling::{RopeKeys, check_factor, check_theta, set_plain};
use super::windows::Windows;
use crate::check_size;
use crate::config_file::ConfigFile;
use crate::decoder::{Architecture, Form, Hidden, Layer, Role};

settings! {
    #[open]
    #[derive(Debug)]
    pub(super) struct Gemma3 {
        /// The tokens that each token sees in a block with a window, itself among them.
        sliding_window: usize = 512, check check_size;
        /// The blocks that have this window, if those are not five of every six.
        sliding_layers: Option<Vec<usize>> = None;
        /// The `rope_theta` of those blocks.
        local_rope_theta: f64 = 10_000.0, check check_theta;
        /// What the positions of the other blocks are divided by.
        rope_factor: f64 = 1.0, check check_factor;
        /// The square of what the scores of attention are divided by, if that is not the width of a head.
        query_scalar: Option<usize> = None, check check::if_set(check_size);
    }
}

impl Gemma3 {
    fn sliding_blocks(&self, layers: usize) -> Vec<usize> {
        self.sliding_layers
            .clone()
            .unwrap_or_else(|| (0..layers).filter(|it| it % 6 != 5).collect())
    }
}

impl Variant for Gemma3 {
    const KIND: &str = "gemma3";
    const MODEL_TYPE: &str = "gemma3_text";
    const CLASS: &str = "Gemma3ForCausalLM";

    fn change(&self, llama: &LlamaConfig, architecture: &mut Architecture) -> Result<()> {
        llama.refuse_scaling("a Gemma, which has `model.rope_factor`")?;
        let blocks = self.sliding_blocks(llama.layers);
        Windows { window: Some(self.sliding_window), blocks: Some(&blocks) }.apply(architecture)?;
        architecture.hidden = Hidden::Geglu;
        architecture.embedding_scale = Some((llama.width as f64).sqrt());
        architecture.attention_scale = self.query_scalar.map(|it| (it as f64).powf(-0.5));

        let head_width = llama.head_width();
        let local = Rotary::new(head_width, self.local_rope_theta);
        let global = Rotary::new(head_width, llama.rope_theta)
            .map_frequencies(|it| it / self.rope_factor as f32);
        let norms = [
            Layer::rms_norm(Role::AttentionOutputNorm, "post_attention_layernorm", llama.width),
            Layer::rms_norm(Role::MlpNorm, "pre_feedforward_layernorm", llama.width),
            Layer::rms_norm(Role::MlpOutputNorm, "post_feedforward_layernorm", llama.width),
        ];
        for block in &mut architecture.blocks {
            block.rotary = Some(if block.window.is_some() { &local } else { &global }.clone());
            block.replace(&[Role::MlpNorm], norms.clone());
            add_head_norms(block, head_width, head_width);
        }
        let in_blocks = architecture.blocks.iter_mut().flat_map(|block| &mut block.layers);
        for norm in in_blocks.chain(&mut architecture.after).filter(|it| it.form == Form::RmsNorm) {
            norm.form = Form::OffsetRmsNorm;
        }
        Ok(())
    }

    fn read_config(config: &mut ConfigFile) -> Result<()> {
        config.add_defaults(&json!({
            "vocab_size": 262_208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131_072,
            "sliding_window": 4096,
            "tie_word_embeddings": true,
        }));
        config.require("hidden_activation", "gelu_pytorch_tanh")?;
        config.set("hidden_act", Json::Null);
        config.require("attn_logit_softcapping", Json::Null)?;
        config.require("final_logit_softcapping", Json::Null)?;
        config.require("use_bidirectional_attention", false)?;
        config.take("model.query_scalar", "query_pre_attn_scalar", Some(256usize))?;
        let period: usize = config.read("sliding_window_pattern", Some(6))?;
        Windows::read(config, |block| !(block + 1).is_multiple_of(period))?;

        let local = RopeKeys("rope_parameters.sliding_attention");
        config.require(&local.of_type(config), "default")?;
        let theta = config.either(&local.within("rope_theta"), "rope_local_base_freq").to_owned();
        config.take("model.local_rope_theta", &theta, Some(10_000.0))?;
        let global = RopeKeys("rope_parameters.full_attention");
        let scaling =
            Some(RopeKeys::of(config)).filter(|it| it.0 == "rope_scaling").unwrap_or(global);
        match config.read(&scaling.of_type(config), Some("default".to_owned()))?.as_str() {
            "default" => config.state("model.rope_factor", 1.0, &scaling.of_type(config)),
            "linear" => {
                config.take::<f64>("model.rope_factor", &scaling.within("factor"), None)?;
            }
            _ => return Err(config.unsupported(&scaling.of_type(config), "default and linear")),
        }
        let theta = config.read(&global.or_beside(config, "rope_theta"), Some(1e6))?;
        set_plain(config, theta);
        Ok(())
    }

    fn write_config(&self, llama: &LlamaConfig, config: &mut Json) {
        let blocks = self.sliding_blocks(llama.layers);
        Windows { window: Some(self.sliding_window), blocks: Some(&blocks) }
            .write(llama.layers, config);
        config["hidden_act"] = "gelu_pytorch_tanh".into();
        config["hidden_activation"] = "gelu_pytorch_tanh".into();
        config["query_pre_attn_scalar"] = self.query_scalar.unwrap_or(llama.head_width()).into();
        config["rope_local_base_freq"] = self.local_rope_theta.into();
        if self.rope_factor != 1.0 {
            config["rope_scaling"] = json!({ "rope_type": "linear", "factor": self.rope_factor });
        }
    }
}
