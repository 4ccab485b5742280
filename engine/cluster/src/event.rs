//! What a run tells its clock, and its ledger keeps.

use serde::{Deserialize, Serialize};

use crate::Collective;

/// Something that takes simulated time, described without the cluster that decides how much.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs, reason = "the fields are the arguments of the clock's methods")]
pub enum Event {
    /// Each of the nodes takes a step.
    Compute(Nodes),
    Collective {
        kind: Collective,
        members: Nodes,
        payload: u64,
        background: Option<String>,
        /// Whether it carries the gradients of the step at hand.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        has_gradients: bool,
    },
    Gossip {
        hears: Vec<Vec<usize>>,
        payload: u64,
        background: Option<String>,
    },
    /// All wait for what runs in the background under this name.
    Wait(String),
    /// The nodes wait until the leader's last exchange has ended.
    Follow {
        nodes: Nodes,
        leader: usize,
    },
    Revive {
        node: usize,
        donor: usize,
    },
    /// All nodes are down, for as long as so many mean steps take.
    Outage {
        steps: u64,
    },
    /// From now on, these nodes are up.
    Live(Nodes),
    /// A step has ended. These nodes will bring their work to the next exchange unless they are late, and
    /// so many others will return before it.
    Progress {
        lasting: Nodes,
        returning: usize,
    },
}

/// A list of nodes, as runs from a first to one past a last.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Nodes(Vec<[usize; 2]>);

impl Nodes {
    /// The set of these nodes.
    pub fn of(nodes: &[usize]) -> Self {
        let runs = nodes.chunk_by(|node, next| node + 1 == *next);
        Self(runs.map(|run| [run[0], run[0] + run.len()]).collect())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = usize> + Clone {
        self.0.iter().flat_map(|&[start, end]| start..end)
    }
}

impl Event {
    /// About how many numbers it holds.
    pub(super) fn size(&self) -> usize {
        match self {
            Self::Gossip { hears, .. } => hears.iter().map(|senders| 1 + senders.len()).sum(),
            Self::Compute(nodes)
            | Self::Live(nodes)
            | Self::Follow { nodes, .. }
            | Self::Progress { lasting: nodes, .. } => 2 * nodes.0.len(),
            Self::Collective { members, .. } => 8 + 2 * members.0.len(),
            Self::Wait(_) | Self::Revive { .. } | Self::Outage { .. } => 2,
        }
    }

    /// Whether a cluster of this many nodes can have it.
    pub(super) fn fits(&self, count: usize) -> bool {
        let fit = |nodes: &Nodes| {
            !nodes.0.is_empty() && nodes.0.iter().all(|&[start, end]| start < end && end <= count)
        };
        match self {
            Self::Gossip { hears, .. } => {
                hears.len() == count && hears.iter().flatten().all(|&it| it < count)
            }
            Self::Compute(nodes) | Self::Live(nodes) | Self::Collective { members: nodes, .. } => {
                fit(nodes)
            }
            Self::Follow { nodes, leader } => fit(nodes) && *leader < count,
            Self::Progress { lasting, returning } => fit(lasting) && *returning <= count,
            Self::Revive { node, donor } => *node.max(donor) < count,
            Self::Wait(_) | Self::Outage { .. } => true,
        }
    }
}
