//! The Llama, which with biases on its queries, keys and values is also Qwen2.

mod config;
pub(super) mod layouts;
mod rope_scaling;

use burn::module::{Initializer, Module, Param};
use burn::nn::Embedding;
use burn::tensor::{Device, Int, Tensor};
use manynode_base::settings::Settings;
use manynode_base::{Key, Result};
use manynode_train::layers::{self, KeyValueCache, Norm, Residual, Rotary, Weight};
use manynode_train::weights::Weights;
use manynode_train::{Pass, Precision};

pub use self::config::LlamaConfig;
pub use self::rope_scaling::RopeScaling;
use super::decoder::{Decoder, Sizes, impl_model};
use super::hugging_face::Shape;
use super::init;
use super::lora::{self, Adapter};
use super::sample::{Sampling, sample};

const INITIAL_DEVIATION: f64 = 0.02;
const TABLE: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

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
    bias: Option<Param<Tensor<1>>>,
    lora: Option<Adapter>,
}

#[derive(Module, Debug)]
struct RmsNorm {
    weight: Param<Tensor<1>>,
}

impl LlamaConfig {
    /// Makes the model, with every matrix drawn from a normal distribution of deviation 0.02.
    pub fn init(&self, seed: u64, device: &Device) -> Result<Llama> {
        self.params()?;
        let Self { vocab, width, mlp_width, .. } = *self;
        let key = Key::new(seed).with("llama");
        let matrix = |dims, key| init::normal(dims, INITIAL_DEVIATION, key, device);
        let projection =
            |dims, key| Projection { weight: matrix(dims, key), bias: None, lora: None };
        let of_attention = |outputs, key| Projection {
            bias: self.qkv_bias.then(|| Initializer::Zeros.init([outputs], device)),
            ..projection([outputs, width], key)
        };
        let norm = || RmsNorm { weight: Initializer::Ones.init([width], device) };
        let block = |key: Key| Block {
            self_attn: Attention {
                q_proj: of_attention(width, key.with("queries")),
                k_proj: of_attention(self.kv_width(), key.with("keys")),
                v_proj: of_attention(self.kv_width(), key.with("values")),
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
        let mut rotary = Rotary::new(width / self.heads, self.rope_theta);
        if let Some(scaling) = &self.rope_scaling {
            rotary = rotary.map_frequencies(|frequency| scaling.scale(frequency));
        }
        let model = Llama {
            model: Body {
                embed_tokens: Embedding { weight: matrix([vocab, width], key.with("tokens")) },
                layers: (0..self.layers as u64).map(|index| block(key.at(index))).collect(),
                norm: norm(),
            },
            lm_head: (!self.tie_embeddings).then(|| projection([vocab, width], key.with("head"))),
            config: self.clone(),
            rotary,
        };
        Ok(match self.adapters() {
            Some(lora) => lora.attach(model, &self.linear_layers(), key.with("lora"), device),
            None => model,
        })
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

    /// Takes its tensors from a file. A tied output layer may be there under either of its names, or
    /// both. It refuses a file whose `config.json` describes another model.
    pub fn load(self, weights: Weights) -> Result<Self> {
        Shape::require_of(&weights, "llama", &self.config)?;
        self.load_tensors(weights)
    }

    /// The same for a model whose settings have been checked.
    fn load_tensors(self, mut weights: Weights) -> Result<Self> {
        weights.remove_wrappers();
        // A model that was saved without its output layer lacks this prefix.
        if weights.tensors.contains_key("embed_tokens.weight") {
            weights.rename(|name| format!("model.{name}"));
        }
        // Older files store these, which follow from the settings.
        weights.tensors.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        layouts::remove_output_biases(&mut weights)?;
        if self.config.tie_embeddings {
            layouts::tie(&mut weights)?;
        }
        lora::load_base(self, weights)
    }
}

/// Applies these projections, and puts their results side by side.
fn project(
    input: Tensor<3>,
    projections: &[&Projection],
    config: &LlamaConfig,
    pass: &Pass,
) -> Tensor<3> {
    // Weights that are being trained lie side by side in the rows. Joining others would copy them.
    if pass.is_training() && config.lora.is_none() {
        return project_as_one(input, projections, pass);
    }
    let apply = |projection: &&Projection| {
        let frozen = |input| project_as_one(input, &[projection], pass);
        lora::adapted(input.clone(), frozen, &projection.lora, pass)
    };
    match projections {
        [only] => apply(only),
        several => Tensor::cat(several.iter().map(apply).collect(), 2),
    }
}

fn project_as_one(input: Tensor<3>, projections: &[&Projection], pass: &Pass) -> Tensor<3> {
    let weights: Vec<_> = projections.iter().map(|it| pass.weight(&it.weight)).collect();
    let bias = |projection: &&Projection| Some(pass.weight(projection.bias.as_ref()?));
    let biases: Option<Vec<_>> = projections.iter().map(bias).collect();
    let bias = biases.map(|biases| Weight::join(&biases));
    layers::linear_transposed_with_bias(input, Weight::join(&weights), bias)
}

impl RmsNorm {
    fn on(&self, stream: &mut Residual, config: &LlamaConfig, pass: &Pass) -> Tensor<3> {
        stream.normed(&Norm::rms(pass.weight(&self.weight), config.norm_eps))
    }
}

impl Block {
    /// `attend` turns queries, keys and values into what attention makes of them.
    fn forward(
        &self,
        mut stream: Residual,
        attend: impl FnOnce(Tensor<3>) -> Tensor<3>,
        config: &LlamaConfig,
        pass: &Pass,
    ) -> Residual {
        let Attention { q_proj, k_proj, v_proj, o_proj } = &self.self_attn;
        let normed = self.input_layernorm.on(&mut stream, config, pass);
        let mixed = attend(project(normed, &[q_proj, k_proj, v_proj], config, pass));
        pass.add_dropped(&mut stream, project(mixed, &[o_proj], config, pass), config.dropout);

        let GatedMlp { gate_proj, up_proj, down_proj } = &self.mlp;
        let normed = self.post_attention_layernorm.on(&mut stream, config, pass);
        let hidden = layers::swiglu(project(normed, &[gate_proj, up_proj], config, pass));
        pass.add_dropped(&mut stream, project(hidden, &[down_proj], config, pass), config.dropout);
        stream
    }
}

impl Decoder for Llama {
    fn sizes(&self) -> Sizes {
        self.config.sizes()
    }

    fn features(&self, tokens: Tensor<2, Int>, pass: &Pass) -> Tensor<3> {
        let table = pass.weight(&self.model.embed_tokens.weight).at(Precision::F32);
        let embedded = layers::embedding(table, tokens);
        let mut stream = Residual::new(pass.dropout(embedded, self.config.dropout));
        let heads = self.sizes().heads;
        for block in &self.model.layers {
            let block = block.clone();
            let config = self.config.clone();
            let rotary = self.rotary.clone();
            stream = pass.recomputable(stream, move |stream, pass| {
                let attend = |qkv| pass.causal_attention(rotary.apply(qkv, heads), heads);
                block.forward(stream, attend, &config, pass)
            });
        }
        self.model.norm.on(&mut stream, &self.config, pass)
    }

    fn features_after(&self, tokens: Tensor<2, Int>, caches: &mut [KeyValueCache]) -> Tensor<3> {
        let pass = Pass::inference();
        let heads = self.sizes().heads;
        let first = caches[0].tokens();
        let mut stream = Residual::new(pass.embedding(&self.model.embed_tokens, tokens));
        for (block, cache) in self.model.layers.iter().zip(caches) {
            let attend = |qkv| cache.attend(self.rotary.apply_from(first, qkv, heads), heads);
            stream = block.forward(stream, attend, &self.config, &pass);
        }
        self.model.norm.on(&mut stream, &self.config, &pass)
    }

    fn output_weight(&self, pass: &Pass) -> Weight {
        pass.weight(self.lm_head.as_ref().map_or(&self.model.embed_tokens.weight, |it| &it.weight))
    }

    fn adapters(&mut self) -> Vec<&mut Option<Adapter>> {
        let projections = self.model.layers.iter_mut().flat_map(|block| {
            let Attention { q_proj, k_proj, v_proj, o_proj } = &mut block.self_attn;
            let GatedMlp { gate_proj, up_proj, down_proj } = &mut block.mlp;
            [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
        });
        projections.map(|projection| &mut projection.lora).collect()
    }
}

impl_model!(Llama, "llama");
