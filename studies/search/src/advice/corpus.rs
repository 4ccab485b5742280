//! How the stand-ins read the user's text.

use manynode_base::Result;
use manynode_base::settings::table::{flatten, lookup, remove};
use manynode_experiment::job::Job;
use manynode_experiment::{Config, Source};
use toml::{Table, Value};

use super::real_run::{RealRun, set};
use super::rungs::Rung;

/// The keys that are the real model's own.
const KEYS_OF_BATCHES: [&str; 4] =
    ["data.batch_size", "data.batch_by_speed", "data.micro_batches", "data.validation"];
/// A large vocabulary would be nearly all of a small model, so text is read letter by letter.
const KEYS_OF_TOKENIZER: [&str; 5] =
    ["data.tokenizer", "data.vocab", "data.characters", "data.start_of_text", "data.end_of_text"];
const BYTES: usize = 256;
/// The end of the text is held out: so many tokens, and at most this share.
const HELD_OUT: f64 = 65_536.0;
const LARGEST_SHARE: f64 = 0.1;
/// Text is nearly as good as new for so many epochs (arXiv 2305.16264).
const MOST_EPOCHS: f64 = 4.0;
/// A model cannot learn a text by heart that has this many tokens for each of its parameters.
const TOKENS_PER_PARAMETER: f64 = 10.0;
/// That of the model with which the text is measured.
const CONTEXT: usize = 16;

/// What all stand-ins share.
pub(super) struct Corpus {
    /// Their data, device and precision.
    pub(super) settings: Table,
    /// What their losses depend on of that, wherever the files lie.
    pub(super) identity: String,
    pub(super) is_on_cpu: bool,
    pub(super) vocab: usize,
    /// Those that are trained on.
    pub(super) tokens: f64,
}

impl Corpus {
    pub(super) fn read(real: &RealRun) -> Result<Self> {
        let mut settings = real.settings.clone();
        settings.retain(|key, _| ["data", "device"].contains(&key));
        KEYS_OF_BATCHES.iter().for_each(|key| remove(&mut settings, key));
        set(&mut settings, "data.validation", LARGEST_SHARE);
        let config = |settings: &Table| {
            let mut settings = settings.clone();
            set(&mut settings, "model.kind", "llama");
            set(&mut settings, "model.context", CONTEXT as i64);
            Config::new(&Source::of_table(settings), &real.request.registry)
        };
        let is_text = lookup(&config(&settings)?.resolved, "data.kind") == Some(&"text".into());
        // A conversation is written by its tokenizer's template.
        let picks_tokenizer = is_text && real.get("data.loss_on").is_none();
        if picks_tokenizer {
            KEYS_OF_TOKENIZER.iter().for_each(|key| remove(&mut settings, key));
        }
        let mut job = Job::load(&*config(&settings)?)?;
        if picks_tokenizer && job.data.schema.outputs > BYTES {
            set(&mut settings, "data.tokenizer", "bytes");
            job = Job::load_quietly(&*config(&settings)?)?;
        }

        let examples = job.data.train_examples + job.data.validation_examples;
        let tokens = (examples * CONTEXT) as f64;
        let share = (HELD_OUT / tokens).min(LARGEST_SHARE);
        set(&mut settings, "data.validation", share);
        if job.prefers_bf16() {
            set(&mut settings, "precision", "bf16");
        }
        Ok(Self {
            identity: identity(&settings, &job),
            settings,
            is_on_cpu: job.device_info.name == "cpu",
            vocab: job.data.schema.outputs,
            tokens: tokens * (1.0 - share),
        })
    }

    /// The tokens that a corpus needs for a stand-in of this size.
    pub(super) fn needed_for(rung: &Rung) -> f64 {
        (rung.tokens() / MOST_EPOCHS).min(TOKENS_PER_PARAMETER * rung.params as f64)
    }
}

fn identity(settings: &Table, job: &Job) -> String {
    let is_place = |key: &str| ["device", "data.path", "data.sources"].contains(&key);
    let mut lines = vec![job.data_checksum()];
    let deciding = flatten(settings).into_iter().filter(|(key, _)| !is_place(key));
    lines.extend(deciding.map(|(key, value)| format!("{key} = {value}")));
    let sources = lookup(settings, "data.sources").and_then(Value::as_array);
    lines
        .extend(sources.into_iter().flatten().filter_map(|it| Some(it.get("weight")?.to_string())));
    lines.join("\n")
}
