//! The GPT.

mod config;
pub(super) mod layouts;

use burn::module::Module;
use burn::nn::{Embedding, LayerNorm, LayerNormConfig, Linear};
use burn::tensor::{Device, Int, Tensor};
use manynode_base::settings::Settings;
use manynode_base::{Key, Result, require};
use manynode_train::layers::{self, KeyValueCache, Norm, Residual, Weight};
use manynode_train::weights::Weights;
use manynode_train::{Pass, Precision};

pub use self::config::GptConfig;
use self::layouts::Layout;
use super::decoder::{Decoder, Sizes, impl_model};
use super::hugging_face::Shape;
use super::lora::{self, Adapter};
use super::sample::{Sampling, sample};
use super::{Activation, init};

pub(super) const NORM_EPS: f64 = 1e-5;
const INITIAL_DEVIATION: f64 = 0.02;

/// A decoder-only transformer in GPT-2's form: pre-norm blocks, learned positions, and an output
/// layer that is tied to the token embedding.
#[derive(Module, Debug)]
pub struct Gpt {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    final_norm: LayerNorm,
    #[module(skip)]
    config: GptConfig,
}

#[derive(Module, Debug)]
struct Block {
    attention_norm: LayerNorm,
    qkv: Linear,
    projection: Linear,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
    qkv_lora: Option<Adapter>,
    projection_lora: Option<Adapter>,
    up_lora: Option<Adapter>,
    down_lora: Option<Adapter>,
}

impl GptConfig {
    /// Makes the model, initialised as GPT-2 was: normal with a deviation of 0.02, divided by
    /// `√(2·layers)` where a block writes to the residual stream.
    pub fn init(&self, seed: u64, device: &Device) -> Result<Gpt> {
        self.params()?;
        let key = Key::new(seed).with("gpt");
        let width = self.width;
        let residual = INITIAL_DEVIATION / (2.0 * self.layers as f64).sqrt();
        let norm =
            || LayerNormConfig::new(width).with_epsilon(NORM_EPS).with_bias(self.bias).init(device);
        let linear = |dims: [usize; 2], deviation, key| Linear {
            weight: init::normal(dims, deviation, key, device),
            bias: self.bias.then(|| burn::module::Initializer::Zeros.init([dims[1]], device)),
        };
        let embedding = |entries, name| Embedding {
            weight: init::normal([entries, width], INITIAL_DEVIATION, key.with(name), device),
        };
        let block = |key: Key| Block {
            attention_norm: norm(),
            qkv: linear([width, 3 * width], INITIAL_DEVIATION, key.with("qkv")),
            projection: linear([width, width], residual, key.with("projection")),
            mlp_norm: norm(),
            up: linear([width, 4 * width], INITIAL_DEVIATION, key.with("up")),
            down: linear([4 * width, width], residual, key.with("down")),
            qkv_lora: None,
            projection_lora: None,
            up_lora: None,
            down_lora: None,
        };
        let model = Gpt {
            tokens: embedding(self.vocab, "tokens"),
            positions: embedding(self.context, "positions"),
            blocks: (0..self.layers as u64).map(|index| block(key.at(index))).collect(),
            final_norm: norm(),
            config: self.clone(),
        };
        Ok(match self.adapters() {
            Some(lora) => lora.attach(model, &self.linear_layers(), key.with("lora"), device),
            None => model,
        })
    }
}

impl Gpt {
    /// The logits of the token that follows each position.
    ///
    /// # Shapes
    /// - `tokens`: `[sequences, length]`
    /// - result: `[sequences, length, vocab]`
    pub fn forward(&self, tokens: Tensor<2, Int>, pass: &Pass) -> Tensor<3> {
        self.logits(self.features(tokens, pass), pass)
    }

    /// Draws `count` tokens that follow `prompt`.
    pub fn sample(&self, prompt: &[u32], count: usize, sampling: &Sampling) -> Result<Vec<u32>> {
        sample(self, prompt, count, sampling)
    }

    /// Takes its tensors from a file, which may also have Hugging Face's layout of GPT-2, or nanoGPT's.
    /// It refuses a file whose `config.json` describes another model.
    pub fn load(self, weights: Weights) -> Result<Self> {
        Shape::require_of(&weights, "gpt", &self.config)?;
        self.load_tensors(weights)
    }

    /// The same for a model whose settings have been checked.
    fn load_tensors(self, mut weights: Weights) -> Result<Self> {
        weights.remove_wrappers();
        let is_described = || Shape::of(weights.origin()).is_ok_and(|shape| shape.is_some());
        if Layout::of(&weights) == Layout::HuggingFace && !is_described() {
            let is_as_trained = self.config.activation == Activation::GeluTanh;
            require(
                is_as_trained,
                "model.activation",
                "\"gelu-tanh\" for GPT-2's weights",
                "another",
            )?;
        }
        layouts::translate(&mut weights, &self.config)?;
        lora::load_base(self, weights)
    }
}

fn norm(layer: &LayerNorm, pass: &Pass) -> Norm {
    let bias = layer.beta.as_ref().map(|bias| pass.weight(bias));
    Norm::layer(pass.weight(&layer.gamma), bias, NORM_EPS)
}

impl Block {
    /// `attend` turns queries, keys and values into what attention makes of them.
    fn forward(
        &self,
        mut stream: Residual,
        attend: impl FnOnce(Tensor<3>) -> Tensor<3>,
        config: &GptConfig,
        pass: &Pass,
    ) -> Residual {
        let linear = |layer, adapter, input| {
            lora::adapted(input, |input| pass.linear(layer, input), adapter, pass)
        };
        let normed = stream.normed(&norm(&self.attention_norm, pass));
        let mixed = attend(linear(&self.qkv, &self.qkv_lora, normed));
        pass.add_dropped(
            &mut stream,
            linear(&self.projection, &self.projection_lora, mixed),
            config.dropout,
        );

        let normed = stream.normed(&norm(&self.mlp_norm, pass));
        let hidden = config.activation.apply(linear(&self.up, &self.up_lora, normed));
        pass.add_dropped(&mut stream, linear(&self.down, &self.down_lora, hidden), config.dropout);
        stream
    }
}

impl Decoder for Gpt {
    fn sizes(&self) -> Sizes {
        self.config.sizes()
    }

    fn features(&self, tokens: Tensor<2, Int>, pass: &Pass) -> Tensor<3> {
        let embedded =
            layers::embedding(pass.weight(&self.tokens.weight).at(Precision::F32), tokens);
        let placed = layers::add_positions(embedded, pass.weight(&self.positions.weight));
        let mut stream = Residual::new(pass.dropout(placed, self.config.dropout));
        let heads = self.sizes().heads;
        for block in &self.blocks {
            let block = block.clone();
            let config = self.config.clone();
            stream = pass.recomputable(stream, move |stream, pass| {
                let attend = |qkv| pass.causal_attention(qkv, heads);
                block.forward(stream, attend, &config, pass)
            });
        }
        stream.normed(&norm(&self.final_norm, pass))
    }

    fn features_after(&self, tokens: Tensor<2, Int>, caches: &mut [KeyValueCache]) -> Tensor<3> {
        let pass = Pass::inference();
        let heads = self.sizes().heads;
        let [_, length] = tokens.dims();
        let positions = self.positions.weight.val().narrow(0, caches[0].tokens(), length);
        let embedded = layers::embedding(pass.weight(&self.tokens.weight), tokens);
        let mut stream = Residual::new(layers::add_positions(embedded, positions.into()));
        for (block, cache) in self.blocks.iter().zip(caches) {
            stream = block.forward(stream, |qkv| cache.attend(qkv, heads), &self.config, &pass);
        }
        stream.normed(&norm(&self.final_norm, &pass))
    }

    fn output_weight(&self, pass: &Pass) -> Weight {
        pass.weight(&self.tokens.weight)
    }

    fn adapters(&mut self) -> Vec<&mut Option<Adapter>> {
        let adapters = self.blocks.iter_mut().flat_map(|block| {
            let Block { qkv_lora, projection_lora, up_lora, down_lora, .. } = block;
            [qkv_lora, projection_lora, up_lora, down_lora]
        });
        adapters.collect()
    }
}

impl_model!(Gpt, "gpt");
