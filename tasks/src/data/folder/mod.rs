//! Lists the files of a folder that hold data.

use std::fs;
use std::path::{Path, PathBuf};

use manynode_engine::{Error, Result};

use super::Remarks;

/// The files below `folder` in the order of their names, without hidden ones, and without `other`, which
/// is the file or folder of the other set. If any of them `is_data`, the rest are left out with a note.
pub(super) fn data_files(
    folder: &Path,
    other: Option<&Path>,
    is_data: impl Fn(&Path) -> bool,
    remarks: &mut Remarks,
) -> Result<Vec<PathBuf>> {
    let other = other.and_then(|path| path.canonicalize().ok());
    let mut files = Vec::new();
    add_files(folder, other.as_deref(), &mut files)?;
    if files.is_empty() {
        return Err(Error::input(folder, "holds no files of data"));
    }
    let (data, rest): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| is_data(file));
    if data.is_empty() {
        return Ok(rest);
    }
    if let Some(first) = rest.first() {
        let first = first.display();
        remarks.notes.push(match rest.len() - 1 {
            0 => format!("{first} is of another kind than the data beside it, and was left out"),
            more => format!(
                "{first} and {more} more are of another kind than the data beside them, and were left out"
            ),
        });
    }
    Ok(data)
}

fn add_files(folder: &Path, other: Option<&Path>, files: &mut Vec<PathBuf>) -> Result<()> {
    let failed = |error| Error::input(folder, error);
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).map_err(failed)? {
        names.push(entry.map_err(failed)?.file_name());
    }
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    for path in names.into_iter().map(|name| folder.join(name)) {
        let target = path.canonicalize().map_err(|error| Error::input(&path, error))?;
        if other == Some(&target) {
            continue;
        }
        if target.is_file() {
            files.push(path);
        } else if target.is_dir() {
            let is_target = |above: &Path| above.canonicalize().is_ok_and(|it| it == target);
            if folder.ancestors().any(is_target) {
                return Err(Error::input(path, "is a link to a folder that holds it"));
            }
            add_files(&path, other, files)?;
        }
    }
    Ok(())
}

/// Warns if one of the training `files` of `folder` is named as held-out data usually is.
pub(super) fn warn_of_held_out<'a>(
    folder: &Path,
    mut files: impl Iterator<Item = &'a Path>,
    remarks: &mut Remarks,
) {
    let looks_held_out = |file: &&Path| {
        let name = file.strip_prefix(folder).unwrap_or(file).to_string_lossy().to_lowercase();
        let mut words = name.split(|letter: char| !letter.is_alphabetic());
        words.any(|word| ["val", "valid", "validation", "test"].contains(&word))
    };
    if let Some(file) = files.find(looks_held_out) {
        remarks.warnings.push(format!(
            "{} is trained on, since `data.validation` does not name it",
            file.display()
        ));
    }
}
