//! The settings of a part of a run, by which one run is told from another.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use super::Field;
use super::table::{flatten, plain};

/// Every setting of a strategy, an optimizer, a model or a whole run that changes the result.
///
/// A folder keeps the description of its run, and refuses to go on with a run that has another value
/// for any key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Description {
    /// By dotted key. The empty key stands for the described thing itself.
    values: BTreeMap<String, String>,
    /// The keys of the parts that do not say what their settings are.
    unknown: BTreeSet<String>,
}

impl Description {
    /// A thing of this kind, such as `diloco`, with no settings yet.
    pub fn new(kind: &str) -> Self {
        Self::default().part("kind", Self::value(kind))
    }

    /// A thing whose settings cannot be compared. A run with such a part goes on, with a note.
    pub fn unknown() -> Self {
        Self { unknown: [String::new()].into(), ..Self::new("your own") }
    }

    /// A single value, as text.
    pub fn value(value: impl Display) -> Self {
        Self { values: [(String::new(), value.to_string())].into(), ..Self::default() }
    }

    /// Adds a setting.
    pub fn with(self, key: &str, value: &impl Field) -> Self {
        self.part(key, value.describe())
    }

    /// Adds the settings of a part, under `key` and a dot.
    pub fn part(mut self, key: &str, part: Self) -> Self {
        let nested = |inner: &str| match (key, inner) {
            (only, "") | ("", only) => only.to_owned(),
            _ => format!("{key}.{inner}"),
        };
        self.values.extend(part.values.into_iter().map(|(inner, value)| (nested(&inner), value)));
        self.unknown.extend(part.unknown.iter().map(|inner| nested(inner)));
        self
    }

    /// Adds the settings of `other` beside its own.
    pub fn and(self, other: Self) -> Self {
        self.part("", other)
    }

    /// Leaves out one setting.
    pub fn without(mut self, key: &str) -> Self {
        self.values.remove(key);
        self
    }

    /// Each dotted key with its value.
    pub fn values(&self) -> &BTreeMap<String, String> {
        &self.values
    }

    /// The keys of the parts that are [`unknown`](Self::unknown).
    pub fn unknown_parts(&self) -> impl Iterator<Item = &str> {
        self.unknown.iter().map(String::as_str)
    }

    pub(crate) fn with_table(mut self, table: &toml::Table) -> Self {
        self.values.extend(flatten(table).into_iter().map(|(key, value)| (key, plain(value))));
        self
    }
}
