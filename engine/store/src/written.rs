//! The files that a command has written, so that it replaces none that its user has made or edited.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use manynode_base::durable::{create_folder, write_atomically};
use manynode_base::{Error, Key, Result};

use crate::migrations;

const LIST: &str = ".written.json";

/// The checksums of the files that were written, by name.
pub struct Written {
    folder: PathBuf,
    /// While a file is replaced it has two, so that a crash leaves it known.
    checksums: BTreeMap<String, BTreeSet<u64>>,
    /// Whether an older version has written here, whose files may or may not have been edited.
    is_unlisted: bool,
}

impl Written {
    /// The list that `folder` keeps. If it has none, `is_in_use` says whether the command was there before.
    pub fn in_folder(folder: &Path, is_in_use: bool) -> Result<Self> {
        let path = folder.join(LIST);
        let checksums = match fs::read(&path) {
            Err(error)
                if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) =>
            {
                None
            }
            Err(error) => return Err(Error::input(path, error)),
            Ok(json) => serde_json::from_slice(&json).ok(),
        };
        let is_unlisted = checksums.is_none() && is_in_use;
        Ok(Self { folder: folder.into(), checksums: checksums.unwrap_or_default(), is_unlisted })
    }

    /// Refuses a file that is not as it was written.
    pub fn require_own(&self, path: &Path) -> Result<()> {
        // Nothing is lost with an empty file, such as one from `mktemp`.
        if self.is_unlisted || !path.symlink_metadata().is_ok_and(|it| it.len() > 0) {
            return Ok(());
        }
        let known = self.checksums.get(&name_of(path));
        if known
            .zip(fs::read(path).ok())
            .is_some_and(|(known, bytes)| known.contains(&checksum(&bytes)))
        {
            return Ok(());
        }
        let origin =
            if known.is_some() { "has been edited" } else { "was not written by manynode" };
        let advice = "move it away, or choose another --out";
        Err(Error::input(path, format!("{origin}, and would be replaced; {advice}")))
    }

    /// Starts the list if there is none. Those of `paths` that an older version has left are copied first.
    pub fn adopt(mut self, paths: &[PathBuf]) -> Result<()> {
        if self.is_unlisted {
            self.keep_copies(&paths.iter().collect(), &BTreeMap::new())?;
        }
        self.save()
    }

    /// Writes `files`, and deletes those of `others` that are not among them. All of both must be its own.
    pub fn replace(mut self, files: &[(PathBuf, Vec<u8>)], others: &[PathBuf]) -> Result<()> {
        let new: BTreeMap<_, _> = files.iter().map(|(path, bytes)| (path, &bytes[..])).collect();
        let all: BTreeSet<_> = new.keys().copied().chain(others).collect();
        all.iter().try_for_each(|path| self.require_own(path))?;
        create_folder(&self.folder).map_err(|error| Error::output(&self.folder, error))?;
        if self.is_unlisted {
            self.keep_copies(&all, &new)?;
        }
        for (path, bytes) in &new {
            self.checksums.entry(name_of(path)).or_default().insert(checksum(bytes));
        }
        self.save()?;
        for path in all {
            match new.get(path) {
                Some(bytes) => {
                    write_atomically(path, bytes)?;
                    self.checksums.insert(name_of(path), [checksum(bytes)].into());
                }
                None if path.exists() => {
                    fs::remove_file(path).map_err(|error| Error::output(path, error))?;
                    self.checksums.remove(&name_of(path));
                }
                None => {}
            }
        }
        self.save()
    }

    /// Copies the files that are about to change to a folder of their own, after which they may be replaced.
    fn keep_copies(
        &mut self,
        paths: &BTreeSet<&PathBuf>,
        new: &BTreeMap<&PathBuf, &[u8]>,
    ) -> Result<()> {
        let folder = migrations::folder_for_unlisted_files(&self.folder);
        for path in paths.iter().filter(|path| path.exists()) {
            let bytes = fs::read(path).map_err(|error| Error::input(path, error))?;
            if new.get(path) != Some(&&bytes[..]) {
                create_folder(&folder).map_err(|error| Error::output(&folder, error))?;
                write_atomically(&folder.join(name_of(path)), &bytes)?;
            }
            self.checksums.entry(name_of(path)).or_default().insert(checksum(&bytes));
        }
        Ok(())
    }

    fn save(&self) -> Result<()> {
        let path = self.folder.join(LIST);
        let json =
            serde_json::to_vec(&self.checksums).map_err(|error| Error::output(&path, error))?;
        write_atomically(&path, &json)
    }
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Keys are the same in every version, and on every machine.
fn checksum(bytes: &[u8]) -> u64 {
    let word = |chunk: &[u8]| chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
    bytes.chunks(8).map(word).fold(Key::new(bytes.len() as u64), Key::at).bits()
}
