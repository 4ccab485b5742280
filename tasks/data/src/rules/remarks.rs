//! What a reader has to tell the user about data that it did read.

use std::path::Path;

/// The notes and warnings of data that is still being read.
#[derive(Default)]
pub(crate) struct Remarks {
    pub(crate) notes: Vec<String>,
    pub(crate) warnings: Vec<String>,
}

impl Remarks {
    pub(crate) fn warn_if_same(&mut self, train: &Path, validation: Option<&Path>) {
        let train = train.canonicalize().ok();
        if train.is_some() && train == validation.and_then(|path| path.canonicalize().ok()) {
            let warning = "`data.validation` is `data.path` itself, so the validation loss is that of the training data";
            self.warnings.push(warning.into());
        }
    }
}
