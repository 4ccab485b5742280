//! Settings that are declared once, beside the thing that they set.
//!
//! The [`settings!`](crate::settings!) macro takes each setting's name, type, default, check and doc
//! comment. The key in a file, `--set`, the resolved `config.toml`, the builder method and the check
//! that a folder still holds the same run all follow from that.

pub mod check;
mod description;
mod field;
mod search_range;
mod section;
pub mod table;
mod units;
mod values;

pub use toml;

pub use self::description::Description;
pub use self::field::{Field, no_key};
pub use self::search_range::{SearchRange, SearchValues};
pub use self::section::Section;
pub use self::section::{Findings, Reading, UnknownKey};
pub use self::units::{Dimension, Quantity, Rate, Size, Time};
pub use self::values::Setting;
pub use self::values::{Auto, Either};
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
        let reading = Section::read(nothing, |section| self.clone().read_settings(section));
        Description::new(kind).with_table(&reading.resolved)
    }
}

/// Declares a struct whose fields are settings.
///
/// It implements [`Settings`](crate::settings::Settings) and `Default`, and gives each field a builder
/// method, which is public if the field is marked `pub`. A field's type is any
/// [`Field`](crate::settings::Field). These may follow its default, in this order:
///
/// | Clause | Meaning |
/// | --- | --- |
/// | `check FUNCTION` | Is given the dotted key and the value, and refuses a bad one; see [`check`](crate::settings::check) |
/// | `read FUNCTION` | Reads it in place of [`Field::read`](crate::settings::Field::read). A closure sees the fields before it |
/// | `takes TYPE` | The builder method takes this type, and converts it with `into` |
/// | `tune RANGE` | `manynode tune` searches this [`SearchRange`](crate::settings::SearchRange) |
///
/// ```
/// use manynode::settings::{SearchRange, check};
///
/// manynode::settings! {
///     /// Pulls each node towards the mean.
///     pub struct Elastic {
///         /// Sets the steps between two exchanges.
///         pub sync_every: u64 = 10, check check::at_least_one;
///         /// Sets how far a node moves.
///         pub pull: f64 = 0.5, check check::share, tune SearchRange::linear(0.1, 1.0);
///     }
/// }
///
/// let elastic = Elastic::default().pull(0.9);
/// ```
#[macro_export]
macro_rules! settings {
    (
        $(#[$meta:meta])*
        $visibility:vis struct $name:ident {$(
            $(#[$doc:meta])*
            $setter:vis $field:ident: $type:ty = $default:expr
                $(, check $check:expr)? $(, read $read:expr)? $(, takes $given:ty)?
                $(, tune $range:expr)?;
        )*}
    ) => {
        $(#[$meta])*
        #[derive(Clone)]
        $visibility struct $name {
            $($(#[$doc])* $field: $type,)*
        }

        impl ::core::default::Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        // A program that only reads its settings from files calls none of these.
        #[allow(dead_code)]
        impl $name {$(
            $(#[$doc])*
            #[must_use]
            $setter fn $field(mut self, $field: $crate::settings!(@type $($given,)? $type)) -> Self {
                self.$field = $field.into();
                self
            }
        )*}

        impl $crate::settings::Settings for $name {
            fn read_settings(self, section: &mut $crate::settings::Section) -> Self {
                $(
                    let $field = section.read_with(
                        stringify!($field),
                        self.$field,
                        $crate::settings!(@first $($read,)? $crate::settings::Field::read),
                    );
                    $(section.tune(stringify!($field), $range);)?
                )*
                Self { $($field,)* }
            }

            fn check_settings(&self, section: &str) -> $crate::Result<()> {
                $(
                    let key = format!("{section}.{}", stringify!($field));
                    $crate::settings::Field::check(&self.$field, &key)?;
                    $($crate::settings::check::apply(&key, &self.$field, $check)?;)?
                )*
                Ok(())
            }

            fn describe_settings(&self, kind: &str) -> $crate::settings::Description {
                $crate::settings::Description::new(kind)
                    $(.with(stringify!($field), &self.$field))*
            }
        }
    };
    (@first $first:expr $(, $rest:expr)?) => { $first };
    (@type $first:ty $(, $rest:ty)?) => { $first };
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
