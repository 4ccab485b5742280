//! Nodes that fail, and nodes that return.

use manynode_kernels::{Reduction, all_reduce};

use super::Run;
use crate::cluster::Collective;
use crate::{Error, Exchange, Model, Result, Rows, State};

impl<M: Model> Run<M> {
    /// Brings back the nodes that are due before the step at hand, and takes down those that fail.
    pub(super) fn fail_and_rejoin(&mut self) -> Result<()> {
        if !self.network.cluster.has_failures() {
            return Ok(());
        }
        let (step, key) = (self.fleet.step, self.fleet.key.with("failures"));
        let failing: Vec<_> = (0..self.fleet.nodes())
            .map(|node| self.network.cluster.fails_until(node, step, key))
            .collect();
        let mut donors = self.fleet.roster.live();
        if self.strategy.asynchronous().is_some() {
            // The others have computed ahead of the present.
            donors
                .sort_by(|&a, &b| self.network.clock.now(a).total_cmp(&self.network.clock.now(b)));
        }
        for node in
            self.fleet.roster.those(|node| node.down_until.is_some_and(|until| until <= step))
        {
            if let (None, Some(&donor)) = (failing[node], donors.first()) {
                self.rejoin(node, donor)?;
            }
        }
        for (node, until) in self.fleet.roster.nodes.iter_mut().zip(failing) {
            if until.is_some() && node.down_until.is_none_or(|current| current <= step) {
                node.down_until = until;
            }
        }
        self.tell_network_who_is_live();
        if self.network.is_live.contains(&true) { Ok(()) } else { Err(Error::NoNodeLeft { step }) }
    }

    pub(super) fn tell_network_who_is_live(&mut self) {
        self.network.is_live =
            self.fleet.roster.nodes.iter().map(|node| node.down_until.is_none()).collect();
    }

    /// Gives `node` the state of `donor`, and charges for all of it. Residuals start again from zero.
    fn rejoin(&mut self, node: usize, donor: usize) -> Result<()> {
        let (fleet, mut values) = (&mut self.fleet, 0);
        let nodes = fleet.nodes();
        let mut fetch = |rows: &mut Rows| {
            values += rows.width() * if rows.rows() == nodes { 1 } else { rows.rows() };
            if rows.rows() == nodes {
                all_reduce(rows, &Reduction::copy(donor, &[node]))
            } else {
                Ok(())
            }
        };
        fetch(&mut fleet.params)?;
        fetch(&mut fleet.buffers)?;
        for (name, rows) in &mut fleet.state.buffers {
            match name.ends_with(State::RESIDUAL) && rows.rows() == nodes {
                true => rows.copy_into(&[node], &rows.zeros_like(1)?)?,
                false => fetch(rows)?,
            }
        }
        let statuses = &mut fleet.roster.nodes;
        statuses[node] =
            crate::roster::NodeStatus { is_resting: statuses[node].is_resting, ..statuses[donor] };
        self.network.clock.revive(node, self.network.clock.now(donor));
        self.network.charge(
            Collective::PointToPoint,
            &[donor, node],
            values,
            &Exchange::everyone(),
        );
        match self.strategy.asynchronous() {
            Some(strategy) => super::events::start_round(strategy, fleet, node),
            None => Ok(()),
        }
    }
}
