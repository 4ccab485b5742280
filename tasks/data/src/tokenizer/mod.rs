//! Turns text into token numbers, and back.

mod added_tokens;
mod chat_template;
mod end_of_text;
mod files;
mod in_model;
mod known_words;
mod subwords;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use manynode_base::{Error, Result};

pub use self::chat_template::ChatTemplate;
use self::subwords::Subwords;
use crate::Problem;
use crate::rules::{Edition, Marks};
use crate::schema::Schema;

/// Turns text into token numbers, and back. Clones share their tables.
#[derive(Clone)]
pub struct Tokenizer(Kind);

#[derive(Clone)]
enum Kind {
    Characters(Arc<Alphabet>),
    Bytes,
    Subwords(Arc<Subwords>),
}

struct Alphabet {
    /// The character of each token.
    characters: Vec<char>,
    /// The tokens in the order of their characters, for a binary search.
    sorted_tokens: Vec<u32>,
}

impl Tokenizer {
    /// One token for each character, numbered in the order of `characters`.
    pub fn characters(characters: Vec<char>) -> Self {
        let mut sorted_tokens = Vec::from_iter(0..characters.len() as u32);
        sorted_tokens.sort_by_key(|&token| characters[token as usize]);
        Self(Kind::Characters(Arc::new(Alphabet { characters, sorted_tokens })))
    }

    /// One token for each byte of UTF-8.
    pub fn bytes() -> Self {
        Self(Kind::Bytes)
    }

    /// Reads a `tokenizer.json`, given as the file, its folder, `hf:NAME` or a run's model. Without an
    /// `end_of_text`, that token is looked for in the files beside it, and then under its usual names.
    pub fn read(path: &Path, end_of_text: Option<u32>) -> Result<Self> {
        let marks = Marks { start: None, end: end_of_text.map(|token| token as usize) };
        Self::read_with(path, marks, Edition::default())
    }

    pub(crate) fn read_with(path: &Path, marks: Marks, edition: Edition) -> Result<Self> {
        Ok(Self(Kind::Subwords(Arc::new(Subwords::read(path, marks, edition)?))))
    }

    /// The tokens of all of `text`, with no special token added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_from(Path::new("the text"), text)
    }

    /// As [`encode`](Self::encode), for text that comes from `file`.
    pub(crate) fn encode_from(&self, file: &Path, text: &str) -> Result<Vec<u32>> {
        self.try_encode(text).map_err(|problem| Error::input(file, problem))
    }

    /// The same, for a caller that says where the text is.
    pub(crate) fn try_encode(&self, text: &str) -> std::result::Result<Vec<u32>, Problem> {
        match &self.0 {
            Kind::Characters(alphabet) => text.chars().map(|it| alphabet.token(it)).collect(),
            Kind::Bytes => Ok(text.bytes().map(u32::from).collect()),
            Kind::Subwords(subwords) => subwords.encode(text),
        }
    }

    /// The text of `tokens`, special ones included. A number that is no token gives no text.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        match &self.0 {
            Kind::Characters(alphabet) => {
                Ok(tokens.iter().filter_map(|&it| alphabet.characters.get(it as usize)).collect())
            }
            Kind::Bytes => {
                let bytes = Vec::from_iter(tokens.iter().filter_map(|&it| u8::try_from(it).ok()));
                Ok(String::from_utf8_lossy(&bytes).into_owned())
            }
            Kind::Subwords(subwords) => subwords.decode(tokens),
        }
    }

    /// The token that follows each document. Characters and bytes have none.
    pub fn end_of_text(&self) -> Option<u32> {
        self.subwords()?.end_of_text
    }

    /// The token that comes before each document and prompt, if there is one.
    pub fn start_of_text(&self) -> Option<u32> {
        self.subwords()?.start_of_text()
    }

    /// How its model expects a conversation to be written.
    pub fn chat_template(&self) -> Result<ChatTemplate> {
        let template =
            self.subwords().map(|subwords| ChatTemplate::of(&subwords.files)).transpose()?;
        let problem = "has no chat template, which conversations need: take the tokenizer of a chat model, or put a chat_template.jinja beside a tokenizer.json";
        template.flatten().ok_or_else(|| Error::setting("data.tokenizer", problem))
    }

    /// Its largest token plus one.
    pub fn size(&self) -> usize {
        match &self.0 {
            Kind::Characters(alphabet) => alphabet.characters.len(),
            Kind::Bytes => 256,
            Kind::Subwords(subwords) => subwords.size,
        }
    }

    /// The name and content of each file from which `transformers` loads it. Characters and bytes have none.
    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        let texts = self.subwords().into_iter().flat_map(|subwords| &subwords.files.texts);
        texts.map(|(name, text)| (name.clone(), text.clone().into_bytes())).collect()
    }

    /// Whether its `tokenizer.json` starts a text with another token than its documents have.
    pub fn has_other_start(&self) -> bool {
        self.subwords().is_some_and(|it| it.start_of_text() != it.own_start_of_text())
    }

    /// What its files call a token.
    pub fn name_of(&self, token: u32) -> Option<String> {
        self.subwords()?.name_of(token)
    }

    /// Differs between any two tokenizers that may give other tokens.
    pub(crate) fn recipe(&self) -> String {
        serde_json::json!([self.schema(), self.subwords().map(|it| &it.added)]).to_string()
    }

    /// Whether a token may span several characters.
    pub(crate) fn has_subwords(&self) -> bool {
        self.subwords().is_some()
    }

    /// What a model with one output for each of its tokens records of it.
    pub(crate) fn schema(&self) -> Schema {
        let mut schema = Schema { outputs: self.size(), ..Schema::default() };
        match &self.0 {
            Kind::Characters(alphabet) => schema.vocabulary = alphabet.characters.clone(),
            Kind::Bytes => schema.tokenizer = Some("bytes".into()),
            Kind::Subwords(subwords) => {
                schema.tokenizer = Some(format!("{:08x}", subwords.checksum));
                schema.start_of_text = subwords.start;
                schema.end_of_text = subwords.end_of_text;
            }
        }
        schema
    }

    fn subwords(&self) -> Option<&Subwords> {
        match &self.0 {
            Kind::Subwords(subwords) => Some(subwords),
            Kind::Characters(_) | Kind::Bytes => None,
        }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let units = match &self.0 {
            Kind::Characters(_) => "characters",
            Kind::Bytes => "bytes",
            Kind::Subwords(_) => "subwords",
        };
        write!(formatter, "Tokenizer({} {units})", self.size())
    }
}

impl Alphabet {
    fn token(&self, character: char) -> std::result::Result<u32, String> {
        let character_of = |&token: &u32| self.characters[token as usize];
        match self.sorted_tokens.binary_search_by_key(&character, character_of) {
            Ok(at) => Ok(self.sorted_tokens[at]),
            Err(_) => Err(format!(
                "has the character {character:?}, which the model has never seen: it is not in `data.characters`"
            )),
        }
    }
}
