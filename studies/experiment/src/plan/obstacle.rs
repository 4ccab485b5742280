//! Why a strategy that can be planned would not work on the cluster.

use manynode_base::format_bytes;
use manynode_cluster::stage_count;
use manynode_train::Estimate;

use super::NodeMemory;
use super::memory::Room;
use crate::Config;

/// A learner's steps are overwritten while its fragment travels. In a round that is this many times as
/// long as it is meant to be, most of them are.
const LONGEST_ROUND: f64 = 2.0;
/// A syncer may also keep its round by leaving slow learners behind. It may lose this share of the work.
const MOST_LOST: f64 = 0.1;

pub(super) struct Obstacle {
    pub(super) node: usize,
    /// It continues a sentence that starts with the strategy.
    pub(super) reason: String,
}

impl Obstacle {
    pub(super) fn find(
        config: &Config,
        memory: Option<NodeMemory>,
        estimate: &Estimate,
    ) -> Option<Self> {
        Self::of_memory(config, memory).or_else(|| Self::of_round(estimate))
    }

    fn of_memory(config: &Config, memory: Option<NodeMemory>) -> Option<Self> {
        let memory = memory.filter(|it| it.fits == Some(false))?;
        let needed = memory.memory_with_activations_bytes;
        let Room { node, bytes, .. } = memory.room?;
        let [needed, room] = [needed, bytes as u64].map(format_bytes);
        let part = if stage_count(&config.trainer.cluster) > 1 { "a stage of " } else { "" };
        let reason =
            format!("does not fit: it needs {needed}, and {part}node {node} has room for {room}");
        Some(Self { node, reason })
    }

    fn of_round(estimate: &Estimate) -> Option<Self> {
        let (real, pace) = estimate.round_steps.zip(estimate.pace)?;
        let wanted = pace.wanted_steps;
        let node = pace.slowest_node;
        let lost = 1.0 - estimate.counted_steps / estimate.steps as f64;
        let result = if real.min(pace.steps) > LONGEST_ROUND * wanted {
            "most steps are overwritten".into()
        } else if pace.steps > wanted && lost > MOST_LOST {
            format!("{:.0} % of the work never reaches the model", 100.0 * lost)
        } else {
            return None;
        };
        let reason = format!(
            "cannot keep its round: the link of node {node} is too slow for {wanted:.0} steps, so {result}"
        );
        Some(Self { node, reason })
    }
}
