//! The files from which `transformers` loads a tokenizer, also one of characters or bytes.

use std::collections::BTreeMap;

use manynode_data::{Schema, Tokenizer};
use serde_json::{Map, Value as Json, json};

use super::Base;

const MAIN: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(super) const CHAT_TEMPLATE: &str = "chat_template.jinja";

/// The content of each file, by name. They start and end a text as the run did.
pub fn tokenizer_files(
    tokenizer: Option<&Tokenizer>,
    data: &Schema,
    base: &Base,
) -> BTreeMap<String, Vec<u8>> {
    let mut files = Files(tokenizer.into_iter().flat_map(Tokenizer::files).collect());
    if let Some(template) = &base.chat_template
        && !files.object(SETTINGS).contains_key("chat_template")
    {
        files.0.entry(CHAT_TEMPLATE.into()).or_insert(template.clone().into());
    }
    let Some(tokenizer) = tokenizer else { return files.0 };

    files
        .0
        .entry(MAIN.into())
        .or_insert_with(|| without_merges(&data.vocabulary).to_string().into());
    // Without a class, `transformers` takes that of the model's family, which may tokenize otherwise.
    if !files.object(SETTINGS).contains_key("tokenizer_class") {
        files.set(SETTINGS, "tokenizer_class", "PreTrainedTokenizerFast".into());
    }
    if let Some(name) = data.end_of_text.and_then(|token| tokenizer.name_of(token)) {
        files.name_token("eos_token", &name);
    }
    if tokenizer.has_other_start() {
        let start = tokenizer.start_of_text().and_then(|it| Some((it, tokenizer.name_of(it)?)));
        if let Some((_, name)) = &start {
            files.name_token("bos_token", name);
        }
        files.set(SETTINGS, "add_bos_token", start.is_some().into());
        files.set(MAIN, "post_processor", starting_with(start));
    }
    files.0
}

struct Files(BTreeMap<String, Vec<u8>>);

impl Files {
    fn object(&self, file: &str) -> Map<String, Json> {
        self.0.get(file).and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default()
    }

    fn set(&mut self, file: &str, key: &str, value: Json) {
        let mut object = self.object(file);
        object.insert(key.into(), value);
        self.0.insert(file.into(), format!("{:#}\n", Json::Object(object)).into());
    }

    /// Makes every file that names special tokens give `key` this one.
    fn name_token(&mut self, key: &str, name: &str) {
        for file in [SETTINGS, SPECIAL_TOKENS] {
            let named = self.object(file).remove(key).unwrap_or_default();
            if self.0.contains_key(file) && named != name && named["content"] != name {
                self.set(file, key, name.into());
            }
        }
    }
}

/// The step of a tokenizer that puts this token, with its name, before a text.
fn starting_with(start: Option<(u32, String)>) -> Json {
    let text = |id: &str, type_id: u8| json!({ "Sequence": { "id": id, "type_id": type_id } });
    let mut single = vec![text("A", 0)];
    let mut special_tokens = Map::new();
    if let Some((token, name)) = start {
        single.insert(0, json!({ "SpecialToken": { "id": name, "type_id": 0 } }));
        special_tokens
            .insert(name.clone(), json!({ "id": name, "ids": [token], "tokens": [name] }));
    }
    let pair = [single.clone(), vec![text("B", 1)]].concat();
    json!({ "type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special_tokens })
}

/// A byte-pair encoding that merges nothing. Without `characters`, it falls back on bytes for everything.
fn without_merges(characters: &[char]) -> Json {
    let is_of_bytes = characters.is_empty();
    let mut names: Vec<_> = characters.iter().map(char::to_string).collect();
    let mut decoders = vec![json!({ "type": "Fuse" })];
    if is_of_bytes {
        names = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>")).collect();
        decoders.insert(0, json!({ "type": "ByteFallback" }));
    }
    let numbered = names.into_iter().enumerate().map(|(token, name)| (name, token.into()));
    let vocab: Map<_, _> = numbered.collect();
    json!({
        "version": "1.0",
        "added_tokens": [],
        "model": { "type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": is_of_bytes },
        "decoder": { "type": "Sequence", "decoders": decoders },
    })
}
