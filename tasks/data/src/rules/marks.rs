//! The tokens that stand around each document.

use manynode_base::settings::toml::Value;
use manynode_base::settings::{Auto, Setting};
use serde::{Deserialize, Serialize};

/// `data.start_of_text`
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StartOfText {
    /// As the tokenizer starts a text.
    #[default]
    Auto,
    /// With no token.
    Off,
    /// With this one.
    Token(u32),
}

impl StartOfText {
    pub(crate) fn is_auto(&self) -> bool {
        *self == Self::Auto
    }
}

impl Setting for StartOfText {
    fn expected() -> String {
        "\"auto\", false, or a token's number".into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        if value.as_bool() == Some(false) {
            return Some(Self::Off);
        }
        let token = || u64::from_toml(value)?.try_into().ok().map(Self::Token);
        Auto::from_toml(value).map(|_| Self::Auto).or_else(token)
    }

    fn to_toml(&self) -> Value {
        match *self {
            Self::Auto => Auto.to_toml(),
            Self::Off => false.into(),
            Self::Token(token) => token.into(),
        }
    }
}

/// Those that the user has chosen. The others are the tokenizer's, or those of the run that it comes from.
#[derive(Clone, Copy, Default)]
pub(crate) struct Marks {
    pub(crate) start: Option<StartOfText>,
    pub(crate) end: Option<usize>,
}
