//! The rounds of federated clients; see [`Cohort`](crate::Cohort).

use manynode_base::Result;
use manynode_store::{Snapshot, Stored};

use super::Run;
use crate::Model;
use crate::data::Population;
use crate::fleet::INNER;

/// Marks the checkpoint of a run that has a cohort.
const HAS_COHORT: &str = "has_cohort";

impl<M: Model> Run<M> {
    pub(super) fn population(&self) -> &Population {
        &self.workers.sampler.population
    }

    /// If the step at hand starts a round, hands the nodes to that round's clients.
    pub(super) fn start_round_if_due(&mut self) -> Result<()> {
        let step = self.fleet.step;
        let cohort = self.population().cohort;
        if cohort.is_none_or(|cohort| !(step - 1).is_multiple_of(cohort.period())) {
            return Ok(());
        }
        self.seat_clients();
        let fleet = &mut self.fleet;
        fleet.state.buffers.retain(|name, _| name.split('.').next() != Some(INNER));
        // An optimizer counts a node's steps less all that were ever skipped.
        let may_skip = fleet.guard.policy().may_skip();
        let skipped = if may_skip { fleet.guard.status()?.skipped } else { 0 };
        for status in &mut fleet.roster.nodes {
            status.steps = skipped;
            status.round_steps = 0;
        }
        Ok(())
    }

    /// Points the nodes at the shards of the clients that work in the step at hand.
    pub(super) fn seat_clients(&mut self) {
        let sampler = &mut self.workers.sampler;
        sampler.seats = sampler.population.seats(self.fleet.step);
        self.fleet.shard_sizes = sampler.shard_sizes();
    }

    /// Takes one step on each working node, or under local epochs all the steps of its round.
    pub(super) fn step_working_nodes(&mut self) -> Result<()> {
        let working = self.fleet.roster.working();
        self.fleet.roster.work.add(&working, 1);
        let has_epochs = self.population().epochs().is_some();
        let Some(seats) = self.workers.sampler.seats.clone().filter(|_| has_epochs) else {
            return self.step_nodes(&working);
        };
        // Each node has its own clock, so those with fewer steps can join later. The last step, whose
        // losses are logged, then has all of them.
        let most = working.iter().map(|&node| seats[node].steps).max().unwrap_or(0);
        for left in (1..=most).rev() {
            let mut nodes = working.clone();
            nodes.retain(|&node| seats[node].steps >= left);
            self.fleet.has_local_steps_left = left > 1;
            self.step_nodes(&nodes)?;
        }
        Ok(())
    }

    pub(super) fn save_cohort(&self, snapshot: &mut Snapshot) {
        if self.population().cohort.is_some() {
            snapshot.value(HAS_COHORT, &true);
        }
    }

    /// Refuses a checkpoint that was saved without a cohort, perhaps by a version that knew no such setting.
    pub(super) fn require_saved_cohort(&self, stored: &Stored) -> Result<()> {
        if self.population().cohort.is_none() || stored.value::<bool>(HAS_COHORT).is_ok() {
            return Ok(());
        }
        Err(stored.misfit(
            "belongs to another run: it had no `strategy.clients_per_round` or `strategy.local_epochs`",
        ))
    }
}
