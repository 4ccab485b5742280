//! A language model as it is saved, by a run or by its publisher.

use std::path::Path;

use manynode_base::settings::Setting;
use manynode_base::settings::table::lookup;
use manynode_base::{Error, Result};
use manynode_data::hub::{self, Part};
use manynode_data::{Schema, Tokenizer};
use manynode_models::decoder::merge_adapters;
use manynode_models::hugging_face::Shape;
use manynode_train::weights::{self, Weights};

use crate::initial_weights::read_weights;
use crate::model_note::ModelNote;
use crate::{Config, Registry, SavedRun, Source};

const NO_LANGUAGE_MODEL: &str = "holds no GPT or Llama or their kin, and only those generate text, answer questions or are exported";

/// A language model's settings, weights and tokenizer.
pub(crate) struct SavedModel {
    pub(crate) config: Config,
    pub(crate) weights: Weights,
    pub(crate) schema: Schema,
    /// `None` if its tokens are only numbers.
    pub(crate) tokenizer: Option<Tokenizer>,
}

/// What says how a language model outside a run's folder is built.
pub(crate) enum Described {
    /// The metadata of a run's `model.safetensors`.
    ByNote,
    /// The files of a published model.
    ByShape(Shape),
}

impl Described {
    /// Refuses a `path` that is no language model.
    pub(crate) fn of(path: &Path) -> Result<Self> {
        let place = hub::locate(path, Part::Config)?;
        match weights::file_in(&place).ok().and_then(|it| ModelNote::in_file(&it)) {
            Some(note) if note.data.inputs > 0 => {
                return Err(Error::input(path, NO_LANGUAGE_MODEL));
            }
            Some(_) => return Ok(Self::ByNote),
            None => {}
        }
        let shape = if place.exists() { Shape::of(&place)? } else { None };
        let problem = "is not the folder of a run or of a published model: it has no config.toml or config.json";
        shape.map(Self::ByShape).ok_or_else(|| Error::input(path, problem))
    }
}

impl SavedModel {
    /// The model of a run, or any other that `model.init` can name and whose files give its shape.
    pub(crate) fn open(path: &Path, overrides: &[String], registry: &Registry) -> Result<Self> {
        if let Ok(run) = SavedRun::open(path, registry) {
            return SavedRun { overrides: overrides.into(), ..run }.saved_model();
        }
        let mut source = Source::new(None, overrides)?;
        source = source.with_text("model.init", &path.to_string_lossy());
        // The data is never read.
        source = source.with_text("data.kind", "tokens").with_text("data.path", ".");
        match Described::of(path)? {
            Described::ByNote => {
                Self::with_note(Config::new(&source, registry)?, read_weights(path)?)
            }
            Described::ByShape(shape) => {
                if !source.has("model.context") {
                    source = source.with(&format!("model.context={}", shape.max_context))?;
                }
                Self::published(Config::new(&source, registry)?, read_weights(path)?)
            }
        }
    }

    fn with_note(config: Config, mut weights: Weights) -> Result<Self> {
        let path = weights.origin().to_owned();
        let Some(note) = ModelNote::of(&weights) else {
            return Err(Error::input(path, "does not say what its tokens are"));
        };
        if note.data.inputs > 0 {
            return Err(Error::input(path, NO_LANGUAGE_MODEL));
        }
        if let Some(lora) = note.lora().filter(|_| lookup(&config.resolved, "model.lora").is_none())
        {
            merge_adapters(&lora, &mut weights)?;
        }
        let schema = note.data;
        let tokenizer = match schema.tokenizer.as_deref() {
            Some("bytes") => Some(Tokenizer::bytes()),
            Some(_) => Some(Tokenizer::read(&path, schema.end_of_text)?),
            None if schema.vocabulary.is_empty() => None,
            None => Some(Tokenizer::characters(schema.vocabulary.clone())),
        };
        Ok(Self { config, weights, schema, tokenizer })
    }

    fn published(config: Config, weights: Weights) -> Result<Self> {
        let setting = |key| lookup(&config.resolved, key);
        let mut schema = Schema::default();
        schema.outputs = setting("data.vocab").and_then(usize::from_toml).unwrap_or_default();
        let tokenizer = setting("data.tokenizer").and_then(|it| it.as_str());
        let tokenizer = tokenizer.map(|path| Tokenizer::read(path.as_ref(), None)).transpose()?;
        Ok(Self { config, weights, schema, tokenizer })
    }
}

impl SavedRun {
    pub(crate) fn saved_model(&self) -> Result<SavedModel> {
        let config = Config::new(&Source::of_run(&self.folder, &self.overrides)?, &self.registry)?;
        if config.model.context().is_none() {
            return Err(Error::input(self.folder.path(), NO_LANGUAGE_MODEL));
        }
        SavedModel::with_note(config, Weights::read(self.folder.existing_model()?)?)
    }
}
