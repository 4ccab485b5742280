//! Turns bytes into text, for every reader. `encoding_rs` does that, and follows a byte order mark.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult};

use crate::settings::Setting;
use crate::settings::toml::Value;
use crate::{Error, Result};

/// The bytes that are decoded at a time.
const PART: u64 = 64 << 10;
/// So many `\r` before a `\n` are one line ending with it.
const MOST_RETURNS: usize = 3;

/// How a file without a byte order mark stores its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding(pub &'static encoding_rs::Encoding);

impl Default for Encoding {
    fn default() -> Self {
        Self(encoding_rs::UTF_8)
    }
}

impl Setting for Encoding {
    fn expected() -> String {
        "the name of an encoding, such as \"windows-1252\", \"shift_jis\" or \"utf-16le\"".into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        encoding_rs::Encoding::for_label_no_replacement(value.as_str()?.as_bytes()).map(Self)
    }

    fn to_toml(&self) -> Value {
        self.0.name().to_lowercase().into()
    }
}

/// The text of a file in UTF-8, or in UTF-16 with its mark. Bytes past the `most` are not read.
pub fn read(path: &Path, most: u64) -> Result<String> {
    let file = File::open(path).map_err(|error| Error::input(path, error))?;
    TextReader::new(file.take(most), path).into_string(0)
}

/// Gives text a part at a time, with `\n` ending every line. What is not text is refused with its line.
pub struct TextReader<'a> {
    source: Box<dyn Read + 'a>,
    path: &'a Path,
    decoder: Decoder,
    /// What an error tells the user to do.
    advice: &'static str,
    /// The `\r` at the end of the last part, to which the next one may add `\n`.
    returns: String,
    /// The line at which the next part starts, or `None` after the last.
    line: Option<usize>,
}

impl<'a> TextReader<'a> {
    /// `source` is the content of `path`.
    pub fn new(source: impl Read + 'a, path: &'a Path) -> Self {
        Self {
            source: Box::new(source),
            path,
            decoder: Encoding::default().0.new_decoder(),
            advice: "save the file as UTF-8",
            returns: String::new(),
            line: Some(1),
        }
    }

    /// The same for a file that `data.encoding` applies to.
    pub fn of_data(source: impl Read + 'a, path: &'a Path, encoding: Encoding) -> Self {
        let advice = "save the file as UTF-8, or name its encoding in `data.encoding`";
        Self { decoder: encoding.0.new_decoder(), advice, ..Self::new(source, path) }
    }

    /// The text of about 64 KiB more, or `None` at the end.
    pub fn next_part(&mut self) -> Result<Option<String>> {
        let Some(line) = self.line else { return Ok(None) };
        let mut bytes = Vec::with_capacity(PART as usize);
        let read = (&mut self.source).take(PART).read_to_end(&mut bytes);
        let is_last = read.map_err(|error| unreadable(self.path, &error))? < PART as usize;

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
        if text.contains('\r') {
            text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
        }

        if let Some(at) = text.find('\0').or(is_malformed.then_some(text.len())) {
            let line = line + line_at(&text, at) - 1;
            let encoding = self.decoder.encoding().name();
            let problem = format!("line {line} is not {encoding} text; {}", self.advice);
            return Err(Error::input(self.path, problem));
        }
        self.line = (!is_last).then(|| line + line_at(&text, text.len()) - 1);
        Ok(Some(text))
    }

    /// All the rest, for which `expected_bytes` are set aside.
    pub fn into_string(mut self, expected_bytes: usize) -> Result<String> {
        let mut text = String::with_capacity(expected_bytes);
        while let Some(part) = self.next_part()? {
            text.push_str(&part);
        }
        Ok(text)
    }
}

/// The number, from 1, of the line that holds byte `at`.
pub fn line_at(text: &str, at: usize) -> usize {
    text.as_bytes()[..at].iter().filter(|&&byte| byte == b'\n').count() + 1
}

/// The error for a file, perhaps a packed one, whose reading has failed.
pub fn unreadable(path: &Path, error: &io::Error) -> Error {
    if error.kind() == io::ErrorKind::OutOfMemory {
        Error::input(path, "holds more than fits in the free memory")
    } else {
        Error::input(path, format!("is cut short or damaged ({error})"))
    }
}
