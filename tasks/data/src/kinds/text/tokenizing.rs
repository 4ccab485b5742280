//! The tokens of a corpus of documents, from the cache if they are there.

use manynode_base::{Error, Result};

use super::answers::LossOn;
use super::cache::{self, Cached};
use super::corpus::{Corpus, Event};
use super::encoder::Encoder;
use crate::Problem;
use crate::files::shard::Integer;
use crate::rules::Remarks;
use crate::tokenizer::Tokenizer;

/// The different characters of a corpus. They are cached as tokens are.
pub(super) fn characters_of(corpus: &Corpus, remarks: &mut Remarks) -> Result<Vec<char>> {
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
pub(super) enum Kept {
    Tokens,
    TokensAndRecordEnds,
}

/// How documents become tokens.
#[derive(Clone, Copy)]
pub(super) struct Recipe<'a> {
    pub(super) tokenizer: &'a Tokenizer,
    /// The token before each record.
    pub(super) start: Option<u32>,
    /// The tokens that the model has.
    pub(super) vocab: usize,
    /// Past this, a conversation is cut.
    pub(super) context: usize,
    pub(super) loss_on: LossOn,
}

impl Recipe<'_> {
    pub(super) fn require_in_vocab(&self, token: u32) -> std::result::Result<(), Problem> {
        let Self { tokenizer, vocab, .. } = *self;
        if (token as usize) < vocab {
            return Ok(());
        }
        let name = tokenizer.name_of(token).unwrap_or_default();
        Err(format!(
            "has the token `{name}`, number {token}, but the model has only {vocab} tokens (`data.vocab`)"
        ))
    }
}

pub(super) fn tokenize(
    corpus: &Corpus,
    recipe: Recipe,
    kept: Kept,
    remarks: &mut Remarks,
) -> Result<Cached> {
    let Recipe { tokenizer, vocab, .. } = recipe;
    let start = recipe.start.filter(|_| corpus.has_records());
    let keeps_ends = kept == Kept::TokensAndRecordEnds;
    let name = serde_json::json!([tokenizer.recipe(), start, keeps_ends]).to_string();
    // Released runs know characters by the checksum of four bytes for each.
    let is_narrow = tokenizer.schema().vocabulary.is_empty() && tokenizer.size() <= 1 << 16;
    let integer = Integer::unsigned(if is_narrow { 2 } else { 4 });
    let cached = cache::Entry::new(corpus, &name, integer).read_or_write(remarks, |writer| {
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
    if vocab < tokenizer.size() {
        let largest = cached.tokens.largest() as u32;
        recipe.require_in_vocab(largest).map_err(|problem| Error::input(path, problem))?;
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
