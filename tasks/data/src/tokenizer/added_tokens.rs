//! Adds the tokens that only the files beside a `tokenizer.json` list, as `transformers` does.

use std::collections::HashSet;

use manynode_base::{Error, Result};
use serde_json::Value;
use tokenizers::{AddedToken, Tokenizer};

use super::files::{ADDED_TOKENS, Files, SETTINGS, token_text};

/// The keys that name special tokens, one or a list.
pub(super) const SPECIAL: [&str; 9] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
    "additional_special_tokens",
    "extra_special_tokens",
];

struct Listed {
    token: AddedToken,
    /// If the file gives it one.
    number: Option<u64>,
    file: &'static str,
}

/// Returns the texts of those that were new.
pub(super) fn add(tokenizer: &mut Tokenizer, files: &Files) -> Result<Vec<String>> {
    let known = tokenizer.get_added_tokens_decoder().into_values().map(|token| token.content);
    let mut known = HashSet::<_>::from_iter(known);
    let mut listed = listed(files)?;
    listed.retain(|it| !it.token.content.is_empty() && known.insert(it.token.content.clone()));
    tokenizer
        .add_tokens(listed.iter().map(|it| it.token.clone()))
        .map_err(|error| Error::input(&files.path, error))?;

    for Listed { token, number, file } in &listed {
        let given = tokenizer.token_to_id(&token.content).map(u64::from);
        if let Some(number) = number.filter(|&number| Some(number) != given) {
            let problem = format!(
                "gives `{}` the number {number}, which does not follow from tokenizer.json",
                token.content
            );
            return Err(Error::input(files.path.with_file_name(file), problem));
        }
    }
    Ok(listed.into_iter().map(|it| it.token.content).collect())
}

/// In the order in which they get their numbers.
fn listed(files: &Files) -> Result<Vec<Listed>> {
    let mut listed = Vec::new();
    let settings = files.json(SETTINGS[0])?;
    for (number, named) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        let number = number.parse().ok();
        listed.extend(token(named, false).map(|token| Listed { token, number, file: SETTINGS[0] }));
    }
    for (text, number) in files.json(ADDED_TOKENS)?.as_object().into_iter().flatten() {
        let token = AddedToken::from(text, false);
        listed.push(Listed { token, number: number.as_u64(), file: ADDED_TOKENS });
    }
    listed.sort_by_key(|it| it.number);

    for file in SETTINGS {
        let settings = files.json(file)?;
        for named in SPECIAL.map(|key| &settings[key]) {
            let all = named.as_array().map_or(std::slice::from_ref(named), Vec::as_slice);
            let tokens = all.iter().filter_map(|named| token(named, true));
            listed.extend(tokens.map(|token| Listed { token, number: None, file }));
        }
    }
    Ok(listed)
}

fn token(named: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |key: &str, default| named[key].as_bool().unwrap_or(default);
    let special = is_special || flag("special", false);
    Some(AddedToken {
        content: token_text(named)?.into(),
        single_word: flag("single_word", false),
        lstrip: flag("lstrip", false),
        rstrip: flag("rstrip", false),
        normalized: flag("normalized", !special),
        special,
    })
}
