//! The simulated machines and network, and the time that they take.

mod clock;
mod cost;

pub(crate) use clock::Clock;
pub(crate) use cost::Collective;

use crate::{Result, require};

/// The machines and the network that a run pretends to have. It decides simulated time alone.
#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    bandwidth: PerNode,
    latency: PerNode,
    step_time: PerNode,
    all_reduce: AllReduce,
}

/// One value for all nodes, or one for each.
#[derive(Clone, Debug, PartialEq)]
pub struct PerNode(Vec<f64>);

/// The algorithm by which an all-reduce is charged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AllReduce {
    /// `2(n−1)α + 2(n−1)/n · S/B`
    #[default]
    Ring,
    /// `2⌈log₂ n⌉α + 2S/B`
    Tree,
}

impl From<f64> for PerNode {
    fn from(value: f64) -> Self {
        Self(vec![value])
    }
}

impl From<Vec<f64>> for PerNode {
    fn from(values: Vec<f64>) -> Self {
        Self(values)
    }
}

impl PerNode {
    fn of(&self, node: usize) -> f64 {
        self.0[node % self.0.len()]
    }

    fn check(
        &self,
        key: &str,
        nodes: usize,
        allowed: &str,
        fits: impl Fn(f64) -> bool,
    ) -> Result<()> {
        let (count, lengths) =
            (self.0.len(), format!("one value, or one for each of {nodes} nodes"));
        require(count == 1 || count == nodes, key, lengths, format!("{count} values"))?;
        self.0.iter().try_for_each(|&value| require(fits(value), key, allowed, value))
    }
}

impl Default for Cluster {
    /// 100 Mbit/s, a latency of 20 ms, and 100 ms for a step.
    fn default() -> Self {
        let [bandwidth, latency, step_time] = [12.5e6, 0.02, 0.1].map(PerNode::from);
        Self { bandwidth, latency, step_time, all_reduce: AllReduce::Ring }
    }
}

impl Cluster {
    /// Sets the bytes per second that a node can send. Infinity makes bytes free.
    #[must_use]
    pub fn bandwidth(self, bytes_per_second: impl Into<PerNode>) -> Self {
        Self { bandwidth: bytes_per_second.into(), ..self }
    }

    /// Sets the seconds that a message takes, whatever its size.
    #[must_use]
    pub fn latency(self, seconds: impl Into<PerNode>) -> Self {
        Self { latency: seconds.into(), ..self }
    }

    /// Sets the seconds that a node computes in one step.
    #[must_use]
    pub fn step_time(self, seconds: impl Into<PerNode>) -> Self {
        Self { step_time: seconds.into(), ..self }
    }

    /// Sets the algorithm of the all-reduce.
    #[must_use]
    pub fn all_reduce(self, all_reduce: AllReduce) -> Self {
        Self { all_reduce, ..self }
    }

    pub(crate) fn check(&self, nodes: usize) -> Result<()> {
        let is_duration = |seconds: f64| seconds.is_finite() && seconds >= 0.0;
        self.bandwidth.check("cluster.bandwidth", nodes, "above 0", |rate| rate > 0.0)?;
        self.latency.check("cluster.latency", nodes, "finite and 0 or more", is_duration)?;
        self.step_time.check("cluster.step_time", nodes, "finite and 0 or more", is_duration)
    }
}
