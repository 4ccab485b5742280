//! The rounds of federated clients; see [`Cohort`](crate::Cohort).

use manynode_base::Result;
use manynode_store::{Snapshot, Stored};

use super::Run;
use super::gradients::Workers;
use crate::data::Population;
use crate::step::Passes;
use crate::{Fleet, Model};

/// Marks the checkpoint of a run that has a cohort.
const HAS_COHORT: &str = "has_cohort";

impl<M: Model> Passes for Workers<M> {
    fn seat_clients(&mut self, fleet: &mut Fleet) {
        self.sampler.seats = self.sampler.population.seats(fleet.step);
        fleet.shard_sizes = self.sampler.shard_sizes();
    }

    fn local_steps(&self, _: u64) -> Option<Vec<u64>> {
        self.sampler.population.epochs()?;
        Some(self.sampler.seats.as_ref()?.iter().map(|seat| seat.steps).collect())
    }

    fn fill_gradients(&mut self, fleet: &mut Fleet, nodes: &[usize]) -> Result<()> {
        self.compute_gradients(fleet, nodes)
    }
}

impl<M: Model> Run<M> {
    pub(super) fn population(&self) -> &Population {
        &self.workers.sampler.population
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
