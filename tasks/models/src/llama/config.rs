//! The settings of a Llama.

use burn::tensor::Device;
use manynode_base::settings::{Section, Settings};
use manynode_base::{Result, require};
use manynode_data::Schema;
use manynode_train::layers::Heads;
use manynode_train::weights::Weights;
use manynode_train::{ModelSize, Span};

use super::{HEAD, Llama, RopeScaling, TABLE};
use crate::decoder::{Sizes, multiplied_weights};
use crate::lora::{self, LinearLayer};
use crate::{Lora, ModelKind, Sampling, check_dropout, check_sizes, read_optional};

const USUAL_TARGETS: [&str; 2] = ["q_proj", "v_proj"];

/// Describes a [`Llama`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LlamaConfig {
    /// The number of different tokens.
    pub vocab: usize,
    /// The length of the sequences that it trains on.
    pub context: usize,
    /// The longest sequence that it was made for, if that is longer. Sampling looks back this far.
    pub max_context: Option<usize>,
    /// The number of blocks.
    pub layers: usize,
    /// The heads of queries in each block.
    pub heads: usize,
    /// The heads of keys and values, which those share.
    pub kv_heads: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The width inside each block's MLP.
    pub mlp_width: usize,
    /// The base of the rotary positions' wavelengths.
    pub rope_theta: f64,
    /// How those wavelengths are stretched, as in Llama 3.
    pub rope_scaling: Option<RopeScaling>,
    /// Whether queries, keys and values have biases, as in Qwen2.
    pub qkv_bias: bool,
    /// What RMSNorm adds to the mean square.
    pub norm_eps: f64,
    /// Whether the output layer is the token embedding.
    pub tie_embeddings: bool,
    /// The probability of dropout on the embeddings and on what each half of a block adds.
    pub dropout: f64,
    /// If it is set, the model is frozen and only adapters are trained.
    pub lora: Option<Lora>,
}

impl LlamaConfig {
    /// Two blocks of width 64 with 4 heads that share nothing, a context of 64, and tied embeddings.
    pub fn new(vocab: usize) -> Self {
        Self {
            vocab,
            context: 64,
            max_context: None,
            layers: 2,
            heads: 4,
            kv_heads: 4,
            width: 64,
            mlp_width: Self::usual_mlp_width(64),
            rope_theta: 10_000.0,
            rope_scaling: None,
            qkv_bias: false,
            norm_eps: 1e-5,
            tie_embeddings: true,
            dropout: 0.0,
            lora: None,
        }
    }

    /// 8/3 of `width`, rounded up to a multiple of 64. The MLP then has as many parameters as a GPT's.
    pub fn usual_mlp_width(width: usize) -> usize {
        width.div_ceil(24).saturating_mul(64)
    }

    /// The number of parameters that it will have, if the sizes can work.
    pub fn params(&self) -> Result<usize> {
        self.check()?;
        let Self { vocab, layers, width, mlp_width, .. } = *self;
        let biases = if self.qkv_bias { width + 2 * self.kv_width() } else { 0 };
        let block = (2 * width + 2 * self.kv_width() + 3 * mlp_width + 2) * width + biases;
        let tables = if self.tie_embeddings { 1 } else { 2 };
        let base = layers.saturating_mul(block).saturating_add((tables * vocab + 1) * width);
        Ok(base.saturating_add(self.adapter_params()?))
    }

    /// Its `lora`, with the usual targets if that names none.
    pub(crate) fn adapters(&self) -> Option<Lora> {
        Some(self.lora.clone()?.or_targets(&USUAL_TARGETS))
    }

    /// In the order in which a block holds them.
    pub(crate) fn linear_layers(&self) -> [LinearLayer; 7] {
        let Self { width, mlp_width, .. } = *self;
        let layer = |path, inputs, outputs| LinearLayer { path, inputs, outputs };
        [
            layer("self_attn.q_proj", width, width),
            layer("self_attn.k_proj", width, self.kv_width()),
            layer("self_attn.v_proj", width, self.kv_width()),
            layer("self_attn.o_proj", width, width),
            layer("mlp.gate_proj", width, mlp_width),
            layer("mlp.up_proj", width, mlp_width),
            layer("mlp.down_proj", mlp_width, width),
        ]
    }

    /// The settings must have been checked.
    pub(super) fn sizes(&self) -> Sizes {
        let Self { vocab, context, layers, heads, kv_heads, width, mlp_width, .. } = *self;
        let qkv = width + 2 * self.kv_width();
        Sizes {
            vocab,
            context,
            window: self.max_context.unwrap_or(context),
            layers,
            width,
            heads: Heads::new(heads, kv_heads),
            head_width: width / heads,
            kept_in_block: 5 * width + qkv + 3 * mlp_width,
            widest: qkv.max(2 * mlp_width),
            multiplied: multiplied_weights(&self.linear_layers(), layers, vocab * width),
            in_adapters: self.adapter_params().unwrap_or(0),
        }
    }

    fn model_size(&self) -> Result<ModelSize> {
        let params = self.params()?;
        let Self { vocab, width, .. } = *self;
        let before = vec![Span::embedding(TABLE, vocab, width)];
        let mut after = vec![Span::new("model.norm.weight", &[width])];
        if !self.tie_embeddings {
            after.push(Span::new(HEAD, &[vocab, width]));
        }
        self.sizes().model_size(params, before, |index| self.trained_in_block(index), after)
    }

    fn trained_in_block(&self, index: usize) -> Vec<Span> {
        let name = |rest: &str| format!("model.layers.{index}.{rest}");
        let layers = self.linear_layers();
        if let Some(lora) = self.adapters() {
            let spans = |layer: &LinearLayer| lora.spans(layer, &(name(layer.path) + ".lora"));
            return layers.iter().flat_map(spans).collect();
        }
        let mut spans = Vec::new();
        for (at, LinearLayer { path, inputs, outputs }) in layers.into_iter().enumerate() {
            spans.push(Span::new(name(path) + ".weight", &[outputs, inputs]));
            let makes_qkv = at < 3;
            if self.qkv_bias && makes_qkv {
                spans.push(Span::new(name(path) + ".bias", &[outputs]));
            }
        }
        let norms = ["input_layernorm.weight", "post_attention_layernorm.weight"];
        spans.extend(norms.map(|norm| Span::new(name(norm), &[self.width])));
        spans
    }

    fn adapter_params(&self) -> Result<usize> {
        let Some(lora) = self.adapters() else { return Ok(0) };
        Ok(self.layers.saturating_mul(lora.params_in_block(&self.linear_layers())?))
    }

    fn check(&self) -> Result<()> {
        let Self { heads, kv_heads, width, rope_theta, norm_eps, .. } = *self;
        check_sizes("data.vocab", &[self.vocab])?;
        check_sizes("model.context", &[self.context])?;
        if let Some(longest) = self.max_context {
            let allowed = format!("at most `model.max_context`, which is {longest}");
            require(self.context <= longest, "model.context", allowed, self.context)?;
        }
        check_sizes("model.layers", &[self.layers])?;
        check_sizes("model.width", &[width])?;
        check_sizes("model.mlp_width", &[self.mlp_width])?;
        let allowed =
            format!("a number that cuts `model.width`, which is {width}, into heads of even width");
        require(width.is_multiple_of(heads.saturating_mul(2)), "model.heads", allowed, heads)?;
        let allowed = format!("a divisor of `model.heads`, which is {heads}");
        require(heads.is_multiple_of(kv_heads), "model.kv_heads", allowed, kv_heads)?;
        let is_usable = |value: f64| value > 0.0 && (value as f32).is_normal();
        require(
            is_usable(rope_theta) && rope_theta >= 1.0,
            "model.rope_theta",
            "1 or more and finite",
            rope_theta,
        )?;
        require(is_usable(norm_eps), "model.norm_eps", "above 0 and finite", norm_eps)?;
        self.rope_scaling.iter().try_for_each(RopeScaling::check)?;
        check_dropout(self.dropout)
    }

    pub(super) fn kv_width(&self) -> usize {
        self.width / self.heads * self.kv_heads
    }
}

impl Settings for LlamaConfig {
    fn read_settings(mut self, section: &mut Section) -> Self {
        let defaults = self.clone();
        self.layers = section.field("layers", self.layers);
        self.heads = section.field("heads", self.heads);
        // Two defaults follow the setting before them, once that is changed.
        let kv_heads = if self.heads == defaults.heads { self.kv_heads } else { self.heads };
        self.kv_heads = section.field("kv_heads", kv_heads);
        self.width = section.field("width", self.width);
        if self.width != defaults.width {
            self.mlp_width = Self::usual_mlp_width(self.width);
        }
        self.mlp_width = section.field("mlp_width", self.mlp_width);
        self.context = section.field("context", self.context);
        self.max_context = section.field("max_context", self.max_context);
        self.rope_theta = section.field("rope_theta", self.rope_theta);
        self.rope_scaling = read_optional(self.rope_scaling, section, "rope_scaling");
        self.qkv_bias = section.field("qkv_bias", self.qkv_bias);
        self.norm_eps = section.field("norm_eps", self.norm_eps);
        self.tie_embeddings = section.field("tie_embeddings", self.tie_embeddings);
        self.dropout = section.field("dropout", self.dropout);
        self.lora = Lora::read(self.lora, section, &USUAL_TARGETS);
        self
    }
}

impl ModelKind for LlamaConfig {
    type Model = Llama;

    fn build(&self, data: &Schema, seed: u64, device: &Device) -> Result<Llama> {
        Self { vocab: data.outputs, ..self.clone() }.init(seed, device)
    }

    fn count_params(&self, data: &Schema) -> Result<Option<usize>> {
        let total = Self { vocab: data.outputs, ..self.clone() }.params()?;
        lora::trained_params(total, self.adapter_params()?).map(Some)
    }

    fn size(&self, vocab: usize) -> Option<Result<ModelSize>> {
        Some(Self { vocab, ..self.clone() }.model_size())
    }

    fn context(&self) -> Option<usize> {
        Some(self.context)
    }

    fn load(model: Llama, weights: Weights) -> Result<Llama> {
        model.load_tensors(weights)
    }

    fn generate(
        model: &Llama,
        prompt: &[u32],
        count: usize,
        sampling: &Sampling,
    ) -> Result<Vec<u32>> {
        model.sample(prompt, count, sampling)
    }
}
