//! Text from a run's language model.

use manynode_engine::weights::Weights;
use manynode_engine::{Error, Result};
use manynode_tasks::models::Sampling;
use serde::Serialize;

use crate::job::open_device;
use crate::model_note::ModelNote;
use crate::{Config, SavedRun, Source};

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
    /// Continues `prompt` by `count` tokens, as `manynode sample` does. For a model without characters,
    /// the prompt and the text are token numbers.
    pub fn sample(
        &self,
        prompt: Option<&str>,
        count: usize,
        sampling: &Sampling,
    ) -> Result<Sample> {
        let config = Config::new(&Source::of_run(&self.folder, &self.overrides)?, &self.registry)?;
        if config.model.context().is_none() {
            let problem = "holds no GPT or Llama, and only those generate text";
            return Err(Error::input(self.folder.path(), problem));
        }
        let path = self.folder.existing_model()?;
        let weights = Weights::read(&path)?;
        let Some(ModelNote { data: schema, .. }) = ModelNote::of(&weights) else {
            return Err(Error::input(&path, "does not say what its tokens are"));
        };
        let (_, device) = open_device(&config.device)?;

        let prompt = encode(prompt, &schema.vocabulary)?;
        let generate = config.model.generator(&schema, weights, &device)?;
        let tokens = generate(&prompt, count, sampling)?;
        let all = prompt.iter().chain(&tokens);
        let text = match &schema.vocabulary[..] {
            [] => all.map(u32::to_string).collect::<Vec<_>>().join(" "),
            letters => all.filter_map(|&token| letters.get(token as usize)).collect(),
        };
        Ok(Sample { text, tokens })
    }
}

/// Without a prompt, the text starts after a new line, or else after token 0.
fn encode(prompt: Option<&str>, vocabulary: &[char]) -> Result<Vec<u32>> {
    let token = |letter| vocabulary.iter().position(|&it| it == letter).map(|at| at as u32);
    let Some(prompt) = prompt else { return Ok(vec![token('\n').unwrap_or(0)]) };
    if vocabulary.is_empty() {
        let refuse = |word| {
            Error::setting(
                "--prompt",
                format!("must be token numbers for this model, not `{word}`"),
            )
        };
        let words = prompt.split([' ', ',']).filter(|word| !word.is_empty());
        return words.map(|word| word.parse().map_err(|_| refuse(word))).collect();
    }
    let refuse = |letter| {
        Error::setting(
            "--prompt",
            format!("has the character {letter:?}, which the model has never seen"),
        )
    };
    prompt.chars().map(|letter| token(letter).ok_or_else(|| refuse(letter))).collect()
}
