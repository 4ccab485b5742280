//! Lets a shard count once, though a folder also has it packed, copied or linked.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use manynode_base::{Error, Result};

use super::names;
use crate::files::read;

/// The bytes that are compared at a time, and those that nearly always tell two files apart.
const BLOCK: u64 = 64 << 10;
const START: u64 = 1 << 10;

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
    copies.extend(packed_elsewhere(files)?);
    Ok(files.extract_if(.., |path| copies.contains(path)).collect())
}

/// The packed files that lie unpacked in any folder, under the same name.
fn packed_elsewhere(files: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let name_of = |path: &Path| {
        names::unpacked(path).file_name().unwrap_or_default().to_string_lossy().to_lowercase()
    };
    let (packed, plain): (Vec<_>, Vec<_>) =
        files.iter().partition(|it| names::unpacked(it) != **it);
    let packed_names = HashSet::<_>::from_iter(packed.iter().map(|path| name_of(path)));
    // With the start of its content, a name that many folders have still finds one file.
    let key_of = |path: &Path| -> Result<_> {
        Ok((name_of(path), read::read_up_to(&mut read::open(path)?, START, path)?))
    };
    let mut by_key = HashMap::new();
    for path in plain.into_iter().filter(|path| packed_names.contains(&name_of(path))) {
        by_key.insert(key_of(path)?, path);
    }
    let mut copies = Vec::new();
    for path in packed.into_iter().filter(|_| !by_key.is_empty()) {
        if let Some(plain) = by_key.get(&key_of(path)?)
            && have_same_content(plain, path)?
        {
            copies.push(path.clone());
        }
    }
    Ok(copies)
}

fn have_same_content(first: &Path, second: &Path) -> Result<bool> {
    let mut first_reader = read::open(first)?;
    let mut second_reader = read::open(second)?;
    loop {
        let block = read::read_up_to(&mut first_reader, BLOCK, first)?;
        if block != read::read_up_to(&mut second_reader, BLOCK, second)? {
            return Ok(false);
        }
        if block.is_empty() {
            return Ok(true);
        }
    }
}
