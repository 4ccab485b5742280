//! Turns failures that are given in time into steps.

use manynode_base::Result;
use manynode_cluster::{Cluster, needs_mean_step, with_mean_step, without_failures};

use super::Plan;
use crate::data::Population;
use crate::strategy::Server;
use crate::{Quota, Strategy};

/// The mean step is taken over at least so many rounds and steps, however long the run is, so that a run
/// that is made longer keeps its failures.
const ROUNDS: u64 = 8;
const STEPS: u64 = 64;
/// The most steps that are searched for the end of a round.
const HORIZON: u64 = 1 << 20;

impl Plan {
    /// For a run that has dealt out its data, and whose nodes are those that hold weights.
    pub(crate) fn population(self, population: &Population) -> Self {
        Self { population: Some(population.clone()), ..self }
    }

    /// Its cluster, whose failures are scheduled by step. Machines fail during exchanges too, so a slower
    /// strategy has more failures in a step.
    pub(crate) fn scheduled_cluster(&self, strategy: &dyn Strategy) -> Result<Cluster> {
        let cluster = self.cluster.clone();
        if !needs_mean_step(&cluster) {
            return Ok(cluster);
        }
        let round = match Server::of(strategy) {
            Some(server) => server.round_steps(1.0).min(HORIZON),
            None => strategy.all_exchanged_by(1..HORIZON).unwrap_or(1),
        };
        let steps = round * ROUNDS.max(STEPS.div_ceil(round));
        let steady = Self { cluster: without_failures(cluster.clone()), ..self.clone() };
        let seconds = steady.quota(Quota::of_steps(steps)).rehearse(strategy)?.totals.seconds;
        Ok(with_mean_step(cluster, seconds / steps as f64))
    }
}
