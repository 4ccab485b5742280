//! The settings as the user gave them: a file, and overrides on top.

use std::path::Path;

use manynode::data::read_text;
use manynode::{Error, Result};
use toml::{Table, Value};

/// The keys whose text is a path, which is made absolute from where it was written.
pub(in crate::cli) const PATH_KEYS: [&str; 3] = ["data.path", "data.validation", "model.init"];

const WINDOWS_PATHS: &str = "\nWrite a Windows path in single quotes, or with forward slashes.";

#[derive(Clone, Debug, Default)]
pub(in crate::cli) struct Source {
    pub(super) file: Table,
    pub(super) overrides: Table,
}

impl Source {
    pub(in crate::cli) fn new(file: Option<&Path>, overrides: &[String]) -> Result<Self> {
        let file = file.map(read_file).transpose()?.unwrap_or_default();
        overrides
            .iter()
            .try_fold(Self { file, overrides: Table::new() }, |source, it| source.with(it))
    }

    /// Adds an override, `KEY=VALUE`. A value that is not TOML is text.
    pub(in crate::cli) fn with(mut self, assignment: &str) -> Result<Self> {
        let malformed =
            || Error::setting("--set", format!("must be KEY=VALUE, not `{assignment}`"));
        let (key, text) = assignment
            .split_once('=')
            .filter(|(key, _)| !key.trim().is_empty())
            .ok_or_else(malformed)?;
        let text = text.trim();
        let value = text.parse().unwrap_or_else(|_| bare(text));
        let nest =
            |value, part: &str| Value::Table(Table::from_iter([(part.trim().to_owned(), value)]));
        if let Value::Table(mut table) = key.rsplit('.').fold(value, nest) {
            anchor_paths(&mut table, Path::new("."));
            merge(&mut self.overrides, table);
        }
        Ok(self)
    }

    /// The strategy that the command line asks for.
    pub(in crate::cli) fn overridden_strategy(&self) -> Option<&str> {
        lookup(&self.overrides, "strategy.kind")?.as_str()
    }

    pub(super) fn merged(&self) -> Table {
        let mut table = self.file.clone();
        for (given, displaced) in [("steps", "epochs"), ("epochs", "steps")] {
            if self.overrides.contains_key(given) {
                table.remove(displaced);
            }
        }
        merge(&mut table, self.overrides.clone());
        table
    }
}

/// Text, or a list of words whose quotes a shell has taken away.
fn bare(text: &str) -> Value {
    match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(words) => Value::Array(words.split(',').map(|word| word.trim().into()).collect()),
        None => text.into(),
    }
}

fn read_file(path: &Path) -> Result<Table> {
    let text = read_text(path)?;
    let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
        let line = error
            .span()
            .and_then(|span| text.lines().nth(text.get(..span.start)?.matches('\n').count()));
        let hint = match line.unwrap_or_default() {
            line if line.contains('\\') => WINDOWS_PATHS,
            line if line.contains(['“', '”', '„', '‘', '’']) => "\nUse straight quotes.",
            _ => "",
        };
        Error::input(path, format!("{}{hint}", error.to_string().trim_end()))
    })?;
    // In double quotes, the `\t` of `C:\temp` is a valid escape.
    let is_mangled = |key: &&&str| {
        lookup(&table, key).and_then(Value::as_str).is_some_and(|it| it.contains(char::is_control))
    };
    if let Some(key) = PATH_KEYS.iter().find(is_mangled) {
        return Err(Error::input(path, format!("`{key}` has a control character.{WINDOWS_PATHS}")));
    }
    anchor_paths(&mut table, path.parent().unwrap_or(Path::new(".")));
    Ok(table)
}

fn anchor_paths(table: &mut Table, base: &Path) {
    for (section, key) in PATH_KEYS.iter().filter_map(|key| key.split_once('.')) {
        let Some(Value::String(text)) = table.get_mut(section).and_then(|it| it.get_mut(key))
        else {
            continue;
        };
        let home = text.strip_prefix("~/").zip(std::env::home_dir());
        let mut path = home.map_or_else(|| base.join(&text), |(rest, home)| home.join(rest));
        // A file written on Windows may have come along with its data.
        if !path.exists() && base.join(text.replace('\\', "/")).exists() {
            path = base.join(text.replace('\\', "/"));
        }
        *text = std::path::absolute(&path).unwrap_or(path).to_string_lossy().into_owned();
    }
}

pub(super) fn merge(base: &mut Table, top: Table) {
    for (key, value) in top {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(top)) => merge(base, top),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

pub(in crate::cli) fn lookup<'a>(table: &'a Table, key: &str) -> Option<&'a Value> {
    let mut parts = key.split('.');
    let first = table.get(parts.next()?)?;
    parts.try_fold(first, |value, part| value.get(part))
}

/// Every value that is no table, under its dotted key.
pub(in crate::cli) fn flatten(table: &Table) -> Vec<(String, &Value)> {
    let mut entries = Vec::new();
    for (key, value) in table {
        match value {
            Value::Table(inner) => entries
                .extend(flatten(inner).into_iter().map(|(rest, it)| (format!("{key}.{rest}"), it))),
            _ => entries.push((key.clone(), value)),
        }
    }
    entries
}
