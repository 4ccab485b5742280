//! Which rules a run reads its data by.

use manynode_base::settings::Setting;
use manynode_base::settings::toml::Value;

/// `data.edition`. A stored run resumes on the data that it began with, so it keeps its edition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Edition {
    /// Trains on every file of a folder and on row numbers, starts no document with a token, and reads
    /// a tokenizer from its `tokenizer.json` alone.
    First = 1,
    #[default]
    Second = 2,
}

impl Setting for Edition {
    fn expected() -> String {
        "1 or 2".into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        [Self::First, Self::Second].into_iter().find(|edition| edition.to_toml() == *value)
    }

    fn to_toml(&self) -> Value {
        (*self as i64).into()
    }
}
