//! Text from a language model.

use manynode_base::{Error, Result};
use manynode_data::Tokenizer;
use manynode_models::Sampling;
use serde::Serialize;

use crate::job::open_device;
use crate::{LanguageModel, SavedRun};

/// What a language model has written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Sample {
    /// The prompt and what follows it.
    pub text: String,
    /// What follows it.
    pub tokens: Vec<u32>,
}

impl SavedRun {
    /// Continues `prompt` by `count` tokens, as `manynode sample` does. For a model without a tokenizer,
    /// the prompt and the text are token numbers.
    pub fn sample(
        &self,
        prompt: Option<&str>,
        count: usize,
        sampling: &Sampling,
    ) -> Result<Sample> {
        self.language_model()?.sample(prompt, count, sampling)
    }
}

impl LanguageModel {
    /// As [`SavedRun::sample`].
    pub fn sample(self, prompt: Option<&str>, count: usize, sampling: &Sampling) -> Result<Sample> {
        let Self { config, weights, schema, tokenizer } = self;
        let prompt = match &tokenizer {
            Some(tokenizer) => Prompt::of_text(prompt, tokenizer)?,
            None => Prompt::of_numbers(prompt)?,
        };
        let (_, device) = open_device(&config.device)?;
        let generate = config.model.kind.generator(&schema, weights, &device)?;
        let tokens =
            generate(&[prompt.hidden.as_slice(), &prompt.shown].concat(), count, sampling)?;

        let shown = [prompt.shown.as_slice(), &tokens].concat();
        let text = match tokenizer {
            Some(tokenizer) => tokenizer.decode(&shown)?,
            None => shown.iter().map(u32::to_string).collect::<Vec<_>>().join(" "),
        };
        Ok(Sample { text, tokens })
    }
}

/// The tokens that a model continues.
struct Prompt {
    /// A special token that comes first, and is not printed.
    hidden: Option<u32>,
    shown: Vec<u32>,
}

impl Prompt {
    /// Without a text, it is what stands between two documents.
    fn of_text(text: Option<&str>, tokenizer: &Tokenizer) -> Result<Self> {
        let start = tokenizer.start_of_text();
        if let Some(text) = text {
            let shown = tokenizer.encode(text).map_err(|error| match error {
                Error::Input { problem, .. } => Error::setting("--prompt", problem),
                other => other,
            })?;
            return Ok(Self { hidden: start, shown });
        }
        Ok(match start.or(tokenizer.end_of_text()) {
            Some(token) => Self { hidden: Some(token), shown: Vec::new() },
            None => Self { hidden: None, shown: tokenizer.encode("\n").unwrap_or(vec![0]) },
        })
    }

    /// Without a text, it is token 0.
    fn of_numbers(text: Option<&str>) -> Result<Self> {
        let refuse = |word| {
            Error::setting(
                "--prompt",
                format!("must be token numbers for this model, not `{word}`"),
            )
        };
        let words = text.unwrap_or("0").split([' ', ',']).filter(|word| !word.is_empty());
        let shown =
            words.map(|word| word.parse().map_err(|_| refuse(word))).collect::<Result<_>>()?;
        Ok(Self { hidden: None, shown })
    }
}
