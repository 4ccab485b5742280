//! Text from a language model.

use manynode_base::{Error, Result};
use manynode_data::Tokenizer;
use manynode_models::Sampling;
use serde::Serialize;

use crate::{LanguageModel, SavedRun};

/// What a language model has written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Sample {
    /// The prompt and what follows it, or only the answer of a chat. An end token is left out.
    pub text: String,
    /// What follows the prompt, with any end token.
    pub tokens: Vec<u32>,
    /// Whether it stopped at an end token.
    pub has_ended: bool,
}

impl SavedRun {
    /// Loads its model for one [`LanguageModel::sample`].
    pub fn sample(
        &self,
        prompt: Option<&str>,
        count: usize,
        sampling: &Sampling,
    ) -> Result<Sample> {
        LanguageModel::new(self.saved_model()?)?.sample(prompt, count, sampling)
    }
}

impl LanguageModel {
    /// Continues `prompt` by at most `count` tokens, as `manynode sample` does. For a model without a
    /// tokenizer, the prompt and the text are token numbers.
    pub fn sample(
        &self,
        prompt: Option<&str>,
        count: usize,
        sampling: &Sampling,
    ) -> Result<Sample> {
        let prompt = match &self.tokenizer {
            Some(tokenizer) => Prompt::of_text(prompt, tokenizer)?,
            None => Prompt::of_numbers(prompt)?,
        };
        self.write(&prompt, count, sampling)
    }

    /// Answers a user's `question` in at most `count` tokens, as `manynode sample --chat` does.
    pub fn chat(&self, question: &str, count: usize, sampling: &Sampling) -> Result<Sample> {
        self.write(&Prompt::of_question(question, self.tokenizer.as_ref())?, count, sampling)
    }

    fn write(&self, prompt: &Prompt, count: usize, sampling: &Sampling) -> Result<Sample> {
        let given = [prompt.hidden.as_slice(), &prompt.shown].concat();
        let tokens = (self.built.generate)(&given, count, sampling)?;
        let has_ended = tokens.last().is_some_and(|last| sampling.end_tokens.contains(last));
        let written = &tokens[..tokens.len() - usize::from(has_ended)];
        let shown = [prompt.shown.as_slice(), written].concat();
        let text = match &self.tokenizer {
            Some(tokenizer) => tokenizer.decode(&shown)?,
            None => shown.iter().map(u32::to_string).collect::<Vec<_>>().join(" "),
        };
        Ok(Sample { text, tokens, has_ended })
    }
}

/// The tokens that a model continues.
struct Prompt {
    /// They come first, and are not printed.
    hidden: Vec<u32>,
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
            return Ok(Self { hidden: Vec::from_iter(start), shown });
        }
        Ok(match start.or(tokenizer.end_of_text()) {
            Some(token) => Self { hidden: vec![token], shown: Vec::new() },
            None => Self { hidden: Vec::new(), shown: tokenizer.encode("\n").unwrap_or(vec![0]) },
        })
    }

    /// The template writes any token that starts a text.
    fn of_question(question: &str, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        let no_template = || {
            let problem = "needs a chat template, and this model has none in a chat_template.jinja or tokenizer_config.json";
            Error::setting("--chat", problem)
        };
        let tokenizer = tokenizer.ok_or_else(no_template)?;
        let template = tokenizer.chat_template().map_err(|error| match error {
            Error::Setting { .. } => no_template(),
            other => other,
        })?;
        Ok(Self { hidden: tokenizer.encode(&template.prompt(question)?)?, shown: Vec::new() })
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
        Ok(Self { hidden: Vec::new(), shown })
    }
}
