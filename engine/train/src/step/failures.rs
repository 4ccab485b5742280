//! Nodes that fail, and nodes that return.

use manynode_base::{Error, Key, Result};
use manynode_cluster::{
    Collective, Event, Messages, Nodes, fails_in_time, fails_steadily, fails_until, has_failures,
};
use manynode_comm::{Exchange, StateKind};

use super::{Forecast, Passes, Simulation, arrivals};
use crate::fleet::INNER;
use crate::roster::{NodeStatus, Roster};
use crate::strategy::Server;
use crate::{Cohort, Fleet};

impl Simulation<'_> {
    /// The source of random failures.
    pub(super) fn failure_key(&self) -> Key {
        self.fleet.key.with("failures")
    }

    /// If `node` fails before `step`, the step before which it returns. A drawn client that fails drops out
    /// of its round, and the next round has another in its place.
    pub(super) fn fails_until(&self, node: usize, step: u64, key: Key) -> Option<u64> {
        let until = fails_until(&self.network.timing.cluster, node, step, key)?;
        let drawn = self.fleet.cohort.filter(|cohort| cohort.is_drawn());
        Some(drawn.map_or(until, |cohort| cohort.next_round_start(step)))
    }

    /// Brings back the nodes that are due before the step at hand, and takes down those that fail.
    pub(super) fn fail_and_rejoin(&mut self, passes: &mut impl Passes) -> Result<()> {
        // A node that joins a run is down until then.
        let is_any_down = || self.fleet.roster.nodes.iter().any(|node| node.down_until.is_some());
        if !has_failures(&self.network.timing.cluster) && !is_any_down() {
            return Ok(());
        }
        let step = self.fleet.step;
        let key = self.failure_key();
        let mut failing: Vec<_> =
            (0..self.fleet.nodes()).map(|node| self.fails_until(node, step, key)).collect();
        let donor = self.donor();
        for node in
            self.fleet.roster.those(|node| node.down_until.is_some_and(|until| until <= step))
        {
            if let (None, Some(donor)) = (failing[node], donor) {
                self.catch_up(passes)?;
                self.rejoin(node, donor)?;
            }
        }
        self.wait_if_all_fail(&mut failing, passes)?;
        let present = self
            .strategy
            .is_asynchronous()
            .then(|| arrivals::present(&self.fleet.roster, &self.network.timing));
        let Roster { nodes, work, .. } = &mut self.fleet.roster;
        for (node, (status, until)) in nodes.iter_mut().zip(failing).enumerate() {
            if until.is_some() && status.down_until.is_none_or(|current| current <= step) {
                status.down_until = until;
                work.lose(node);
                // What it has computed ahead is lost with it.
                if let Some(present) = present {
                    self.network.timing.clock.cut_off(node, present);
                }
            }
        }
        match self.fleet.roster.live() {
            live if live.is_empty() => Err(Error::no_node_left(step)),
            live => self.network.timing.charge(Event::Live(Nodes::of(&live))),
        }
    }

    /// If no spot machine would be left, waits for the first that returns. It goes on from the state of the
    /// last ones, as from a checkpoint. No steps pass meanwhile, so the others return after fewer.
    fn wait_if_all_fail(
        &mut self,
        failing: &mut [Option<u64>],
        passes: &mut impl Passes,
    ) -> Result<()> {
        let cluster = &self.network.timing.cluster;
        let has_spot_machines = fails_in_time(cluster)
            && fails_steadily(cluster)
            && !self.fleet.cohort.is_some_and(Cohort::is_drawn);
        let step = self.fleet.step;
        let returns =
            self.fleet.roster.nodes.iter().zip(&*failing).map(|(status, &failing)| {
                status.down_until.filter(|&until| until > step).or(failing)
            });
        let returns: Option<Vec<u64>> = returns.collect();
        let Some(returns) = returns.filter(|_| has_spot_machines) else { return Ok(()) };
        let first = (0..returns.len()).min_by_key(|&node| returns[node]);
        let Some((first, donor)) = first.zip(self.donor()) else { return Ok(()) };

        let steps = returns[first] - step;
        self.catch_up(passes)?;
        self.network.timing.charge(Event::Outage { steps })?;
        self.fleet.roster.work.lose(first);
        self.rejoin(first, donor)?;
        for (node, status) in self.fleet.roster.nodes.iter_mut().enumerate() {
            let until = (node != first).then(|| (returns[node] - steps).max(step + 1));
            failing[node] = until;
            status.down_until = status.down_until.and(until);
        }
        self.timetable.failures = Forecast::default();
        Ok(())
    }

    /// The live node from which others get their state.
    pub(crate) fn donor(&self) -> Option<usize> {
        let mut live = self.fleet.roster.live().into_iter();
        if !self.strategy.is_asynchronous() && !self.fleet.closes_rounds {
            return live.next();
        }
        // The others may have computed past the present.
        let clock = &self.network.timing.clock;
        live.min_by(|&a, &b| clock.now(a).total_cmp(&clock.now(b)))
    }

    /// Gives `node` the state of `donor`, and charges for all of it. Residuals start again from zero.
    fn rejoin(&mut self, node: usize, donor: usize) -> Result<()> {
        let fleet = &mut *self.fleet;
        let own_row = fleet.rows_of(&[node]);
        let mut values = fleet.model_values();
        self.network.copy(&mut fleet.params, donor, node)?;
        self.network.copy(&mut fleet.buffers, donor, node)?;
        for (name, kind) in fleet.state_kinds()? {
            let rows = fleet.state.get_mut(&name)?;
            match kind {
                // Shards have been cut anew for a node that joins.
                _ if fleet.inner.sharded_columns(&name).is_some() => values += rows.width(),
                StateKind::PerNode => {
                    values += rows.width();
                    self.network.copy(rows, donor, node)?;
                }
                StateKind::Shared => values += rows.rows() * rows.width(),
                StateKind::Residual => rows.copy_into(&own_row, &rows.zeros_like(1)?)?,
            }
        }
        let statuses = &mut fleet.roster.nodes;
        statuses[node] = NodeStatus { is_resting: statuses[node].is_resting, ..statuses[donor] };
        self.network.timing.charge(Event::Revive { node, donor })?;
        // A new client's pull from the server is charged with its round.
        if fleet.cohort.is_some_and(Cohort::is_drawn) {
            return Ok(());
        }
        self.charge_state(node, donor, values)?;
        let Some(server) = Server::of(self.strategy) else { return Ok(()) };
        self.fleet.roster.start_round(node);
        match server {
            Server::Asynchronous(server) => server.reply(self.fleet, node),
            Server::Syncer(syncer) => {
                let weights = syncer.weights(self.fleet)?;
                Ok(self.fleet.params.copy_into(&[node], &weights)?)
            }
        }
    }

    /// Charges for the `values` that a returning node copies.
    fn charge_state(&mut self, node: usize, donor: usize, values: usize) -> Result<()> {
        let everyone = Exchange::everyone();
        if self.strategy.syncer().is_none() {
            return self.network.charge_collective(
                Collective::PointToPoint,
                &[donor, node],
                values,
                &everyone,
            );
        }
        // A learner needs none of the syncer's own state, and the donor steps on meanwhile.
        let Fleet { params, buffers, state, .. } = &*self.fleet;
        let moments = state.iter().filter(|(name, _)| name.starts_with(INNER));
        let values =
            params.width() + buffers.width() + moments.map(|(_, it)| it.width()).sum::<usize>();
        let timing = &mut self.network.timing;
        timing.message(node, Messages::pull(timing.payloads.of_copy(everyone.payload(values))));
        Ok(())
    }
}
