//! Lets a shard count once, though a folder also has it packed, copied or linked.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use manynode_engine::{Error, Result};

use super::names;
use crate::data::file;

/// Takes the files that repeat another out of `files`, and returns them.
pub(super) fn remove(files: &mut Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    // Of two names for one content, the shorter is the original's.
    let mut by_length = Vec::from_iter(files.iter());
    by_length.sort_by_key(|path| path.as_os_str().len());

    let mut targets = HashSet::new();
    let mut twins = HashMap::new();
    let mut originals = HashMap::new();
    let mut copies = HashSet::new();
    for path in by_length {
        let is_link = !targets.insert(path.canonicalize().map_err(|it| Error::input(path, it))?);
        let twin = *twins.entry(names::unpacked(path)).or_insert(path);
        let original = *originals.entry(names::original(path)).or_insert(path);
        if twin != path && !have_same_content(twin, path)? {
            let problem = format!(
                "is named as a packed copy of {}, but holds something else; remove or rename one of them",
                twin.display()
            );
            return Err(Error::input(path, problem));
        }
        if is_link || twin != path || (original != path && have_same_content(original, path)?) {
            copies.insert(path.clone());
        }
    }
    Ok(files.extract_if(.., |path| copies.contains(path)).collect())
}

fn have_same_content(first: &Path, second: &Path) -> Result<bool> {
    const BLOCK: u64 = 64 << 10;
    let mut first_reader = file::open(first)?;
    let mut second_reader = file::open(second)?;
    loop {
        let block = file::read_up_to(&mut first_reader, BLOCK, first)?;
        if block != file::read_up_to(&mut second_reader, BLOCK, second)? {
            return Ok(false);
        }
        if block.is_empty() {
            return Ok(true);
        }
    }
}
