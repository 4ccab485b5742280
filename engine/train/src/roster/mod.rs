//! Which nodes are up and at work, and how far each has got.

pub(crate) mod learners;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use self::learners::SyncerState;
use crate::work::Work;

/// The status of every node. A checkpoint holds it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub(crate) nodes: Vec<NodeStatus>,
    /// The contributions that an asynchronous strategy's server has received.
    pub(crate) arrivals: u64,
    /// The sum of their staleness.
    pub(crate) staleness: u64,
    /// The steps of all nodes together.
    pub(crate) node_steps: u64,
    #[serde(default)]
    pub(crate) work: Work,
    /// What is under way, if the strategy has a syncer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) syncer: Option<SyncerState>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct NodeStatus {
    /// While it is down, the step at which it returns.
    pub(crate) down_until: Option<u64>,
    /// Whether the strategy has left it out of this round.
    pub(crate) is_resting: bool,
    /// Whether it takes the step at hand.
    pub(crate) is_stepping: bool,
    /// Its steps so far, from which its batches and bias corrections follow.
    pub(crate) steps: u64,
    /// Its steps since it last heard from the server, and the server's arrivals at that time.
    pub(crate) round_steps: u64,
    pub(crate) round_start: u64,
    /// Whether the server holds its reply back, because it is too far ahead of the slowest node.
    pub(crate) is_held_back: bool,
}

impl Roster {
    pub(crate) fn new(nodes: usize, weights: Option<&[f64]>) -> Self {
        Self {
            nodes: vec![NodeStatus::default(); nodes],
            arrivals: 0,
            staleness: 0,
            node_steps: 0,
            work: Work::new(nodes, weights),
            syncer: None,
        }
    }

    /// After `step`, drops the last nodes, or adds some that are down until the next.
    pub(crate) fn resize(&mut self, nodes: usize, step: u64) {
        // Where only some nodes work in a round, a new one waits for the next.
        let is_resting = self.nodes.iter().any(|node| node.is_resting);
        let joining =
            NodeStatus { down_until: Some(step + 1), is_resting, ..NodeStatus::default() };
        self.nodes.resize(nodes, joining);
        self.node_steps = step * nodes as u64;
        if let Some(SyncerState { learners, rounds, .. }) = &mut self.syncer {
            learners.resize(nodes, None);
            rounds.iter_mut().for_each(|it| it.answers.retain(|answer| answer.node < nodes));
        }
    }

    pub(crate) fn those(&self, holds: impl Fn(&NodeStatus) -> bool) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&node| holds(&self.nodes[node])).collect()
    }

    pub(crate) fn live(&self) -> Vec<usize> {
        self.those(|node| node.down_until.is_none())
    }

    /// The live nodes that are not resting; if the last of them has failed, all live ones.
    pub(crate) fn working(&self) -> Vec<usize> {
        let working = self.those(|node| node.down_until.is_none() && !node.is_resting);
        if working.is_empty() { self.live() } else { working }
    }

    pub(crate) fn begin_step(&mut self, stepping: &[usize]) {
        self.nodes.iter_mut().for_each(|node| node.is_stepping = false);
        for &node in stepping {
            let node = &mut self.nodes[node];
            node.is_stepping = true;
            node.steps += 1;
            node.round_steps += 1;
        }
        self.node_steps += stepping.len() as u64;
    }

    /// Notes that `node` has heard from the server.
    pub(crate) fn start_round(&mut self, node: usize) {
        let status = &mut self.nodes[node];
        status.round_steps = 0;
        status.round_start = self.arrivals;
        status.is_held_back = false;
    }

    /// The number of each node's optimizer step, if it takes one and `skipped` did not count.
    pub(crate) fn counts(&self, nodes: Range<usize>, skipped: u64) -> Vec<Option<u64>> {
        let count =
            |node: &NodeStatus| node.is_stepping.then(|| node.steps.saturating_sub(skipped).max(1));
        self.nodes[nodes].iter().map(count).collect()
    }
}
