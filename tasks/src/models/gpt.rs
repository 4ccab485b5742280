use burn::module::Module;
use burn::nn::{Embedding, LayerNorm, LayerNormConfig, Linear};
use burn::tensor::{Device, Int, Tensor};
use manynode_engine::weights::Weights;
use manynode_engine::{Key, Model, Pass, Result, Score, layers, require};

use super::{Activation, check_dropout, check_sizes, gpt2, init};
use crate::data::Sequences;

const NORM_EPS: f64 = 1e-5;
const INITIAL_DEVIATION: f64 = 0.02;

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
}

/// A decoder-only transformer in GPT-2's form: pre-norm blocks, learned positions, and an output
/// layer that is tied to the token embedding.
#[derive(Module, Debug)]
pub struct Gpt {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    final_norm: LayerNorm,
    #[module(skip)]
    pub(super) config: GptConfig,
}

#[derive(Module, Debug)]
struct Block {
    attention_norm: LayerNorm,
    qkv: Linear,
    projection: Linear,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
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
        Ok(layers.saturating_mul(block).saturating_add((vocab + context + 1 + bias) * width))
    }

    /// Makes the model, initialised as GPT-2 was: normal with a deviation of 0.02, divided by
    /// `√(2·layers)` where a block writes to the residual stream.
    pub fn init(&self, seed: u64, device: &Device) -> Result<Gpt> {
        self.params()?;
        let (key, width) = (Key::new(seed).with("gpt"), self.width);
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
        };
        Ok(Gpt {
            tokens: embedding(self.vocab, "tokens"),
            positions: embedding(self.context, "positions"),
            blocks: (0..self.layers as u64).map(|index| block(key.at(index))).collect(),
            final_norm: norm(),
            config: self.clone(),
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
        self.logits(self.stream(tokens, pass), pass)
    }

    /// The residual stream after the last block.
    pub(super) fn stream(&self, tokens: Tensor<2, Int>, pass: &Pass) -> Tensor<3> {
        let GptConfig { heads, activation, dropout, .. } = self.config;
        let [sequences, length] = tokens.dims();
        let positions = Tensor::<1, Int>::arange(0..length as i64, &tokens.device());
        let positions = positions.unsqueeze_dim::<2>(0).repeat_dim(0, sequences);
        let embedded =
            pass.embedding(&self.tokens, tokens) + pass.embedding(&self.positions, positions);

        let mut stream = pass.dropout(embedded, dropout);
        for block in &self.blocks {
            let normed = pass.layer_norm(&block.attention_norm, stream.clone(), NORM_EPS);
            let mixed = layers::causal_attention(pass.linear(&block.qkv, normed), heads);
            stream = pass.dropout(pass.linear(&block.projection, mixed), dropout) + stream;

            let normed = pass.layer_norm(&block.mlp_norm, stream.clone(), NORM_EPS);
            let hidden = activation.apply(pass.linear(&block.up, normed));
            stream = pass.dropout(pass.linear(&block.down, hidden), dropout) + stream;
        }
        stream
    }

    pub(super) fn logits(&self, stream: Tensor<3>, pass: &Pass) -> Tensor<3> {
        let normed = pass.layer_norm(&self.final_norm, stream, NORM_EPS);
        layers::linear_transposed(normed, pass.weight(&self.tokens.weight))
    }

    /// Takes its tensors from a file, which may also have Hugging Face's layout of GPT-2.
    pub fn load(self, mut weights: Weights) -> Result<Self> {
        gpt2::translate(&mut weights, &self.config)?;
        weights.load_into(self)
    }

    fn logits_and_targets(&self, batch: Sequences, pass: &Pass) -> (Tensor<2>, Tensor<1, Int>) {
        (self.forward(batch.inputs, pass).flatten(0, 1), batch.targets.flatten(0, 1))
    }
}

impl Model for Gpt {
    type Batch = Sequences;

    fn loss(&self, batch: Sequences, pass: &Pass) -> Tensor<1> {
        let (logits, targets) = self.logits_and_targets(batch, pass);
        layers::cross_entropy(logits, targets, pass.nodes())
    }

    fn score(&self, batch: Sequences, pass: &Pass) -> Score {
        let (logits, targets) = self.logits_and_targets(batch, pass);
        Score::new(layers::cross_entropy(logits.clone(), targets.clone(), 1))
            .with_accuracy(logits, targets)
    }

    fn stacked_activations(&self) -> Option<usize> {
        let GptConfig { vocab, context, layers, heads, width, .. } = self.config;
        Some(context * (layers * (20 * width + 2 * heads * context) + 3 * vocab))
    }
}
