//! Cuts a long document into pieces that give the same tokens as the whole.
//!
//! A subword tokenizer needs about a hundred times the memory of its text, and one thread. A cut is
//! made between two runs of letters, digits, spaces or other signs, and only if the tokenizer agrees:
//! the text just before it must give the same tokens with and without the text that follows. The next
//! piece starts with that text again, as its *overlap*, so that a tokenizer that marks the start of a
//! text marks only tokens which are then dropped.

use std::path::Path;

use manynode_base::{Error, Result};

use crate::tokenizer::Tokenizer;

/// The bytes after which a cut is looked for.
pub(super) const PIECE: usize = 64 << 10;
/// The most bytes in which no cut is found.
const LARGEST_PIECE: usize = 4 << 20;
/// A cut is tried with at least so many bytes, and so many runs, on each side.
const MARGIN_BYTES: usize = 256;
const MARGIN_RUNS: usize = 4;
/// The cuts that are tried before more text is waited for.
const ATTEMPTS: usize = 32;

/// Text that can be tokenized by itself.
#[derive(Default)]
pub(super) struct Piece {
    pub(super) text: String,
    /// The tokens of the start of `text`, with which the piece before it has ended.
    overlap: Vec<u32>,
}

impl Piece {
    pub(super) fn tokens(&self, tokenizer: &Tokenizer, file: &Path) -> Result<Vec<u32>> {
        let mut tokens = tokenizer.encode_from(file, &self.text)?;
        if !tokens.starts_with(&self.overlap) {
            let problem = "cannot be tokenized in parts, since its tokens depend on distant text; split it into records";
            return Err(Error::input(file, problem));
        }
        tokens.drain(..self.overlap.len());
        Ok(tokens)
    }
}

pub(super) struct Cutter<'a> {
    tokenizer: &'a Tokenizer,
    /// The text since the last cut.
    rest: Piece,
    /// The bytes of its overlap.
    overlap_bytes: usize,
    /// The bytes that have come since a cut was last looked for.
    new_bytes: usize,
}

struct Cut {
    at: usize,
    overlap_start: usize,
    overlap: Vec<u32>,
}

impl<'a> Cutter<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, rest: Piece::default(), overlap_bytes: 0, new_bytes: 0 }
    }

    /// Takes up to [`PIECE`] more bytes of the document, and gives a piece if one is complete.
    pub(super) fn push(&mut self, text: &str, file: &Path) -> Result<Option<Piece>> {
        self.rest.text.push_str(text);
        self.new_bytes += text.len();
        if self.new_bytes < PIECE {
            return Ok(None);
        }
        self.new_bytes = 0;
        if !self.tokenizer.has_subwords() {
            return Ok(Some(self.finish()));
        }
        match self.find_cut(file)? {
            Some(Cut { at, overlap_start, overlap }) => {
                let next = Piece { text: self.rest.text[overlap_start..].into(), overlap };
                let mut piece = std::mem::replace(&mut self.rest, next);
                piece.text.truncate(at);
                self.overlap_bytes = at - overlap_start;
                Ok(Some(piece))
            }
            None if self.rest.text.len() > LARGEST_PIECE => {
                let problem = format!(
                    "runs on for more than {} MiB without a break between words, the most that is tokenized at once",
                    LARGEST_PIECE >> 20
                );
                Err(Error::input(file, problem))
            }
            None => Ok(None),
        }
    }

    /// The last piece of the document. The next text starts another.
    pub(super) fn finish(&mut self) -> Piece {
        std::mem::replace(self, Self::new(self.tokenizer)).rest
    }

    /// One of the last cuts that the text so far allows.
    fn find_cut(&self, file: &Path) -> Result<Option<Cut>> {
        let text = &self.rest.text;
        let starts = Vec::from_iter(run_starts_backwards(text).take(4 * MARGIN_BYTES));
        let with_margins = (MARGIN_RUNS..starts.len()).filter_map(|index| {
            let at = starts[index];
            let is_far = |position: &&usize| position.abs_diff(at) >= MARGIN_BYTES;
            let end = starts[..=index - MARGIN_RUNS].iter().rfind(is_far)?;
            let start = starts.get(index + MARGIN_RUNS..)?.iter().find(is_far)?;
            (at > self.overlap_bytes).then_some((*start..*end, at))
        });
        for (window, at) in with_margins.take(ATTEMPTS) {
            let overlap_start = window.start;
            let overlap = self.tokenizer.encode_from(file, &text[overlap_start..at])?;
            if self.tokenizer.encode_from(file, &text[window])?.starts_with(&overlap) {
                return Ok(Some(Cut { at, overlap_start, overlap }));
            }
        }
        Ok(None)
    }
}

#[derive(PartialEq)]
enum Class {
    Letter,
    Digit,
    Space,
    Other,
}

impl Class {
    fn of(character: char) -> Self {
        match character {
            _ if character.is_alphabetic() => Self::Letter,
            _ if character.is_numeric() => Self::Digit,
            _ if character.is_whitespace() => Self::Space,
            _ => Self::Other,
        }
    }
}

/// The bytes at which a character is of another class than the one before it, from the last to the first.
fn run_starts_backwards(text: &str) -> impl Iterator<Item = usize> {
    let pairs = text.char_indices().rev().zip(text.chars().rev().skip(1));
    pairs.filter_map(|((at, this), before)| {
        (this != before && Class::of(this) != Class::of(before)).then_some(at)
    })
}
