//! The settings that follow from `data.path` and `model.init`.
//!
//! They stand in for those that the user leaves out. So they end up in the run's `config.toml`, from
//! which it resumes without looking at the model's files again.

use std::path::{Path, PathBuf};

use manynode_base::settings::table::{lookup, merge, nest};
use manynode_base::{Error, Result};
use manynode_data::hub::{self, Part};
use manynode_data::{Schema, kind_of_data};
use manynode_models::GptConfig;
use manynode_models::hugging_face::{Shape, embedded_tokens, is_family};
use manynode_train::weights::{self, Weights};
use toml::{Table, Value};

use crate::initial_weights::require_there;
use crate::model_note::ModelNote;
use crate::{Source, data_paths};

/// The context of a published model, unless it is set or the model's is shorter. Memory and time grow
/// with it, and models are made for many thousands.
const PRETRAINED_CONTEXT: usize = 256;

/// The keys of a saved model that say how it was trained, and not what it is.
const OF_TRAINING: [&str; 3] = ["balance_loss", "dropout", "lora"];

/// Refuses to read a text as characters for a published model that has other tokens.
pub(crate) fn require_tokenizer(weights: &Weights, data: &Schema) -> Result<()> {
    if data.vocabulary.is_empty() || weights.note.is_some() {
        return Ok(());
    }
    match embedded_tokens(weights.origin()) {
        Some(vocab) if vocab != data.outputs => {
            let problem = format!(
                "is needed: the text has {} characters, and {} has {vocab} tokens and no tokenizer.json beside it",
                data.outputs,
                weights.origin().display()
            );
            Err(Error::setting("data.tokenizer", problem))
        }
        _ => Ok(()),
    }
}

impl Source {
    /// The same with what `data.path` and `model.init` imply. Refuses settings that contradict a
    /// published model.
    pub(crate) fn with_implied(&self) -> Result<Self> {
        let mut source = self.clone();
        if self.is_of_run {
            return Ok(source);
        }
        source.implied = Table::new();
        let kind = Given(source.merged()).kind_of_path();
        if let Some(kind) = kind {
            source.implied = nest("data.kind", kind.into());
        }
        let mut implied = Given(source.merged()).implied_by_init()?;
        // A language model takes a table for text, whose reader says why that will not do.
        if kind == Some("csv") && lookup(&implied, "model.context").is_some() {
            source.implied = nest("data.kind", "text".into());
            implied = Given(source.merged()).implied_by_init()?;
        }
        merge(&mut source.implied, implied);

        let given = Given(source.merged());
        if let Some(path) = given.data_path().filter(|_| !given.has("data.kind")) {
            path.metadata().map_err(|error| Error::input(path, error))?;
            let problem = format!(
                "is needed, since {} does not show it: text, tokens, csv or idx",
                path.display()
            );
            return Err(Error::setting("data.kind", problem));
        }
        Ok(source)
    }
}

/// The settings that the user gave.
struct Given(Table);

/// What a model's files say about its tokens.
struct Vocabulary {
    size: Option<Value>,
    /// A value for `data.tokenizer`.
    tokenizer: Option<String>,
    characters: Option<String>,
}

impl Given {
    fn word(&self, key: &str) -> Option<String> {
        Some(lookup(&self.0, key)?.as_str()?.trim().to_lowercase())
    }

    fn has(&self, key: &str) -> bool {
        lookup(&self.0, key).is_some()
    }

    fn path(&self, key: &str) -> Option<&Path> {
        lookup(&self.0, key)?.as_str().map(Path::new)
    }

    /// `data.path`, or that of the first source.
    fn data_path(&self) -> Option<&Path> {
        data_paths::trained_on(&self.0).first().copied().map(Path::new)
    }

    /// The `data.kind` of `data.path`, unless one is given. The model decides where the name leaves doubt.
    fn kind_of_path(&self) -> Option<&'static str> {
        let path = self.data_path().filter(|_| !self.has("data.kind"))?;
        match (kind_of_data(path), self.word("model.kind").as_deref()) {
            (Some("text") | None, Some("mlp" | "cnn")) if path.is_file() => Some("csv"),
            (Some("csv") | None, Some(kind)) if is_family(kind) => Some("text"),
            (kind, _) => kind,
        }
    }

    fn implied_by_init(&self) -> Result<Table> {
        let Some(init) = self.path("model.init") else { return Ok(Table::new()) };
        if self.word("model.kind").is_some_and(|kind| !is_family(&kind)) {
            let note = weights::file_in(init).ok().and_then(|file| ModelNote::in_file(&file));
            return Ok(note.map(|note| self.standardisation(note.data)).unwrap_or_default());
        }
        let place = hub::locate(init, Part::Config)?;
        // A plan for a model whose settings are spelt out needs no weights.
        if self.has("model.kind") && !place.exists() {
            return Ok(Table::new());
        }
        require_there(&place)?;
        let file = weights::file_in(&place).unwrap_or_else(|_| place.clone());
        match ModelNote::in_file(&file) {
            Some(note) if note.data.inputs > 0 => Ok(self.standardisation(note.data)),
            Some(note) => Ok(self.implied_by_note(note, file)),
            None => self.implied_by_shape(init, &place),
        }
    }

    /// The keys of `[data]` under which a model sees a table as it did when it was trained.
    fn standardisation(&self, trained: Schema) -> Table {
        let mut data = Table::new();
        let is_normalized =
            lookup(&self.0, "data.normalize").and_then(Value::as_bool) != Some(false);
        if trained.mean.is_empty() {
            if !trained.features.is_empty() && self.word("data.kind").as_deref() == Some("csv") {
                data.insert("normalize".into(), false.into());
            }
        } else if is_normalized && !self.reads_tokens() {
            data.insert("mean".into(), trained.mean.into());
            data.insert("deviation".into(), trained.deviation.into());
        }
        nest("data", data.into())
    }

    /// For a language model that manynode saved in `file`.
    fn implied_by_note(&self, note: ModelNote, file: PathBuf) -> Table {
        let ModelNote { mut model, data, .. } = note;
        let kind = model.get("kind").and_then(Value::as_str).unwrap_or_default();
        if !is_family(kind) || self.word("model.kind").is_some_and(|given| given != kind) {
            return Table::new();
        }
        model.retain(|key, _| !OF_TRAINING.contains(&key));
        let tokenizer = data.tokenizer.map(|name| match name.as_str() {
            "bytes" => name,
            _ => file.to_string_lossy().into_owned(),
        });
        let vocabulary = Vocabulary {
            size: Some((data.outputs as i64).into()),
            tokenizer,
            characters: (!data.vocabulary.is_empty()).then(|| data.vocabulary.iter().collect()),
        };
        Table::from_iter([
            ("model".into(), model.into()),
            ("data".into(), self.data(vocabulary).into()),
        ])
    }

    /// For a published model, which `init` names and which lies at `place`.
    fn implied_by_shape(&self, init: &Path, place: &Path) -> Result<Table> {
        // Beside the weights of a classifier, a `config.json` may be anything.
        let is_asked_for = self.has("model.kind") || self.has("data.vocab") || self.reads_tokens();
        let shape = if is_asked_for { Shape::of(place)? } else { Shape::of(place).ok().flatten() };
        let Some(shape) = shape else {
            let file = weights::file_in(place)
                .map_err(|error| Error::setting("model.init", format!("names {error}")))?;
            let tokens = is_asked_for.then(|| embedded_tokens(&file)).flatten();
            let data =
                tokens.map(|tokens| self.data_of_published(init, place, (tokens as i64).into()));
            return Ok(data.map(|data| nest("data", data.into())).unwrap_or_default());
        };
        shape.require_agreement(&self.0)?;

        let mut implied = shape.settings();
        if let Some(size) = lookup(&implied, "data.vocab").cloned() {
            implied.insert("data".into(), self.data_of_published(init, place, size).into());
        }

        // Version 0.1.0 needed GPT-2's shape spelt out, and such settings keep the defaults they had.
        let mut context = GptConfig::new(0).context;
        if !self.has("model.width") {
            context = PRETRAINED_CONTEXT;
            merge(&mut implied, nest("data.micro_batches", "auto".into()));
        }
        merge(&mut implied, nest("model.context", (context.min(shape.max_context) as i64).into()));
        Ok(implied)
    }

    /// The keys of `[data]` for a published model with `size` tokens.
    fn data_of_published(&self, init: &Path, place: &Path, size: Value) -> Table {
        let tokenizer = if init == place {
            let folder = if place.is_dir() { place } else { place.parent().unwrap_or(place) };
            Some(folder.join("tokenizer.json")).filter(|file| file.is_file())
        } else {
            // A name on the hub holds on any machine, which a path into the cache does not.
            let is_needed = self.data_path().is_some() && !self.has("data.tokenizer");
            (is_needed && hub::locate(init, Part::Tokenizer).is_ok()).then(|| init.into())
        };
        let tokenizer = tokenizer.map(|path| path.to_string_lossy().into_owned());
        self.data(Vocabulary { size: Some(size), tokenizer, characters: None })
    }

    fn reads_tokens(&self) -> bool {
        match self.word("data.kind") {
            Some(kind) => ["text", "tokens"].contains(&kind.as_str()),
            // The default data has no path, so one is for the kind that the model implies.
            None => self.data_path().is_some(),
        }
    }

    /// The keys of `[data]` that give a model these tokens.
    fn data(&self, vocabulary: Vocabulary) -> Table {
        let Vocabulary { mut size, mut tokenizer, mut characters } = vocabulary;
        let kind = self.word("data.kind").unwrap_or_else(|| "text".into());
        match kind.as_str() {
            "text" => {
                let chosen = self.word("data.tokenizer").or(tokenizer.clone());
                if chosen.is_some_and(|name| name != "characters") {
                    characters = None;
                } else if characters.is_none() && !self.has("data.characters") {
                    // The text's own characters would be taken for the model's first tokens.
                    size = None;
                }
            }
            "tokens" => characters = None,
            "synthetic" => {
                tokenizer = None;
                characters = None;
            }
            _ => return Table::new(),
        }
        let entries = [
            ("kind", Some(kind.into())),
            ("vocab", size),
            ("tokenizer", tokenizer.map(Value::from)),
            ("characters", characters.map(Value::from)),
        ];
        entries.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
    }
}
