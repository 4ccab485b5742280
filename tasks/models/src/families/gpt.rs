//! GPT-2's form: pre-norm blocks, learned positions, and an output layer that is tied to the embedding.

use burn::tensor::Device;
use manynode_base::settings::{Settings, check, no_key};
use manynode_base::{Error, Result, require, settings};
use manynode_train::layers::Heads;
use manynode_train::weights::Weights;
use serde_json::{Value as Json, json};

use super::check_layers;
use super::layouts::{add_zero_biases, change, rename_layers, tie};
use crate::activation::Activation;
use crate::check_size;
use crate::config_file::{ConfigFile, Shape};
use crate::decoder::{self, Architecture, Block, Decoder, Family, Form, Hidden, Layer, Lora, Role};

pub(crate) const POSITIONS: &str = "positions.weight";
const NORM_EPS: f64 = 1e-5;
const USUAL_TARGETS: [&str; 1] = ["c_attn"];

/// The decoder that a [`GptConfig`] makes.
pub type Gpt = Decoder;

settings! {
    #[open]
    /// Describes a GPT.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct GptConfig {
        /// The number of different tokens.
        pub vocab: usize = 0, read no_key;
        /// The number of blocks.
        pub layers: usize = 2, check check_layers;
        /// The attention heads in each block.
        pub heads: usize = 4;
        /// The width of the residual stream.
        pub width: usize = 64, check check_size;
        /// The longest sequence.
        pub context: usize = 64, check check_size;
        /// Whether linear layers and norms have biases.
        pub bias: bool = false;
        /// The function in each block's MLP.
        pub activation: Activation = Activation::Gelu;
        /// The probability of dropout on the embeddings and on what each half of a block adds.
        pub dropout: f64 = 0.0, check check::below_one;
        /// If it is set, the model is frozen and only adapters are trained.
        pub lora: Option<Lora> = None, read |on, section, _| Lora::read(on, section, &USUAL_TARGETS);
    }
}

impl GptConfig {
    /// Two blocks of width 64 with 4 heads, a context of 64, GELU, and no biases or dropout.
    pub fn new(vocab: usize) -> Self {
        Self { vocab, ..Self::default() }
    }

    /// The number of parameters that it will have, if the sizes can work.
    pub fn params(&self) -> Result<usize> {
        decoder::params(self, self.vocab)
    }

    /// Makes the model, initialised as GPT-2 was: normal with a deviation of 0.02, divided by
    /// `√(2·layers)` where a block writes to the residual stream.
    pub fn init(&self, seed: u64, device: &Device) -> Result<Gpt> {
        Decoder::new(self, self.vocab, seed, device)
    }
}

impl Family for GptConfig {
    fn kind(&self) -> &'static str {
        "gpt"
    }

    fn model_types(&self) -> Vec<&'static str> {
        vec!["gpt2"]
    }

    fn context_length(&self) -> usize {
        self.context
    }

    fn adapters(&self) -> Option<&Lora> {
        self.lora.as_ref()
    }

    fn architecture(&self, vocab: usize) -> Result<Architecture> {
        self.check_settings("model")?;
        let Self { context, layers, heads, width, .. } = *self;
        let allowed = format!("a divisor of `model.width`, which is {width}");
        require(width.is_multiple_of(heads), "model.heads", allowed, heads)?;

        let layer = |role, form, [path, published_path]: [_; 2], inputs, outputs| {
            let has_bias = self.bias && form != Form::Table;
            let mut layer =
                Layer { published_path, has_bias, ..Layer::new(role, form, path, inputs, outputs) };
            if [Role::AttentionOutput, Role::MlpOutput].contains(&role) {
                layer.deviation /= (2.0 * layers as f64).sqrt();
            }
            layer
        };
        let table = |role, paths, entries| layer(role, Form::Table, paths, entries, width);
        let norm = |role, paths| layer(role, Form::LayerNorm, paths, width, width);
        let linear =
            |role, paths, inputs, outputs| layer(role, Form::Linear, paths, inputs, outputs);
        let block = vec![
            norm(Role::AttentionNorm, ["attention_norm", "ln_1"]),
            linear(Role::AttentionInput, ["qkv", "attn.c_attn"], width, 3 * width),
            linear(Role::AttentionOutput, ["projection", "attn.c_proj"], width, width),
            norm(Role::MlpNorm, ["mlp_norm", "ln_2"]),
            linear(Role::MlpInput, ["up", "mlp.c_fc"], width, 4 * width),
            linear(Role::MlpOutput, ["down", "mlp.c_proj"], 4 * width, width),
        ];
        Ok(Architecture {
            context,
            max_context: context,
            heads: Heads::new(heads, heads),
            head_width: width / heads,
            attention_scale: None,
            embedding_scale: None,
            hidden: Hidden::Plain(self.activation),
            norm_eps: NORM_EPS,
            dropout: self.dropout,
            lora: self.lora.clone().map(|lora| lora.or_targets(&USUAL_TARGETS)),
            before: vec![
                table(Role::Tokens, ["tokens", "transformer.wte"], vocab),
                table(Role::Positions, ["positions", "transformer.wpe"], context),
            ],
            blocks_path: "blocks",
            published_blocks_path: "transformer.h",
            blocks: vec![
                Block { layers: block, rotary: None, window: None, routing: None };
                layers
            ],
            after: vec![norm(Role::FinalNorm, ["final_norm", "transformer.ln_f"])],
        })
    }

    fn read_config(&self, mut config: ConfigFile) -> Result<Shape> {
        // The names that other families use count too, and before GPT-2's own.
        config.take(
            "model.layers",
            config.either("num_hidden_layers", "n_layer"),
            Some(12usize),
        )?;
        config.take(
            "model.heads",
            config.either("num_attention_heads", "n_head"),
            Some(12usize),
        )?;
        let width =
            config.take("model.width", config.either("hidden_size", "n_embd"), Some(768usize))?;
        config.take("data.vocab", "vocab_size", Some(50_257usize))?;
        if config.is_nanogpt {
            config.state("model.activation", "gelu", "model_args");
            config.take("model.bias", "bias", Some(true))?;
            let max_context = config.read("block_size", None)?;
            return Ok(config.finish(max_context));
        }
        config.state("model.bias", true, "model_type");
        let activation =
            match config.read("activation_function", Some("gelu_new".to_owned()))?.as_str() {
                "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" | "gelu_python_tanh"
                | "gelu_accurate" => "gelu-tanh",
                "gelu" | "gelu_python" => "gelu",
                "relu" => "relu",
                "tanh" => "tanh",
                _ => return Err(config.unsupported("activation_function", "GELU, ReLU and tanh")),
            };
        config.state("model.activation", activation, "activation_function");

        config.require("n_inner", width.saturating_mul(4))?;
        config.require("layer_norm_epsilon", NORM_EPS)?;
        config.require("scale_attn_weights", true)?;
        config.require("scale_attn_by_inverse_layer_idx", false)?;
        config.require("tie_word_embeddings", true)?;
        let max_context =
            config.read(config.either("max_position_embeddings", "n_positions"), Some(1024))?;
        Ok(config.finish(max_context))
    }

    /// Takes Hugging Face's layout and nanoGPT's, and cuts the positions to the context.
    fn import(&self, architecture: &Architecture, weights: &mut Weights) -> Result<()> {
        let qkv = weights.tensors.iter().find(|(name, _)| name.ends_with("attn.c_attn.weight"));
        if let Some((_, qkv)) = qkv {
            // nanoGPT has `[outputs, inputs]`, as our files do.
            let is_nanogpt = matches!(qkv.shape().as_slice(), [rows, columns] if rows > columns);
            if !is_nanogpt && !matches!(ConfigFile::of(weights.origin()), Ok(Some(_))) {
                let is_as_trained = self.activation == Activation::GeluTanh;
                require(
                    is_as_trained,
                    "model.activation",
                    "\"gelu-tanh\" for GPT-2's weights",
                    "another",
                )?;
            }
            let bare = |name: &str| name.trim_start_matches("transformer.").to_owned();
            weights.rename(bare);
            rename_layers(
                weights,
                architecture.layers().map(|it| (bare(&it.published_path), it.path)),
            );
            let is_mask =
                |name: &str| name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
            weights.tensors.retain(|name, _| !is_mask(name));
            if !tie(weights, "tokens.weight") {
                let problem = "has an output layer that is not tied to its embedding";
                return Err(Error::setting("model.init", problem));
            }
            if !is_nanogpt {
                weights.mark_inputs_first();
            }
        }
        if let Some(positions) = weights.tensors.get_mut(POSITIONS)
            && positions.shape().first().is_some_and(|&rows| rows > self.context)
        {
            change(positions, |positions| positions.narrow(0, 0, self.context));
        }
        Ok(())
    }

    fn export(&self, weights: &mut Weights, _: Option<&str>) -> Json {
        // GPT-2 always has biases.
        add_zero_biases(weights, |layer| !["tokens", "positions"].contains(&layer));
        transpose_blocks(weights);
        let positions = weights.tensors.get(POSITIONS).and_then(|it| it.shape().first().copied());
        let activation = match self.activation {
            Activation::Relu => "relu",
            Activation::Tanh => "tanh",
            Activation::Gelu => "gelu",
            Activation::GeluTanh => "gelu_new",
        };
        json!({
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "n_layer": self.layers,
            "n_head": self.heads,
            "n_embd": self.width,
            "n_positions": positions.unwrap_or(self.context),
            "activation_function": activation,
            "layer_norm_epsilon": NORM_EPS,
            "embd_pdrop": self.dropout,
            "resid_pdrop": self.dropout,
            "attn_pdrop": 0.0,
            "tie_word_embeddings": true,
        })
    }
}

/// Hugging Face's GPT-2 has the matrices of its blocks as `[inputs, outputs]`.
fn transpose_blocks(weights: &mut Weights) {
    for (name, data) in &mut weights.tensors {
        if name.starts_with("blocks.") && name.ends_with(".weight") {
            change(data, manynode_train::transposed);
        }
    }
}
