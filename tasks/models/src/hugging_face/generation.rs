//! How a published model asks to be sampled, in its `generation_config.json`.

use manynode_base::{Error, Result, listener};
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use super::Base;
use super::base::Object;
use crate::Sampling;

const FILE: &str = "generation_config.json";
const END: &str = "eos_token_id";
/// The keys that change what `transformers` writes and are not implemented, each with the number that turns it off.
const NOT_APPLIED: [(&str, f64); 9] = [
    ("num_beams", 1.0),
    ("min_p", 0.0),
    ("typical_p", 1.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("suppress_tokens", 0.0),
    ("bad_words_ids", 0.0),
    ("stop_strings", 0.0),
];

impl Base {
    /// The settings of its `generation_config.json`, or without one the default.
    pub fn sampling(&self) -> Result<Sampling> {
        let Some(file) = &self.generation else { return Ok(Sampling::default()) };
        for (key, off) in NOT_APPLIED {
            if file.get(key).is_some_and(|value| !value.is_null() && value.as_f64() != Some(off)) {
                listener::note(format!("`{key}` of the model's {FILE} is not applied"));
            }
        }
        let draws: bool = read(file, "do_sample")?.unwrap_or(false);
        let sampling = Sampling {
            temperature: if draws { read(file, "temperature")?.unwrap_or(1.0) } else { 0.0 },
            top_k: read::<usize>(file, "top_k")?.filter(|&count| count > 0),
            top_p: read(file, "top_p")?,
            repetition_penalty: read(file, "repetition_penalty")?.unwrap_or(1.0),
            end_tokens: tokens_in(file.get(END)),
            seed: 0,
        };
        sampling.check().map_err(|error| Error::input(FILE, error))?;
        Ok(sampling)
    }

    /// The `max_new_tokens` of that file.
    pub fn max_new_tokens(&self) -> Result<Option<usize>> {
        self.generation.as_ref().map_or(Ok(None), |file| read(file, "max_new_tokens"))
    }

    /// The tokens that end a text, going by its `config.json`.
    pub fn end_tokens(&self) -> Vec<u32> {
        tokens_in(self.config.get(END))
    }
}

fn read<T: DeserializeOwned>(file: &Object, key: &str) -> Result<Option<T>> {
    let value = file.get(key).cloned().unwrap_or_default();
    serde_json::from_value(value)
        .map_err(|error| Error::input(FILE, format!("has a `{key}` of an {error}")))
}

/// One token, or a list of them. A negative number is how some files name none.
fn tokens_in(value: Option<&Json>) -> Vec<u32> {
    let values = value.map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    values.into_iter().flatten().filter_map(|it| u32::try_from(it.as_u64()?).ok()).collect()
}
