//! The values that a comparison or a search tries for one key.

use std::collections::HashSet;

use manynode_base::{Error, Result};

/// `KEY=V1,V2`, or `STRATEGY:KEY=V1,V2` for one strategy alone.
#[derive(Clone)]
pub(crate) struct Axis {
    /// In lower case.
    pub(crate) strategy: Option<String>,
    pub(crate) key: String,
    /// As they were typed.
    pub(crate) values: Vec<String>,
}

impl Axis {
    /// Reads the text of `flag`, whose values have the form `form`.
    pub(crate) fn parse(text: &str, flag: &str, form: &str) -> Result<Self> {
        let malformed = || Error::setting(flag, format!("must be {form}, not `{text}`"));
        let (name, list) = text.split_once('=').ok_or_else(malformed)?;
        let (strategy, key) = match name.split_once(':') {
            Some((strategy, key)) => (Some(strategy.trim().to_lowercase()), key.trim()),
            None => (None, name.trim()),
        };
        let values = split_values(list);
        if key.is_empty() || values.iter().any(String::is_empty) {
            return Err(malformed());
        }
        let axis = Self { strategy, key: key.into(), values };
        axis.check(flag)?;
        Ok(axis)
    }

    /// Refuses a key that has a flag of its own, and a value that is given twice.
    pub(crate) fn check(&self, flag: &str) -> Result<()> {
        let Self { key, values, .. } = self;
        let own_flag = match key.as_str() {
            "seed" => "--seeds",
            "strategy.kind" | "strategy" => "--strategies",
            _ => {
                return require_distinct(flag, values.iter().map(|value| format!("{key}={value}")));
            }
        };
        Err(Error::setting(flag, format!("cannot be over `{key}`; use {own_flag}")))
    }

    /// Its key, after its strategy if it has one.
    pub(crate) fn name(&self) -> String {
        match &self.strategy {
            Some(strategy) => format!("{strategy}:{}", self.key),
            None => self.key.clone(),
        }
    }

    /// Whether it was given for this strategy alone.
    pub(crate) fn is_only_for(&self, strategy: &str) -> bool {
        self.strategy.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(strategy.trim()))
    }

    /// Refuses an axis for a strategy that is not among `strategies`.
    pub(crate) fn require_among(&self, strategies: &[String], flag: &str) -> Result<()> {
        match &self.strategy {
            Some(own) if !strategies.iter().any(|name| self.is_only_for(name)) => {
                let problem =
                    format!("names `{own}`, which is not one of {}", strategies.join(", "));
                Err(Error::setting(flag, problem))
            }
            _ => Ok(()),
        }
    }
}

/// For each key, the strategy's own axis, or else that of all strategies, or else that of its grid in the file.
pub(crate) fn axes_of<'a>(strategy: &str, given: &'a [Axis], in_file: &'a [Axis]) -> Vec<&'a Axis> {
    let own = || given.iter().filter(|axis| axis.is_only_for(strategy));
    let is_shared = |axis: &&Axis| axis.strategy.is_none() && !own().any(|it| it.key == axis.key);
    let mut axes: Vec<_> = given.iter().filter(is_shared).chain(own()).collect();
    for axis in in_file.iter().filter(|axis| axis.is_only_for(strategy)) {
        if !axes.iter().any(|other| other.key == axis.key) {
            axes.push(axis);
        }
    }
    axes
}

/// Commas inside brackets, braces or quotes part nothing.
fn split_values(list: &str) -> Vec<String> {
    let mut depth = 0;
    let mut quote = None;
    let mut parts_values = |letter: char| {
        match letter {
            _ if quote.is_some() => quote = quote.filter(|&open| open != letter),
            '"' | '\'' => quote = Some(letter),
            '[' | '{' => depth += 1,
            ']' | '}' => depth -= 1,
            _ => return letter == ',' && depth == 0,
        }
        false
    };
    list.split(&mut parts_values).map(|value| value.trim().to_owned()).collect()
}

pub(crate) fn require_distinct(flag: &str, names: impl Iterator<Item = String>) -> Result<()> {
    let mut seen = HashSet::new();
    names
        .into_iter()
        .find(|name| !seen.insert(name.clone()))
        .map_or(Ok(()), |name| Err(Error::setting(flag, format!("names {name} twice"))))
}

/// A key as labels show it.
pub(crate) fn short_key(key: &str) -> &str {
    key.strip_prefix("strategy.").unwrap_or(key)
}
