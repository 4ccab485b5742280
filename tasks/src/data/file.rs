//! Reads files as people save them: gzipped or not, and text in any of the usual encodings.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use flate2::bufread::MultiGzDecoder;
use manynode_engine::{Error, Result, format_bytes, host_memory};

/// The most that is read into memory from one file, after decompression.
pub(super) const LIMIT: u64 = 4 << 30;
/// So much is read without asking how much memory is free.
const SMALL_FILE: u64 = 1 << 20;

/// The file's content, decompressed if it is gzipped, whatever its name.
pub(super) fn open(path: &Path) -> Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path).map_err(|error| Error::input(path, error))?);
    match file.fill_buf().map_err(|error| Error::input(path, error))? {
        [0x1f, 0x8b, ..] => Ok(Box::new(MultiGzDecoder::new(file))),
        [b'P', b'K', 3, 4, ..] => Err(Error::input(
            path,
            "is a zip archive or a spreadsheet; unpack it, or save it as CSV",
        )),
        _ => Ok(Box::new(file)),
    }
}

/// Up to `most` bytes. Memory grows with what is really there, not with `most`.
pub(super) fn read_up_to(reader: &mut dyn Read, most: u64, path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let damaged = |error| Error::input(path, format!("is cut short or damaged ({error})"));
    reader.take(most.min(SMALL_FILE)).read_to_end(&mut bytes).map_err(damaged)?;
    if bytes.len() as u64 == SMALL_FILE {
        // The buffer grows by doubling, and a text is copied as it is decoded.
        let free = host_memory::free();
        let fitting = (free / 3).max(SMALL_FILE);
        reader.take(most.min(fitting + 1) - SMALL_FILE).read_to_end(&mut bytes).map_err(damaged)?;
        if bytes.len() as u64 > fitting {
            let problem =
                format!("is too large for the {} of memory that is free", format_bytes(free));
            return Err(Error::input(path, problem));
        }
        bytes.shrink_to_fit();
    }
    Ok(bytes)
}

/// A text file in UTF-8 or UTF-16, without its byte order mark, and with `\n` ending every line.
pub fn read_text(path: &Path) -> Result<String> {
    decode(&read_all(path)?, false)
        .map(|(text, _)| text)
        .map_err(|problem| Error::input(path, problem))
}

pub(super) fn read_all(path: &Path) -> Result<Vec<u8>> {
    let bytes = read_up_to(&mut open(path)?, LIMIT + 1, path)?;
    match bytes.len() as u64 > LIMIT {
        true => Err(Error::input(path, "holds more than 4 GiB, the most that is read into memory")),
        false => Ok(bytes),
    }
}

/// The text, and whether it was taken to be Windows-1252, which is tried only if `allow_legacy`.
pub(super) fn decode(
    bytes: &[u8],
    allow_legacy: bool,
) -> std::result::Result<(String, bool), String> {
    let (encoding, mark) =
        Encoding::for_bom(bytes).unwrap_or_else(|| (unmarked_encoding(bytes), 0));
    let (mut text, is_malformed) = encoding.decode_without_bom_handling(&bytes[mark..]);
    let is_legacy = is_malformed && allow_legacy && encoding == UTF_8 && mark == 0;
    if is_legacy {
        text = WINDOWS_1252.decode_without_bom_handling(bytes).0;
    }
    let text = match text.contains('\r') {
        true => text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n"),
        false => text.into_owned(),
    };
    let is_bad = |letter| letter == '\0' || (letter == char::REPLACEMENT_CHARACTER && is_malformed);
    match text.find(is_bad) {
        Some(at) => Err(format!(
            "line {} is not {} text; save the file as UTF-8",
            line_at(&text, at),
            encoding.name()
        )),
        None => Ok((text, is_legacy)),
    }
}

/// UTF-16 without a mark shows by its zero bytes, which are mostly on one side of each pair.
fn unmarked_encoding(bytes: &[u8]) -> &'static Encoding {
    let zeros = |side| bytes.iter().take(4096).skip(side).step_by(2).filter(|&&it| it == 0).count();
    match (zeros(0), zeros(1), bytes.len().min(4096) / 8) {
        (even, odd, least) if odd > least.max(4 * even) => UTF_16LE,
        (even, odd, least) if even > least.max(4 * odd) => UTF_16BE,
        _ => UTF_8,
    }
}

/// The number, from 1, of the line that holds byte `at`.
pub(super) fn line_at(text: &str, at: usize) -> usize {
    text.as_bytes()[..at].iter().filter(|&&byte| byte == b'\n').count() + 1
}
