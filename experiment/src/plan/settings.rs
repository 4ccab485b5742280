//! Lets a plan go without the settings that only training needs.

use std::path::Path;

use manynode_engine::settings::table::lookup;
use manynode_engine::{Error, Result};
use manynode_runs::tell;
use manynode_tasks::hub::{self, Part};
use manynode_tasks::models::hugging_face::Shape;

use super::model::{USUAL_CONTEXT, vocab_in};
use crate::Source;
use crate::training::init::is_language_model;

/// They say how to read files, of which a plan without `data.path` has none.
const READING_KEYS: [&str; 6] = [
    "data.tokenizer",
    "data.token_type",
    "data.field",
    "data.end_of_text",
    "data.characters",
    "data.validation",
];

/// The settings with which a language model needs no `data.path`. The model `is_stand_in` under `--params`.
pub(super) fn for_plan(source: &Source, is_stand_in: bool) -> Result<Source> {
    let source = if is_stand_in { with_stand_in(source.clone())? } else { source.clone() };
    let is_published = !is_stand_in && starts_from_published(&source)?;
    let settings = source.with_implied()?.merged();
    let kind = lookup(&settings, "data.kind").and_then(|kind| kind.as_str());
    let reads_tokens = kind.is_none_or(|kind| ["text", "tokens"].contains(&kind));
    if !(is_published || is_language(&settings)) || !reads_tokens || source.has("data.path") {
        return Ok(source);
    }
    if settings.contains_key("epochs") {
        return Err(Error::setting("epochs", "needs `data.path`; give `tokens` or `steps`"));
    }
    let source = source.with("data.kind=synthetic")?.without(&READING_KEYS);
    if !is_stand_in && vocab_in(&source.with_implied()?.merged()).is_none() {
        tell(
            "note: the model is planned with a vocabulary of 65 tokens; set `data.vocab` for another",
        );
    }
    Ok(source)
}

/// The stand-in becomes a language model as soon as its tokens matter.
fn with_stand_in(mut source: Source) -> Result<Source> {
    if source.has("model.lora") {
        let problem = "needs the model's shape or its config.json, and cannot go with --params";
        return Err(Error::setting("model.lora", problem));
    }
    let needs_tokens = ["tokens", "memory", "model.context", "cluster.accelerator"];
    if source.has("model.init") {
        return Ok(source);
    }
    if !source.has("model.kind") && needs_tokens.iter().any(|key| source.has(key)) {
        source = source.with("model.kind=gpt")?;
    }
    if is_language(&source.merged()) && !source.has("model.context") {
        source = source.with(&format!("model.context={USUAL_CONTEXT}"))?;
    }
    Ok(source)
}

/// A plan reads no weights, so unless `model.kind` is given, this is the only place to find that
/// `model.init` is absent or of an unknown family.
fn starts_from_published(source: &Source) -> Result<bool> {
    let settings = source.merged();
    let init = lookup(&settings, "model.init").and_then(|init| init.as_str()).map(Path::new);
    let Some(init) = init.filter(|_| !source.has("model.kind") && !source.has("data.kind")) else {
        return Ok(false);
    };
    let place = hub::locate(init, Part::Model)?;
    place.metadata().map_err(|error| Error::input(&place, error))?;
    Ok(Shape::of(&place)?.is_some())
}

fn is_language(settings: &toml::Table) -> bool {
    match lookup(settings, "model.kind").and_then(|kind| kind.as_str()) {
        Some(kind) => is_language_model(&kind.trim().to_lowercase()),
        None => lookup(settings, "data.vocab").is_some(),
    }
}
