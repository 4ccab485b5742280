//! What it takes to open the folders of earlier versions.
//!
//! A stored cluster is read below this crate, so its older forms are in `stored.rs` of `manynode-cluster`.

use std::path::{Path, PathBuf};

use manynode_base::settings::table::{lookup, merge, nest};
use toml::{Table, Value};

/// Adds to a run's settings the keys that did not exist when it began, with the values that give the
/// rule that it began with. Returns what was added.
pub fn complete_settings(settings: &mut Table) -> Vec<(&'static str, Value)> {
    let kind = |key| lookup(settings, key).and_then(Value::as_str).unwrap_or_default();
    let strategy = kind("strategy.kind");
    let optimizer = kind("optimizer.kind");
    let mut implied: Vec<(_, Value)> = match strategy {
        "fedadam" => vec![("strategy.bias_correction", false.into())],
        "sparse-loco" => vec![("strategy.rule", "flat".into())],
        "power-sgd" => vec![("strategy.start_after", 0.into())],
        "streaming-diloco" => vec![("strategy.split", "equal".into())],
        _ => Vec::new(),
    };
    if ["ddp", "fedavg", "fedadam", "diloco", "sparta-diloco", "streaming-diloco", "muloco"]
        .contains(&strategy)
    {
        implied.push(("strategy.aggregation.kind", "mean".into()));
    }
    if strategy == "muloco" || optimizer == "muon" {
        let nesterov =
            if optimizer == "sgd" { "optimizer.muon_nesterov" } else { "optimizer.nesterov" };
        implied.extend([
            ("optimizer.matrices", "all".into()),
            (nesterov, true.into()),
            ("optimizer.scale", "at-least-one".into()),
            ("optimizer.polynomial", "classic".into()),
        ]);
    }
    if kind("data.kind") == "text" {
        implied.extend([("data.field", "text".into()), ("data.tokenizer", "characters".into())]);
    }
    if ["csv", "text", "tokens"].contains(&kind("data.kind")) {
        implied.push(("data.edition", 1.into()));
    }
    let normalizes = lookup(settings, "data.normalize").and_then(Value::as_bool) == Some(true);
    if kind("data.kind") == "csv" && kind("data.task") == "regression" && normalizes {
        implied.push(("data.normalize_targets", false.into()));
    }
    implied.retain(|(key, _)| lookup(settings, key).is_none());
    for (key, value) in &implied {
        merge(settings, nest(key, value.clone()));
    }
    implied
}

/// Older versions called a run finished if it had skipped its way to the end with no finite loss left.
pub fn has_diverged(summary: &serde_json::Value) -> bool {
    let is_stuck = summary["skipped_steps"].as_u64().is_some_and(|steps| steps > 0)
        && ["train_loss", "val_loss"].iter().all(|key| summary[key].is_null())
        && !counts_collection(summary);
    summary["status"] == "diverged" || is_stuck
}

/// Whether the version that wrote a summary charged for forming the mean model, and for every link.
pub fn counts_collection(summary: &serde_json::Value) -> bool {
    !summary["collection_bytes"].is_null()
}

/// Whether a run wrote these settings, if its folder lists no files, as none of version 0.1.0 does.
pub(crate) fn are_of_a_run(settings: &Table) -> bool {
    // A run writes every setting, and a person hardly ever does.
    let is_resolved =
        |command| command == "library" || lookup(settings, "checkpoint.keep").is_some();
    settings.get("command").and_then(Value::as_str).is_some_and(is_resolved)
}

/// A new place in `folder` for the files of a version that kept no list of what it had written. Nothing
/// shows whether those have been edited, so they are copied before they are replaced.
pub(crate) fn folder_for_unlisted_files(folder: &Path) -> PathBuf {
    let numbered = (2..u64::MAX).map(|number| format!("earlier-{number}"));
    let mut places = ["earlier".to_owned()].into_iter().chain(numbered).map(|it| folder.join(it));
    places.find(|it| it.symlink_metadata().is_err()).unwrap_or_default()
}
