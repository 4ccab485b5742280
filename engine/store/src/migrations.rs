//! What it takes to open the folders of earlier versions.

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
        && summary["collection_bytes"].is_null();
    summary["status"] == "diverged" || is_stuck
}
