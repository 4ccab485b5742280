//! A language model as it is saved, with all that is needed to use it.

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

const NO_LANGUAGE_MODEL: &str =
    "holds no GPT or Llama, and only those generate text or are exported";

/// A language model's settings, weights and tokenizer.
pub struct LanguageModel {
    pub(crate) config: Config,
    pub(crate) weights: Weights,
    pub(crate) schema: Schema,
    /// `None` if its tokens are only numbers.
    pub(crate) tokenizer: Option<Tokenizer>,
}

impl LanguageModel {
    /// The model of a run, or any other that `model.init` can name and whose files give its shape.
    pub fn open(path: &Path, device: &str, registry: &Registry) -> Result<Self> {
        let on_device = format!("device={device}");
        if let Ok(run) = SavedRun::open(path, registry) {
            return run.set(&on_device).language_model();
        }
        let mut source = Source::new(None, &[on_device])?;
        source = source.with_text("model.init", &path.to_string_lossy());
        // The data is never read.
        source = source.with_text("data.kind", "tokens").with_text("data.path", ".");

        let place = hub::locate(path, Part::Config)?;
        let note = weights::file_in(&place).ok().and_then(|it| ModelNote::in_file(&it));
        if note.is_some() {
            return Self::with_note(Config::new(&source, registry)?, read_weights(path)?);
        }
        let shape = if place.exists() { Shape::of(&place)? } else { None };
        let Some(shape) = shape else {
            let problem = "is not the folder of a run or of a published model: it has no config.toml or config.json";
            return Err(Error::input(path, problem));
        };
        let source = source.with(&format!("model.context={}", shape.max_context))?;
        Self::published(Config::new(&source, registry)?, read_weights(path)?)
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
    pub(crate) fn language_model(&self) -> Result<LanguageModel> {
        let config = Config::new(&Source::of_run(&self.folder, &self.overrides)?, &self.registry)?;
        if config.model.context().is_none() {
            return Err(Error::input(self.folder.path(), NO_LANGUAGE_MODEL));
        }
        LanguageModel::with_note(config, Weights::read(self.folder.existing_model()?)?)
    }
}
