//! What is held out.

use std::path::{Path, PathBuf};

use manynode_base::settings::toml::Value;
use manynode_base::settings::{Either, Setting};
use manynode_base::{Result, require};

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
    pub(crate) fn path(&self) -> Option<&Path> {
        match self {
            Self::Fraction(_) => None,
            Self::File(path) => Some(path),
        }
    }
}

impl Setting for Validation {
    fn expected() -> String {
        Either::<f64, PathBuf>::expected()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        Some(match Either::from_toml(value)? {
            Either::First(fraction) => Self::Fraction(fraction),
            Either::Second(path) => Self::File(path),
        })
    }

    fn to_toml(&self) -> Value {
        match self {
            Self::Fraction(fraction) => fraction.to_toml(),
            Self::File(path) => path.to_toml(),
        }
    }
}

/// How many of `total` items a validation `fraction` holds out.
pub(crate) fn held_out(fraction: f64, total: usize) -> Result<usize> {
    require(
        (0.0..1.0).contains(&fraction),
        "data.validation",
        "at least 0 and below 1, or a path",
        fraction,
    )?;
    let count = (fraction * total as f64).round() as usize;
    Ok(if fraction > 0.0 { count.max(1).min(total.saturating_sub(1)) } else { 0 })
}
