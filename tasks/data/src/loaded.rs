//! What a reader gives.

use std::path::PathBuf;

use manynode_train::Dataset;

use crate::rules::Remarks;
use crate::schema::Schema;
use crate::tokenizer::Tokenizer;

/// A data set that is ready to train on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Loaded<D> {
    /// The training examples.
    pub train: D,
    /// The validation examples.
    pub validation: Option<D>,
    /// What the inputs and outputs mean.
    pub schema: Schema,
    /// A checksum of the values, by which a change of the data shows.
    pub checksum: u32,
    /// What the reader assumed or left out, for the user to see.
    pub notes: Vec<String>,
    /// What was done as the user asked, but is probably a mistake.
    pub warnings: Vec<String>,
    /// What turns text into its tokens, if that is known.
    pub tokenizer: Option<Tokenizer>,
    /// The files of a corpus that the training examples come from.
    pub files: Vec<PathBuf>,
}

impl<D: Dataset> Loaded<D> {
    /// Your own sets, with the checksums that they give.
    pub fn new(train: D, validation: Option<D>, schema: Schema) -> Self {
        let sets = [&train].into_iter().chain(&validation);
        let checksums: Vec<_> = sets.map(D::checksum).collect();
        let bytes: Vec<_> = checksums.iter().flatten().flat_map(|it| it.to_le_bytes()).collect();
        let mut notes = Vec::new();
        if checksums.contains(&None) {
            notes.push(
                "the data has no `checksum`, so a resume cannot notice a change in it".into(),
            );
        }
        Self { notes, ..Self::with_checksum(train, validation, schema, crc32fast::hash(&bytes)) }
    }

    pub(crate) fn with_checksum(
        train: D,
        validation: Option<D>,
        schema: Schema,
        checksum: u32,
    ) -> Self {
        let notes = Vec::new();
        let warnings = Vec::new();
        let files = Vec::new();
        Self { train, validation, schema, checksum, notes, warnings, tokenizer: None, files }
    }
}

impl<D> Loaded<D> {
    /// Keeps each remark once, though the training and the validation set may both give rise to it.
    pub(crate) fn with_remarks(mut self, remarks: Remarks) -> Self {
        for note in remarks.notes {
            if !self.notes.contains(&note) {
                self.notes.push(note);
            }
        }
        self.warnings.extend(remarks.warnings);
        self
    }
}
