//! Plans for federated clients, in which only those of one round are nodes.

use manynode_base::{Error, Result, require};

use super::Plan;
use crate::data::Population;
use crate::{Cohort, Strategy};

/// The clients' examples, from which their steps follow.
#[derive(Clone)]
pub(super) struct Shards {
    sizes: Vec<usize>,
    batch_size: usize,
}

impl Plan {
    /// Sets the examples that each node has, and how many make a batch. Only a strategy with
    /// [local epochs](Cohort::epochs) needs them.
    pub fn shards(self, sizes: Vec<usize>, batch_size: usize) -> Self {
        Self { shards: Some(Shards { sizes, batch_size }), ..self }
    }

    /// The plan whose nodes are the strategy's cohort, unless it has none or this is that plan.
    pub(super) fn for_cohort(&self, strategy: &dyn Strategy) -> Result<Option<Self>> {
        let Some(cohort) = strategy.cohort().filter(|_| self.population.is_none()) else {
            return Ok(None);
        };
        cohort.check(self.nodes, &self.cluster)?;
        let nodes = cohort.seats(self.nodes);
        let Shards { sizes, batch_size } = self.shards_for(cohort, nodes)?;
        let population =
            Population::new(sizes, batch_size.into(), self.seed).of_clients(Some(cohort));
        Ok(Some(Self { nodes, population: Some(population), ..self.clone() }))
    }

    fn shards_for(&self, cohort: Cohort, seats: usize) -> Result<Shards> {
        if !cohort.has_epochs() {
            // All clients take the same steps, so it does not matter which are drawn.
            return Ok(Shards { sizes: vec![1; seats], batch_size: 1 });
        }
        let problem = "can be planned only with the sizes of the shards; see `Plan::shards`";
        let shards =
            self.shards.clone().ok_or_else(|| Error::setting("strategy.local_epochs", problem))?;
        let Shards { sizes, batch_size } = &shards;
        let allowed = format!("the number of shards, {}", sizes.len());
        require(sizes.len() == self.nodes, "nodes", allowed, self.nodes)?;
        require(*batch_size > 0, "data.batch_size", "1 or more", batch_size)?;
        Ok(shards)
    }

    /// Each node's own steps in step number `step` of the run, if that is a round of local epochs.
    pub(super) fn local_steps(&self, step: u64) -> Option<Vec<u64>> {
        let population = self.population.as_ref().filter(|it| it.epochs().is_some())?;
        Some(population.seats(step)?.iter().map(|seat| seat.steps).collect())
    }
}
