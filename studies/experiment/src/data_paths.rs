//! The paths of a run's data, which stand in `data.path` or in the entries of `data.sources`.

use manynode_base::settings::table::lookup;
use toml::{Table, Value};

pub(crate) const SOURCES: &str = "data.sources";
/// The keys of an entry whose text is a path.
const PATH_KEYS: [&str; 2] = ["path", "validation"];

/// The files and folders that are trained on.
pub(crate) fn trained_on(settings: &Table) -> Vec<&str> {
    let of_sources = entries(settings).filter_map(|entry| entry.get("path"));
    lookup(settings, "data.path").into_iter().chain(of_sources).filter_map(Value::as_str).collect()
}

/// Every path in `data.sources`.
pub(crate) fn in_sources(settings: &Table) -> impl Iterator<Item = &str> {
    entries(settings).flat_map(|entry| PATH_KEYS.map(|key| entry.get(key)?.as_str())).flatten()
}

/// Lets `change` rewrite every path in a value of `data.sources`.
pub(crate) fn change_in_sources(sources: &mut Value, mut change: impl FnMut(&mut String)) {
    for entry in sources.as_array_mut().into_iter().flatten() {
        for key in PATH_KEYS {
            if let Some(Value::String(path)) = entry.get_mut(key) {
                change(path);
            }
        }
    }
}

fn entries(settings: &Table) -> impl Iterator<Item = &Value> {
    lookup(settings, SOURCES).and_then(Value::as_array).into_iter().flatten()
}
