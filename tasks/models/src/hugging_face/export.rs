//! A model in the form that `transformers` loads, and its adapters in the form that PEFT loads.

use manynode_base::{Error, Result};
use manynode_data::Tokenizer;
use manynode_train::weights::Weights;
use serde_json::{Value as Json, json};

use super::Base;
use super::base::Object;
use crate::gpt::{NORM_EPS, layouts};
use crate::llama::layouts::add_output_biases;
use crate::lora::{AdapterName, Factor};
use crate::{Activation, GptConfig, LlamaConfig, Lora, RopeScaling};

/// The keys of a base's `config.json` that concern its files, or that would override what an export says.
const OUTDATED: [&str; 6] = [
    "_name_or_path",
    "dtype",
    "original_max_position_embeddings",
    "rope_parameters",
    "transformers_version",
    "transformers_weights",
];

/// The settings of a model that can be exported.
#[derive(Clone, Copy)]
pub enum Family<'a> {
    /// It becomes a GPT-2.
    Gpt(&'a GptConfig),
    /// It becomes a Llama, unless it is a published Qwen2.
    Llama(&'a LlamaConfig),
}

/// A model or an adapter as Hugging Face's libraries have it.
pub struct Published {
    /// What `config.json` or `adapter_config.json` holds.
    pub config: Json,
    /// What `generation_config.json` holds, if it needs one.
    pub generation: Option<Json>,
    /// With their names and layouts.
    pub weights: Weights,
}

impl Family<'_> {
    /// The whole model of `vocab` tokens, with its adapters merged into it, and with what its `base` had.
    pub fn model(
        self,
        mut weights: Weights,
        vocab: usize,
        tokenizer: Option<&Tokenizer>,
        base: &Base,
    ) -> Result<Published> {
        if let Some(lora) = self.lora() {
            lora.merge(&mut weights)?;
        }
        let mut own = match self {
            Self::Gpt(gpt) => {
                let table = layouts::positions(&weights).and_then(|it| it.shape().first().copied());
                layouts::for_hugging_face(&mut weights);
                gpt2_config(gpt, table.unwrap_or(gpt.context))
            }
            // `transformers` gives every Qwen2 Qwen's way of tokenizing, whatever its files say.
            Self::Llama(llama) if base.has_its_tokenizer && is_of_type(base, "qwen2") => {
                llama_config(llama, "qwen2", "Qwen2ForCausalLM")
            }
            Self::Llama(llama) => {
                let mut config = llama_config(llama, "llama", "LlamaForCausalLM");
                config["attention_bias"] = llama.qkv_bias.into();
                if llama.qkv_bias {
                    add_output_biases(&mut weights, llama);
                }
                config
            }
        };
        own["vocab_size"] = vocab.into();
        own["torch_dtype"] = "float32".into();

        let is_same_family = is_of_type(base, own["model_type"].as_str().unwrap_or_default());
        let mut config = base.config.clone();
        config.retain(|key, _| {
            !OUTDATED.contains(&key.as_str()) && (is_same_family || key.ends_with("_token_id"))
        });
        config.append(own.as_object_mut().unwrap_or(&mut Object::new()));
        let generation = mark_texts(&mut config, base.generation.clone(), tokenizer);
        Ok(Published { config: config.into(), generation: generation.map(Json::Object), weights })
    }

    /// The weights on which the adapters among these are right.
    pub fn without_adapters(mut weights: Weights) -> Weights {
        weights.tensors.retain(|name, _| AdapterName::of(name).is_none());
        weights
    }

    /// Only its adapters. `base` names the model that they go with.
    pub fn adapter(self, mut weights: Weights, base: &str) -> Result<Published> {
        let Some(lora) = self.lora() else {
            return Err(Error::setting("--adapter", "needs a run that has `model.lora`"));
        };
        weights.tensors.retain(|name, _| AdapterName::of(name).is_some());
        weights.rename(|name| AdapterName::of(name).map_or(name.into(), |it| self.peft_name(&it)));
        let mut config = match self {
            Self::Gpt(gpt) => lora.to_json(&gpt.linear_layers()),
            Self::Llama(llama) => lora.to_json(&llama.linear_layers()),
        };
        config["peft_type"] = "LORA".into();
        config["task_type"] = "CAUSAL_LM".into();
        config["base_model_name_or_path"] = base.into();
        // GPT-2's own matrices are transposed, though its adapters are not.
        config["fan_in_fan_out"] = matches!(self, Self::Gpt(_)).into();
        Ok(Published { config, generation: None, weights })
    }

    fn lora(self) -> Option<Lora> {
        match self {
            Self::Gpt(gpt) => gpt.adapters(),
            Self::Llama(llama) => llama.adapters(),
        }
    }

    fn peft_name(self, adapter: &AdapterName) -> String {
        let factor = if adapter.factor == Factor::A { "A" } else { "B" };
        let mut name = format!("{}.lora_{factor}.weight", adapter.layer);
        if let Self::Gpt(_) = self {
            name = layouts::their_name(&name);
        }
        format!("base_model.model.{name}")
    }
}

fn is_of_type(base: &Base, model_type: &str) -> bool {
    // The first files of GPT-2 name no type.
    base.config.get("model_type").and_then(Json::as_str).unwrap_or("gpt2") == model_type
}

/// Gives `config` the tokens with which the run started and ended a text. Returns the settings for
/// generation, which stops at that end and wherever the base's did.
fn mark_texts(
    config: &mut Object,
    mut generation: Option<Object>,
    tokenizer: Option<&Tokenizer>,
) -> Option<Object> {
    const START: &str = "bos_token_id";
    const END: &str = "eos_token_id";
    let tokens_of = |object: &Object| match object.get(END) {
        Some(Json::Array(tokens)) => tokens.clone(),
        Some(Json::Null) | None => Vec::new(),
        Some(token) => vec![token.clone()],
    };
    // A family's default would name a token of another vocabulary.
    config.entry(START).or_insert(Json::Null);
    config.entry(END).or_insert(Json::Null);

    if let Some(start) = tokenizer.and_then(Tokenizer::start_of_text) {
        for object in [&mut *config].into_iter().chain(&mut generation) {
            object.insert(START.into(), start.into());
        }
    }
    let Some(end) = tokenizer.and_then(Tokenizer::end_of_text).map(Json::from) else {
        return generation;
    };
    let earlier = tokens_of(config);
    let is_new = !earlier.contains(&end);
    if is_new && !earlier.is_empty() && generation.is_none() {
        let tokens = config.clone().into_iter().filter(|(key, _)| key.ends_with("_token_id"));
        generation = Some(tokens.collect());
    }
    if let Some(generation) = &mut generation {
        let mut stops = Some(tokens_of(generation)).filter(|it| !it.is_empty()).unwrap_or(earlier);
        if is_new || !stops.contains(&end) {
            stops.retain(|stop| *stop != end);
            stops.insert(0, end.clone());
        }
        if stops != tokens_of(generation) {
            generation.insert(END.into(), stops.into());
        }
    }
    if is_new {
        config.insert(END.into(), end);
    }
    generation
}

fn gpt2_config(gpt: &GptConfig, positions: usize) -> Json {
    let activation = match gpt.activation {
        Activation::Relu => "relu",
        Activation::Tanh => "tanh",
        Activation::Gelu => "gelu",
        Activation::GeluTanh => "gelu_new",
    };
    json!({
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": gpt.layers,
        "n_head": gpt.heads,
        "n_embd": gpt.width,
        "n_positions": positions,
        "activation_function": activation,
        "layer_norm_epsilon": NORM_EPS,
        "embd_pdrop": gpt.dropout,
        "resid_pdrop": gpt.dropout,
        "attn_pdrop": 0.0,
        "tie_word_embeddings": true,
    })
}

/// With the rotary positions as version 4 of `transformers` has them, which version 5 reads too.
fn llama_config(llama: &LlamaConfig, model_type: &str, class: &str) -> Json {
    json!({
        "model_type": model_type,
        "architectures": [class],
        "num_hidden_layers": llama.layers,
        "num_attention_heads": llama.heads,
        "num_key_value_heads": llama.kv_heads,
        "hidden_size": llama.width,
        "intermediate_size": llama.mlp_width,
        "hidden_act": "silu",
        "max_position_embeddings": llama.max_context.unwrap_or(llama.context),
        "rope_theta": llama.rope_theta,
        "rope_scaling": llama.rope_scaling.as_ref().map(RopeScaling::to_json),
        "rms_norm_eps": llama.norm_eps,
        "tie_word_embeddings": llama.tie_embeddings,
    })
}
