//! The rounds of federated clients; see [`Cohort`](crate::Cohort).

use manynode_base::Result;
use manynode_store::{Snapshot, Stored};

use super::Run;
use crate::Model;
use crate::data::Population;

/// Marks the checkpoint of a run that has a cohort.
const HAS_COHORT: &str = "has_cohort";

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
