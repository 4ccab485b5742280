//! What a reader has to tell the user about data that it did read.

use std::path::Path;

use super::Loaded;

/// The [`Loaded::notes`] and [`Loaded::warnings`] of data that is still being read.
#[derive(Default)]
pub(super) struct Remarks {
    pub(super) notes: Vec<String>,
    pub(super) warnings: Vec<String>,
}

impl Remarks {
    pub(super) fn warn_if_same(&mut self, train: &Path, validation: Option<&Path>) {
        let train = train.canonicalize().ok();
        if train.is_some() && train == validation.and_then(|path| path.canonicalize().ok()) {
            let warning = "`data.validation` is `data.path` itself, so the validation loss is that of the training data";
            self.warnings.push(warning.into());
        }
    }
}

impl<D> Loaded<D> {
    /// Keeps each remark once, though the training and the validation set may both give rise to it.
    pub(super) fn with_remarks(mut self, remarks: Remarks) -> Self {
        for note in remarks.notes {
            if !self.notes.contains(&note) {
                self.notes.push(note);
            }
        }
        self.warnings.extend(remarks.warnings);
        self
    }
}
