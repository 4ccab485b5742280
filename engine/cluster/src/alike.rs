//! Clusters in which no setting names a node.

use manynode_base::{Error, Result};

use super::Cluster;

impl Cluster {
    /// Refuses the settings that tell one node from another, for `what`, under which a node stands for
    /// another client in each round.
    pub fn require_alike(&self, what: &str) -> Result<()> {
        let downloads = self.download_bandwidth.as_ref().map_or(0, |rates| rates.0.len());
        let telling = [
            ("cluster.bandwidth", self.bandwidth.0.len() > 1),
            ("cluster.download_bandwidth", downloads > 1),
            ("cluster.latency", self.latency.0.len() > 1),
            ("cluster.step_time", self.step_time.0.len() > 1),
            ("cluster.sites", self.has_sites()),
            ("cluster.failures", self.faults.is_scripted()),
            ("cluster.faulty_nodes", !self.faulty_nodes().is_empty()),
        ];
        let Some((key, _)) = telling.into_iter().find(|&(_, is_set)| is_set) else { return Ok(()) };
        let problem = format!(
            "cannot tell nodes apart under {what}; clients can differ by `cluster.jitter`, `cluster.straggler_rate` and `cluster.failure_rate`"
        );
        Err(Error::setting(key, problem))
    }
}
