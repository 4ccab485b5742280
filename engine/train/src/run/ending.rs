//! A run ends when its work has reached the model.

use manynode_base::Result;
use manynode_cluster::Event;

use super::{Membership, Run};
use crate::Model;

impl Membership<'_> {
    /// Lets nodes that wait for each other end the exchanges that are under way.
    pub(crate) fn finish_exchanges(&mut self) -> Result<()> {
        self.strategy.finish(self.fleet, self.network)?;
        for name in self.network.timing.clock.names_in_flight() {
            self.network.timing.charge(Event::Wait(name))?;
        }
        self.advance_present()?;
        self.network.timing.ledger.end_run();
        Ok(())
    }
}

impl<M: Model> Run<M> {
    /// After the last step, brings the work that is under way to the model. The checkpoint is of the state
    /// before, so that a run which is made longer goes on as if it had not ended.
    pub(super) fn end_if_due(&mut self) -> Result<()> {
        let is_due = self.fleet.step >= self.steps && self.fleet.roster.work.is_counted();
        if !is_due || self.has_ended {
            return Ok(());
        }
        if self.checkpoints.is_some() && self.saved_step != self.fleet.step {
            self.before_ending = Some(self.snapshot()?);
        }
        self.has_ended = true;
        match self.strategy.clone().asynchronous() {
            Some(strategy) => self.end_asynchronously(strategy),
            None => self.membership().finish_exchanges(),
        }
    }
}
