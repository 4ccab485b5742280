//! Marks a comparison or search under `runs/` that has not ended, so that the same command finds it again.

use std::fs;
use std::path::{Path, PathBuf};

use manynode_base::{Error, Result};
use manynode_store::OutputFolder;

/// It holds the settings of all runs.
const MARK: &str = ".unfinished";

/// The newest folder under `runs/` that has these settings and has not ended.
pub(crate) fn find(settings: &str) -> Option<PathBuf> {
    // Versions differ in the order of keys.
    fn sorted(text: &str) -> Vec<&str> {
        let mut lines: Vec<_> = text.lines().collect();
        lines.sort_unstable();
        lines
    }
    let is_same = |folder: &PathBuf| {
        fs::read_to_string(folder.join(MARK)).is_ok_and(|it| sorted(&it) == sorted(settings))
    };
    fs::read_dir("runs").ok()?.flatten().map(|entry| entry.path()).filter(is_same).max()
}

/// Creates the next free folder for `command` under `runs/`, and marks it.
pub(crate) fn create(command: &str, settings: &str) -> Result<PathBuf> {
    let folder = OutputFolder::fresh(command)?.path().to_owned();
    fs::write(folder.join(MARK), settings).map_err(|error| Error::output(&folder, error))?;
    Ok(folder)
}

pub(crate) fn unmark(folder: &Path) {
    // If the mark stays, the same command only finds nothing left to do.
    let _ = fs::remove_file(folder.join(MARK));
}
