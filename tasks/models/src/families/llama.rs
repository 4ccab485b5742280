//! Llama's form: RMSNorm, rotary positions, grouped-query attention and SwiGLU. With biases on its queries,
//! keys and values it is also Qwen2. Its tensors have the names and layouts of Hugging Face's.

use burn::tensor::{Device, TensorData};
use manynode_base::settings::{Settings, check, no_key};
use manynode_base::{Error, Result, require, settings};
use manynode_train::layers::{Heads, Rotary};
use manynode_train::weights::Weights;
use serde_json::{Value as Json, json};

use super::check_layers;
use super::layouts::{HEAD, add_zero_biases, tie};
use super::rope_scaling::{RopeScaling, Yarn, check_positive, check_theta, read_rotary_positions};
use crate::config_file::{ConfigFile, Shape};
use crate::decoder::{self, Architecture, Block, Decoder, Family, Form, Hidden, Layer, Lora, Role};
use crate::{LARGEST, check_size, read_optional};

pub(super) const USUAL_TARGETS: [&str; 2] = ["q_proj", "v_proj"];

/// The decoder that a [`LlamaConfig`] makes.
pub type Llama = Decoder;

settings! {
    #[open]
    /// Describes a Llama.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct LlamaConfig {
        /// The number of different tokens.
        pub vocab: usize = 0, read no_key;
        /// The number of blocks.
        pub layers: usize = 2, check check_layers;
        /// The heads of queries in each block.
        pub heads: usize = 4;
        /// The heads of keys and values, which those share.
        pub kv_heads: usize = 4,
            read |own, section, key| section.get(key, if section.was_given("heads") { heads } else { own });
        /// The width of the residual stream.
        pub width: usize = 64, check check_size;
        /// The width of a head, if that is not `width / heads`.
        pub head_dim: Option<usize> = None, check check::if_set(check_size);
        /// The width inside each block's MLP.
        pub mlp_width: usize = Self::usual_mlp_width(64), check check_size,
            read |own, section, key| {
                section.get(key, if section.was_given("width") { Self::usual_mlp_width(width) } else { own })
            };
        /// The length of the sequences that it trains on.
        pub context: usize = 64, check check_size;
        /// The longest sequence that it was made for, if that is longer. Sampling looks back this far.
        pub max_context: Option<usize> = None;
        /// The base of the rotary positions' wavelengths.
        pub rope_theta: f64 = 10_000.0, check check_theta;
        /// How those wavelengths are stretched, as in Llama 3.
        pub rope_scaling: Option<RopeScaling> = None, read read_optional;
        /// How YaRN stretches them.
        pub yarn: Option<Yarn> = None, read read_optional;
        /// Whether these are the settings that another family shares with the Llama.
        pub(super) is_shared: bool = false, read no_key;
        /// Whether queries, keys and values have biases, as in Qwen2.
        pub qkv_bias: bool = false, when !is_shared;
        /// What RMSNorm adds to the mean square.
        pub norm_eps: f64 = 1e-5, check check_positive;
        /// Whether the output layer is the token embedding.
        pub tie_embeddings: bool = true;
        /// The probability of dropout on the embeddings and on what each half of a block adds.
        pub dropout: f64 = 0.0, check check::below_one;
        /// If it is set, the model is frozen and only adapters are trained.
        pub lora: Option<Lora> = None, read |on, section, _| Lora::read(on, section, &USUAL_TARGETS);
    }
}

impl LlamaConfig {
    /// Two blocks of width 64 with 4 heads that share nothing, a context of 64, and tied embeddings.
    pub fn new(vocab: usize) -> Self {
        Self { vocab, ..Self::default() }
    }

    /// 8/3 of `width`, rounded up to a multiple of 64. The MLP then has as many parameters as a GPT's.
    pub fn usual_mlp_width(width: usize) -> usize {
        width.div_ceil(24).saturating_mul(64)
    }

    /// The number of parameters that it will have, if the sizes can work.
    pub fn params(&self) -> Result<usize> {
        decoder::params(self, self.vocab)
    }

    /// Makes the model, with every matrix drawn from a normal distribution of deviation 0.02.
    pub fn init(&self, seed: u64, device: &Device) -> Result<Llama> {
        Decoder::new(self, self.vocab, seed, device)
    }

    fn check(&self) -> Result<()> {
        self.check_settings("model")?;
        let Self { heads, kv_heads, width, .. } = *self;
        if let Some(longest) = self.max_context {
            let allowed = format!("at most `model.max_context`, which is {longest}");
            require(self.context <= longest, "model.context", allowed, self.context)?;
        }
        if let Some(head_dim) = self.head_dim {
            require(head_dim.is_multiple_of(2), "model.head_dim", "even", head_dim)?;
            check_size("model.heads", heads)?;
            let allowed = format!("at most {}, with {heads} heads", LARGEST / heads);
            require(head_dim <= LARGEST / heads, "model.head_dim", allowed, head_dim)?;
        } else {
            let allowed = format!(
                "a number that cuts `model.width`, which is {width}, into heads of even width"
            );
            require(width.is_multiple_of(heads.saturating_mul(2)), "model.heads", allowed, heads)?;
        }
        let allowed = format!("a divisor of `model.heads`, which is {heads}");
        require(heads.is_multiple_of(kv_heads), "model.kv_heads", allowed, kv_heads)?;
        if self.rope_scaling.is_some() && self.yarn.is_some() {
            return Err(Error::setting(
                "model.yarn",
                "cannot be set together with `model.rope_scaling`",
            ));
        }
        self.yarn.iter().try_for_each(Yarn::check)?;
        self.rope_scaling.iter().try_for_each(RopeScaling::check)
    }

    /// For a `family` that stretches its positions in neither of the Llama's ways.
    pub(super) fn refuse_scaling(&self, family: &str) -> Result<()> {
        let key = self.rope_scaling.as_ref().map(|_| "model.rope_scaling");
        match key.or(self.yarn.as_ref().map(|_| "model.yarn")) {
            Some(key) => Err(Error::setting(key, format!("cannot be set for {family}"))),
            None => Ok(()),
        }
    }

    pub(super) fn head_width(&self) -> usize {
        self.head_dim.unwrap_or(self.width / self.heads.max(1))
    }

    fn rotary(&self) -> Rotary {
        let plain = Rotary::new(self.head_width(), self.rope_theta);
        match (&self.rope_scaling, &self.yarn) {
            (Some(scaling), _) => plain.map_frequencies(|frequency| scaling.scale(frequency)),
            (_, Some(yarn)) => yarn.rotary(self.head_width(), self.rope_theta),
            _ => plain,
        }
    }

    /// Reads the keys of a `config.json` that all families like it have, and returns the longest sequence.
    pub(super) fn read_shared(config: &mut ConfigFile) -> Result<usize> {
        config.take::<usize>("model.layers", "num_hidden_layers", None)?;
        let heads: usize = config.take("model.heads", "num_attention_heads", None)?;
        config.take("model.kv_heads", "num_key_value_heads", Some(heads))?;
        let width: usize = config.take("model.width", "hidden_size", None)?;
        config.take::<usize>("model.mlp_width", "intermediate_size", None)?;
        config.take("model.norm_eps", "rms_norm_eps", Some(1e-6))?;
        config.take("model.tie_embeddings", "tie_word_embeddings", Some(false))?;
        config.take::<usize>("data.vocab", "vocab_size", None)?;
        let max_context = config.take("model.max_context", "max_position_embeddings", None)?;
        read_rotary_positions(config, max_context)?;
        if config.get("head_dim").is_some_and(|it| *it != width / heads.max(1)) {
            config.take::<usize>("model.head_dim", "head_dim", None)?;
        }
        if config.get("hidden_act") != Some(&json!("swish")) {
            config.require("hidden_act", "silu")?;
        }
        Ok(max_context)
    }

    /// Writes those, with the rotary positions as version 4 of `transformers` has them, which version 5 reads too.
    pub(super) fn write_shared(&self, model_type: &str, class: &str) -> Json {
        let scaling = self.rope_scaling.as_ref().map(RopeScaling::to_json);
        let mut config = json!({
            "model_type": model_type,
            "architectures": [class],
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "hidden_act": "silu",
            "max_position_embeddings": self.max_context.unwrap_or(self.context),
            "rope_theta": self.rope_theta,
            "rope_scaling": scaling.or(self.yarn.as_ref().map(Yarn::to_json)),
            "rms_norm_eps": self.norm_eps,
            "tie_word_embeddings": self.tie_embeddings,
        });
        // Some families have another default than this.
        if self.head_dim.is_some() || self.is_shared {
            config["head_dim"] = self.head_width().into();
        }
        config
    }
}

impl Family for LlamaConfig {
    fn kind(&self) -> &'static str {
        "llama"
    }

    fn model_types(&self) -> Vec<&'static str> {
        vec!["llama", "qwen2"]
    }

    fn context_length(&self) -> usize {
        self.context
    }

    fn adapters(&self) -> Option<&Lora> {
        self.lora.as_ref()
    }

    fn architecture(&self, vocab: usize) -> Result<Architecture> {
        self.check()?;
        let Self { context, heads, kv_heads, width, mlp_width, .. } = *self;
        let head_width = self.head_width();
        let linear = |role, path, purpose, inputs, outputs| Layer {
            purpose,
            has_bias: self.qkv_bias && role == Role::AttentionInput,
            ..Layer::new(role, Form::Projection, path, inputs, outputs)
        };
        let of_heads = |path, purpose, heads| {
            linear(Role::AttentionInput, path, purpose, width, heads * head_width)
        };
        let layers = vec![
            of_heads("self_attn.q_proj", "queries", heads),
            of_heads("self_attn.k_proj", "keys", kv_heads),
            of_heads("self_attn.v_proj", "values", kv_heads),
            linear(Role::AttentionOutput, "self_attn.o_proj", "output", heads * head_width, width),
            linear(Role::MlpInput, "mlp.gate_proj", "gate", width, mlp_width),
            linear(Role::MlpInput, "mlp.up_proj", "up", width, mlp_width),
            linear(Role::MlpOutput, "mlp.down_proj", "down", mlp_width, width),
            Layer::rms_norm(Role::AttentionNorm, "input_layernorm", width),
            Layer::rms_norm(Role::MlpNorm, "post_attention_layernorm", width),
        ];
        let tokens = Layer::new(Role::Tokens, Form::Table, "model.embed_tokens", vocab, width);
        let mut after = vec![Layer::rms_norm(Role::FinalNorm, "model.norm", width)];
        if !self.tie_embeddings {
            after.push(linear(Role::Head, "lm_head", "head", width, vocab));
        }
        Ok(Architecture {
            context,
            max_context: self.max_context.unwrap_or(context),
            heads: Heads::new(heads, kv_heads),
            head_width,
            attention_scale: None,
            embedding_scale: None,
            hidden: Hidden::Swiglu,
            norm_eps: self.norm_eps,
            dropout: self.dropout,
            lora: self.lora.clone().map(|lora| lora.or_targets(&USUAL_TARGETS)),
            before: vec![Layer { purpose: "tokens", ..tokens }],
            blocks_path: "model.layers",
            published_blocks_path: "model.layers",
            blocks: vec![
                Block { layers, rotary: Some(self.rotary()), window: None, routing: None };
                self.layers
            ],
            after,
        })
    }

    fn read_config(&self, mut config: ConfigFile) -> Result<Shape> {
        let usual_context = if config.model_type()? == "qwen2" {
            config.require("use_sliding_window", false)?;
            let layer_types: Vec<String> = config.read("layer_types", Some(Vec::new()))?;
            if layer_types.iter().any(|layer| layer != "full_attention") {
                return Err(config.unsupported("layer_types", "full_attention"));
            }
            config.state("model.qkv_bias", true, "model_type");
            32_768
        } else {
            config.require("mlp_bias", false)?;
            config.require("sliding_window", Json::Null)?;
            // The bias that this also gives `o_proj` is checked with the weights.
            config.take("model.qkv_bias", "attention_bias", Some(false))?;
            2048
        };
        config.add_defaults(&json!({ "max_position_embeddings": usual_context }));
        let max_context = Self::read_shared(&mut config)?;
        Ok(config.finish(max_context))
    }

    fn import(&self, _: &Architecture, weights: &mut Weights) -> Result<()> {
        // A model that was saved without its output layer lacks this prefix.
        if weights.tensors.contains_key("embed_tokens.weight") {
            weights.rename(|name| format!("model.{name}"));
        }
        // Older files store these, which follow from the settings.
        weights.tensors.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        remove_output_biases(weights)?;
        if self.tie_embeddings && !tie(weights, "model.embed_tokens.weight") {
            let problem = format!(
                "has an `{HEAD}` that is not its embedding, whatever `tie_word_embeddings` says; set `model.tie_embeddings = false`"
            );
            return Err(Error::input(weights.origin(), problem));
        }
        Ok(())
    }

    fn export(&self, weights: &mut Weights, base_type: Option<&str>) -> Json {
        // `transformers` gives every Qwen2 Qwen's way of tokenizing, whatever its files say.
        if base_type == Some("qwen2") {
            return self.write_shared("qwen2", "Qwen2ForCausalLM");
        }
        let mut config = self.write_shared("llama", "LlamaForCausalLM");
        config["attention_bias"] = self.qkv_bias.into();
        add_zero_biases(weights, |layer| self.qkv_bias && layer.ends_with("o_proj"));
        config
    }
}

/// `attention_bias` gives `o_proj` a bias too. Where that is zero, the model is ours with `qkv_bias`.
fn remove_output_biases(weights: &mut Weights) -> Result<()> {
    let is_zero_bias = |name: &String, bias: &mut TensorData| {
        name.ends_with("o_proj.bias") && bias.iter::<f32>().all(|value| value == 0.0)
    };
    let removed = weights.tensors.extract_if(.., is_zero_bias).count();
    let layers = weights.tensors.keys().filter(|name| name.ends_with("o_proj.weight")).count();
    if removed < layers
        && weights.note.is_none()
        && let Ok(Some(config)) = ConfigFile::of(weights.origin())
        && config.get("attention_bias") == Some(&json!(true))
        && config.model_type()? != "qwen2"
    {
        let problem = "has `attention_bias` = true, and manynode implements that only where the bias of `o_proj` is zero";
        return Err(Error::input(config.path, problem));
    }
    Ok(())
}
