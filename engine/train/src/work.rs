//! The work that counts, and how much of it a run must do. Training and planning share it, and so agree.

use manynode_base::{Error, Result};
use serde::{Deserialize, Serialize};

/// While any one node's work counts, a run needs at most as many times its steps as it has nodes. After so
/// many times that, it gives up.
const PATIENCE: u64 = 10;

/// The steps of single nodes that have not been thrown away. A checkpoint from before they were counted
/// gives one without nodes, which counts nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Work {
    /// Those that have been through an exchange, or have reached a server.
    kept: u64,
    /// Each node's since then, which it loses if it fails or is late.
    pending: Vec<u64>,
    /// How many times each node's step counts, unless all count once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    weights: Vec<u64>,
}

impl Work {
    /// Nodes whose batches differ have those as `weights`.
    pub(crate) fn new(nodes: usize, weights: Option<&[f64]>) -> Self {
        let weights = weights.unwrap_or_default().iter().map(|&weight| weight as u64);
        Self { kept: 0, pending: vec![0; nodes], weights: weights.collect() }
    }

    /// Goes on after `step` with nodes that have these batches. A step of the fleet so far is worth `ratio` of
    /// theirs. What is pending on the nodes that leave is lost.
    pub(crate) fn resize(&mut self, step: u64, batches: Vec<u64>, ratio: f64) {
        // Without a count, all steps so far are taken to have counted.
        if !self.is_counted() {
            self.kept = step;
        }
        let scale = ratio * batches.iter().sum::<u64>() as f64 / self.of_one_step() as f64;
        self.pending.resize(batches.len(), 0);
        for steps in self.pending.iter_mut().chain([&mut self.kept]) {
            *steps = (*steps as f64 * scale).round() as u64;
        }
        self.weights = batches;
    }

    /// A run that began before work was counted ends as it would have then.
    pub(crate) fn is_counted(&self) -> bool {
        !self.pending.is_empty()
    }

    pub(crate) fn add(&mut self, nodes: &[usize], steps: u64) {
        if self.is_counted() {
            for &node in nodes {
                self.pending[node] += steps * self.weights.get(node).unwrap_or(&1);
            }
        }
    }

    pub(crate) fn lose(&mut self, node: usize) {
        self.take(node);
    }

    pub(crate) fn keep(&mut self, node: usize) {
        self.kept += self.take(node);
    }

    pub(crate) fn keep_all(&mut self) {
        (0..self.pending.len()).for_each(|node| self.keep(node));
    }

    pub(crate) fn lose_all(&mut self) {
        self.pending.fill(0);
    }

    fn take(&mut self, node: usize) -> u64 {
        self.pending.get_mut(node).map_or(0, std::mem::take)
    }

    pub(crate) fn kept(&self) -> u64 {
        self.kept
    }

    /// With all that is pending.
    pub(crate) fn total(&self) -> u64 {
        self.kept + self.pending.iter().sum::<u64>()
    }

    /// With what is pending on these nodes, in steps of the whole fleet.
    pub(crate) fn steps_with(&self, nodes: &[usize]) -> f64 {
        let pending: u64 = nodes.iter().filter_map(|&node| self.pending.get(node)).sum();
        (self.kept + pending) as f64 / self.of_one_step() as f64
    }

    /// With all that is pending, in whole steps of the fleet.
    pub(crate) fn whole_steps(&self) -> u64 {
        self.total() / self.of_one_step()
    }

    fn of_one_step(&self) -> u64 {
        self.weights.iter().sum::<u64>().max(self.pending.len() as u64).max(1)
    }
}

/// How long a run is.
#[derive(Clone, Copy, Debug)]
pub struct Quota {
    /// Its steps, if all nodes take each of them and no work is lost.
    pub steps: u64,
    /// For a length in tokens or epochs, the work that must count, in steps of the whole fleet.
    pub(crate) work: Option<f64>,
}

impl Quota {
    /// So many steps, whatever becomes of their work.
    pub fn of_steps(steps: u64) -> Self {
        Self { steps, work: None }
    }

    pub(crate) fn of_work(steps: f64) -> Self {
        Self { steps: steps.ceil() as u64, work: Some(steps) }
    }

    /// The earliest step with which a run of `nodes` can end, if after `step` so many steps have `counted`.
    pub(crate) fn last_step(self, step: u64, counted: f64, nodes: usize) -> Result<u64> {
        let Some(work) = self.work else { return Ok(self.steps) };
        let missing = (work - counted).ceil() as u64;
        if missing > 0 && step > self.steps.saturating_mul(PATIENCE * nodes as u64) {
            let share = 100.0 * counted / work;
            let problem = format!(
                "throws away nearly all work: after {step} steps, only {share:.0} % of the run's length has counted"
            );
            return Err(Error::setting("cluster", problem));
        }
        Ok(step.saturating_add(missing))
    }
}
