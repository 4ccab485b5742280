//! What the type of a field in [`settings!`](crate::settings!) must do.

use super::table::plain;
use super::{Description, Section, Setting};
use crate::Result;

/// A type that a setting can have: any [`Setting`], an `Option` of one, an enum that has
/// [`choices!`](crate::choices), or something with a table of its own, such as a `Compression`.
pub trait Field: Sized {
    /// The value that `section` gives for `key`, or else `self`.
    #[must_use]
    fn read(self, section: &mut Section, key: &'static str) -> Self;

    /// Its value, or its own settings.
    fn describe(&self) -> Description;

    /// Refuses a value that cannot work under any key.
    fn check(&self, _key: &str) -> Result<()> {
        Ok(())
    }
}

impl<T: Setting> Field for T {
    fn read(self, section: &mut Section, key: &'static str) -> Self {
        section.get(key, self)
    }

    fn describe(&self) -> Description {
        Description::value(plain(&self.to_toml()))
    }
}

impl<T: Setting> Field for Option<T> {
    fn read(self, section: &mut Section, key: &'static str) -> Self {
        match self {
            Some(default) => Some(section.get(key, default)),
            None => section.optional(key),
        }
    }

    fn describe(&self) -> Description {
        self.as_ref().map_or_else(|| Description::value("not set"), Field::describe)
    }
}

/// Reads nothing, for the `read` clause of a field that only a program can set.
pub fn no_key<T>(default: T, _: &mut Section, _: &'static str) -> T {
    default
}

/// For the `read` clause of a key that must be given.
pub fn required<T: Setting + Default>(_: T, section: &mut Section, key: &'static str) -> T {
    section.required(key)
}

/// For the `read` clause of a key that `config.toml` shows only if it was given.
pub fn if_given<T: Setting>(default: T, section: &mut Section, key: &'static str) -> T {
    if section.is_describing {
        return section.get(key, default);
    }
    section.optional(key).unwrap_or(default)
}
