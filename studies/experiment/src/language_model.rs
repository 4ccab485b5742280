//! A language model on a device, ready to write and to answer questions.

use std::path::Path;

use manynode_base::{Error, Result, listener};
use manynode_data::Tokenizer;
use manynode_models::decoder::score_choices;
use manynode_models::hugging_face::Base;
use manynode_models::{ChoiceScores, Sampling};
use manynode_train::{Precision, cast};

use crate::job::open_device;
use crate::kinds::Built;
use crate::model_note::ModelNote;
use crate::questions::Examinee;
use crate::saved_model::SavedModel;
use crate::{Config, Registry, Source};

/// The language model of a run, or a published one, as `manynode sample` and `eval --choices` use it.
///
/// ```no_run
/// use manynode::{LanguageModel, Registry};
///
/// let name = "hf:HuggingFaceTB/SmolLM2-135M-Instruct";
/// let model = LanguageModel::open(name, &["device=cpu"], &Registry::default())?;
/// println!("{}", model.chat("Name a colour.", 50, &model.chat_sampling()?)?.text);
/// # Ok::<(), manynode::Error>(())
/// ```
pub struct LanguageModel {
    config: Config,
    vocab: usize,
    /// Whether `model.context` was set, and so limits what the model is given of a question.
    is_context_set: bool,
    base: Base,
    pub(crate) built: Built,
    /// `None` if its tokens are only numbers.
    pub(crate) tokenizer: Option<Tokenizer>,
}

impl LanguageModel {
    /// Loads a run's folder or `model.safetensors`, a published model's folder, or `hf:NAME`. Each of
    /// `settings` is a `KEY=VALUE`, such as `device=cpu`.
    pub fn open(model: impl AsRef<Path>, settings: &[&str], registry: &Registry) -> Result<Self> {
        let overrides = Vec::from_iter(settings.iter().map(ToString::to_string));
        let given = Source::new(None, &overrides)?;
        if let Some(key) =
            ["data.start_of_text", "data.end_of_text"].iter().find(|it| given.has(it))
        {
            return Err(Error::setting(*key, "cannot be changed for a saved model"));
        }
        let is_context_set = given.has("model.context");
        let saved = SavedModel::open(model.as_ref(), &overrides, registry)?;
        Ok(Self { is_context_set, ..Self::new(saved)? })
    }

    pub(crate) fn new(saved: SavedModel) -> Result<Self> {
        let SavedModel { config, weights, schema, tokenizer } = saved;
        let base = match ModelNote::of(&weights) {
            Some(note) => note.base.unwrap_or_default(),
            None => Base::read(weights.origin(), tokenizer.as_ref())?,
        };
        let (_, device) = open_device(&config.device)?;
        let built = config.model.kind.built(&schema, weights, &device)?;
        Ok(Self { config, vocab: schema.outputs, is_context_set: false, base, built, tokenizer })
    }

    /// What its `generation_config.json` asks for, or without that file the default, which never stops early.
    pub fn sampling(&self) -> Result<Sampling> {
        self.base.sampling()
    }

    /// The same for an answer, which also stops wherever its other files say that a text ends.
    pub fn chat_sampling(&self) -> Result<Sampling> {
        let mut sampling = self.sampling()?;
        if sampling.end_tokens.is_empty() {
            sampling.end_tokens = self.base.end_tokens();
        }
        sampling.end_tokens.extend(self.tokenizer.as_ref().and_then(Tokenizer::end_of_text));
        Ok(sampling)
    }

    /// The most tokens that its `generation_config.json` lets it write.
    pub fn max_new_tokens(&self) -> Result<Option<usize>> {
        self.base.max_new_tokens()
    }

    /// Answers the questions in a `file` of JSON lines with `query`, `choices` and `gold`.
    pub fn score_choices(&self, file: impl AsRef<Path>) -> Result<ChoiceScores> {
        const KEY: &str = "--choices";
        let examinee = Examinee {
            model: &self.config.model,
            tokenizer: self.tokenizer.as_ref(),
            vocab: self.vocab,
            context: self.config.model.context().filter(|_| self.is_context_set),
        };
        let questions = examinee.read(KEY, file.as_ref())?;
        questions.note.iter().for_each(listener::note);
        let decoder =
            self.built.decoder.clone().ok_or_else(|| Error::setting(KEY, "needs a decoder"))?;
        // Otherwise each thread would widen the matrices for itself, in every pass.
        score_choices(&cast(decoder, Precision::F32), &questions)
    }
}
