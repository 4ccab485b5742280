//! Reads files as people save them: packed or not, and text in any of the usual encodings.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use flate2::bufread::MultiGzDecoder;
use manynode_base::{Error, Result, format_bytes, host_memory};

use super::signature;
use super::zstd::ZstdDecoder;
use crate::Problem;

/// The most that is read into memory from one file, after decompression.
pub(crate) const LIMIT: u64 = 4 << 30;
/// So much is read without asking how much memory is free.
const SMALL_FILE: u64 = 1 << 20;
/// A file that holds more than this share of its limit is measured before the rest is read.
const UNMEASURED_SHARE: u64 = 32;

/// The file's content, unpacked if it is gzip or Zstandard, whatever its name.
pub(crate) fn open(path: &Path) -> Result<Box<dyn Read>> {
    unpack(File::open(path).map_err(|error| Error::input(path, error))?, path)
}

/// As [`open`], for what is being read from `path`.
pub(crate) fn unpack(source: impl Read + 'static, path: &Path) -> Result<Box<dyn Read>> {
    let mut source = BufReader::new(source);
    let head = source.fill_buf().map_err(|error| Error::input(path, error))?;
    if head.starts_with(signature::GZIP) {
        Ok(Box::new(MultiGzDecoder::new(source)))
    } else if signature::is_zstd(head) {
        Ok(Box::new(ZstdDecoder::new(source)))
    } else if head.starts_with(signature::ZIP) {
        Err(Error::input(path, "is a zip archive or a spreadsheet; unpack it, or save it as CSV"))
    } else {
        Ok(Box::new(source))
    }
}

/// Up to `most` bytes. Memory grows with what is really there, not with `most`.
pub(crate) fn read_up_to(reader: &mut dyn Read, most: u64, path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let failed = |error| unreadable(path, &error);
    reader.take(most.min(SMALL_FILE)).read_to_end(&mut bytes).map_err(failed)?;
    if bytes.len() as u64 == SMALL_FILE {
        // The buffer grows by doubling, and a text is copied as it is decoded.
        let free = host_memory::free();
        let fitting = (free / 3).max(SMALL_FILE);
        reader.take(most.min(fitting + 1) - SMALL_FILE).read_to_end(&mut bytes).map_err(failed)?;
        if bytes.len() as u64 > fitting {
            let problem =
                format!("is too large for the {} of memory that is free", format_bytes(free));
            return Err(Error::input(path, problem));
        }
        bytes.shrink_to_fit();
    }
    Ok(bytes)
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    if error.kind() == ErrorKind::OutOfMemory {
        Error::input(path, "holds more than fits in the free memory")
    } else {
        Error::input(path, format!("is cut short or damaged ({error})"))
    }
}

/// A text file in UTF-8 or UTF-16, without its byte order mark, and with `\n` ending every line.
pub fn read_text(path: &Path) -> Result<String> {
    read_text_within(path, LIMIT)
}

/// As [`read_text`], for a file of at most `limit` bytes, which are whole mebibytes.
#[doc(hidden)]
pub fn read_text_within(path: &Path, limit: u64) -> Result<String> {
    decode(&read_within(path, limit)?, false)
        .map(|(text, _)| text)
        .map_err(|problem| Error::input(path, problem))
}

pub(crate) fn read_all(path: &Path) -> Result<Vec<u8>> {
    read_within(path, LIMIT)
}

/// The unpacked content. A file with more than `limit` bytes is refused without filling the memory first.
pub(crate) fn read_within(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let metadata = path.metadata().map_err(|error| Error::input(path, error))?;
    if metadata.len() > limit {
        return Err(too_large(path, limit));
    }
    // A file that is not packed needs no measuring, and a pipe cannot be read twice.
    let unmeasured =
        if metadata.is_file() { metadata.len().max(limit / UNMEASURED_SHARE) } else { limit };
    let mut reader = open(path)?;
    let bytes = read_up_to(&mut reader, unmeasured + 1, path)?;
    let start = bytes.len() as u64;
    if start <= unmeasured {
        return Ok(bytes);
    }
    // Gzip notes sizes only modulo 4 GiB, and for each of its parts apart, so the rest must be counted.
    let mut rest = BufReader::with_capacity(1 << 20, reader.take(limit + 1 - start));
    let rest = io::copy(&mut rest, &mut io::sink()).map_err(|error| unreadable(path, &error))?;
    let size = start + rest;
    if size > limit {
        return Err(too_large(path, limit));
    }
    drop(bytes);
    read_up_to(&mut open(path)?, size, path)
}

fn too_large(path: &Path, limit: u64) -> Error {
    let limit = if limit >= 1 << 30 {
        format!("{} GiB", limit >> 30)
    } else {
        format!("{} MiB", limit >> 20)
    };
    Error::input(path, format!("holds more than {limit}, the most that is read of such a file"))
}

/// The text, and whether it was taken to be Windows-1252, which happens only if `allow_legacy`.
pub(crate) fn decode(
    bytes: &[u8],
    allow_legacy: bool,
) -> std::result::Result<(String, bool), String> {
    // A byte order mark overrides the encoding that this is called on.
    let (text, encoding, is_malformed) = unmarked_encoding(bytes, allow_legacy).decode(bytes);
    let text = unify_line_endings(text.into_owned());
    let is_legacy = encoding == WINDOWS_1252;
    let is_bad = |letter| letter == '\0' || (letter == char::REPLACEMENT_CHARACTER && is_malformed);
    let Some(at) = text.find(is_bad) else { return Ok((text, is_legacy)) };
    let expected = if is_legacy { UTF_8 } else { encoding };
    Err(not_text(line_at(&text, at), expected))
}

pub(crate) fn unify_line_endings(text: String) -> String {
    if text.contains('\r') {
        text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n")
    } else {
        text
    }
}

pub(crate) fn not_text(line: usize, expected: &'static Encoding) -> Problem {
    format!("line {line} is not {} text; save the file as UTF-8", expected.name())
}

/// The encoding of a file without a byte order mark. Detectors do not cover UTF-16, which shows by its
/// zero bytes: they are mostly on one side of each pair.
pub(crate) fn unmarked_encoding(bytes: &[u8], allow_legacy: bool) -> &'static Encoding {
    let zeros = |side| bytes.iter().take(4096).skip(side).step_by(2).filter(|&&it| it == 0).count();
    let even = zeros(0);
    let odd = zeros(1);
    let least = bytes.len().min(4096) / 8;
    if odd > least.max(4 * even) {
        UTF_16LE
    } else if even > least.max(4 * odd) {
        UTF_16BE
    } else if allow_legacy && Encoding::utf8_valid_up_to(bytes) < bytes.len() {
        WINDOWS_1252
    } else {
        UTF_8
    }
}

/// The number, from 1, of the line that holds byte `at`.
pub(crate) fn line_at(text: &str, at: usize) -> usize {
    text.as_bytes()[..at].iter().filter(|&&byte| byte == b'\n').count() + 1
}
