//! Megatron's data sets: raw tokens in NAME.bin, and their type and sequences in NAME.idx.

use std::path::{Path, PathBuf};

use manynode_base::{Error, Result};

use super::{Header, map};
use crate::Problem;
use crate::files::shard::{Integer, widened};
use crate::files::signature::MEGATRON_INDEX;

/// NAME.bin for NAME.idx, or for NAME alone as Megatron takes it. Any other path is returned as it is.
pub(super) fn tokens_file(path: &Path) -> PathBuf {
    let tokens = if !path.exists() && path.with_added_extension("idx").is_file() {
        path.with_added_extension("bin")
    } else if path.is_file() && path.extension().is_some_and(|extension| extension == "idx") {
        path.with_extension("bin")
    } else {
        return path.into();
    };
    if tokens.is_file() { tokens } else { path.into() }
}

/// What the index beside a file of tokens says of it, if there is one.
pub(super) fn index_beside(tokens: &Path) -> Result<Option<Header>> {
    let path = tokens.with_extension("idx");
    if tokens.extension().is_none_or(|extension| extension != "bin") || !path.is_file() {
        return Ok(None);
    }
    let index = map(&path)?;
    let header = index.strip_prefix(MEGATRON_INDEX).map(header).transpose();
    header.map_err(|problem| Error::input(path, problem))
}

/// `index` is what follows the signature.
fn header(index: &[u8]) -> std::result::Result<Header, Problem> {
    let damaged = || "is a Megatron index that is cut short or damaged".to_owned();
    let (version, rest) = index.split_first_chunk().ok_or_else(damaged)?;
    let (type_code, rest) = rest.split_first().ok_or_else(damaged)?;
    let (sequences, rest) = rest.split_first_chunk().ok_or_else(damaged)?;
    let (_documents, rest) = rest.split_first_chunk::<8>().ok_or_else(damaged)?;

    let version = u64::from_le_bytes(*version);
    if version != 1 {
        return Err(format!("is a Megatron index of version {version}; only 1 can be read"));
    }
    let integer = match type_code {
        1 => Integer::unsigned(1),
        2 => Integer::signed(1),
        3 => Integer::signed(2),
        4 => Integer::signed(4),
        5 => Integer::signed(8),
        8 => Integer::unsigned(2),
        _ => return Err(format!("is a Megatron index of type {type_code}, which is no integer")),
    };
    let sequences = usize::try_from(u64::from_le_bytes(*sequences)).map_err(|_| damaged())?;
    let (lengths, rest) = rest.split_at_checked(sequences.saturating_mul(4)).ok_or_else(damaged)?;
    let offsets = rest.get(..sequences.saturating_mul(8)).ok_or_else(damaged)?;

    let mut count: u64 = 0;
    for (length, offset) in widened::<4>(lengths).zip(widened::<8>(offsets)) {
        if Some(offset) != count.checked_mul(integer.bytes as u64) {
            return Err("is a Megatron index whose sequences do not follow one another".into());
        }
        count = count.saturating_add(length);
    }
    Ok(Header { start: 0, count, integer })
}
