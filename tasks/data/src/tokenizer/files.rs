//! The files from which `transformers` loads a tokenizer, with its chat templates.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use manynode_base::{Error, Result};
use serde_json::Value;

use crate::files::read::read_text_within;
use crate::hub::TOKENIZER_COMPANIONS;

pub(super) const MAIN: &str = "tokenizer.json";
pub(super) const SETTINGS: [&str; 2] = ["tokenizer_config.json", "special_tokens_map.json"];
pub(super) const ADDED_TOKENS: &str = "added_tokens.json";
pub(super) const TEMPLATE: &str = "chat_template.jinja";
const MORE_TEMPLATES: &str = "additional_chat_templates";
/// The most bytes in any of these files.
const LARGEST_FILE: u64 = 256 << 20;

/// Whether `transformers` reads the file at this path within a folder as a part of its tokenizer.
pub(super) fn is_tokenizer_file(name: &str) -> bool {
    let is_plain = |file: &str| Path::new(file).file_name() == Some(file.as_ref());
    let template = name.strip_prefix(MORE_TEMPLATES).and_then(|rest| rest.strip_prefix('/'));
    name == MAIN || TOKENIZER_COMPANIONS.contains(&name) || template.is_some_and(is_plain)
}

/// The text of each file, by name.
pub(super) struct Files {
    /// Where [`MAIN`] is, or the model that holds them all.
    pub(super) path: PathBuf,
    pub(super) texts: BTreeMap<String, String>,
}

impl Files {
    /// The tokenizer at `path`, whatever its name, and the files beside it.
    pub(super) fn read(path: PathBuf) -> Result<Self> {
        let mut texts = BTreeMap::from([(MAIN.into(), read_text_within(&path, LARGEST_FILE)?)]);
        let templates = fs::read_dir(path.with_file_name(MORE_TEMPLATES)).into_iter().flatten();
        let templates = templates.flatten().filter_map(|file| file.file_name().into_string().ok());
        let templates = templates.filter(|name| name.ends_with(".jinja"));
        let templates = templates.map(|name| format!("{MORE_TEMPLATES}/{name}"));
        for name in TOKENIZER_COMPANIONS.map(String::from).into_iter().chain(templates) {
            let file = path.with_file_name(&name);
            if file.is_file() {
                texts.insert(name, read_text_within(&file, LARGEST_FILE)?);
            }
        }
        Ok(Self { path, texts })
    }

    /// `null` for a file that is absent.
    pub(super) fn json(&self, name: &str) -> Result<Value> {
        let text = self.texts.get(name).map_or("null", String::as_str);
        parse(text, &self.path.with_file_name(name))
    }

    /// The same for the `config.json` beside them, which belongs to a model.
    pub(super) fn model_config(&self) -> Result<Value> {
        let path = self.path.with_file_name("config.json");
        if path.is_file() {
            parse(&read_text_within(&path, LARGEST_FILE)?, &path)
        } else {
            Ok(Value::Null)
        }
    }
}

fn parse(text: &str, path: &Path) -> Result<Value> {
    serde_json::from_str(text).map_err(|error| Error::input(path, format!("is not JSON ({error})")))
}

/// A token is named by its text, or by an object that has that.
pub(super) fn token_text(named: &Value) -> Option<&str> {
    named.as_str().or(named["content"].as_str())
}
