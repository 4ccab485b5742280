//! Keeps the tokens of a corpus in the user's cache folder, so that it is tokenized once.
//!
//! A file of the cache holds the tokens, then a [`Trailer`] as JSON, and then the four bytes of that
//! trailer's length. Its name follows from the corpus's path and the tokenizer, so the tokens of a
//! changed corpus replace the old ones.

use std::env;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use manynode_base::{Error, Result};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::corpus::Corpus;
use crate::files::shard::{self, Integer, Shard};
use crate::rules::Remarks;

/// Raise it whenever the same corpus and tokenizer come to give other tokens.
const VERSION: u32 = 2;
/// A corpus of fewer bytes is tokenized in no time, and is not kept.
const SMALLEST_CORPUS: u64 = 64 << 10;

/// The place in the cache for what one recipe makes of one corpus.
pub(super) struct Entry<'a> {
    corpus: &'a Corpus,
    origin: Origin,
    integer: Integer,
}

/// What the tokens were made from, and how.
#[derive(Clone, Hash, PartialEq, Serialize, Deserialize)]
struct Origin {
    version: u32,
    path: String,
    /// A folder may hold both sets.
    is_split: bool,
    field: String,
    recipe: String,
}

#[derive(Serialize, Deserialize)]
struct Trailer {
    origin: Origin,
    corpus_checksum: u64,
    tokens_checksum: u32,
    null_records: u64,
    #[serde(default)]
    cut_records: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    record_ends: Option<Vec<usize>>,
}

pub(super) struct Cached {
    pub(super) tokens: Shard,
    pub(super) null_records: u64,
    pub(super) cut_records: u64,
    /// The position at which each record ends, if the writer was asked to keep those.
    pub(super) record_ends: Vec<usize>,
}

/// Takes the tokens of an entry that is being made.
pub(super) struct Writer {
    file: io::BufWriter<File>,
    /// For messages.
    folder: PathBuf,
    integer: Integer,
    checksum: crc32fast::Hasher,
    pub(super) null_records: u64,
    pub(super) cut_records: u64,
    written: usize,
    record_ends: Option<Vec<usize>>,
}

impl Writer {
    pub(super) fn keep_record_ends(&mut self) {
        self.record_ends = Some(Vec::new());
    }

    pub(super) fn keeps_record_ends(&self) -> bool {
        self.record_ends.is_some()
    }

    pub(super) fn end_record(&mut self) {
        if let Some(ends) = &mut self.record_ends {
            ends.push(self.written);
        }
    }

    pub(super) fn write(&mut self, tokens: &[u32]) -> Result<()> {
        let mut bytes = Vec::with_capacity(tokens.len() * self.integer.bytes);
        if self.integer.bytes == 2 {
            bytes.extend(tokens.iter().flat_map(|&token| (token as u16).to_le_bytes()));
        } else {
            bytes.extend(tokens.iter().flat_map(|token| token.to_le_bytes()));
        }
        self.written += tokens.len();
        self.checksum.update(&bytes);
        self.file.write_all(&bytes).map_err(|error| Error::output(&self.folder, error))
    }
}

impl<'a> Entry<'a> {
    /// `recipe` must differ between any two ways of making tokens. `integer` is `u16` or `u32`.
    pub(super) fn new(corpus: &'a Corpus, recipe: &str, integer: Integer) -> Self {
        let path = corpus.path().canonicalize().unwrap_or_else(|_| corpus.path().into());
        let origin = Origin {
            version: VERSION,
            path: path.to_string_lossy().into_owned(),
            is_split: corpus.is_split(),
            field: corpus.field().into(),
            recipe: recipe.into(),
        };
        Self { corpus, origin, integer }
    }

    /// The tokens that are kept, if they are whole and the corpus is unchanged, or else those that `make` writes.
    pub(super) fn read_or_write(
        &self,
        remarks: &mut Remarks,
        make: impl FnOnce(&mut Writer) -> Result<()>,
    ) -> Result<Cached> {
        let is_worth_keeping = self.corpus.bytes() >= SMALLEST_CORPUS && !self.corpus.is_pipe();
        let Some(folder) = folder().filter(|_| is_worth_keeping) else {
            return self.write_for_this_run(make);
        };
        let mut name = DefaultHasher::new();
        self.origin.hash(&mut name);
        let name = format!("{:016x}", name.finish());
        let path = folder.join(&name).with_extension("tokens");
        let corpus_checksum = self.corpus.checksum()?;
        let kept = || self.read(&File::open(&path).ok()?, corpus_checksum);
        if let Some(cached) = kept() {
            return Ok(cached);
        }

        // Of several ranks or runs, one does the work while the others wait here.
        let lock = lock(&folder, &name);
        if let Some(cached) = kept() {
            return Ok(cached);
        }
        if lock.is_some() {
            remove_unfinished(&folder, &name);
        }
        let unfinished = match NamedTempFile::with_prefix_in(unfinished_prefix(&name), &folder) {
            Ok(file) => file,
            Err(error) => {
                remarks.notes.push(format!(
                    "{} cannot be written ({}), so tokens are not kept; set MANYNODE_CACHE to another folder",
                    folder.display(),
                    error.kind()
                ));
                return self.write_for_this_run(make);
            }
        };
        let cached = self.write(unfinished.as_file(), &folder, corpus_checksum, make)?;
        if self.corpus.checksum()? != corpus_checksum {
            return Err(Error::input(self.corpus.path(), "changed while it was being tokenized"));
        }
        // This run has its tokens even if the file cannot be renamed, as on Windows while another run maps it.
        let _ = unfinished.persist(&path);
        Ok(cached)
    }

    fn write_for_this_run(&self, make: impl FnOnce(&mut Writer) -> Result<()>) -> Result<Cached> {
        let folder = env::temp_dir();
        let file = tempfile::tempfile().map_err(|error| Error::output(&folder, error))?;
        self.write(&file, &folder, 0, make)
    }

    fn write(
        &self,
        file: &File,
        folder: &Path,
        corpus_checksum: u64,
        make: impl FnOnce(&mut Writer) -> Result<()>,
    ) -> Result<Cached> {
        let failed = |error| Error::output(folder, error);
        let mut writer = Writer {
            file: io::BufWriter::with_capacity(64 << 10, file.try_clone().map_err(failed)?),
            folder: folder.into(),
            integer: self.integer,
            checksum: crc32fast::Hasher::new(),
            null_records: 0,
            cut_records: 0,
            written: 0,
            record_ends: None,
        };
        make(&mut writer)?;
        let trailer = Trailer {
            origin: self.origin.clone(),
            corpus_checksum,
            tokens_checksum: writer.checksum.finalize(),
            null_records: writer.null_records,
            cut_records: writer.cut_records,
            record_ends: writer.record_ends,
        };
        let mut ending = serde_json::json!(trailer).to_string().into_bytes();
        ending.extend((ending.len() as u32).to_le_bytes());
        writer.file.write_all(&ending).and_then(|()| writer.file.flush()).map_err(failed)?;
        let unreadable =
            || Error::output(folder, "the tokens cannot be mapped as they were written");
        self.read(file, corpus_checksum).ok_or_else(unreadable)
    }

    /// `None` for a file that is damaged, or was made from anything else.
    fn read(&self, file: &File, corpus_checksum: u64) -> Option<Cached> {
        let file = shard::map(file).ok()?;
        let (rest, length) = file.split_last_chunk()?;
        let end = rest.len().checked_sub(u32::from_le_bytes(*length) as usize)?;
        let trailer: Trailer = serde_json::from_slice(&rest[end..]).ok()?;
        if trailer.origin != self.origin || trailer.corpus_checksum != corpus_checksum {
            return None;
        }
        let tokens = Shard::new(file, 0..end, self.integer);
        let mut checksum = crc32fast::Hasher::new();
        tokens.add_to_checksum(0..tokens.len(), &mut checksum);
        let is_whole = checksum.finalize() == trailer.tokens_checksum;
        let record_ends = trailer.record_ends.unwrap_or_default();
        let Trailer { null_records, cut_records, .. } = trailer;
        is_whole.then_some(Cached { tokens, null_records, cut_records, record_ends })
    }
}

fn folder() -> Option<PathBuf> {
    Some(manynode_base::cache_folder()?.join("tokens"))
}

/// Waits for the entry's lock. Where a file system has no locks, each process writes a file of its own.
fn lock(folder: &Path, name: &str) -> Option<File> {
    fs::create_dir_all(folder).ok()?;
    let file = File::create(folder.join(name).with_extension("lock")).ok()?;
    file.lock().ok().map(|()| file)
}

fn unfinished_prefix(name: &str) -> String {
    format!("{name}.unfinished-")
}

/// Removes what runs that were killed have left of an entry.
fn remove_unfinished(folder: &Path, name: &str) {
    let prefix = unfinished_prefix(name);
    for file in fs::read_dir(folder).into_iter().flatten().flatten() {
        if file.file_name().to_string_lossy().starts_with(&prefix) {
            let _ = fs::remove_file(file.path());
        }
    }
}
