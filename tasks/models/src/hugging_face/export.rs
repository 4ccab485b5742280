//! A model in the form that `transformers` loads, and its adapters in the form that PEFT loads.

use manynode_base::{Error, Result};
use manynode_data::Tokenizer;
use manynode_train::weights::Weights;
use serde_json::Value as Json;

use super::Base;
use super::base::Object;
use crate::decoder::lora::adapted_layer;
use crate::decoder::{Architecture, Family, Form, merge_adapters};
use crate::families::rename_layers;

/// The keys of a base's `config.json` that concern its files, or that would override what an export says.
const OUTDATED: [&str; 8] = [
    "_name_or_path",
    "auto_map",
    "dtype",
    "num_local_experts",
    "original_max_position_embeddings",
    "rope_parameters",
    "transformers_version",
    "transformers_weights",
];

/// Turns the weights of one decoder into a published model.
pub struct Exporter<'a> {
    family: &'a dyn Family,
    architecture: Architecture,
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

impl<'a> Exporter<'a> {
    /// For the model of this family with `vocab` different tokens.
    pub fn new(family: &'a dyn Family, vocab: usize) -> Result<Self> {
        Ok(Self { family, architecture: family.architecture(vocab)? })
    }

    /// The whole model, with its adapters merged into it, and with what its `base` had.
    pub fn model(
        &self,
        mut weights: Weights,
        tokenizer: Option<&Tokenizer>,
        base: &Base,
    ) -> Result<Published> {
        if let Some(lora) = &self.architecture.lora {
            merge_adapters(lora, &mut weights)?;
        }
        // The first files of GPT-2 name no type.
        let base_type = base.config.get("model_type").and_then(Json::as_str).unwrap_or("gpt2");
        let mut own = self.family.export(&mut weights, base.has_its_tokenizer.then_some(base_type));
        self.rename(&mut weights);
        own["vocab_size"] = self.architecture.tokens().inputs.into();

        let is_same_family = own["model_type"] == base_type;
        let mut config = base.config.clone();
        config.retain(|key, _| {
            !OUTDATED.contains(&key.as_str()) && (is_same_family || key.ends_with("_token_id"))
        });
        for (key, value) in own.as_object_mut().map(std::mem::take).unwrap_or_default() {
            if !(key.ends_with("_token_id") && config.contains_key(&key)) {
                config.insert(key, value);
            }
        }
        let generation = mark_texts(&mut config, base.generation.clone(), tokenizer);
        Ok(Published { config: config.into(), generation: generation.map(Json::Object), weights })
    }

    /// Only its adapters. `base` names the model that they go with.
    pub fn adapter(&self, mut weights: Weights, base: &str) -> Result<Published> {
        let Some(lora) = &self.architecture.lora else {
            return Err(Error::setting("--adapter", "needs a run that has `model.lora`"));
        };
        weights.tensors.retain(|name, _| adapted_layer(name).is_some());
        weights.rename(|name| {
            let factor = if name.ends_with('a') { "A" } else { "B" };
            format!("{}.lora_{factor}.weight", adapted_layer(name).unwrap_or(name))
        });
        self.rename(&mut weights);
        weights.rename(|name| format!("base_model.model.{name}"));
        let mut config = lora.to_json(&self.architecture);
        config["peft_type"] = "LORA".into();
        config["task_type"] = "CAUSAL_LM".into();
        config["base_model_name_or_path"] = base.into();
        // GPT-2's own matrices are transposed, though its adapters are not.
        let is_transposed = self.architecture.linear_layers().any(|it| it.form == Form::Linear);
        config["fan_in_fan_out"] = is_transposed.into();
        Ok(Published { config, generation: None, weights })
    }

    fn rename(&self, weights: &mut Weights) {
        rename_layers(weights, self.architecture.layers().map(|it| (it.path, it.published_path)));
    }
}

/// The weights on which the adapters among these are right.
pub fn without_adapters(mut weights: Weights) -> Weights {
    weights.tensors.retain(|name, _| adapted_layer(name).is_none());
    weights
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
