//! Settings that are declared once, beside the thing that they set.
//!
//! The [`settings!`](crate::settings!) macro takes each setting's name, type, default, check and doc
//! comment. The key in a file, `--set`, the resolved `config.toml`, the builder method and the check
//! that a folder still holds the same run all follow from that.

pub mod check;
mod declare;
mod description;
mod field;
mod search_range;
mod section;
pub mod table;
mod units;
mod values;

pub use toml;

pub use self::description::Description;
pub use self::field::{Field, if_given, no_key, required};
pub use self::search_range::{SearchRange, SearchValues};
pub use self::section::{Displacement, Findings, Reading, Section, UnknownKey};
pub use self::units::{Dimension, Quantity, Rate, Size, Time};
pub use self::values::{Auto, Either, Setting};
use crate::Result;

/// A value that one table of a configuration describes. [`settings!`](crate::settings!) implements it.
pub trait Settings: Clone {
    /// Takes the keys that `section` gives, and keeps its own value for each of the others.
    #[must_use]
    fn read_settings(self, section: &mut Section) -> Self;

    /// Refuses values that cannot work. Keys in errors start with `section`.
    fn check_settings(&self, _section: &str) -> Result<()> {
        Ok(())
    }

    /// Its settings as they are now, as a thing of this `kind`.
    fn describe_settings(&self, kind: &str) -> Description {
        let nothing = toml::Table::new();
        let reading = Section::read(nothing, |section| {
            section.is_describing = true;
            self.clone().read_settings(section)
        });
        Description::new(kind).with_table(&reading.resolved)
    }
}

/// Lets an enum without data be a setting, with a name for each variant.
///
/// ```
/// #[derive(Clone, Copy, PartialEq)]
/// enum Side {
///     Left,
///     Right,
/// }
///
/// manynode::choices!(Side { "left" => Left, "right" => Right });
/// ```
#[macro_export]
macro_rules! choices {
    ($type:ty { $($name:literal => $variant:ident),+ $(,)? }) => {
        impl $crate::settings::Field for $type {
            fn read(self, section: &mut $crate::settings::Section, key: &'static str) -> Self {
                section.choice_or(key, self, &[$(($name, Self::$variant)),+])
            }

            fn describe(&self) -> $crate::settings::Description {
                $crate::settings::Description::value(match self {
                    $(Self::$variant => $name),+
                })
            }
        }
    };
}
