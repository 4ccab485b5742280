use burn::module::{Initializer, Module, Param};
use burn::nn::Embedding;
use burn::tensor::{Device, Int, Tensor};
use manynode_engine::layers::{self, Heads, Norm, Residual, Rotary, Weight};
use manynode_engine::settings::{Section, Settings};
use manynode_engine::weights::Weights;
use manynode_engine::{Key, Pass, Precision, Result, require};

use super::decoder::{Decoder, Sizes, impl_model};
use super::sample::{Sampling, sample};
use super::{ModelKind, check_dropout, check_sizes, init};
use crate::data::Schema;

const INITIAL_DEVIATION: f64 = 0.02;

/// Describes a [`Llama`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LlamaConfig {
    /// The number of different tokens.
    pub vocab: usize,
    /// The length of the sequences that it trains on.
    pub context: usize,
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
    /// What RMSNorm adds to the mean square.
    pub norm_eps: f64,
    /// Whether the output layer is the token embedding.
    pub tie_embeddings: bool,
    /// The probability of dropout on the embeddings and on what each half of a block adds.
    pub dropout: f64,
}

/// A decoder-only transformer in Llama's form: RMSNorm, rotary positions, grouped-query attention
/// and SwiGLU. Its tensors have the names and layouts of Hugging Face's `LlamaForCausalLM`.
#[derive(Module, Debug)]
pub struct Llama {
    model: Body,
    lm_head: Option<Projection>,
    #[module(skip)]
    config: LlamaConfig,
    #[module(skip)]
    rotary: Rotary,
}

#[derive(Module, Debug)]
struct Body {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
}

#[derive(Module, Debug)]
struct Block {
    self_attn: Attention,
    mlp: GatedMlp,
    input_layernorm: RmsNorm,
    post_attention_layernorm: RmsNorm,
}

/// The first three follow each other in a row, so they are multiplied as one matrix.
#[derive(Module, Debug)]
struct Attention {
    q_proj: Projection,
    k_proj: Projection,
    v_proj: Projection,
    o_proj: Projection,
}

/// So are the first two of these.
#[derive(Module, Debug)]
struct GatedMlp {
    gate_proj: Projection,
    up_proj: Projection,
    down_proj: Projection,
}

#[derive(Module, Debug)]
struct Projection {
    /// `[outputs, inputs]`
    weight: Param<Tensor<2>>,
}

#[derive(Module, Debug)]
struct RmsNorm {
    weight: Param<Tensor<1>>,
}

impl LlamaConfig {
    /// Two blocks of width 64 with 4 heads that share nothing, a context of 64, and tied embeddings.
    pub fn new(vocab: usize) -> Self {
        Self {
            vocab,
            context: 64,
            layers: 2,
            heads: 4,
            kv_heads: 4,
            width: 64,
            mlp_width: Self::usual_mlp_width(64),
            rope_theta: 10_000.0,
            norm_eps: 1e-5,
            tie_embeddings: true,
            dropout: 0.0,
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
        let block = (2 * width + 2 * self.kv_width() + 3 * mlp_width + 2) * width;
        let tables = if self.tie_embeddings { 1 } else { 2 };
        Ok(layers.saturating_mul(block).saturating_add((tables * vocab + 1) * width))
    }

    /// Makes the model, with every matrix drawn from a normal distribution of deviation 0.02.
    pub fn init(&self, seed: u64, device: &Device) -> Result<Llama> {
        self.check()?;
        let Self { vocab, width, mlp_width, .. } = *self;
        let key = Key::new(seed).with("llama");
        let matrix = |dims, key| init::normal(dims, INITIAL_DEVIATION, key, device);
        let projection = |dims, key| Projection { weight: matrix(dims, key) };
        let norm = || RmsNorm { weight: Initializer::Ones.init([width], device) };
        let block = |key: Key| Block {
            self_attn: Attention {
                q_proj: projection([width, width], key.with("queries")),
                k_proj: projection([self.kv_width(), width], key.with("keys")),
                v_proj: projection([self.kv_width(), width], key.with("values")),
                o_proj: projection([width, width], key.with("output")),
            },
            mlp: GatedMlp {
                gate_proj: projection([mlp_width, width], key.with("gate")),
                up_proj: projection([mlp_width, width], key.with("up")),
                down_proj: projection([width, mlp_width], key.with("down")),
            },
            input_layernorm: norm(),
            post_attention_layernorm: norm(),
        };
        Ok(Llama {
            model: Body {
                embed_tokens: Embedding { weight: matrix([vocab, width], key.with("tokens")) },
                layers: (0..self.layers as u64).map(|index| block(key.at(index))).collect(),
                norm: norm(),
            },
            lm_head: (!self.tie_embeddings).then(|| projection([vocab, width], key.with("head"))),
            config: self.clone(),
            rotary: Rotary::new(width / self.heads, self.rope_theta),
        })
    }

    fn check(&self) -> Result<()> {
        let Self { heads, kv_heads, width, rope_theta, norm_eps, .. } = *self;
        check_sizes("data.vocab", &[self.vocab])?;
        check_sizes("model.context", &[self.context])?;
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
        check_dropout(self.dropout)
    }

    fn kv_width(&self) -> usize {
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
        self.rope_theta = section.field("rope_theta", self.rope_theta);
        self.norm_eps = section.field("norm_eps", self.norm_eps);
        self.tie_embeddings = section.field("tie_embeddings", self.tie_embeddings);
        self.dropout = section.field("dropout", self.dropout);
        self
    }
}

impl ModelKind for LlamaConfig {
    type Model = Llama;

    fn build(&self, data: &Schema, seed: u64, device: &Device) -> Result<Llama> {
        Self { vocab: data.outputs, ..self.clone() }.init(seed, device)
    }

    fn count_params(&self, data: &Schema) -> Result<Option<usize>> {
        Self { vocab: data.outputs, ..self.clone() }.params().map(Some)
    }

    fn context(&self) -> Option<usize> {
        Some(self.context)
    }

    fn load(model: Llama, weights: Weights) -> Result<Llama> {
        model.load(weights)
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

impl Llama {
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

    /// Takes its tensors from a file. A tied output layer may be there under both its names.
    pub fn load(self, mut weights: Weights) -> Result<Self> {
        let tensors = &mut weights.tensors;
        let is_copy = tensors.get("lm_head.weight") == tensors.get("model.embed_tokens.weight");
        if self.config.tie_embeddings && is_copy {
            tensors.remove("lm_head.weight");
        }
        weights.load_into(self)
    }
}

/// Applies these projections as one, and puts their results side by side.
fn project(input: Tensor<3>, projections: &[&Projection], pass: &Pass) -> Tensor<3> {
    let weights: Vec<_> = projections.iter().map(|it| pass.weight(&it.weight)).collect();
    layers::linear_transposed(input, Weight::join(&weights))
}

impl RmsNorm {
    fn on(&self, stream: &mut Residual, config: &LlamaConfig, pass: &Pass) -> Tensor<3> {
        stream.normed(&Norm::rms(pass.weight(&self.weight), config.norm_eps))
    }
}

impl Block {
    fn forward(
        &self,
        mut stream: Residual,
        config: &LlamaConfig,
        rotary: &Rotary,
        pass: &Pass,
    ) -> Residual {
        let Attention { q_proj, k_proj, v_proj, o_proj } = &self.self_attn;
        let heads = Heads::new(config.heads, config.kv_heads);
        let normed = self.input_layernorm.on(&mut stream, config, pass);
        let qkv = rotary.apply(project(normed, &[q_proj, k_proj, v_proj], pass), heads);
        let mixed = layers::grouped_causal_attention(qkv, heads);
        pass.add_dropped(&mut stream, project(mixed, &[o_proj], pass), config.dropout);

        let GatedMlp { gate_proj, up_proj, down_proj } = &self.mlp;
        let normed = self.post_attention_layernorm.on(&mut stream, config, pass);
        let hidden = layers::swiglu(project(normed, &[gate_proj, up_proj], pass));
        pass.add_dropped(&mut stream, project(hidden, &[down_proj], pass), config.dropout);
        stream
    }
}

impl Decoder for Llama {
    fn sizes(&self) -> Sizes {
        let LlamaConfig { vocab, context, layers, heads, kv_heads, width, mlp_width, .. } =
            self.config;
        let qkv = width + 2 * self.config.kv_width();
        let kept_in_block = 5 * width + qkv + 3 * mlp_width;
        Sizes {
            vocab,
            context,
            layers,
            width,
            heads: Heads::new(heads, kv_heads),
            head_width: width / heads,
            kept_in_block,
            widest: qkv.max(2 * mlp_width),
        }
    }

    fn features(&self, tokens: Tensor<2, Int>, pass: &Pass) -> Tensor<3> {
        let table = pass.weight(&self.model.embed_tokens.weight).at(Precision::F32);
        let embedded = layers::embedding(table, tokens);
        let mut stream = Residual::new(pass.dropout(embedded, self.config.dropout));
        for block in &self.model.layers {
            let block = block.clone();
            let config = self.config.clone();
            let rotary = self.rotary.clone();
            stream = pass.recomputable(stream, move |stream, pass| {
                block.forward(stream, &config, &rotary, pass)
            });
        }
        self.model.norm.on(&mut stream, &self.config, pass)
    }

    fn output_weight(&self, pass: &Pass) -> Weight {
        pass.weight(self.lm_head.as_ref().map_or(&self.model.embed_tokens.weight, |it| &it.weight))
    }
}

impl_model!(Llama, "llama");
