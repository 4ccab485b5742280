//! Tables of settings, and their dotted keys.

use toml::{Table, Value};

/// The value under a dotted key.
pub fn lookup<'a>(table: &'a Table, key: &str) -> Option<&'a Value> {
    let mut parts = key.split('.');
    let first = table.get(parts.next()?)?;
    parts.try_fold(first, |value, part| value.get(part))
}

/// Every value that is no table, under its dotted key.
pub fn flatten(table: &Table) -> Vec<(String, &Value)> {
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

/// A table with one value, under a dotted key.
pub fn nest(key: &str, value: Value) -> Table {
    match key.split_once('.') {
        Some((first, rest)) => {
            Table::from_iter([(first.trim().to_owned(), nest(rest, value).into())])
        }
        None => Table::from_iter([(key.trim().to_owned(), value)]),
    }
}

/// Lays `top` over `base`, table by table.
pub fn merge(base: &mut Table, top: Table) {
    for (key, value) in top {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(top)) => merge(base, top),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

/// A value as a person would write it: text without its quotes.
pub fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Whether a setting leaves a run's result as it is.
pub fn is_incidental(key: &str) -> bool {
    ["device", "memory"].contains(&key) || key.starts_with("checkpoint.")
}
