//! The cluster's builder methods that do more than set one field, and what follows from its settings.

use crate::accelerators::Accelerators;
use crate::links::{Link, OwnLinks};
use crate::pipeline::Pipeline;
use crate::{BackwardOverlap, Cluster, PerNode};

impl Cluster {
    /// Sets the seconds that a node computes in one step.
    #[must_use]
    pub fn step_time(mut self, seconds: impl Into<PerNode>) -> Self {
        self.accelerators = self.accelerators.map(Accelerators::without_estimate);
        self.pipeline = self.pipeline.map(Pipeline::unplayed);
        Self { step_time: seconds.into(), ..self }
    }

    /// Puts node `i` in site `sites[i]`. Nodes of one site are joined by a link of this bandwidth and
    /// latency. Each node's own then holds between sites, unless those have [links](Self::site_links).
    #[must_use]
    pub fn sites(self, sites: Vec<usize>, bytes_per_second: f64, latency: f64) -> Self {
        Self { sites: Some((sites, Link { latency, bandwidth: bytes_per_second })), ..self }
    }

    /// Sets the bytes per second that a node can receive; by default, as many as it can send.
    #[must_use]
    pub fn download_bandwidth(self, bytes_per_second: impl Into<PerNode>) -> Self {
        Self { download_bandwidth: Some(bytes_per_second.into()), ..self }
    }

    /// Joins the `count` [sites](Self::sites) by links of their own. `link` gives the bytes per second
    /// and the latency from one site to another. A node's own link limits all that it sends or receives,
    /// inside its site too.
    #[must_use]
    pub fn site_links(self, count: usize, link: impl Fn(usize, usize) -> [f64; 2]) -> Self {
        let link = |from, to| {
            if from == to {
                return Link::PERFECT;
            }
            let [bandwidth, latency] = link(from, to);
            Link { latency, bandwidth }
        };
        let links: Vec<_> =
            (0..count).map(|from| (0..count).map(|to| link(from, to)).collect()).collect();
        Self { own_links: OwnLinks::beside(&links), site_links: Some(links), ..self }
    }

    /// Lets an exchange of gradients run during this last `share` of a step, as DDP's does during the
    /// backward pass. Its last `bucket_bytes` must wait for the end of the step.
    #[must_use]
    pub fn backward_overlap(self, share: f64, bucket_bytes: f64) -> Self {
        Self { backward_overlap: Some(BackwardOverlap { share, bucket_bytes }), ..self }
    }

    /// Closes a round this many seconds after its first node is ready. Later nodes give up their
    /// work, are left out of the mean, and are sent the result.
    #[must_use]
    pub fn deadline(self, seconds: f64) -> Self {
        Self { deadline: Some(seconds.clamp(f64::MIN, f64::MAX)), ..self }
    }

    /// Closes a round, as a [`deadline`](Self::deadline) does, once it has lasted `factor` times as long
    /// as half of the nodes usually need: the median of that time over the last five rounds. A round
    /// always waits for one node, and the first round for all.
    #[must_use]
    pub fn adaptive_deadline(self, factor: f64) -> Self {
        Self { deadline_factor: Some(factor), ..self }
    }

    /// Whether its nodes are grouped into sites.
    pub fn has_sites(&self) -> bool {
        self.sites.is_some()
    }

    /// Whether a deadline or a quorum may leave late nodes out.
    pub fn closes_rounds(&self) -> bool {
        self.deadline.is_some() || self.deadline_factor.is_some() || self.quorum.is_some()
    }

    /// When a fixed deadline or a quorum closes a round whose members are ready at these times; infinity
    /// if neither does.
    pub(crate) fn closing_time(&self, ready: impl Iterator<Item = f64>) -> f64 {
        if !self.closes_rounds() {
            return f64::INFINITY;
        }
        let mut ready = Vec::from_iter(ready);
        ready.sort_by(f64::total_cmp);
        let by_quorum = self.quorum.and_then(|quorum| ready.get(quorum - 1).copied());
        let by_deadline = self.deadline.and_then(|seconds| Some(ready.first()? + seconds));
        by_quorum.into_iter().chain(by_deadline).fold(f64::INFINITY, f64::min)
    }
}

/// Gives every link between sites this bandwidth, both ways, to see what a change of it would do.
#[must_use]
pub fn with_uniform_bandwidth(mut cluster: Cluster, bytes_per_second: f64) -> Cluster {
    let links = cluster.site_links.iter_mut().flatten().flatten();
    links.for_each(|link| link.bandwidth = f64::INFINITY);
    // Nodes that had no link of their own keep the speed inside their sites.
    cluster.own_links.bandwidth &= cluster.bandwidth.0.iter().any(|rate| rate.is_finite());
    let site_uplink = cluster.site_uplink.and(Some(bytes_per_second));
    Cluster { download_bandwidth: None, site_uplink, ..cluster }.bandwidth(bytes_per_second)
}

/// The least bytes per second and the longest latency between any two of its nodes.
pub fn slowest_link(cluster: &Cluster, nodes: usize) -> [f64; 2] {
    let link = cluster.link(&Vec::from_iter(0..nodes));
    [link.bandwidth, link.latency]
}

/// The seconds that the slowest node is planned to compute on the largest batch, were it one machine.
pub fn longest_step(cluster: &Cluster) -> f64 {
    cluster.step_time.0.iter().copied().fold(0.0, f64::max)
}

/// Each node's planned speed as a share of the fastest one's.
pub fn relative_speeds(cluster: &Cluster, nodes: usize) -> impl Iterator<Item = f64> {
    let step_times = (0..nodes).map(|node| cluster.whole_step(node));
    let fastest = step_times.clone().fold(f64::INFINITY, f64::min);
    step_times.map(move |own| if own > 0.0 { fastest / own } else { 1.0 })
}
