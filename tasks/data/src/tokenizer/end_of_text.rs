//! Finds the token that ends a document, which a `tokenizer.json` does not mark.

use manynode_base::Result;
use tokenizers::Tokenizer;

use super::files::{Files, SETTINGS, token_text};

const USUAL_NAMES: [&str; 7] =
    ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "[SEP]"];

/// The token that the files beside the tokenizer name, or else one with a usual name.
pub(super) fn find(tokenizer: &Tokenizer, files: &Files) -> Result<Option<u32>> {
    for file_name in SETTINGS {
        let settings = files.json(file_name)?;
        let name = token_text(&settings["eos_token"]);
        if let Some(token) = name.and_then(|name| tokenizer.token_to_id(name)) {
            return Ok(Some(token));
        }
    }
    // A chat model lists several, with the end of a text before the ends of turns.
    let config = files.model_config()?;
    let numbered = &config["eos_token_id"];
    let number = numbered.as_u64().or(numbered[0].as_u64()).and_then(|it| u32::try_from(it).ok());
    let of_model = number.filter(|&token| tokenizer.id_to_token(token).is_some());
    Ok(of_model.or_else(|| USUAL_NAMES.iter().find_map(|name| tokenizer.token_to_id(name))))
}
