//! Asynchronous strategies: contributions reach the server in the order of simulated time.
//!
//! A node's steps within a round depend on nothing else, so all nodes that are in a round take their
//! steps together, ahead of the present. Only arrivals are events, and the earliest is handled as soon
//! as no node can still produce an earlier one.

use super::Run;
use crate::cluster::Timing;
use crate::roster::{NodeStatus, Roster};
use crate::{Asynchronous, Exchange, Fleet, Model, Result};

impl<M: Model> Run<M> {
    /// Lets nodes step until they have taken the run's step number on average.
    pub(super) fn step_asynchronously(&mut self, strategy: &dyn Asynchronous) -> Result<()> {
        let (cluster, nodes) = (&self.network.timing.cluster, self.fleet.nodes());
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
            stepping.sort_by(|&a, &b| {
                self.network.timing.clock.now(a).total_cmp(&self.network.timing.clock.now(b))
            });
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
            self.release(strategy, reply)?;
            let event = |node: usize| {
                let is_done = self.fleet.roster.nodes[node].round_steps >= round_lengths[node];
                let travel =
                    self.network.timing.cluster.outer_link(&[node]).seconds(1.0, upload as f64);
                let timing = &self.network.timing;
                let earliest_push =
                    if is_done { timing.clock.ready(node) } else { timing.after_next_step(node) };
                (earliest_push + travel, is_done, node)
            };
            // At equal times, an arrival that is certain goes first.
            let under_way =
                self.fleet.roster.those(|node| node.down_until.is_none() && !node.is_held_back);
            let earliest = under_way
                .into_iter()
                .map(event)
                .min_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1)));
            let Some((_, true, node)) = earliest else { return Ok(()) };

            let roster = &mut self.fleet.roster;
            roster.staleness += roster.arrivals - roster.nodes[node].round_start;
            roster.arrivals += 1;
            roster.nodes[node].is_held_back = true;
            let (arrival, is_ahead) =
                (roster.arrivals, roster.nodes[node].steps > furthest_allowed(strategy, roster));
            strategy.receive(&mut self.fleet, node, arrival)?;
            if is_ahead {
                self.talk_to_server(strategy, node, 1, upload as u64);
            } else {
                self.talk_to_server(strategy, node, 2, upload as u64 + reply);
                start_round(strategy, &mut self.fleet, node)?;
            }
            let Timing { clock, cluster, .. } = &mut self.network.timing;
            let is_replied = !is_ahead && self.fleet.nodes() > 1;
            let pull = if is_replied {
                cluster.outer_link(&[node]).seconds(1.0, reply as f64)
            } else {
                0.0
            };
            clock.last_arrival = clock.last_arrival.max(clock.now(node) - pull);
        }
    }

    /// Replies to the nodes that were held back and are no longer too far ahead.
    fn release(&mut self, strategy: &dyn Asynchronous, reply: u64) -> Result<()> {
        let furthest = furthest_allowed(strategy, &self.fleet.roster);
        for node in self
            .fleet
            .roster
            .those(|node| node.down_until.is_none() && node.is_held_back && node.steps <= furthest)
        {
            let clock = &mut self.network.timing.clock;
            clock.wait_until(node, clock.last_arrival);
            self.talk_to_server(strategy, node, 1, reply);
            start_round(strategy, &mut self.fleet, node)?;
        }
        Ok(())
    }

    fn talk_to_server(
        &mut self,
        strategy: &dyn Asynchronous,
        node: usize,
        messages: u32,
        bytes: u64,
    ) {
        // A lone node is its own server.
        if self.fleet.nodes() > 1 {
            self.network.timing.message(node, messages, bytes, strategy.queues_at_server());
        }
    }
}

/// The most steps that a node may have delivered and still be replied to.
fn furthest_allowed(strategy: &dyn Asynchronous, roster: &Roster) -> u64 {
    let delivered =
        |node: &NodeStatus| node.steps - if node.is_held_back { 0 } else { node.round_steps };
    let slowest =
        || roster.nodes.iter().filter(|node| node.down_until.is_none()).map(delivered).min();
    strategy.max_lead().and_then(|lead| Some(slowest()?.saturating_add(lead))).unwrap_or(u64::MAX)
}

pub(super) fn start_round(
    strategy: &dyn Asynchronous,
    fleet: &mut Fleet,
    node: usize,
) -> Result<()> {
    let status = &mut fleet.roster.nodes[node];
    (status.round_steps, status.round_start, status.is_held_back) =
        (0, fleet.roster.arrivals, false);
    strategy.reply(fleet, node)
}
