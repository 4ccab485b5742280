use manynode::models::Sampling;
use manynode::{Error, Result, Weights};
use manynode_report::Folder;
use serde::Serialize;

use crate::cli::args::SampleArgs;
use crate::cli::config::{Config, Registry, Source};
use crate::cli::job::{ModelNote, open_device};
use crate::cli::output;

#[derive(Serialize)]
struct Sample {
    /// The prompt and what follows it.
    text: String,
    /// What follows it.
    tokens: Vec<u32>,
}

pub(in crate::cli) fn run(args: &SampleArgs, json: bool) -> Result<()> {
    let folder = Folder::of_run(&args.dir)?;
    let config = Config::new(&Source::new(Some(&folder.config()), &[])?, &Registry::default())?
        .model
        .clone();
    let no_text = || Error::input(&args.dir, "holds no GPT or Llama, and only those generate text");
    config.context().ok_or_else(no_text)?;
    let path = folder.existing_model()?;
    let weights = Weights::read(&path)?;
    let schema = ModelNote::of(&weights)
        .ok_or_else(|| Error::input(&path, "does not say what its tokens are"))?
        .data;
    let (_, device) = open_device(&args.device)?;

    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.top_k, sampling.seed) =
        (args.temperature, args.top_k, args.seed);
    let prompt = encode(args.prompt.as_deref(), &schema.vocabulary)?;
    let tokens = config.generator(&schema, weights, &device)?(&prompt, args.tokens, &sampling)?;
    let all = prompt.iter().chain(&tokens);
    let text = match &schema.vocabulary[..] {
        [] => all.map(u32::to_string).collect::<Vec<_>>().join(" "),
        letters => all.filter_map(|&token| letters.get(token as usize)).collect(),
    };
    output::result(&Sample { text, tokens }, json, |sample| sample.text.clone())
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
