//! Asynchronous strategies: contributions reach the server in the order of simulated time.

use manynode_base::Result;

use super::Run;
use crate::arrivals::Arrivals;
use crate::{Asynchronous, Model};

impl<M: Model> Run<M> {
    /// Lets nodes step until they have taken the run's step number on average.
    pub(super) fn step_asynchronously(&mut self, strategy: &dyn Asynchronous) -> Result<()> {
        self.serve(strategy, &self.arrivals(strategy))
    }

    /// Lets them go on until the server has that many steps.
    pub(super) fn end_asynchronously(&mut self, strategy: &dyn Asynchronous) -> Result<()> {
        let mut arrivals = self.arrivals(strategy);
        arrivals.begin_ending(&self.fleet.roster);
        self.serve(strategy, &arrivals)
    }

    /// Under a syncer, the steps that have passed between two merges of a fragment.
    pub(super) fn real_round(&self) -> Option<f64> {
        self.arrivals(self.strategy.asynchronous()?).real_round(&self.fleet.roster)
    }

    fn arrivals(&self, strategy: &dyn Asynchronous) -> Arrivals {
        let cluster = &self.network.timing.cluster;
        Arrivals::new(strategy, cluster, self.fleet.nodes(), &self.fleet.layout)
    }

    fn serve(&mut self, strategy: &dyn Asynchronous, arrivals: &Arrivals) -> Result<()> {
        while let Some(nodes) =
            arrivals.serve(strategy, &mut self.fleet, &mut self.network.timing)?
        {
            self.step_nodes(&nodes)?;
        }
        Ok(())
    }
}
