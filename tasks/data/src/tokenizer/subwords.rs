//! A tokenizer in the format of Hugging Face's `tokenizers`.

use std::path::{Path, PathBuf};

use manynode_base::{Error, Result, require};
use tokenizers::ModelWrapper;

use super::files::{Files, MAIN, is_tokenizer_file};
use super::in_model::InModel;
use super::known_words::KnownWords;
use super::{added_tokens, end_of_text};
use crate::files::panics;
use crate::hub::{self, Part};
use crate::rules::{Edition, Marks, StartOfText};
use crate::{LARGEST_VOCAB, Problem};

pub(super) struct Subwords {
    tokenizer: tokenizers::Tokenizer,
    known_words: Option<KnownWords>,
    pub(super) size: usize,
    pub(super) start: StartOfText,
    pub(super) end_of_text: Option<u32>,
    /// Of the text of `tokenizer.json`.
    pub(super) checksum: u32,
    /// The tokens that only the files beside that have.
    pub(super) added: Vec<String>,
    pub(super) files: Files,
}

impl Subwords {
    pub(super) fn read(path: &Path, mut marks: Marks, edition: Edition) -> Result<Self> {
        let files = match InModel::read(path).filter(|it| it.tokenizer_files.contains_key(MAIN)) {
            Some(InModel { tokenizer_files: mut texts, data }) => {
                marks.start = marks.start.or(Some(data.start_of_text));
                marks.end = marks.end.or(data.end_of_text.map(|token| token as usize));
                // An export writes them under these names.
                texts.retain(|name, _| is_tokenizer_file(name));
                Files { path: path.into(), texts }
            }
            None => Files::read(find_file(path)?)?,
        };
        let json = &files.texts[MAIN];
        let mut tokenizer = panics::catch(|| parse(json)).map_err(|cause| {
            Error::input(&files.path, format!("is not a whole {MAIN} ({cause})"))
        })?;
        let added = match edition {
            Edition::First => Vec::new(),
            Edition::Second => added_tokens::add(&mut tokenizer, &files)?,
        };
        let largest = tokenizer.get_vocab(true).into_values().max();
        let size = largest.map_or(0, |token| token as usize + 1);
        if !(1..=LARGEST_VOCAB).contains(&size) {
            let problem = format!("has {size} tokens; 1 to {LARGEST_VOCAB} can be used");
            return Err(Error::input(&files.path, problem));
        }

        let require_token = |key, token: usize| {
            require(token < size, key, format!("below the tokenizer's {size} tokens"), token)
        };
        let start = marks.start.unwrap_or_default();
        if let StartOfText::Token(token) = start {
            require_token("data.start_of_text", token as usize)?;
        }
        let end_of_text = match marks.end {
            Some(token) => require_token("data.end_of_text", token).map(|()| Some(token as u32))?,
            None => end_of_text::find(&tokenizer, &files)?,
        };
        let checksum = crc32fast::hash(json.as_bytes());
        let known_words = KnownWords::of(&tokenizer);
        Ok(Self { tokenizer, known_words, size, start, end_of_text, checksum, added, files })
    }

    pub(super) fn encode(&self, text: &str) -> std::result::Result<Vec<u32>, Problem> {
        match &self.known_words {
            Some(known) => known.encode(text, |word| self.encode_anew(word)),
            None => self.encode_anew(text),
        }
    }

    fn encode_anew(&self, text: &str) -> std::result::Result<Vec<u32>, Problem> {
        match panics::catch(|| self.tokenizer.encode_fast(text, false)) {
            Ok(encoding) => Ok(encoding.get_ids().to_vec()),
            Err(cause) => {
                Err(format!("cannot be tokenized by {} ({cause})", self.files.path.display()))
            }
        }
    }

    pub(super) fn name_of(&self, token: u32) -> Option<String> {
        self.tokenizer.id_to_token(token)
    }

    pub(super) fn start_of_text(&self) -> Option<u32> {
        match self.start {
            StartOfText::Auto => self.own_start_of_text(),
            StartOfText::Off => None,
            StartOfText::Token(token) => Some(token),
        }
    }

    /// The special token that the tokenizer puts before a text, as Llama's do.
    pub(super) fn own_start_of_text(&self) -> Option<u32> {
        let marked = panics::catch(|| self.tokenizer.encode("a", true)).ok()?;
        let is_added = marked.get_special_tokens_mask().first() == Some(&1);
        marked.get_ids().first().copied().filter(|_| is_added)
    }

    pub(super) fn decode(&self, tokens: &[u32]) -> Result<String> {
        panics::catch(|| self.tokenizer.decode(tokens, false)).map_err(|cause| {
            Error::input(&self.files.path, format!("cannot turn the tokens into text ({cause})"))
        })
    }
}

fn find_file(path: &Path) -> Result<PathBuf> {
    const CONVERT: &str =
        "`AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)` writes one";
    let path = hub::locate(path, Part::Tokenizer)?;
    if path.join(MAIN).is_file() {
        Ok(path.join(MAIN))
    } else if path.is_dir() {
        Err(Error::input(path, format!("holds no {MAIN}; {CONVERT}")))
    } else if !path.exists() {
        let choices = format!("\"characters\", \"bytes\", a {MAIN}, its folder, or hf:NAME");
        Err(Error::input(path, format!("does not exist; `data.tokenizer` must be {choices}")))
    } else if path.extension().is_some_and(|extension| extension == "model") {
        Err(Error::input(path, format!("is not a {MAIN}; {CONVERT}")))
    } else {
        Ok(path)
    }
}

/// A file may store settings that would cut a document short, pad it, or tokenize it at random.
fn parse(json: &str) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut tokenizer = tokenizers::Tokenizer::from_bytes(json)?;
    tokenizer.with_truncation(None)?;
    tokenizer.with_padding(None);
    if let ModelWrapper::BPE(model) = tokenizer.get_model()
        && model.dropout.is_some()
    {
        let mut model = model.clone();
        model.dropout = None;
        tokenizer.with_model(model);
    }
    Ok(tokenizer)
}
