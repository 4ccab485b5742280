//! Lets a plan go without the settings that only training needs.

use std::path::Path;

use manynode_base::settings::table::lookup;
use manynode_base::{Error, Result, listener};
use manynode_data::Tokenizer;
use manynode_data::hub::{self, Part};
use manynode_models::hugging_face::{Shape, is_family};
use manynode_train::weights;

use super::model::{USUAL_CONTEXT, vocab_in};
use crate::Source;

/// Models that allow longer contexts are trained on about this many tokens, and stretched afterwards.
const LONGEST_CONTEXT: usize = 8192;
/// They say how to read files, of which a plan without `data.path` has none.
const READING_KEYS: [&str; 12] = [
    "data.tokenizer",
    "data.token_type",
    "data.field",
    "data.encoding",
    "data.loss_on",
    "data.end_of_text",
    "data.characters",
    "data.validation",
    "data.start_of_text",
    "data.edition",
    "data.exact_names",
    "eval.choices",
];

/// The settings with which a language model needs no `data.path`. The model `is_stand_in` under `--params`.
pub(super) fn for_plan(source: &Source, is_stand_in: bool) -> Result<Source> {
    let source = if is_stand_in {
        with_stand_in(source.clone())?
    } else {
        with_full_context(source.clone())?
    };
    let is_published = !is_stand_in && starts_from_published(&source)?;
    let settings = source.with_implied()?.merged();
    let kind = lookup(&settings, "data.kind").and_then(|kind| kind.as_str());
    let reads_tokens = kind.is_none_or(|kind| ["text", "tokens"].contains(&kind));
    if !(is_published || is_language(&settings)) || !reads_tokens || source.has_data() {
        return Ok(source);
    }
    if source.overridden("epochs").is_some() || (source.has("epochs") && !source.overrides_length())
    {
        return Err(Error::setting("epochs", "needs `data.path`; give `tokens` or `steps`"));
    }
    let mut source = source.with("data.kind=synthetic")?;
    READING_KEYS.iter().for_each(|key| source.remove(key));
    if vocab_in(&settings).is_none()
        && let Some(vocab) = vocab_of_tokenizer(&settings)?
    {
        source = source.with(&format!("data.vocab={vocab}"))?;
    }
    if !is_stand_in && vocab_in(&source.with_implied()?.merged()).is_none() {
        listener::note(
            "the model is planned with a vocabulary of 65 tokens; set `data.vocab` for another",
        );
    }
    Ok(source)
}

/// The number of tokens that `data.tokenizer` has, if that is known without a text.
fn vocab_of_tokenizer(settings: &toml::Table) -> Result<Option<usize>> {
    let text = |key| lookup(settings, key).and_then(|value| value.as_str());
    let name = text("data.tokenizer").unwrap_or("characters");
    Ok(match name.trim().to_lowercase().as_str() {
        "characters" => text("data.characters").map(|characters| characters.chars().count()),
        "bytes" => Some(Tokenizer::bytes().size()),
        // Which token ends a text does not change their number.
        _ => Some(Tokenizer::read(Path::new(name), Some(0))?.size()),
    })
}

/// A published model that is planned and cannot be trained, for lack of data or of weights, gets the context
/// that such models are trained on. Any other has the one that `train` would give it.
fn with_full_context(source: Source) -> Result<Source> {
    let settings = source.merged();
    let init = lookup(&settings, "model.init").and_then(|init| init.as_str());
    let Some(init) = init.filter(|_| !source.has("model.context") && !source.has("model.width"))
    else {
        return Ok(source);
    };
    let place = hub::locate(Path::new(init), Part::Config)?;
    let has_weights = init.starts_with(hub::PREFIX) || weights::file_in(&place).is_ok();
    let has_data = source.has_data()
        || lookup(&settings, "data.kind").is_some_and(|kind| kind.as_str() == Some("synthetic"));
    match Shape::of(&place) {
        Ok(Some(shape)) if !(has_weights && has_data) => {
            source.with(&format!("model.context={}", shape.max_context.min(LONGEST_CONTEXT)))
        }
        // What is wrong with its files is said when the settings are read.
        _ => Ok(source),
    }
}

/// The stand-in becomes a language model as soon as its tokens matter.
fn with_stand_in(mut source: Source) -> Result<Source> {
    if source.has("model.lora") {
        let problem = "needs the model's shape or its config.json, and cannot go with --params";
        return Err(Error::setting("model.lora", problem));
    }
    let needs_tokens =
        ["tokens", "memory", "model.context", "cluster.accelerator", "cluster.stages"];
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
    let place = hub::locate(init, Part::Config)?;
    place.metadata().map_err(|error| Error::input(&place, error))?;
    Ok(Shape::of(&place)?.is_some())
}

fn is_language(settings: &toml::Table) -> bool {
    match lookup(settings, "model.kind").and_then(|kind| kind.as_str()) {
        Some(kind) => is_family(&kind.trim().to_lowercase()),
        None => lookup(settings, "data.vocab").is_some(),
    }
}
