//! Text as tokens: plain files, JSON lines, Parquet, and folders of them.

mod cache;
mod clients;
mod corpus;
mod cutter;
mod encoder;
mod json_field;
mod json_lines;
mod parquet;
mod parquet_pages;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use burn::tensor::Device;
use manynode_base::settings::Field;
use manynode_base::text::Encoding;
use manynode_base::{Error, Result, require, settings};

use self::cache::Cached;
use self::clients::Records;
use self::corpus::{Corpus, Event};
use self::encoder::Encoder;
use super::corpus_validation;
use crate::LARGEST_VOCAB;
use crate::files::folder::{Finder, HeldOut};
use crate::files::shard::Integer;
use crate::loaded::Loaded;
use crate::rules::spellings::Naming;
use crate::rules::{Edition, Marks, Remarks, StartOfText, Validation, held_out};
use crate::schema::Schema;
use crate::sets::stream::Tokens;
use crate::sets::windows::Windows;
use crate::tokenizer::Tokenizer;

/// The most bytes in one record, or in one line of JSON.
const LARGEST_RECORD: usize = 64 << 20;

/// The value of `data.tokenizer` that makes a token of each character.
pub(super) const CHARACTERS: &str = "characters";

/// A text in which each character is a token. The vocabulary is that of all the text, in the order
/// of the code points.
pub fn read_characters(
    path: impl AsRef<Path>,
    validation: &Validation,
    context: usize,
    device: &Device,
) -> Result<Loaded<Windows>> {
    let path = path.as_ref().into();
    Text { path, validation: Some(validation.clone()), ..Text::default() }.load(context, device)
}

settings! {
    /// `text`
    pub struct Text {
        /// The file or folder.
        path: PathBuf = PathBuf::new(), read settings::required;
        /// How files without a byte order mark store their text, if not as UTF-8.
        encoding: Option<Encoding> = None;
        /// What holds the text of a record.
        field: String = "text".into();
        /// What says whose a record is.
        client: Option<String> = None;
        /// Whether clients that are spelt alike are different ones.
        exact_names: Option<bool> = None;
        /// `characters`, `bytes`, or where a `tokenizer.json` is.
        tokenizer: String = CHARACTERS.into();
        /// The token before each record.
        start_of_text: Option<StartOfText> = None;
        /// The token after each record.
        end_of_text: Option<usize> = None;
        /// The model's number of embeddings.
        vocab: Option<usize> = None;
        /// A fixed alphabet, in the order of its tokens.
        characters: Option<String> = None;
        /// What is held out.
        validation: Option<Validation> = None, read |_, section, key| corpus_validation(&path).read(section, key);
        /// The rules by which it is read.
        edition: Edition = Edition::default();
    }
}

impl Text {
    pub(super) fn load(&self, context: usize, device: &Device) -> Result<Loaded<Windows>> {
        // Tokenizing may take long, so the settings are checked first.
        if let Some(Validation::Fraction(fraction)) = self.validation {
            held_out(fraction, 0)?;
        }
        let mut remarks = Remarks::default();
        let encoding = self.encoding.unwrap_or_default();
        let kind_of = &|file: &Path| corpus::kind_of(file, &self.field, encoding);
        let finder = Finder { edition: self.edition, kind_of, remarks: &mut remarks };
        let (set, held_out) = finder.sets(&self.path, self.validation.as_ref())?;
        let files = set.files.clone();
        let train = Corpus::open(set, &self.field, encoding, self.edition)?;
        let (validation, fraction) = match held_out {
            HeldOut::Set(set) => {
                (Some(Corpus::open(set, &self.field, encoding, self.edition)?), None)
            }
            HeldOut::Fraction(fraction) => (None, Some(fraction)),
        };

        let corpora = Vec::from_iter([&train].into_iter().chain(&validation));
        let tokenizer = self.choose_tokenizer(&corpora, &mut remarks)?;
        let schema = schema_with_vocab(&tokenizer, self.vocab)?;
        let start = tokenizer.start_of_text().filter(|_| self.edition != Edition::First);
        let recipe = Recipe { tokenizer: &tokenizer, start, vocab: schema.outputs };

        let loaded = if let Some(field) = &self.client {
            let naming = Naming::new(self.edition, self.exact_names);
            let mut read = |corpus| Records::read(corpus, field, naming, recipe, &mut remarks);
            let mut train = read(&train)?;
            let mut validation = validation.as_ref().map(read).transpose()?;
            if let Some(fraction) = fraction {
                validation = train.hold_out(fraction, &mut remarks)?;
            }
            let validation = validation.map(Records::into_texts);
            Windows::load_clients(train.into_texts(), validation, context, schema, device)?
        } else {
            let mut read = |corpus| {
                let cached = tokenize(corpus, recipe, Kept::Tokens, &mut remarks)?;
                Ok::<_, Error>(Tokens::mapped(vec![cached.tokens]))
            };
            let tokens = read(&train)?;
            let (train, validation) = if let Some(fraction) = fraction {
                tokens.hold_out(fraction)?
            } else {
                (tokens.whole(), validation.as_ref().map(read).transpose()?.map(Tokens::whole))
            };
            Windows::load(train, validation, context, schema, device)?
        };
        Ok(Loaded { tokenizer: Some(tokenizer), files, ..loaded }.with_remarks(remarks))
    }

    fn choose_tokenizer(&self, corpora: &[&Corpus], remarks: &mut Remarks) -> Result<Tokenizer> {
        let marks = Marks { start: self.start_of_text, end: self.end_of_text };
        let tokenizer = match (self.tokenizer.as_str(), &self.characters) {
            (CHARACTERS, Some(alphabet)) => fixed_alphabet(alphabet)?,
            (CHARACTERS, None) => {
                let mut alphabet = BTreeSet::new();
                for corpus in corpora {
                    alphabet.extend(characters_of(corpus, remarks)?);
                }
                Tokenizer::characters(Vec::from_iter(alphabet))
            }
            (name, None) => named_tokenizer(name, marks, self.edition)?,
            (_, Some(_)) => {
                let problem = "can be set only with `data.tokenizer = \"characters\"`";
                return Err(Error::setting("data.characters", problem));
            }
        };
        if matches!(marks.start, Some(StartOfText::Token(_))) && !tokenizer.has_subwords() {
            let problem =
                "needs a `data.tokenizer` with special tokens; characters and bytes have none";
            return Err(Error::setting("data.start_of_text", problem));
        }
        if marks.end.is_some() && !tokenizer.has_subwords() {
            let note = "`data.end_of_text` is not used: characters and bytes end a record with a line break";
            remarks.notes.push(note.into());
        }
        let has_records = corpora.iter().any(|corpus| corpus.has_records());
        if has_records && tokenizer.has_subwords() && tokenizer.end_of_text().is_none() {
            let problem = "is needed, since the tokenizer names no such token: the number of the token that follows each document";
            return Err(Error::setting("data.end_of_text", problem));
        }
        Ok(tokenizer)
    }
}

/// The tokenizer for any value of `data.tokenizer` but `characters`.
pub(super) fn named_tokenizer(name: &str, marks: Marks, edition: Edition) -> Result<Tokenizer> {
    if name == "bytes" {
        return Ok(Tokenizer::bytes());
    }
    Tokenizer::read_with(Path::new(name), marks, edition)
}

/// The schema of a model that has `vocab` embeddings, or else one for each token. A tokenizer from a file
/// may have tokens that its model lacks, such as one for padding, as long as no text has them.
pub(super) fn schema_with_vocab(tokenizer: &Tokenizer, vocab: Option<usize>) -> Result<Schema> {
    let size = tokenizer.size();
    let outputs = vocab.unwrap_or(size);
    let (least, allowed) = if tokenizer.has_subwords() {
        (1, format!("from 1 to {LARGEST_VOCAB}"))
    } else {
        (size, format!("from the tokenizer's {size} tokens to {LARGEST_VOCAB}"))
    };
    require((least..=LARGEST_VOCAB).contains(&outputs), "data.vocab", allowed, outputs)?;
    Ok(Schema { outputs, ..tokenizer.schema() })
}

fn fixed_alphabet(alphabet: &str) -> Result<Tokenizer> {
    let mut seen = BTreeSet::new();
    match alphabet.chars().find(|&character| !seen.insert(character)) {
        Some(twice) => Err(Error::setting("data.characters", format!("has {twice:?} twice"))),
        None => Ok(Tokenizer::characters(alphabet.chars().collect())),
    }
}

/// The different characters of a corpus. They are cached as tokens are.
fn characters_of(corpus: &Corpus, remarks: &mut Remarks) -> Result<Vec<char>> {
    let entry = cache::Entry::new(corpus, "alphabet", Integer::unsigned(4));
    let cached = entry.read_or_write(remarks, |writer| {
        let mut is_seen = vec![false; char::MAX as usize + 1];
        corpus.read("reading", &mut |event| {
            match event {
                Event::Text { text, .. } => text.chars().for_each(|it| is_seen[it as usize] = true),
                Event::EndOfRecord { .. } => is_seen['\n' as usize] = true,
                Event::NullRecord => {}
            }
            Ok(())
        })?;
        writer.write(&Vec::from_iter((0..=char::MAX as u32).filter(|&it| is_seen[it as usize])))
    })?;
    let mut code_points = Vec::new();
    cached.tokens.copy_to(0..cached.tokens.len(), &mut code_points);
    if code_points.is_empty() {
        return Err(Error::input(corpus.path(), "is empty"));
    }
    Ok(code_points.into_iter().filter_map(|number| char::from_u32(number as u32)).collect())
}

/// What is kept of a corpus that has been tokenized.
#[derive(Clone, Copy, PartialEq)]
enum Kept {
    Tokens,
    TokensAndRecordEnds,
}

/// How documents become tokens.
#[derive(Clone, Copy)]
struct Recipe<'a> {
    tokenizer: &'a Tokenizer,
    /// The token before each record.
    start: Option<u32>,
    /// The tokens that the model has.
    vocab: usize,
}

fn tokenize(corpus: &Corpus, recipe: Recipe, kept: Kept, remarks: &mut Remarks) -> Result<Cached> {
    let Recipe { tokenizer, vocab, .. } = recipe;
    let start = recipe.start.filter(|_| corpus.has_records());
    let keeps_ends = kept == Kept::TokensAndRecordEnds;
    let recipe = serde_json::json!([tokenizer.recipe(), start, keeps_ends]).to_string();
    // Released runs know characters by the checksum of four bytes for each.
    let is_narrow = tokenizer.schema().vocabulary.is_empty() && tokenizer.size() <= 1 << 16;
    let integer = Integer::unsigned(if is_narrow { 2 } else { 4 });
    let cached = cache::Entry::new(corpus, &recipe, integer).read_or_write(remarks, |writer| {
        if keeps_ends {
            writer.keep_record_ends();
        }
        let mut encoder = Encoder::new(tokenizer, start, corpus.path(), writer)?;
        corpus.read("tokenizing", &mut |event| encoder.take(event))?;
        encoder.finish()
    })?;
    let path = corpus.path();
    if cached.tokens.len() == 0 {
        return Err(Error::input(path, "is empty"));
    }
    if vocab < tokenizer.size()
        && let largest = cached.tokens.largest() as u32
        && largest as usize >= vocab
    {
        let name = tokenizer.name_of(largest).unwrap_or_default();
        let problem = format!(
            "has the token `{name}`, number {largest}, but the model has only {vocab} tokens (`data.vocab`)"
        );
        return Err(Error::input(path, problem));
    }
    if cached.null_records > 0 {
        remarks.notes.push(format!(
            "{}: `{}` is null in {} of the records, which were left out",
            path.display(),
            corpus.field(),
            cached.null_records
        ));
    }
    Ok(cached)
}
