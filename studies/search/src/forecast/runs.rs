//! The losses in folders of runs.

use std::collections::{BTreeMap, BTreeSet};

use manynode_base::settings::table::{flatten, is_incidental, plain};
use manynode_base::{Result, listener};
use manynode_store::Folder;
use manynode_store::migrations::has_diverged;
use serde_json::Value;

use super::ladder::Place;
use super::observation::Observation;

/// Losses are comparable only if these are the same.
const KEYS_OF_THE_TASK: [&str; 3] = ["data.kind", "data.path", "data.tokenizer"];

struct Run {
    observation: Observation,
    /// Without the seed, and what does not affect the result.
    settings: BTreeMap<String, String>,
}

/// One for each finished training run, with its validation loss if any run has one.
///
/// Settings may change with the size, as a tuned rate does. Those that differ at one size tell a strategy's
/// variants apart, and become part of their names.
pub(super) fn of_runs(folders: &[Folder]) -> Result<Vec<Observation>> {
    let runs = read(folders)?;
    for key in KEYS_OF_THE_TASK {
        if runs.iter().any(|run| run.settings.get(key) != runs[0].settings.get(key)) {
            listener::warn(format!("the runs differ in `{key}`; are their losses comparable?"));
        }
    }
    let mut keys_of_variants = BTreeMap::<&str, BTreeSet<&String>>::new();
    for run in &runs {
        let keys = keys_of_variants.entry(&run.observation.strategy).or_default();
        for other in runs.iter().filter(|other| run.is_beside(other)) {
            let differs = |key: &&String| run.settings.get(*key) != other.settings.get(*key);
            keys.extend(run.settings.keys().filter(differs));
        }
    }
    let named = |run: &Run| {
        let mut observation = run.observation.clone();
        for &key in &keys_of_variants[run.observation.strategy.as_str()] {
            if let Some(value) = run.settings.get(key) {
                observation.strategy += &format!(" {key}={value}");
            }
        }
        observation
    };
    Ok(runs.iter().map(named).collect())
}

impl Run {
    /// Whether both have one strategy, size and length.
    fn is_beside(&self, other: &Self) -> bool {
        let own = &self.observation;
        let theirs = &other.observation;
        own.strategy == theirs.strategy
            && own.params == theirs.params
            && Place::of(own).is_near(Place::of(theirs))
    }
}

fn read(folders: &[Folder]) -> Result<Vec<Run>> {
    let summary = |folder: &Folder| Ok(folder.read_summary::<Value>()?.unwrap_or_default());
    let summaries = folders.iter().map(summary).collect::<Result<Vec<_>>>()?;
    let is_validated = summaries.iter().any(|summary| summary["val_loss"].is_number());
    let measure = if is_validated { "val_loss" } else { "train_loss" };

    let mut runs = Vec::new();
    for (folder, summary) in folders.iter().zip(&summaries) {
        let Some(observation) = of_summary(summary, measure) else {
            let path = folder.path().display();
            listener::warn(format!("{path} is left out: it has not finished with a `{measure}`"));
            continue;
        };
        let table = folder.settings()?;
        let settings =
            flatten(&table).into_iter().filter(|(key, _)| key != "seed" && !is_incidental(key));
        let settings = settings.map(|(key, value)| (key, plain(value))).collect();
        runs.push(Run { observation, settings });
    }
    Ok(runs)
}

fn of_summary(summary: &Value, measure: &str) -> Option<Observation> {
    if summary["status"] != "finished" || has_diverged(summary) {
        return None;
    }
    Some(Observation {
        strategy: summary["strategy"].as_str()?.into(),
        params: summary["params"].as_f64()?,
        tokens: summary["tokens"].as_f64(),
        seed: summary["seed"].as_u64(),
        loss: summary[measure].as_f64()?,
    })
}
