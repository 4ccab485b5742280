//! The macro that declares settings.

/// Declares a struct whose fields are settings.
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
///
/// Each line is `name: type = default;`, and gives three things:
///
/// - a key of that name, for files, `--set` and `config.toml`;
/// - a private field;
/// - a builder method, which is public if the line starts with `pub`.
///
/// The type may be a number, a `bool`, a `String`, a list or `Option` of those, an enum that has
/// [`choices!`](crate::choices), or any other [`Field`](crate::settings::Field). The struct implements
/// [`Settings`](crate::settings::Settings), `Default` and `Clone`.
///
/// # Clauses
///
/// Most settings need only `check` and `tune`. Clauses follow the default, in the order of this table.
///
/// | Clause | Meaning |
/// | --- | --- |
/// | `in "data"` | The key lies in that table. `read_settings` passes over it, and `read_settings_in(section, "data")` reads it |
/// | `key "color"` | The key has this name, and not that of the field |
/// | `when kind == Kind::Wsd` | The key exists only if this holds of the fields above it |
/// | `check check::share` | Refuses a bad value. It is given the dotted key and the value; see [`check`](crate::settings::check) |
/// | `read required` | Reads the key in another way. It is given the default, the [`Section`](crate::settings::Section) and the key, and a closure sees the fields above it |
/// | `takes &str` | The builder method takes this type, and converts it with `into` |
/// | `tune SearchRange::log(0.1, 1.0)` | `manynode tune` searches this [`SearchRange`](crate::settings::SearchRange) |
/// | `displaces ["interval"]` | If the command line sets this key, it drops what the file says of those |
///
/// # Open structs
///
/// With `#[open]` as its first line, the struct is one whose fields are used directly:
///
/// - `pub` makes the field public, and only a line with `takes` has a builder method;
/// - a field with a `read` clause may have any type;
/// - a run is told from another by the values of the struct's keys.
#[macro_export]
macro_rules! settings {
    (#[open] $($declaration:tt)*) => { $crate::settings!(@declare open $($declaration)*); };
    ($(#[$meta:meta])* $visibility:vis struct $($rest:tt)*) => {
        $crate::settings!(@declare closed $(#[$meta])* $visibility struct $($rest)*);
    };

    // The remaining rules are the macro's own steps.
    (
        @declare $form:ident
        $(#[$meta:meta])*
        $visibility:vis struct $name:ident {$(
            $(#[$($attribute:tt)*])*
            $public:vis $field:ident: $type:ty = $default:expr
                $(, in $table:literal)? $(, key $key:literal)? $(, when $when:expr)?
                $(, check $check:expr)? $(, read $read:expr)? $(, takes $given:ty)?
                $(, tune $range:expr)? $(, displaces $displaced:expr)?;
        )*}
    ) => {
        $crate::settings!(@struct $form [$(#[$meta])* #[derive(Clone)] $visibility struct $name]
            $([$(#[$($attribute)*])*] $public $field: $type;)*
        );

        impl ::core::default::Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        // A program that only reads its settings from files calls none of the builder methods.
        #[allow(dead_code, unreachable_pub)]
        impl $name {
            $($crate::settings!(
                @builder $form [$(#[$($attribute)*])*] $public $field: $type $(, $given)?
            );)*

            fn read_settings_in(self, section: &mut $crate::settings::Section, table: &str) -> Self {
                $(
                    let key = $crate::settings!(@first $($key,)? stringify!($field));
                    let $field = if table == $crate::settings!(@first $($table,)? "") $(&& $when)? {
                        let value = section.read_with(
                            key,
                            self.$field,
                            $crate::settings!(@first $($read,)? $crate::settings::Field::read),
                        );
                        $(section.tune(key, $range);)?
                        $(section.displaces(key, &$displaced);)?
                        value
                    } else {
                        self.$field
                    };
                )*
                Self { $($field,)* }
            }
        }

        impl $crate::settings::Settings for $name {
            fn read_settings(self, section: &mut $crate::settings::Section) -> Self {
                self.read_settings_in(section, "")
            }

            fn check_settings(&self, section: &str) -> $crate::Result<()> {
                $(
                    let key = $crate::settings!(@first $($key,)? stringify!($field));
                    let key = $crate::settings::table::dotted(&[section, $($table,)? key]);
                    $crate::settings!(@check $form [$($read)?] &self.$field, &key);
                    $($crate::settings::check::apply(&key, &self.$field, $check)?;)?
                )*
                Ok(())
            }

            $crate::settings!(@describe $form $(
                $field [$($table,)? $crate::settings!(@first $($key,)? stringify!($field))]
            )*);
        }
    };

    (@struct closed [$($head:tt)*] $([$($attribute:tt)*] $public:vis $field:ident: $type:ty;)*) => {
        $($head)* { $($($attribute)* $field: $type,)* }
    };
    (@struct open [$($head:tt)*] $([$($attribute:tt)*] $public:vis $field:ident: $type:ty;)*) => {
        $($head)* { $($($attribute)* $public $field: $type,)* }
    };

    (@builder closed $attributes:tt $public:vis $field:ident: $type:ty) => {
        $crate::settings!(@builder closed $attributes $public $field: $type, $type);
    };
    (@builder closed [$($attribute:tt)*] $public:vis $field:ident: $type:ty, $given:ty) => {
        $($attribute)*
        #[must_use]
        $public fn $field(mut self, $field: $given) -> Self {
            self.$field = $field.into();
            self
        }
    };
    (@builder open $attributes:tt $public:vis $field:ident: $type:ty) => {};
    (
        @builder open [$(#[doc = $doc:literal])* $(#[serde $stored:tt])*]
        $public:vis $field:ident: $type:ty, $given:ty
    ) => {
        $crate::settings!(@builder closed [$(#[doc = $doc])*] pub $field: $type, $given);
    };

    (@check open [$read:expr] $value:expr, $key:expr) => { let _ = $key; };
    (@check $form:ident $read:tt $value:expr, $key:expr) => {
        $crate::settings::Field::check($value, $key)?
    };

    (@describe open $($fields:tt)*) => {};
    (@describe closed $($field:ident $key:tt)*) => {
        fn describe_settings(&self, kind: &str) -> $crate::settings::Description {
            $crate::settings::Description::new(kind)
                $(.with(&$crate::settings::table::dotted(&$key), &self.$field))*
        }
    };

    (@first $first:expr $(, $rest:expr)?) => { $first };
}

#[cfg(test)]
mod tests {
    use toml::Table;

    use crate::settings::{Reading, Section, Settings, check, if_given, no_key};

    settings! {
        #[open]
        struct Lamp {
            /// Whether it can be dimmed.
            dims: bool = false, read if_given, takes bool;
            colour: f64 = 0.5, key "color", when dims, check check::share, displaces ["hue"];
            watts: u64 = 40, in "power", check check::at_least_one;
            owner: Option<Box<Lamp>> = None, read no_key;
        }
    }

    fn read(text: &str) -> Reading<Lamp> {
        Section::read(text.parse().unwrap(), |top| {
            let lamp = Lamp::default().read_settings(top);
            top.section("power", |section| lamp.read_settings_in(section, "power"))
        })
    }

    #[test]
    fn a_key_exists_only_when_its_condition_holds() {
        let without = read("color = 0.25");
        assert_eq!(without.findings.unknown[0].key, "color");
        assert_eq!(without.resolved, "power.watts = 40".parse::<Table>().unwrap());

        let with = read("dims = true\ncolor = 0.25");
        assert_eq!(with.value.colour, 0.25);
        assert_eq!(with.findings.displacements[0].displaced, "hue");
    }

    #[test]
    fn a_check_names_the_key_with_its_table() {
        let error = read("power.watts = 0").value.check_settings("").unwrap_err();
        assert_eq!(error.to_string(), "`power.watts` must be 1 or more, not 0");
    }

    #[test]
    fn an_open_struct_is_described_by_its_keys() {
        let description = Lamp::default().dims(true).describe_settings("lamp");
        assert_eq!(Vec::from_iter(description.values().keys()), ["color", "dims", "kind"]);
    }
}
