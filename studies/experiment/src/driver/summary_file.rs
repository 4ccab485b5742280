//! What `summary.json` holds for each kind of run.

use manynode_base::Result;
use manynode_base::settings::table::lookup;
use manynode_store::RunWriter;
use manynode_train::workflow::{Ranking, Summary};
use serde::Serialize;
use serde_json::{Map, Value, json};

/// The fields of a [`Summary`] that the file of evolution, RL or a league has besides its outcome.
const SHARED_FIELDS: [&str; 10] = [
    "status",
    "folder",
    "device",
    "ranks",
    "wall_seconds",
    "utilisation",
    "sim_communication_seconds",
    "measured_communication_seconds",
    "measured_bytes",
    "node_times",
];
/// The settings that it has, where the run has them.
const SETTINGS: [&str; 6] = ["env", "game", "oracle", "seed", "strategy.kind", "optimizer.kind"];

/// The content of `summary.json`, which is only for writing and printing.
#[derive(Serialize)]
#[serde(untagged)]
pub enum SummaryFile {
    /// The summary itself.
    Training(Box<Summary>),
    /// The outcome, with a part of the summary.
    Rounds(Map<String, Value>),
}

impl SummaryFile {
    pub(super) fn of_training(summary: &Summary) -> Self {
        Self::Training(Box::new(summary.clone()))
    }

    pub(super) fn of_rounds(
        summary: &Summary,
        outcome: &impl Serialize,
        ranking: Ranking,
        writer: &RunWriter,
    ) -> Self {
        let mut file = fields(summary);
        file.retain(|name, _| SHARED_FIELDS.contains(&name.as_str()));
        for key in SETTINGS {
            if let Some(value) = lookup(&writer.settings, key) {
                file.insert(key.trim_end_matches(".kind").into(), json!(value));
            }
        }
        file.extend(fields(&ranking).into_iter().chain(fields(outcome)));
        Self::Rounds(file)
    }

    /// The file that the folder has, which holds `kept`, for a run that may have moved or got another label.
    /// `summary` takes its figures.
    pub(super) fn keep(
        kept: Summary,
        summary: &mut Summary,
        ranking: Option<Ranking>,
        writer: &RunWriter,
    ) -> Result<Self> {
        let fresh = std::mem::replace(summary, kept);
        summary.folder = fresh.folder;
        summary.label = fresh.label;
        if ranking.is_none() {
            return Ok(Self::of_training(summary));
        }
        let mut file: Map<_, _> = writer.folder.read_summary()?.unwrap_or_default();
        file.insert("folder".into(), summary.folder.clone().into());
        let stored = |name: String| Some((name.clone(), Some(file.get(&name)?.as_f64()?)));
        summary.metrics = fresh.metrics.into_keys().filter_map(stored).collect();
        Ok(Self::Rounds(file))
    }
}

fn fields(value: &impl Serialize) -> Map<String, Value> {
    if let Value::Object(fields) = json!(value) { fields } else { Map::new() }
}
