//! Who takes part in a reduction, and what it is charged.

use std::sync::Arc;

use manynode_base::Result;
use manynode_cluster::{Collective, Event, Nodes, best_sender};
use manynode_kernels::{Group, Reduction};

use super::exchange::Route;
use crate::{Exchange, Network};

/// The groups of a reduction, without the nodes that are down or late.
pub(super) struct Round {
    groups: Vec<Vec<usize>>,
    /// Those that only get the result of the one group: late ones, or those that a server did not ask.
    others: Vec<usize>,
    /// When a deadline or quorum closed it.
    closed_at: f64,
    /// When half of its members were ready, if the deadline follows that.
    half_ready: Option<f64>,
    node_weights: Option<Arc<[f64]>>,
}

impl Round {
    pub(super) fn groups(&self) -> usize {
        self.groups.len()
    }

    pub(super) fn reduction(&self, exchange: &Exchange) -> Reduction {
        match exchange.reduction(&self.groups, self.node_weights.as_deref()) {
            reduction if self.others.is_empty() => reduction,
            reduction => reduction.to(&[self.groups[0].as_slice(), &self.others].concat()),
        }
    }
}

impl Network {
    /// The exchange's groups without the nodes that are down, and without groups that leaves empty.
    pub(super) fn groups(&self, exchange: &Exchange) -> Result<Vec<Vec<usize>>> {
        let Some(mut groups) = exchange.groups.clone() else { return Ok(vec![self.timing.live()]) };
        Reduction::sum(&groups).check("collective", self.timing.is_live.len())?;
        groups.iter_mut().for_each(|group| group.retain(|&node| self.timing.is_live[node]));
        groups.retain(|group| !group.is_empty());
        Ok(groups)
    }

    /// The sum that an all-reduce among all nodes would form, if it takes their rows whole and as they are.
    pub fn exact_mean(&self, exchange: &Exchange) -> Option<Group> {
        let is_exact = exchange.groups.is_none()
            && exchange.mask.is_none()
            && exchange.packing().is_none()
            && exchange.aggregation.is_mean();
        let round = self.round(exchange).ok().filter(|_| is_exact)?;
        round.reduction(exchange).groups().first().cloned()
    }

    /// Decides who is in time.
    pub(super) fn round(&self, exchange: &Exchange) -> Result<Round> {
        let node_weights = self.node_weights.clone();
        let members = match <[_; 1]>::try_from(self.groups(exchange)?) {
            Ok([members]) => members,
            Err(groups) => {
                return Ok(Round {
                    groups,
                    others: Vec::new(),
                    closed_at: f64::INFINITY,
                    half_ready: None,
                    node_weights,
                });
            }
        };
        let is_through_server = exchange.route == Route::Server;
        let may_close = (exchange.groups.is_none() || is_through_server)
            && exchange.mask.is_none()
            && exchange.background.is_none();
        let ready = members.iter().map(|&node| self.timing.clock.ready(node));
        let closed_at = if may_close { self.timing.closing_time(ready) } else { f64::INFINITY };
        let half_ready =
            self.timing.half_ready(members.iter().copied(), closed_at).filter(|_| may_close);
        let (members, mut others): (Vec<_>, _) =
            members.into_iter().partition(|&node| self.timing.clock.ready(node) <= closed_at);
        if is_through_server {
            let mut is_other = self.timing.is_live.clone();
            members.iter().for_each(|&node| is_other[node] = false);
            others = (0..is_other.len()).filter(|&node| is_other[node]).collect();
        }
        Ok(Round { groups: vec![members], others, closed_at, half_ready, node_weights })
    }

    pub(super) fn charge_round(
        &mut self,
        round: &Round,
        values: usize,
        exchange: &Exchange,
    ) -> Result<()> {
        self.charge_exchanges(round, values, exchange)?;
        if !exchange.is_of_statistics {
            self.timing.left_out.extend(&round.others);
        }
        if let Some(half_ready) = round.half_ready {
            let end = round.groups[0]
                .iter()
                .map(|&node| self.timing.clock.ready(node))
                .fold(0.0, f64::max);
            self.timing.note_round(half_ready, end);
        }
        Ok(())
    }

    fn charge_exchanges(
        &mut self,
        Round { groups, others, closed_at, .. }: &Round,
        values: usize,
        exchange: &Exchange,
    ) -> Result<()> {
        if others.iter().any(|&node| self.timing.clock.ready(node) > *closed_at) {
            others.iter().for_each(|&node| self.timing.clock.cut_off(node, *closed_at));
            groups[0].iter().for_each(|&node| self.timing.clock.wait_until(node, *closed_at));
        }
        let kind = match exchange.route {
            Route::AllReduce => Collective::AllReduce,
            Route::AllGather => Collective::AllGather,
            Route::Server => Collective::Server { reply: Exchange::everyone().payload(values) },
        };
        groups
            .iter()
            .try_for_each(|members| self.charge_collective(kind, members, values, exchange))?;
        match exchange.route {
            _ if others.is_empty() => Ok(()),
            // A node's pull is charged in the round in which it takes part.
            Route::Server => {
                self.timing.charge(Event::Follow { nodes: Nodes::of(others), leader: groups[0][0] })
            }
            _ => self.charge_collective(
                Collective::Broadcast,
                &[&[best_sender(&self.timing.cluster, &groups[0], others)], &others[..]].concat(),
                values,
                &Exchange::everyone(),
            ),
        }
    }

    /// Charges a collective on `values` values of each member, and moves nothing.
    pub fn charge_collective(
        &mut self,
        kind: Collective,
        members: &[usize],
        values: usize,
        exchange: &Exchange,
    ) -> Result<()> {
        let payload = exchange.payload(values);
        let background = exchange.background.clone();
        let members = Nodes::of(members);
        let has_gradients = exchange.has_gradients;
        self.timing.charge(Event::Collective { kind, members, payload, background, has_gradients })
    }

    /// `hears` without the nodes that are down, and without those that hear themselves.
    pub(super) fn audible(&self, hears: &[Vec<usize>]) -> Vec<Vec<usize>> {
        let is_heard = |node: usize, sender: usize| {
            sender != node && self.timing.is_live[node] && self.timing.is_live[sender]
        };
        let heard = |(node, senders): (usize, &Vec<usize>)| {
            senders.iter().copied().filter(|&it| is_heard(node, it)).collect()
        };
        hears.iter().enumerate().map(heard).collect()
    }

    pub(super) fn charge_gossip(
        &mut self,
        hears: Vec<Vec<usize>>,
        values: usize,
        exchange: &Exchange,
    ) -> Result<()> {
        self.timing.charge(Event::Gossip {
            hears,
            payload: exchange.payload(values),
            background: exchange.background.clone(),
        })
    }
}
