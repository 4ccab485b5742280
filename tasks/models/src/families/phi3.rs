//! Phi-3: a Llama with one matrix for queries, keys and values, and one for the MLP's gate and what it
//! multiplies. Its rotary positions may turn only a part of each head, and may be scaled by LongRoPE.

use manynode_base::settings::{Settings, check};
use manynode_base::{Result, require, settings};
use manynode_train::layers::Rotary;
use serde_json::{Value as Json, json};

use super::like_llama::Variant;
use super::llama::LlamaConfig;
use super::rope_scaling::{RopeKeys, check_positive, divisors, set_plain};
use super::windows::Windows;
use crate::config_file::ConfigFile;
use crate::decoder::{Architecture, Form, Layer, Role};
use crate::{check_size, read_optional};

settings! {
    #[open]
    #[derive(Debug)]
    pub(super) struct Phi3 {
        /// The tokens that each token sees, itself among them, if those are not all before it.
        sliding_window: Option<usize> = None, check check::if_set(check_size);
        /// The share of each head that rotary positions turn.
        rotary_share: f64 = 1.0, check check::positive_share;
        /// How their frequencies are scaled.
        longrope: Option<LongRope> = None, read read_optional;
    }
}

settings! {
    #[open]
    /// LongRoPE (Ding et al., 2024). In `transformers` a text that grows beyond `original_context` changes all its
    /// positions, so the model is used within that.
    #[derive(Debug)]
    struct LongRope {
        /// What each pair's frequency is divided by.
        short_factor: Vec<f64> = Vec::new();
        /// The same beyond `original_context`, which is only kept for an export.
        long_factor: Vec<f64> = Vec::new();
        /// The context that the model was first trained with.
        original_context: usize = 4096, check check_size;
        /// The factor on what is turned of queries and keys.
        attention_factor: f64 = 1.0, check check_positive;
    }
}

impl Phi3 {
    fn rotary(&self, llama: &LlamaConfig) -> Result<Rotary> {
        let turned = (llama.head_width() as f64 * self.rotary_share) as usize;
        let is_even = turned > 0 && turned.is_multiple_of(2);
        require(
            is_even,
            "model.rotary_share",
            "an even number of a head's values",
            self.rotary_share,
        )?;
        let divisors = divisors(turned, llama.rope_theta);
        let Some(longrope) = &self.longrope else {
            return Ok(Rotary::from_frequencies(divisors.map(f32::recip).collect()));
        };
        longrope.check_settings("model.longrope")?;
        let LongRope { short_factor, long_factor, original_context, attention_factor } = longrope;
        for (key, factors) in [
            ("model.longrope.short_factor", short_factor),
            ("model.longrope.long_factor", long_factor),
        ] {
            require(
                factors.len() == turned / 2,
                key,
                format!("{} numbers", turned / 2),
                factors.len(),
            )?;
            factors.iter().try_for_each(|&factor| check_positive(key, factor))?;
        }
        let allowed =
            format!("at most `model.longrope.original_context`, which is {original_context}");
        require(llama.context <= *original_context, "model.context", allowed, llama.context)?;
        let frequencies =
            divisors.zip(short_factor).map(|(it, &factor)| 1.0 / (factor as f32 * it));
        Ok(Rotary::from_frequencies(frequencies.collect()).scaled(*attention_factor as f32))
    }
}

impl Variant for Phi3 {
    const KIND: &str = "phi3";
    const MODEL_TYPE: &str = "phi3";
    const CLASS: &str = "Phi3ForCausalLM";
    const USUAL_TARGETS: &[&str] = &["qkv_proj"];

    fn change(&self, llama: &LlamaConfig, architecture: &mut Architecture) -> Result<()> {
        llama.refuse_scaling("a Phi-3, which has `model.longrope`")?;
        let rotary = self.rotary(llama)?;
        for block in &mut architecture.blocks {
            block.rotary = Some(rotary.clone());
            for (role, path) in
                [(Role::AttentionInput, "self_attn.qkv_proj"), (Role::MlpInput, "mlp.gate_up_proj")]
            {
                let outputs = block.with_role(role).map(|layer| layer.outputs).sum();
                block.replace(
                    &[role],
                    [Layer::new(role, Form::Projection, path, llama.width, outputs)],
                );
            }
        }
        if let Some(longrope) = &self.longrope {
            architecture.max_context = architecture.max_context.min(longrope.original_context);
        }
        Windows::everywhere(self.sliding_window).apply(architecture)
    }

    fn read_config(config: &mut ConfigFile) -> Result<()> {
        config.add_defaults(&json!({
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        }));
        config.take_if_given::<usize>("model.sliding_window", "sliding_window")?;
        let keys = RopeKeys::of(config);
        config.take(
            "model.rotary_share",
            &keys.or_beside(config, "partial_rotary_factor"),
            Some(1.0),
        )?;
        match config.read(&keys.of_type(config), Some("default".to_owned()))?.as_str() {
            "default" => {}
            "longrope" | "su" | "yarn" => read_longrope(config, keys)?,
            _ => return Err(config.unsupported(&keys.of_type(config), "default and longrope")),
        }
        let theta = config.read(&keys.or_beside(config, "rope_theta"), Some(10_000.0))?;
        set_plain(config, theta);
        Ok(())
    }

    fn write_config(&self, llama: &LlamaConfig, config: &mut Json) {
        config["sliding_window"] = json!(self.sliding_window);
        config["partial_rotary_factor"] = self.rotary_share.into();
        config["original_max_position_embeddings"] =
            llama.max_context.unwrap_or(llama.context).into();
        if let Some(longrope) = &self.longrope {
            config["original_max_position_embeddings"] = longrope.original_context.into();
            config["rope_scaling"] = json!({
                "rope_type": "longrope",
                "short_factor": longrope.short_factor,
                "long_factor": longrope.long_factor,
                "attention_factor": longrope.attention_factor,
            });
        }
    }
}

fn read_longrope(config: &mut ConfigFile, keys: RopeKeys) -> Result<()> {
    config.take::<Vec<f64>>("model.longrope.short_factor", &keys.within("short_factor"), None)?;
    config.take::<Vec<f64>>("model.longrope.long_factor", &keys.within("long_factor"), None)?;
    let original: usize =
        config.take("model.longrope.original_context", &keys.of_original_context(config), None)?;
    let longest: usize = config.read("max_position_embeddings", None)?;
    let factor = config.read(&keys.within("factor"), Some(longest as f64 / original as f64))?;
    let usual = (1.0 + factor.max(1.0).ln() / (original as f64).ln()).sqrt();
    config.take(
        "model.longrope.attention_factor",
        &keys.within("attention_factor"),
        Some(usual),
    )?;
    config.limit_context(original);
    Ok(())
}
