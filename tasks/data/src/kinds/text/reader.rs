//! Decodes a text file a part at a time, to the same text as [`read_text`](crate::read_text) gives.

use std::io::Read;
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult};
use manynode_base::{Error, Result};

use crate::files::{read, signature};

/// The bytes that are decoded at a time.
const PART: usize = 64 << 10;
/// So many `\r` before a `\n` are one line ending with it.
const MOST_RETURNS: usize = 3;

pub(super) struct TextReader<'a> {
    path: &'a Path,
    source: Box<dyn Read>,
    decoder: Decoder,
    /// The next part, which is empty at the end.
    bytes: Vec<u8>,
    /// The `\r` at the end of the last part, to which the next one may add `\n`.
    returns: String,
    /// The line at which the next part starts.
    line: usize,
}

impl<'a> TextReader<'a> {
    /// `source` is the content of `path`, which may be packed.
    pub(super) fn new(source: impl Read + 'static, path: &'a Path) -> Result<Self> {
        let mut source = read::unpack(source, path)?;
        let bytes = read::read_up_to(&mut source, PART as u64, path)?;
        if let Some(kind) = signature::describe(&bytes) {
            return Err(Error::input(path, format!("is {kind}, and cannot be read as text")));
        }
        // A byte order mark overrides the encoding that this is called on.
        let decoder = read::unmarked_encoding(&bytes, false).new_decoder();
        Ok(Self { path, source, decoder, bytes, returns: String::new(), line: 1 })
    }

    pub(super) fn next_part(&mut self) -> Result<Option<String>> {
        if self.bytes.is_empty() {
            return Ok(None);
        }
        let following = read::read_up_to(&mut self.source, PART as u64, self.path)?;
        let is_last = following.is_empty();
        let bytes = std::mem::replace(&mut self.bytes, following);

        let mut text = std::mem::take(&mut self.returns);
        let room = self.decoder.max_utf8_buffer_length_without_replacement(bytes.len());
        text.reserve(room.unwrap_or_default());
        let (result, _) =
            self.decoder.decode_to_string_without_replacement(&bytes, &mut text, is_last);
        let is_malformed = result != DecoderResult::InputEmpty;
        if !is_last && !is_malformed {
            let returns = text.len() - text.trim_end_matches('\r').len();
            self.returns = text.split_off(text.len() - returns.min(MOST_RETURNS));
        }
        let text = read::unify_line_endings(text);

        if let Some(at) = text.find('\0').or(is_malformed.then_some(text.len())) {
            let line = self.line + read::line_at(&text, at) - 1;
            return Err(Error::input(self.path, read::not_text(line, self.decoder.encoding())));
        }
        self.line += read::line_at(&text, text.len()) - 1;
        Ok(Some(text))
    }
}
