//! `summary.json`.

use std::collections::BTreeMap;

use manynode_cluster::NodeTime;
use serde::{Deserialize, Serialize};

use crate::Spread;

/// `summary.json` of a training run; `docs/files.md` explains the fields. For another kind of run, the
/// figures that have no field here are among the `metrics`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are those of the file")]
pub struct Summary {
    pub status: String,
    pub error: Option<String>,
    pub folder: String,
    pub label: Option<String>,
    pub device: String,
    pub precision: String,
    pub strategy: String,
    pub nodes: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clients_per_round: Option<usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resizes: Vec<Resize>,
    pub steps: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round_steps: Option<f64>,
    pub seed: u64,
    pub params: usize,
    pub micro_batches: usize,
    pub train_loss: Option<f64>,
    pub val_loss: Option<f64>,
    pub val_accuracy: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_accuracy: Option<Spread>,
    pub local_val_loss: Option<f64>,
    pub local_val_accuracy: Option<f64>,
    pub consensus_distance: Option<f64>,
    pub correlation: Option<f64>,
    pub metrics: BTreeMap<String, Option<f64>>,
    pub skipped_steps: u64,
    pub bytes_sent: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cross_site_bytes: Option<u64>,
    pub sim_seconds: f64,
    pub collection_seconds: f64,
    pub collection_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub assumed_accelerator: Option<String>,
    pub utilisation: Option<f64>,
    pub live_nodes: usize,
    pub staleness: Option<f64>,
    pub optimizer_bytes_per_node: u64,
    pub optimizer_bytes_saved_per_node: u64,
    pub ranks: usize,
    pub sim_communication_seconds: f64,
    pub measured_communication_seconds: Option<f64>,
    pub measured_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measured_steps: Option<u64>,
    pub node_times: Vec<NodeTime>,
    pub wall_seconds: f64,
    pub node_steps_per_second: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_device_bytes: Option<u64>,
}

/// A change of the number of nodes, when a run was resumed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Resize {
    /// The last step of the earlier nodes.
    pub step: u64,
    /// The simulated time then.
    pub sim_seconds: f64,
    /// The nodes until then.
    pub from: usize,
    /// The nodes since.
    pub to: usize,
}

impl Summary {
    /// Its nodes, with the step after which each number took over, as in `4, 8 after step 300`.
    pub fn nodes_in_turn(&self) -> String {
        let first = self.resizes.first().map_or(self.nodes, |resize| resize.from);
        let later = self.resizes.iter().map(|it| format!(", {} after step {}", it.to, it.step));
        format!("{first}{}", String::from_iter(later))
    }
}
