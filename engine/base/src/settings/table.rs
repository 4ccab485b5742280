//! Tables of settings, and their dotted keys.

use toml::{Table, Value};

/// The most tables and lists that a setting may lie in. Deeper ones could overflow the stack.
pub const DEEPEST: usize = 16;

/// Whether a value has more than `levels` tables or lists inside each other.
pub fn is_deeper_than(value: &Value, levels: usize) -> bool {
    let is_too_deep = |inner| is_deeper_than(inner, levels - 1);
    match value {
        Value::Table(table) => levels == 0 || table.values().any(is_too_deep),
        Value::Array(list) => levels == 0 || list.iter().any(is_too_deep),
        _ => false,
    }
}

/// The dotted key that has these parts, of which any may be empty.
pub fn dotted(parts: &[&str]) -> String {
    Vec::from_iter(parts.iter().copied().filter(|part| !part.is_empty())).join(".")
}

/// Removes a dotted key, and the tables that this leaves empty.
pub fn remove(table: &mut Table, key: &str) {
    let Some((outer, rest)) = key.split_once('.') else { return drop(table.remove(key)) };
    if let Some(Value::Table(inner)) = table.get_mut(outer) {
        remove(inner, rest);
        if inner.is_empty() {
            table.remove(outer);
        }
    }
}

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

/// A table with one value, under a dotted key. Past one level more than [`DEEPEST`], the rest of the key
/// stays whole.
pub fn nest(key: &str, value: Value) -> Table {
    let with = |key: &str, value| Table::from_iter([(key.trim().to_owned(), value)]);
    let mut parts: Vec<_> = key.splitn(DEEPEST + 1, '.').collect();
    let innermost = with(parts.pop().unwrap_or_default(), value);
    parts.into_iter().rfold(innermost, |inner, key| with(key, inner.into()))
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

/// Whether a setting leaves a run's result as it is. Where `data.edition` does not, the checksum of the
/// data shows that.
pub fn is_incidental(key: &str) -> bool {
    ["device", "memory", "spill_folder", "data.edition"].contains(&key)
        || ["checkpoint.", "price."].iter().any(|table| key.starts_with(table))
}
