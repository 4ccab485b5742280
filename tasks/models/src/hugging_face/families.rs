//! The keys of each family's configuration. A key that is left out has the default of `transformers`.

use manynode_base::Result;
use serde_json::{Value as Json, json};

use super::shape::{Reader, Shape};
use crate::gpt::NORM_EPS;

/// `None` if the file is the configuration of something else than a transformer.
pub(super) fn any(config: Reader) -> Result<Option<Shape>> {
    let has_heads = config.get("n_head").or(config.get("num_attention_heads")).is_some();
    if config.get("model_type").is_none() && !has_heads {
        return Ok(None);
    }
    config.require("quantization_config", Json::Null)?;
    config.require("auto_map", Json::Null)?;
    config.require("pruned_heads", json!({}))?;
    config.require("add_cross_attention", false)?;
    config.require("is_causal", true)?;
    // The first files of GPT-2 name no type.
    let unnamed = config.get("n_head").map(|_| "gpt2".to_owned());
    match config.read("model_type", unnamed)?.as_str() {
        "gpt2" => gpt2(config),
        "llama" => llama(config),
        "qwen2" => qwen2(config),
        _ => Err(config.unsupported("model_type", "gpt2, llama and qwen2")),
    }
    .map(Some)
}

/// From the `model_args` of a checkpoint.
pub(super) fn nanogpt(mut args: Reader) -> Result<Shape> {
    args.state("model.kind", "gpt", "model_args");
    args.state("model.activation", "gelu", "model_args");
    args.take::<usize>("model.layers", "n_layer", None)?;
    args.take::<usize>("model.heads", "n_head", None)?;
    args.take::<usize>("model.width", "n_embd", None)?;
    args.take("model.bias", "bias", Some(true))?;
    args.take::<usize>("data.vocab", "vocab_size", None)?;
    let max_context = args.read("block_size", None)?;
    Ok(args.finish(max_context))
}

fn gpt2(mut config: Reader) -> Result<Shape> {
    config.state("model.kind", "gpt", "model_type");
    // The names that other families use count too, and before GPT-2's own.
    let either = |own, common| if config.get(common).is_some() { common } else { own };
    let layers = either("n_layer", "num_hidden_layers");
    let heads = either("n_head", "num_attention_heads");
    let width = either("n_embd", "hidden_size");
    let positions = either("n_positions", "max_position_embeddings");
    config.take("model.layers", layers, Some(12usize))?;
    config.take("model.heads", heads, Some(12usize))?;
    let width = config.take("model.width", width, Some(768usize))?;
    config.take("data.vocab", "vocab_size", Some(50_257usize))?;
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
    let max_context = config.read(positions, Some(1024))?;
    Ok(config.finish(max_context))
}

fn llama(mut config: Reader) -> Result<Shape> {
    config.require("mlp_bias", false)?;
    config.require("sliding_window", Json::Null)?;
    // The bias that this also gives `o_proj` is checked with the weights.
    config.take("model.qkv_bias", "attention_bias", Some(false))?;
    like_llama(config, 2048)
}

fn qwen2(mut config: Reader) -> Result<Shape> {
    config.require("use_sliding_window", false)?;
    let layer_types: Vec<String> = config.read("layer_types", Some(Vec::new()))?;
    if layer_types.iter().any(|layer| layer != "full_attention") {
        return Err(config.unsupported("layer_types", "full_attention"));
    }
    config.state("model.qkv_bias", true, "model_type");
    like_llama(config, 32_768)
}

fn like_llama(mut config: Reader, usual_context: usize) -> Result<Shape> {
    config.state("model.kind", "llama", "model_type");
    config.take::<usize>("model.layers", "num_hidden_layers", None)?;
    let heads: usize = config.take("model.heads", "num_attention_heads", None)?;
    config.take("model.kv_heads", "num_key_value_heads", Some(heads))?;
    let width: usize = config.take("model.width", "hidden_size", None)?;
    config.take::<usize>("model.mlp_width", "intermediate_size", None)?;
    config.take("model.norm_eps", "rms_norm_eps", Some(1e-6))?;
    config.take("model.tie_embeddings", "tie_word_embeddings", Some(false))?;
    config.take::<usize>("data.vocab", "vocab_size", None)?;
    let max_context =
        config.take("model.max_context", "max_position_embeddings", Some(usual_context))?;
    rotary_positions(&mut config)?;

    config.require("head_dim", width / heads.max(1))?;
    if config.get("hidden_act") != Some(&json!("swish")) {
        config.require("hidden_act", "silu")?;
    }
    Ok(config.finish(max_context))
}

/// Version 5 of `transformers` keeps them all in `rope_parameters`. Earlier ones have `rope_scaling`,
/// with `rope_theta` beside it.
fn rotary_positions(config: &mut Reader) -> Result<()> {
    let has_scaling = config.get("rope_scaling").is_some_and(|scaling| *scaling != json!({}));
    let table = if has_scaling { "rope_scaling" } else { "rope_parameters" };
    let within = |key: &str| format!("{table}.{key}");
    let or_beside = |config: &Reader, key: &str| match config.get(&within(key)) {
        Some(_) => within(key),
        None => key.to_owned(),
    };
    config.take("model.rope_theta", &or_beside(config, "rope_theta"), Some(10_000.0))?;
    config.require(&or_beside(config, "partial_rotary_factor"), 1.0)?;

    let type_key =
        within(if config.get(&within("rope_type")).is_some() { "rope_type" } else { "type" });
    match config.read(&type_key, Some("default".to_owned()))?.as_str() {
        "default" => return Ok(()),
        "llama3" => {}
        _ => return Err(config.unsupported(&type_key, "default and llama3")),
    }
    config.take::<f64>("model.rope_scaling.factor", &within("factor"), None)?;
    config.take::<f64>("model.rope_scaling.low_freq_factor", &within("low_freq_factor"), None)?;
    config.take::<f64>("model.rope_scaling.high_freq_factor", &within("high_freq_factor"), None)?;
    // For this key alone, the outer one counts first.
    let outer = "original_max_position_embeddings";
    let original_context = if config.get(outer).is_some() { outer.into() } else { within(outer) };
    config.take::<usize>("model.rope_scaling.original_context", &original_context, None)?;
    Ok(())
}
