//! Reads files that may be packed, within limits.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use manynode_base::text::{TextReader, unreadable};
use manynode_base::{Error, Result, format_bytes, host_memory};

use super::signature;
use super::zstd::ZstdDecoder;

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

/// A text file of at most `limit` bytes, which are whole mebibytes. It may be packed.
pub fn read_text_within(path: &Path, limit: u64) -> Result<String> {
    let bytes = read_within(path, limit)?;
    TextReader::new(bytes.as_slice(), path).into_string(bytes.len())
}

pub(crate) fn read_all(path: &Path) -> Result<Vec<u8>> {
    read_within(path, LIMIT)
}

/// The unpacked content. A file with more than `limit` bytes is refused without filling the memory first.
fn read_within(path: &Path, limit: u64) -> Result<Vec<u8>> {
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
