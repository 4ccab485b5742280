use std::path::PathBuf;

use manynode::models::{Activation, CnnConfig, GptConfig, LlamaConfig, MlpConfig};

use manynode_engine::settings::{Read, Section};

/// A model whose sizes at both ends are still to be taken from the data.
#[derive(Clone, Debug)]
pub(in crate::cli) enum ModelConfig {
    Mlp(MlpConfig),
    Cnn(CnnConfig),
    Gpt(GptConfig),
    Llama(LlamaConfig),
}

impl ModelConfig {
    /// The tokens in an example, if it is a language model.
    pub(in crate::cli) fn context(&self) -> Option<usize> {
        match self {
            Self::Mlp(_) | Self::Cnn(_) => None,
            Self::Gpt(gpt) => Some(gpt.context),
            Self::Llama(llama) => Some(llama.context),
        }
    }
}

pub(super) const ACTIVATIONS: [(&str, Activation); 4] = [
    ("relu", Activation::Relu),
    ("tanh", Activation::Tanh),
    ("gelu", Activation::Gelu),
    ("gelu-tanh", Activation::GeluTanh),
];

/// The model, and the file that it starts from.
pub(super) fn read(section: &mut Section, has_tokens: bool) -> (ModelConfig, Option<PathBuf>) {
    let kinds: [(_, Read<ModelConfig>); 4] =
        [("mlp", mlp), ("cnn", cnn), ("gpt", gpt), ("llama", llama)];
    let read_kind = section.choice("kind", if has_tokens { "gpt" } else { "mlp" }, &kinds);
    (read_kind(section), section.optional("init"))
}

fn mlp(section: &mut Section) -> ModelConfig {
    let mut config = MlpConfig::new(0, &section.get("hidden", vec![64]), 0);
    config.activation = section.choice("activation", "relu", &ACTIVATIONS);
    config.dropout = section.get("dropout", config.dropout);
    ModelConfig::Mlp(config)
}

fn cnn(section: &mut Section) -> ModelConfig {
    let mut config = CnnConfig::new([0; 3], 0);
    config.channels = section.get("channels", config.channels);
    config.hidden = section.get("hidden", config.hidden);
    config.dropout = section.get("dropout", config.dropout);
    ModelConfig::Cnn(config)
}

fn gpt(section: &mut Section) -> ModelConfig {
    let mut config = GptConfig::new(0);
    config.layers = section.get("layers", config.layers);
    config.heads = section.get("heads", config.heads);
    config.width = section.get("width", config.width);
    config.context = section.get("context", config.context);
    config.bias = section.get("bias", config.bias);
    config.activation = section.choice("activation", "gelu", &ACTIVATIONS);
    config.dropout = section.get("dropout", config.dropout);
    ModelConfig::Gpt(config)
}

fn llama(section: &mut Section) -> ModelConfig {
    let mut config = LlamaConfig::new(0);
    config.layers = section.get("layers", config.layers);
    config.heads = section.get("heads", config.heads);
    config.kv_heads = section.get("kv_heads", config.heads);
    config.width = section.get("width", config.width);
    config.mlp_width = section.get("mlp_width", LlamaConfig::usual_mlp_width(config.width));
    config.context = section.get("context", config.context);
    config.rope_theta = section.get("rope_theta", config.rope_theta);
    config.norm_eps = section.get("norm_eps", config.norm_eps);
    config.tie_embeddings = section.get("tie_embeddings", config.tie_embeddings);
    config.dropout = section.get("dropout", config.dropout);
    ModelConfig::Llama(config)
}
