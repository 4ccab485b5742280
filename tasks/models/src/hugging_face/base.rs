//! What a published model has beside its weights and its tokenizer, and hands down to an export.

use std::path::Path;

use manynode_base::{Error, Result};
use manynode_data::{Tokenizer, read_text_within};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use super::tokenizer_files::CHAT_TEMPLATE;

/// The most bytes in any of its files.
const LARGEST_FILE: u64 = 256 << 20;

pub(super) type Object = Map<String, Json>;

/// The published model that a run has started from, perhaps by way of other runs. The default is none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Base {
    /// What `from_pretrained` takes for it, if a run's adapters are right on it.
    pub name: Option<String>,
    /// Its `config.json`.
    pub(super) config: Object,
    /// Its `generation_config.json`.
    pub(super) generation: Option<Object>,
    pub(super) chat_template: Option<String>,
    /// Whether the run has no other tokenizer than the one that came with it.
    pub(super) has_its_tokenizer: bool,
}

impl Base {
    /// Reads the files beside the `weights` of a model that is trained on with `tokenizer`.
    pub fn read(weights: &Path, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        let text = |name: &str| {
            let path = weights.with_file_name(name);
            path.is_file().then(|| read_text_within(&path, LARGEST_FILE)).transpose()
        };
        let object = |name: &str| {
            let parsed = text(name)?.map(|text| serde_json::from_str::<Object>(&text)).transpose();
            let path = weights.with_file_name(name);
            parsed.map_err(|error| Error::input(path, format!("is no JSON object ({error})")))
        };
        let settings = object("tokenizer_config.json")?.unwrap_or_default();
        let in_settings = settings.get("chat_template").and_then(Json::as_str).map(String::from);
        let its_own = text("tokenizer.json")?;
        let is_its_own = |(_, content): &(String, Vec<u8>)| {
            its_own.as_ref().is_some_and(|text| text.as_bytes() == content)
        };
        // Weights that lie in a project's folder may have any `config.json` beside them.
        let is_of_model =
            |config: &Object| ["model_type", "n_head"].iter().any(|it| config.contains_key(*it));
        let mut base = Self {
            name: None,
            config: object("config.json")?.filter(is_of_model).unwrap_or_default(),
            generation: object("generation_config.json")?,
            chat_template: text(CHAT_TEMPLATE)?.or(in_settings),
            has_its_tokenizer: tokenizer.is_none_or(|it| it.files().iter().any(is_its_own)),
        };
        if its_own.is_some() && !base.has_its_tokenizer {
            base.forget_tokens();
        }
        Ok(base)
    }

    /// Under another tokenizer, its tokens' numbers and names mean nothing.
    fn forget_tokens(&mut self) {
        let names_tokens =
            |key: &str| ["_token_id", "_ids", "suppress_tokens"].iter().any(|it| key.ends_with(it));
        for object in [&mut self.config].into_iter().chain(&mut self.generation) {
            object.retain(|key, _| !names_tokens(key));
        }
        self.chat_template = None;
    }
}
