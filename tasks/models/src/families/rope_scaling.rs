//! The ways to stretch rotary positions over a longer context.

use std::f32::consts::TAU;

use manynode_base::settings::check;
use manynode_base::{Result, require, settings};
use manynode_train::layers::Rotary;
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
        pub factor: f64 = 8.0, check check_factor;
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

settings! {
    /// YaRN (Peng et al., 2023). It blends as [`RopeScaling`] does, but evenly over the pairs of a head, and
    /// it sharpens attention.
    #[derive(Debug, PartialEq)]
    pub struct Yarn {
        /// Sets what the lowest frequencies are divided by.
        pub factor: f64 = 4.0, check check_factor;
        /// Sets the context that the model was first trained with.
        pub original_context: usize = 32_768, check check::at_least_one;
        /// Sets the number of turns below which a frequency is divided.
        pub beta_slow: f64 = 1.0, check check_positive;
        /// Sets the number of turns above which a frequency stays.
        pub beta_fast: f64 = 32.0, check check_positive;
        /// Sets the factor on queries and on keys. Without one it is `1 + ln(factor) / 10`.
        pub attention_factor: Option<f64> = None, check check::if_set(check_positive);
    }
}

impl Yarn {
    pub(super) fn check(&self) -> Result<()> {
        settings::Settings::check_settings(self, "model.yarn")?;
        let allowed = format!("at least `beta_slow`, which is {}", self.beta_slow);
        require(self.beta_fast >= self.beta_slow, "model.yarn.beta_fast", allowed, self.beta_fast)
    }

    pub(super) fn rotary(&self, head_width: usize, theta: f64) -> Rotary {
        let pair_with = |turns: f64| {
            let wavelength = self.original_context as f64 / turns;
            head_width as f64 * (wavelength / std::f64::consts::TAU).ln() / (2.0 * theta.ln())
        };
        let first = pair_with(self.beta_fast).floor().max(0.0) as f32;
        let last = pair_with(self.beta_slow).ceil().min(head_width as f64 - 1.0) as f32;
        let blended = if first == last { 0.001 } else { last - first };
        let frequency = |(pair, divisor): (usize, f32)| {
            let kept = 1.0 - ((pair as f32 - first) / blended).clamp(0.0, 1.0);
            1.0 / (self.factor as f32 * divisor) * (1.0 - kept) + 1.0 / divisor * kept
        };
        let frequencies = divisors(head_width, theta).enumerate().map(frequency).collect();
        let factor = self.attention_factor.unwrap_or(1.0 + 0.1 * self.factor.ln());
        Rotary::from_frequencies(frequencies).scaled(factor as f32)
    }

    /// As Hugging Face's `config.json` has it.
    pub(super) fn to_json(&self) -> Json {
        let mut json = json!({
            "rope_type": "yarn",
            "factor": self.factor,
            "beta_slow": self.beta_slow,
            "beta_fast": self.beta_fast,
            "original_max_position_embeddings": self.original_context,
        });
        if let Some(factor) = self.attention_factor {
            json["attention_factor"] = factor.into();
        }
        json
    }
}

/// For each pair of `width` values, what its position is divided by, rounded as in `transformers`.
pub(super) fn divisors(width: usize, theta: f64) -> impl Iterator<Item = f32> {
    (0..width / 2).map(move |pair| (theta as f32).powf((2 * pair) as f32 / width as f32))
}

pub(super) fn check_factor(key: &str, factor: f64) -> Result<()> {
    require((1.0..1e9).contains(&factor), key, "from 1 to 1e9", factor)
}

pub(super) fn check_theta(key: &str, theta: f64) -> Result<()> {
    require(theta >= 1.0 && (theta as f32).is_normal(), key, "1 or more and finite", theta)
}

pub(super) fn check_positive(key: &str, value: f64) -> Result<()> {
    require(value > 0.0 && (value as f32).is_normal(), key, "above 0 and finite", value)
}

/// The object of a `config.json` that describes its rotary positions. Version 5 of `transformers` keeps all in
/// `rope_parameters`. Earlier ones have `rope_scaling`, with `rope_theta` beside it.
#[derive(Clone, Copy)]
pub(super) struct RopeKeys(pub(super) &'static str);

impl RopeKeys {
    pub(super) fn of(config: &ConfigFile) -> Self {
        let has_scaling = config.get("rope_scaling").is_some_and(|scaling| *scaling != json!({}));
        Self(if has_scaling { "rope_scaling" } else { "rope_parameters" })
    }

    pub(super) fn within(self, key: &str) -> String {
        format!("{}.{key}", self.0)
    }

    /// The key within the object if it is there, and otherwise the one beside the object.
    pub(super) fn or_beside(self, config: &ConfigFile, key: &str) -> String {
        config.either(&self.within(key), key).into()
    }

    /// The key that names the way of scaling.
    pub(super) fn of_type(self, config: &ConfigFile) -> String {
        config.either(&self.within("rope_type"), &self.within("type")).into()
    }

    /// For this key alone, the outer one counts first.
    pub(super) fn of_original_context(self, config: &ConfigFile) -> String {
        let key = "original_max_position_embeddings";
        config.either(key, &self.within(key)).into()
    }
}

/// Leaves `config` with unscaled rotary positions of this base, once a family has read its own scaling.
pub(super) fn set_plain(config: &mut ConfigFile, theta: f64) {
    config.set("rope_theta", theta.into());
    for key in ["rope_scaling", "rope_parameters", "partial_rotary_factor"] {
        config.set(key, Json::Null);
    }
}

pub(super) fn read_rotary_positions(config: &mut ConfigFile, max_context: usize) -> Result<()> {
    let keys = RopeKeys::of(config);
    config.take("model.rope_theta", &keys.or_beside(config, "rope_theta"), Some(10_000.0))?;
    config.require(&keys.or_beside(config, "partial_rotary_factor"), 1.0)?;
    let original_context = keys.of_original_context(config);
    match config.read(&keys.of_type(config), Some("default".to_owned()))?.as_str() {
        "default" => {}
        "llama3" => {
            config.take::<f64>("model.rope_scaling.factor", &keys.within("factor"), None)?;
            config.take::<f64>(
                "model.rope_scaling.low_freq_factor",
                &keys.within("low_freq_factor"),
                None,
            )?;
            config.take::<f64>(
                "model.rope_scaling.high_freq_factor",
                &keys.within("high_freq_factor"),
                None,
            )?;
            config.take::<usize>("model.rope_scaling.original_context", &original_context, None)?;
        }
        "yarn" => {
            config.take::<f64>("model.yarn.factor", &keys.within("factor"), None)?;
            config.take("model.yarn.original_context", &original_context, Some(max_context))?;
            config.take("model.yarn.beta_slow", &keys.within("beta_slow"), Some(1.0))?;
            config.take("model.yarn.beta_fast", &keys.within("beta_fast"), Some(32.0))?;
            config.take_if_given::<f64>(
                "model.yarn.attention_factor",
                &keys.within("attention_factor"),
            )?;
            config.require(&keys.within("truncate"), true)?;
            config.require(&keys.within("mscale_all_dim"), Json::Null)?;
        }
        _ => return Err(config.unsupported(&keys.of_type(config), "default, llama3 and yarn")),
    }
    Ok(())
}
