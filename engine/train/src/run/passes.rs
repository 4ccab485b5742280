//! What the step asks of a run's model and data.

use manynode_base::Result;
use manynode_comm::Network;

use super::gradients::Workers;
use super::rounds::LocalSteps;
use crate::step::Passes;
use crate::{Fleet, Model, Order, Strategy};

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
        self.count_terms_of_other_ranks(fleet);
        if fleet.order != Order::Steps {
            return self.compute_gradients(fleet, nodes);
        }
        let has_work = |node| nodes.binary_search(&node).is_ok();
        self.in_groups(fleet, has_work, |group| self.compute_gradients(group, nodes))
    }

    fn count_terms(&self, fleet: &mut Fleet, nodes: &[usize]) {
        self.count_terms_of(fleet, nodes.iter().copied());
    }

    fn work_off_backlog(
        &mut self,
        fleet: &mut Fleet,
        network: &Network,
        strategy: &dyn Strategy,
    ) -> Result<()> {
        let turns = std::mem::take(&mut fleet.backlog);
        self.count_terms_of_other_ranks(fleet);
        match strategy.communication() {
            Some(communication) => LocalSteps { workers: self, communication }.take(fleet, &turns),
            None => self.step_one_replica(fleet, network, &turns),
        }
    }
}

impl<M: Model> Workers<M> {
    /// Every rank has all the data, which spares an exchange in each step.
    fn count_terms_of_other_ranks(&self, fleet: &mut Fleet) {
        if !fleet.world.is_alone() {
            let local = fleet.local_nodes();
            let others = fleet.stepping_nodes().into_iter().filter(|node| !local.contains(node));
            self.count_terms_of(fleet, others);
        }
    }
}
