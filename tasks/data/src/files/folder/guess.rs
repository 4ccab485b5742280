//! Tells the kind of data from its path.

use std::collections::BTreeSet;
use std::path::Path;

use super::names;
use super::walk::Walk;

/// The `data.kind` that a file's name stands for, or that all the data in a folder has.
pub fn kind_of_data(path: &Path) -> Option<&'static str> {
    if !path.is_dir() {
        let is_megatron = !path.exists() && path.with_added_extension("idx").is_file();
        return if is_megatron { Some("tokens") } else { kind_of_file(path) };
    }
    let files = Walk::of(path, None).ok()?.files;
    let relative = files.iter().filter_map(|file| file.strip_prefix(path).ok());
    let data = Vec::from_iter(relative.filter(|file| !names::is_beside_data(file)));
    let kinds_among = |is_telling: &dyn Fn(&str) -> bool| {
        let telling = data.iter().filter(|file| is_telling(&names::extension(file)));
        BTreeSet::from_iter(telling.filter_map(|file| kind_of_file(file)))
    };
    // These may describe data of any kind.
    let mut kinds = kinds_among(&|extension| !["json", "md", "csv", "tsv"].contains(&extension));
    if kinds.is_empty() {
        kinds = kinds_among(&|extension| ["json", "md"].contains(&extension));
    }
    kinds.pop_first().filter(|_| kinds.is_empty())
}

fn kind_of_file(path: &Path) -> Option<&'static str> {
    if path.file_name()?.to_string_lossy().contains("idx3-ubyte") {
        return Some("idx");
    }
    match names::extension(path).as_str() {
        "csv" | "tsv" => Some("csv"),
        "txt" | "md" | "json" | "jsonl" | "ndjson" | "parquet" => Some("text"),
        "bin" | "npy" | "idx" => Some("tokens"),
        _ => None,
    }
}
