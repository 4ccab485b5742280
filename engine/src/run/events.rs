//! Asynchronous strategies: contributions reach the server in the order of simulated time.

use super::Run;
use crate::arrivals::{Arrivals, Message, present};
use crate::{Asynchronous, Model, Result};

impl<M: Model> Run<M> {
    /// Lets nodes step until they have taken the run's step number on average.
    pub(super) fn step_asynchronously(&mut self, strategy: &dyn Asynchronous) -> Result<()> {
        let cluster = &self.network.timing.cluster;
        let arrivals =
            Arrivals::new(strategy, cluster, self.fleet.nodes(), self.fleet.params.width());
        loop {
            let fleet = &mut self.fleet;
            let timing = &mut self.network.timing;
            for message in arrivals.deliver(&mut fleet.roster, timing) {
                match message {
                    Message::Push { node, arrival } => strategy.receive(fleet, node, arrival)?,
                    Message::Reply { node } => strategy.reply(fleet, node)?,
                }
            }
            let Some(nodes) = arrivals.next_to_step(fleet.step, &fleet.roster, timing) else {
                timing.clock.reach(present(&fleet.roster, timing));
                return Ok(());
            };
            self.step_nodes(&nodes)?;
        }
    }
}
