//! Asynchronous strategies: contributions reach the server in the order of simulated time.
//!
//! A node's steps within a round depend on nothing else, so all nodes that are in a round take their
//! steps together, ahead of the present. Only arrivals are events, and the earliest is handled as soon
//! as no node can still produce an earlier one.

use super::Run;
use crate::cluster::Collective;
use crate::{Asynchronous, Exchange, Fleet, Model, Result};

impl<M: Model> Run<M> {
    /// Lets nodes step until they have taken the run's step number on average.
    pub(super) fn step_asynchronously(&mut self, strategy: &dyn Asynchronous) -> Result<()> {
        let (cluster, nodes) = (&self.network.cluster, self.fleet.nodes());
        let round_lengths: Vec<_> = (0..nodes)
            .map(|node| strategy.round_steps(cluster.relative_speed(node)).max(1))
            .collect();
        loop {
            self.deliver(strategy, &round_lengths)?;
            let roster = &self.fleet.roster;
            let wanted = (self.fleet.step * nodes as u64).saturating_sub(roster.node_steps);
            if wanted == 0 {
                return Ok(());
            }
            let mut stepping = roster.live();
            stepping.retain(|&node| roster.nodes[node].round_steps < round_lengths[node]);
            stepping
                .sort_by(|&a, &b| self.network.clock.now(a).total_cmp(&self.network.clock.now(b)));
            stepping.truncate(wanted as usize);
            stepping.sort_unstable();
            self.step_nodes(&stepping)?;
        }
    }

    /// Handles arrivals until the earliest thing to happen is a step, of which there is then one.
    fn deliver(&mut self, strategy: &dyn Asynchronous, round_lengths: &[u64]) -> Result<()> {
        let width = self.fleet.params.width();
        let (upload, reply) = (strategy.upload_bytes(width), Exchange::everyone().payload(width));
        loop {
            let event = |node: usize| {
                let is_done = self.fleet.roster.nodes[node].round_steps >= round_lengths[node];
                let travel = self.network.cluster.outer_link(&[node]).seconds(1.0, upload as f64);
                (self.network.clock.ready(node) + travel, is_done, node)
            };
            // At equal times an arrival goes first: a step that starts then cannot end any sooner.
            let earliest = self
                .fleet
                .roster
                .live()
                .into_iter()
                .map(event)
                .min_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1)));
            let Some((_, true, node)) = earliest else { return Ok(()) };

            self.network.charge(
                Collective::Server { reply },
                &[node],
                width,
                &Exchange::everyone().payload_bytes(upload),
            );
            let roster = &mut self.fleet.roster;
            roster.staleness += roster.arrivals - roster.nodes[node].round_start;
            roster.arrivals += 1;
            let arrival = roster.arrivals;
            strategy.receive(&mut self.fleet, node, arrival)?;
            start_round(strategy, &mut self.fleet, node)?;
        }
    }
}

pub(super) fn start_round(
    strategy: &dyn Asynchronous,
    fleet: &mut Fleet,
    node: usize,
) -> Result<()> {
    let status = &mut fleet.roster.nodes[node];
    (status.round_steps, status.round_start) = (0, fleet.roster.arrivals);
    strategy.reply(fleet, node)
}
