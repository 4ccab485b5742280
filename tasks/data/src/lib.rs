//! Built-in data sets and file readers. Each module uses only those before it in this order: `rules`,
//! `files`, `hub`, `batches`, `schema`, `tokenizer`, `loaded`, `sets`, `kinds`.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod batches;
mod files;
pub mod hub;
pub mod kinds;
mod loaded;
mod rules;
mod schema;
mod sets;
mod tokenizer;

pub use self::batches::{Examples, Sequences, TargetScale, Targets};
pub use self::files::folder::kind_of_data;
pub use self::files::read::read_text_within;
pub use self::hub::TOKENIZER_COMPANIONS;
pub use self::kinds::csv::{
    CsvConfig, DecimalMark, KnownColumn, Record, Task, digits, read_records,
};
pub use self::kinds::idx::read_idx;
pub use self::kinds::synthetic::{synthetic_classes, synthetic_tokens};
pub use self::kinds::text::choices::{Choice, Question, QuestionReader, Questions};
pub use self::kinds::text::read_characters;
pub use self::kinds::tokens::{TokenType, read_tokens};
pub use self::kinds::{DataKind, DataRequest};
pub use self::loaded::Loaded;
pub use self::rules::{StartOfText, Validation};
pub use self::schema::Schema;
pub use self::sets::table::Table;
pub use self::sets::windows::Windows;
pub use self::tokenizer::{ChatTemplate, Tokenizer};

/// The most different tokens. A larger token means that a file is not what it was said to be.
const LARGEST_VOCAB: usize = 1 << 24;

/// What is wrong with a file, and where.
type Problem = String;
