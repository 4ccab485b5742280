//! Lists the files below a folder.

use std::fs;
use std::path::{Path, PathBuf};

use manynode_base::{Error, Result};

/// The files below a folder that are not hidden, in the order of their names.
#[derive(Default)]
pub(super) struct Walk {
    pub(super) files: Vec<PathBuf>,
    /// Those that belong to the other set, and so are not among `files`.
    pub(super) of_other_set: Vec<PathBuf>,
}

impl Walk {
    /// `other` is the file or folder of the other set.
    pub(super) fn of(folder: &Path, other: Option<&Path>) -> Result<Self> {
        let other = other.and_then(|path| path.canonicalize().ok());
        let mut walk = Self::default();
        walk.add(folder, other.as_deref(), false)?;
        Ok(walk)
    }

    fn add(&mut self, folder: &Path, other: Option<&Path>, is_in_other: bool) -> Result<()> {
        let failed = |error| Error::input(folder, error);
        let mut names = Vec::new();
        for entry in fs::read_dir(folder).map_err(failed)? {
            names.push(entry.map_err(failed)?.file_name());
        }
        names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
        names.sort();
        for path in names.into_iter().map(|name| folder.join(name)) {
            let target = path.canonicalize().map_err(|error| Error::input(&path, error))?;
            let is_in_other = is_in_other || other == Some(&target);
            if target.is_file() {
                if is_in_other { &mut self.of_other_set } else { &mut self.files }.push(path);
            } else if target.is_dir() {
                let is_target = |above: &Path| above.canonicalize().is_ok_and(|it| it == target);
                if folder.ancestors().any(is_target) {
                    return Err(Error::input(path, "is a link to a folder that holds it"));
                }
                self.add(&path, other, is_in_other)?;
            }
        }
        Ok(())
    }
}
