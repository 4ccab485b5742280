//! The parts of a checkpoint that grow with the run, such as its history.
//!
//! Writing them whole into every checkpoint would take bytes quadratic in the steps. A journal holds only
//! what changed from one checkpoint to a later one. It is a file that only grows, to which a checkpoint has a
//! hard link, and of which it reads as much as its manifest says. Checkpoints take turns between two
//! journals, so that damage to one file never ruins two that follow each other.
//!
//! The file is a list of changes. Each is a log's name, its number of pieces, and for each piece how many
//! of its bytes stay and the bytes that follow those. Numbers are little-endian `u64`, and a run of bytes
//! starts with its length.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{JOURNAL, Unreadable};

/// Each log's bytes, cut into pieces that mostly change at their ends.
pub(super) type Logs = BTreeMap<String, Vec<Vec<u8>>>;

/// How much of a journal belongs to a checkpoint.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Extent {
    bytes: u64,
    crc32: u32,
}

/// A journal as this process last wrote it.
#[derive(Debug, Default)]
pub(super) struct Journal {
    /// The checkpoint that has it.
    pub(super) checkpoint: PathBuf,
    pub(super) extent: Extent,
    logs: Logs,
}

impl Journal {
    /// Gives `checkpoint` a journal that ends in `logs`: the earlier one continued, or if there is none or
    /// the file system has no hard links, a new one.
    pub(super) fn write(earlier: Option<Self>, checkpoint: &Path, logs: Logs) -> io::Result<Self> {
        let path = checkpoint.join(JOURNAL);
        let is_linked = |earlier: &Self| {
            let file = earlier.checkpoint.join(JOURNAL);
            let is_unchanged = file.metadata().is_ok_and(|it| it.len() == earlier.extent.bytes);
            is_unchanged && fs::hard_link(file, &path).is_ok()
        };
        let earlier = earlier.filter(is_linked).unwrap_or_default();
        let changes = changes(&earlier.logs, &logs);
        let mut file = File::options().append(true).create(true).open(&path)?;
        file.write_all(&changes)?;
        file.sync_all()?;

        let mut checksum = crc32fast::Hasher::new_with_initial(earlier.extent.crc32);
        checksum.update(&changes);
        let bytes = earlier.extent.bytes + changes.len() as u64;
        let extent = Extent { bytes, crc32: checksum.finalize() };
        Ok(Self { checkpoint: checkpoint.into(), extent, logs })
    }
}

/// The whole bytes of each log, as they were when `checkpoint` was saved.
pub(super) fn read(
    checkpoint: &Path,
    extent: Extent,
) -> Result<BTreeMap<String, Vec<u8>>, Unreadable> {
    let damaged = |why: &dyn std::fmt::Display| Unreadable::Damaged(format!("{JOURNAL}: {why}"));
    let file = fs::read(checkpoint.join(JOURNAL)).map_err(|error| damaged(&error))?;
    let own = file.get(..extent.bytes as usize).filter(|own| crc32fast::hash(own) == extent.crc32);
    let logs = own.and_then(replay).ok_or_else(|| damaged(&"its checksum does not match"))?;
    Ok(logs.into_iter().map(|(name, pieces)| (name, pieces.concat())).collect())
}

/// Cuts JSON before each comma that lies in at most `depth` lists or objects. A bracket in a string may
/// move a cut, which can make a journal longer but never wrong.
pub(super) fn json_pieces(json: &[u8], depth: i64) -> Vec<Vec<u8>> {
    let mut level = 0;
    let mut start = 0;
    let mut pieces = Vec::new();
    for (at, byte) in json.iter().enumerate() {
        match byte {
            b'[' | b'{' => level += 1,
            b']' | b'}' => level -= 1,
            b',' if level <= depth => {
                pieces.push(json[start..at].to_vec());
                start = at;
            }
            _ => {}
        }
    }
    pieces.push(json[start..].to_vec());
    pieces
}

fn changes(before: &Logs, after: &Logs) -> Vec<u8> {
    let number = |value: usize| (value as u64).to_le_bytes();
    let mut changes = Vec::new();
    for (name, pieces) in after {
        changes.extend(number(name.len()));
        changes.extend(name.as_bytes());
        changes.extend(number(pieces.len()));
        for (index, piece) in pieces.iter().enumerate() {
            let old = before.get(name).and_then(|old| old.get(index));
            let kept = old.map_or(0, |old| common_start(old, piece));
            changes.extend(number(kept));
            changes.extend(number(piece.len() - kept));
            changes.extend(&piece[kept..]);
        }
    }
    changes
}

/// How many leading bytes are the same in both.
fn common_start(old: &[u8], new: &[u8]) -> usize {
    // Whole blocks compare much faster than single bytes.
    const BLOCK: usize = 4096;
    let blocks = old.chunks_exact(BLOCK).zip(new.chunks_exact(BLOCK));
    let start = BLOCK * blocks.take_while(|(old, new)| old == new).count();
    start + old[start..].iter().zip(&new[start..]).take_while(|(old, new)| old == new).count()
}

/// `None` if the changes are cut short.
fn replay(mut changes: &[u8]) -> Option<Logs> {
    let mut logs = Logs::new();
    while !changes.is_empty() {
        let name = String::from_utf8_lossy(take_bytes(&mut changes)?).into_owned();
        let mut old = logs.remove(&name).unwrap_or_default().into_iter();
        let mut pieces = Vec::new();
        for _ in 0..take_number(&mut changes)? {
            let mut piece = old.next().unwrap_or_default();
            piece.truncate(take_number(&mut changes)?);
            piece.extend(take_bytes(&mut changes)?);
            pieces.push(piece);
        }
        logs.insert(name, pieces);
    }
    Some(logs)
}

fn take_number(rest: &mut &[u8]) -> Option<usize> {
    let bytes = rest.split_off(..size_of::<u64>())?;
    u64::from_le_bytes(bytes.try_into().ok()?).try_into().ok()
}

fn take_bytes<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = take_number(rest)?;
    rest.split_off(..len)
}
