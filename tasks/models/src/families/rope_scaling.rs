//! How Llama 3 stretches its rotary positions over a longer context.

use std::f32::consts::TAU;

use manynode_base::settings::check;
use manynode_base::{Result, require, settings};
use serde_json::{Value as Json, json};

use crate::config_file::ConfigFile;

settings! {
    /// Llama 3's scaling of rotary positions. The defaults are those of Llama 3.1.
    ///
    /// A frequency that makes few turns within the original context is divided by `factor`, one that
    /// makes many stays, and those between are blended.
    #[derive(Debug, PartialEq)]
    pub struct RopeScaling {
        /// Sets what the lowest frequencies are divided by.
        pub factor: f64 = 8.0, check |key, factor| require((1.0..1e9).contains(&factor), key, "from 1 to 1e9", factor);
        /// Sets the number of turns below which a frequency is divided.
        pub low_freq_factor: f64 = 1.0, check check::non_negative;
        /// Sets the number of turns above which a frequency stays.
        pub high_freq_factor: f64 = 4.0, check check::non_negative;
        /// Sets the context that the model was first trained with.
        pub original_context: usize = 8192, check check::at_least_one;
    }
}

impl RopeScaling {
    pub(super) fn check(&self) -> Result<()> {
        settings::Settings::check_settings(self, "model.rope_scaling")?;
        let Self { low_freq_factor: low, high_freq_factor: high, .. } = *self;
        let allowed = format!("above `low_freq_factor`, which is {low}");
        require(high > low, "model.rope_scaling.high_freq_factor", allowed, high)
    }

    pub(super) fn scale(&self, frequency: f32) -> f32 {
        let low = self.low_freq_factor as f32;
        let high = self.high_freq_factor as f32;
        let turns = self.original_context as f32 / (TAU / frequency);
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        (1.0 - kept) * frequency / self.factor as f32 + kept * frequency
    }

    /// As Hugging Face's `config.json` has it.
    pub(super) fn to_json(&self) -> Json {
        json!({
            "rope_type": "llama3",
            "factor": self.factor,
            "low_freq_factor": self.low_freq_factor,
            "high_freq_factor": self.high_freq_factor,
            "original_max_position_embeddings": self.original_context,
        })
    }
}

/// Version 5 of `transformers` keeps them all in `rope_parameters`. Earlier ones have `rope_scaling`,
/// with `rope_theta` beside it.
pub(super) fn read_rotary_positions(config: &mut ConfigFile) -> Result<()> {
    let has_scaling = config.get("rope_scaling").is_some_and(|scaling| *scaling != json!({}));
    let table = if has_scaling { "rope_scaling" } else { "rope_parameters" };
    let within = |key: &str| format!("{table}.{key}");
    config.take(
        "model.rope_theta",
        config.either(&within("rope_theta"), "rope_theta"),
        Some(10_000.0),
    )?;
    config
        .require(config.either(&within("partial_rotary_factor"), "partial_rotary_factor"), 1.0)?;

    let type_key = config.either(&within("rope_type"), &within("type")).to_owned();
    match config.read(&type_key, Some("default".to_owned()))?.as_str() {
        "default" => return Ok(()),
        "llama3" => {}
        _ => return Err(config.unsupported(&type_key, "default and llama3")),
    }
    config.take::<f64>("model.rope_scaling.factor", &within("factor"), None)?;
    config.take::<f64>("model.rope_scaling.low_freq_factor", &within("low_freq_factor"), None)?;
    config.take::<f64>("model.rope_scaling.high_freq_factor", &within("high_freq_factor"), None)?;
    // For this key alone, the outer one counts first.
    let outer = "original_max_position_embeddings";
    config.take::<usize>(
        "model.rope_scaling.original_context",
        config.either(outer, &within(outer)),
        None,
    )?;
    Ok(())
}
