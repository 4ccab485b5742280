//! The settings of a GPT.

use burn::tensor::Device;
use manynode_base::settings::{Section, Settings};
use manynode_base::{Result, require};
use manynode_data::Schema;
use manynode_train::layers::Heads;
use manynode_train::weights::Weights;
use manynode_train::{ModelSize, Span};

use super::Gpt;
use crate::decoder::{Sizes, multiplied_weights};
use crate::lora::{self, LinearLayer};
use crate::{Activation, Lora, ModelKind, Sampling, check_dropout, check_sizes};

const USUAL_TARGETS: [&str; 1] = ["c_attn"];

/// Describes a [`Gpt`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GptConfig {
    /// The number of different tokens.
    pub vocab: usize,
    /// The longest sequence.
    pub context: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The attention heads in each block.
    pub heads: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// Whether linear layers and norms have biases.
    pub bias: bool,
    /// The function in each block's MLP.
    pub activation: Activation,
    /// The probability of dropout on the embeddings and on what each half of a block adds.
    pub dropout: f64,
    /// If it is set, the model is frozen and only adapters are trained.
    pub lora: Option<Lora>,
}

impl GptConfig {
    /// Two blocks of width 64 with 4 heads, a context of 64, GELU, and no biases or dropout.
    pub fn new(vocab: usize) -> Self {
        let activation = Activation::Gelu;
        Self {
            vocab,
            context: 64,
            layers: 2,
            heads: 4,
            width: 64,
            bias: false,
            activation,
            dropout: 0.0,
            lora: None,
        }
    }

    /// The number of parameters that it will have, if the sizes can work.
    pub fn params(&self) -> Result<usize> {
        let Self { vocab, context, layers, heads, width, .. } = *self;
        check_sizes("data.vocab", &[vocab])?;
        check_sizes("model.context", &[context])?;
        check_sizes("model.layers", &[layers])?;
        check_sizes("model.width", &[width])?;
        let allowed = format!("a divisor of `model.width`, which is {width}");
        require(width.is_multiple_of(heads), "model.heads", allowed, heads)?;
        check_dropout(self.dropout)?;
        let bias = usize::from(self.bias);
        let block = 12 * width * width + (2 + 11 * bias) * width;
        let base =
            layers.saturating_mul(block).saturating_add((vocab + context + 1 + bias) * width);
        Ok(base.saturating_add(self.adapter_params()?))
    }

    /// Its `lora`, with the usual targets if that names none.
    pub(crate) fn adapters(&self) -> Option<Lora> {
        Some(self.lora.clone()?.or_targets(&USUAL_TARGETS))
    }

    /// In the order in which a block holds them.
    pub(crate) fn linear_layers(&self) -> [LinearLayer; 4] {
        let width = self.width;
        let layer = |path, inputs, outputs| LinearLayer { path, inputs, outputs };
        [
            layer("attn.c_attn", width, 3 * width),
            layer("attn.c_proj", width, width),
            layer("mlp.c_fc", width, 4 * width),
            layer("mlp.c_proj", 4 * width, width),
        ]
    }

    /// The settings must have been checked.
    pub(super) fn sizes(&self) -> Sizes {
        let Self { vocab, context, layers, heads, width, .. } = *self;
        Sizes {
            vocab,
            context,
            window: context,
            layers,
            width,
            heads: Heads::new(heads, heads),
            head_width: width / heads,
            kept_in_block: 16 * width,
            widest: 4 * width,
            multiplied: multiplied_weights(&self.linear_layers(), layers, vocab * width),
            in_adapters: self.adapter_params().unwrap_or(0),
        }
    }

    fn model_size(&self) -> Result<ModelSize> {
        let params = self.params()?;
        let before = vec![
            Span::embedding("tokens.weight", self.vocab, self.width),
            Span::embedding("positions.weight", self.context, self.width),
        ];
        let after = self.norm_spans("final_norm");
        self.sizes().model_size(params, before, |index| self.trained_in_block(index), after)
    }

    fn trained_in_block(&self, index: usize) -> Vec<Span> {
        let name = |module: &str| format!("blocks.{index}.{module}");
        let layers = self.linear_layers();
        let named = ["qkv", "projection", "up", "down"].map(name).into_iter().zip(&layers);
        if let Some(lora) = self.adapters() {
            return named.flat_map(|(name, layer)| lora.spans(layer, &(name + "_lora"))).collect();
        }
        let mut spans = Vec::new();
        let norms_before = [Some("attention_norm"), None, Some("mlp_norm"), None];
        for ((module, layer), norm) in named.zip(norms_before) {
            spans.extend(norm.into_iter().flat_map(|norm| self.norm_spans(&name(norm))));
            spans.push(Span::linear(format!("{module}.weight"), layer.inputs, layer.outputs));
            spans.extend(self.bias.then(|| Span::new(format!("{module}.bias"), &[layer.outputs])));
        }
        spans
    }

    fn norm_spans(&self, module: &str) -> Vec<Span> {
        let tensors = if self.bias { &["gamma", "beta"][..] } else { &["gamma"] };
        tensors.iter().map(|it| Span::new(format!("{module}.{it}"), &[self.width])).collect()
    }

    fn adapter_params(&self) -> Result<usize> {
        let Some(lora) = self.adapters() else { return Ok(0) };
        Ok(self.layers.saturating_mul(lora.params_in_block(&self.linear_layers())?))
    }
}

impl Settings for GptConfig {
    fn read_settings(mut self, section: &mut Section) -> Self {
        self.layers = section.field("layers", self.layers);
        self.heads = section.field("heads", self.heads);
        self.width = section.field("width", self.width);
        self.context = section.field("context", self.context);
        self.bias = section.field("bias", self.bias);
        self.activation = section.field("activation", self.activation);
        self.dropout = section.field("dropout", self.dropout);
        self.lora = Lora::read(self.lora, section, &USUAL_TARGETS);
        self
    }
}

impl ModelKind for GptConfig {
    type Model = Gpt;

    fn build(&self, data: &Schema, seed: u64, device: &Device) -> Result<Gpt> {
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

    fn load(model: Gpt, weights: Weights) -> Result<Gpt> {
        model.load_tensors(weights)
    }

    fn generate(
        model: &Gpt,
        prompt: &[u32],
        count: usize,
        sampling: &Sampling,
    ) -> Result<Vec<u32>> {
        model.sample(prompt, count, sampling)
    }
}
