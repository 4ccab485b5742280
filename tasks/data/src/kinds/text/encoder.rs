//! Tokenizes documents on all threads, a batch of pieces at a time.

use std::path::Path;

use manynode_base::{Result, host_memory};
use rayon::prelude::*;

use super::cache::Writer;
use super::corpus::Event;
use super::cutter::{Cutter, PIECE, Piece};
use crate::tokenizer::Tokenizer;

/// Several, so that threads seldom wait for the slowest.
const PIECES_PER_THREAD: usize = 8;
/// About the bytes of memory that each byte of text takes inside a subword tokenizer, and in a batch.
const TOKENIZER_FACTOR: usize = 200;
const BATCH_FACTOR: usize = 12;

pub(super) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    /// The token before each record.
    start: Option<u32>,
    /// Whether the next piece is the first of its record.
    is_at_start: bool,
    writer: &'a mut Writer,
    cutter: Cutter<'a>,
    /// Where the text in the cutter comes from.
    file: &'a Path,
    batch: Vec<Pending<'a>>,
    batch_bytes: usize,
    full_batch_bytes: usize,
}

struct Pending<'a> {
    piece: Piece,
    file: &'a Path,
    ends_record: bool,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(
        tokenizer: &'a Tokenizer,
        start: Option<u32>,
        corpus: &'a Path,
        writer: &'a mut Writer,
    ) -> Result<Self> {
        let threads = rayon::current_num_threads();
        let full_batch_bytes = threads * PIECES_PER_THREAD * PIECE;
        let in_tokenizer =
            if tokenizer.has_subwords() { threads * PIECE * TOKENIZER_FACTOR } else { 0 };
        host_memory::require_for_file(
            corpus,
            (full_batch_bytes * BATCH_FACTOR + in_tokenizer) as u64,
        )?;
        let cutter = Cutter::new(tokenizer);
        Ok(Self {
            tokenizer,
            start,
            is_at_start: true,
            writer,
            cutter,
            file: corpus,
            batch: Vec::new(),
            batch_bytes: 0,
            full_batch_bytes,
        })
    }

    pub(super) fn take(&mut self, event: Event<'a, '_>) -> Result<()> {
        match event {
            Event::Text { mut text, file } => {
                self.file = file;
                while !text.is_empty() {
                    let (part, rest) = text.split_at(text.floor_char_boundary(PIECE));
                    if let Some(piece) = self.cutter.push(part, file)? {
                        self.add(Pending { piece, file, ends_record: false })?;
                    }
                    text = rest;
                }
            }
            Event::EndOfRecord { file } => {
                let piece = self.cutter.finish();
                self.add(Pending { piece, file, ends_record: true })?;
            }
            Event::NullRecord => {
                self.writer.null_records += 1;
                if self.writer.keeps_record_ends() {
                    self.write_batch()?;
                    self.writer.end_record();
                }
            }
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<()> {
        let piece = self.cutter.finish();
        if !piece.text.is_empty() {
            self.add(Pending { piece, file: self.file, ends_record: false })?;
        }
        self.write_batch()
    }

    fn add(&mut self, pending: Pending<'a>) -> Result<()> {
        self.batch_bytes += pending.piece.text.len() + size_of::<Pending>();
        self.batch.push(pending);
        if self.batch_bytes >= self.full_batch_bytes { self.write_batch() } else { Ok(()) }
    }

    fn write_batch(&mut self) -> Result<()> {
        let tokenizer = self.tokenizer;
        let batch = std::mem::take(&mut self.batch);
        self.batch_bytes = 0;
        // Errors are looked at in order, so that the first one in the text is reported.
        let results: Vec<_> = batch.par_iter().map(|it| it.tokens(tokenizer)).collect();
        for (pending, tokens) in batch.iter().zip(results) {
            if std::mem::replace(&mut self.is_at_start, pending.ends_record) {
                self.writer.write(self.start.as_slice())?;
            }
            self.writer.write(&tokens?)?;
            if pending.ends_record {
                self.writer.end_record();
            }
        }
        Ok(())
    }
}

impl Pending<'_> {
    fn tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let mut tokens = self.piece.tokens(tokenizer, self.file)?;
        if self.ends_record {
            match tokenizer.end_of_text() {
                Some(token) => tokens.push(token),
                None => tokens.extend(tokenizer.encode_from(self.file, "\n")?),
            }
        }
        Ok(tokens)
    }
}
