//! The tokenizer that a run keeps in the metadata of its `model.safetensors`.

use std::collections::BTreeMap;
use std::path::Path;

use manynode_train::weights;
use serde::Deserialize;

use crate::schema::Schema;

/// The part of that metadata which concerns the tokenizer.
#[derive(Deserialize)]
pub(super) struct InModel {
    /// The text of each file, by name.
    pub(super) tokenizer_files: BTreeMap<String, String>,
    pub(super) data: Schema,
}

impl InModel {
    /// `None` unless `path` is such a model, or its run's folder.
    pub(super) fn read(path: &Path) -> Option<Self> {
        serde_json::from_str(&weights::read_note(&weights::file_in(path).ok()?)?).ok()
    }
}
