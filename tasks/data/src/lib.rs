//! Built-in data sets and file readers.

mod clients;
mod csv;
mod edition;
mod file;
mod folder;
#[doc(hidden)]
pub mod hub;
mod idx;
#[doc(hidden)]
pub mod kinds;
mod panics;
mod remarks;
mod shard;
mod signature;
mod spellings;
mod store;
mod stream;
mod synthetic;
mod table;
mod target_scale;
mod text;
mod tokenizer;
mod tokens;
mod windows;
mod zstd;

use std::path::{Path, PathBuf};

use manynode_base::{Result, require};
use manynode_train::Dataset;
use serde::{Deserialize, Serialize};

pub use self::csv::{CsvConfig, Decimal, Task, digits};
#[doc(hidden)]
pub use self::csv::{KnownColumn, Record, read_records};
use self::edition::Edition;
#[doc(hidden)]
pub use self::file::{read_text, read_text_within};
#[doc(hidden)]
pub use self::folder::kind_of_data;
pub use self::idx::read_idx;
pub use self::kinds::{DataKind, DataRequest};
#[doc(hidden)]
pub use self::panics::is_catching_panics;
use self::remarks::Remarks;
pub use self::synthetic::{synthetic_classes, synthetic_tokens};
pub use self::table::{Examples, Table, Targets};
#[doc(hidden)]
pub use self::target_scale::TargetScale;
pub use self::text::read_characters;
#[doc(hidden)]
pub use self::tokenizer::COMPANIONS as TOKENIZER_COMPANIONS;
#[doc(hidden)]
pub use self::tokenizer::StartOfText;
pub use self::tokenizer::Tokenizer;
pub use self::tokens::{TokenType, read_tokens};
pub use self::windows::{Sequences, Windows};

/// The most different tokens. A larger token means that a file is not what it was said to be.
const LARGEST_VOCAB: usize = 1 << 24;

/// What is wrong with a file, and where.
type Problem = String;

/// Where the validation set comes from.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Validation {
    /// This share of the data, or none for 0: a fixed random choice of a table's rows, or the end
    /// of a text.
    Fraction(f64),
    /// Another file or folder of the same form.
    File(PathBuf),
}

impl Validation {
    fn path(&self) -> Option<&Path> {
        match self {
            Self::Fraction(_) => None,
            Self::File(path) => Some(path),
        }
    }
}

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
    #[doc(hidden)]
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

    fn with_checksum(train: D, validation: Option<D>, schema: Schema, checksum: u32) -> Self {
        let notes = Vec::new();
        let warnings = Vec::new();
        let files = Vec::new();
        Self { train, validation, schema, checksum, notes, warnings, tokenizer: None, files }
    }
}

/// What a model's inputs and outputs mean. It is saved with the model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Schema {
    /// The number of values in a row of inputs; 0 for tokens.
    pub inputs: usize,
    /// The number of classes, of values to predict, or of different tokens.
    pub outputs: usize,
    /// The channels, height and width, if a row is an image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<[usize; 3]>,
    /// The names of the input columns.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub features: Vec<String>,
    /// The names of the predicted columns.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<String>,
    /// The label of each class.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// The character of each token.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub vocabulary: Vec<char>,
    /// For tokens that are not characters: `bytes`, or the checksum of a `tokenizer.json`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokenizer: Option<String>,
    /// The token that follows each document.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_of_text: Option<u32>,
    /// What comes before each document.
    #[doc(hidden)]
    #[serde(skip_serializing_if = "StartOfText::is_auto")]
    pub start_of_text: StartOfText,
    /// The model sees `(value - mean) / deviation`: one for each input, or one for all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mean: Vec<f64>,
    /// See `mean`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deviation: Vec<f64>,
    /// How the values to predict are standardised while the model trains. A saved model has no need of it.
    #[doc(hidden)]
    #[serde(skip)]
    pub target_scale: Option<crate::TargetScale>,
}

/// How many of `total` items a validation `fraction` holds out.
fn held_out(fraction: f64, total: usize) -> Result<usize> {
    require(
        (0.0..1.0).contains(&fraction),
        "data.validation",
        "at least 0 and below 1, or a path",
        fraction,
    )?;
    let count = (fraction * total as f64).round() as usize;
    Ok(if fraction > 0.0 { count.max(1).min(total.saturating_sub(1)) } else { 0 })
}
