//! Nodes whose batches differ. A cluster's step time stays that of the largest, and is scaled where it is used.

use serde::{Deserialize, Serialize};

use crate::accelerators::needs_step_flops;
use crate::{Cluster, PerNode};

/// Each node's batch, as a share of the largest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BatchShares {
    /// One for each node.
    pub shares: Vec<f64>,
    /// Whether they follow from the nodes' speeds, and were not listed.
    pub are_by_speed: bool,
}

/// The same cluster, on which a smaller batch takes less time. Step times that are listed beside listed
/// batches are those of each node's own batch already.
#[must_use]
pub fn with_batch_shares(mut cluster: Cluster, batches: Option<&BatchShares>) -> Cluster {
    let are_times_listed = cluster.step_time.0.len() > 1 && !needs_step_flops(&cluster);
    if let Some(batches) = batches.filter(|it| it.are_by_speed || !are_times_listed) {
        cluster.batch_shares = Some(batches.shares.clone().into());
    }
    cluster
}

/// What each node computes while the fastest computes 1, or one value for all. `None` unless the cluster
/// can have so many nodes.
pub fn computing_speeds(cluster: &Cluster, nodes: usize) -> Option<Vec<f64>> {
    cluster.check(nodes).ok()?;
    let PerNode(seconds) = cluster.with_computing_time(Some(1.0)).ok()?.step_time;
    let fastest = seconds.iter().copied().fold(f64::INFINITY, f64::min);
    Some(seconds.into_iter().map(|own| if own > 0.0 { fastest / own } else { 1.0 }).collect())
}

/// The seconds that the slowest node is planned to compute on its own batch, were it one machine.
pub fn longest_computing(cluster: &Cluster) -> f64 {
    let of_node = |node| cluster.step_time.of(node) * cluster.batch_share(node);
    cluster.telling_nodes().map(of_node).fold(0.0, f64::max)
}

impl Cluster {
    pub(crate) fn batch_share(&self, node: usize) -> f64 {
        self.batch_shares.as_ref().map_or(1.0, |shares| shares.of(node))
    }

    /// The first nodes, whose steps stand for those of all.
    pub(crate) fn telling_nodes(&self) -> std::ops::Range<usize> {
        let shares = self.batch_shares.as_ref().filter(|_| !self.step_time.0.is_empty());
        0..shares.unwrap_or(&self.step_time).0.len()
    }
}
