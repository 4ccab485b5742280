//! The types that settings have.

use std::path::PathBuf;

use toml::Value;

/// A type that one TOML value stands for.
pub trait Setting: Sized {
    /// What is allowed, to follow "must be".
    fn expected() -> String;
    /// `None` if the value is not allowed.
    fn from_toml(value: &Value) -> Option<Self>;
    /// The value that `config.toml` shows.
    fn to_toml(&self) -> Value;
}

impl Setting for u64 {
    fn expected() -> String {
        "a whole number, 0 or more".into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        // `1e4` is a float to TOML, but a count to people.
        let whole =
            value.as_float().filter(|it| it.fract() == 0.0 && it.abs() < 1e15).map(|it| it as i64);
        value.as_integer().or(whole)?.try_into().ok()
    }

    fn to_toml(&self) -> Value {
        (*self as i64).into()
    }
}

impl Setting for usize {
    fn expected() -> String {
        u64::expected()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        u64::from_toml(value)?.try_into().ok()
    }

    fn to_toml(&self) -> Value {
        (*self as u64).to_toml()
    }
}

impl Setting for f64 {
    fn expected() -> String {
        "a number".into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        value.as_float().or(value.as_integer().map(|it| it as f64))
    }

    fn to_toml(&self) -> Value {
        (*self).into()
    }
}

impl Setting for bool {
    fn expected() -> String {
        "true or false".into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        value.as_bool()
    }

    fn to_toml(&self) -> Value {
        (*self).into()
    }
}

impl Setting for String {
    fn expected() -> String {
        "text".into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        value.as_str().map(str::to_owned).or(value.as_integer().map(|it| it.to_string()))
    }

    fn to_toml(&self) -> Value {
        self.as_str().into()
    }
}

impl Setting for PathBuf {
    fn expected() -> String {
        "a path".into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        value.as_str().map(Self::from)
    }

    fn to_toml(&self) -> Value {
        self.to_string_lossy().as_ref().into()
    }
}

/// One value stands for a list of it.
impl<T: Setting> Setting for Vec<T> {
    fn expected() -> String {
        format!("{}, or a list of such in brackets", T::expected())
    }

    fn from_toml(value: &Value) -> Option<Self> {
        value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice)
            .iter()
            .map(T::from_toml)
            .collect()
    }

    fn to_toml(&self) -> Value {
        Value::Array(self.iter().map(T::to_toml).collect())
    }
}

impl Setting for [f64; 2] {
    fn expected() -> String {
        "two numbers in brackets".into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        Vec::from_toml(value)?.try_into().ok()
    }

    fn to_toml(&self) -> Value {
        self.to_vec().to_toml()
    }
}

/// A value of either of two types, of which the first is tried first.
pub enum Either<A, B> {
    /// The value has the first type.
    First(A),
    /// It has only the second.
    Second(B),
}

impl<A: Setting, B: Setting> Setting for Either<A, B> {
    fn expected() -> String {
        format!("{}, or {}", A::expected(), B::expected())
    }

    fn from_toml(value: &Value) -> Option<Self> {
        A::from_toml(value).map(Self::First).or_else(|| B::from_toml(value).map(Self::Second))
    }

    fn to_toml(&self) -> Value {
        match self {
            Self::First(value) => value.to_toml(),
            Self::Second(value) => value.to_toml(),
        }
    }
}

/// The word `auto`.
pub struct Auto;

impl Setting for Auto {
    fn expected() -> String {
        "\"auto\"".into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        value.as_str().filter(|word| word.eq_ignore_ascii_case("auto")).map(|_| Self)
    }

    fn to_toml(&self) -> Value {
        "auto".into()
    }
}
