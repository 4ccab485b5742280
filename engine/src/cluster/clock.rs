use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Cluster, Cost};
use crate::{Error, Result};

/// What a node has spent its simulated seconds on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeTime {
    /// Taking steps.
    pub computing: f64,
    /// Held up by an exchange that is under way. What overlaps with computing is not counted.
    pub communicating: f64,
    /// Held up by other nodes.
    pub waiting: f64,
    /// Failed.
    pub down: f64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct NodeClock {
    now: f64,
    /// When its link will have carried everything that was given to it.
    link_free: f64,
    spent: NodeTime,
}

/// Each node's simulated time, and the bytes sent so far.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Clock {
    nodes: Vec<NodeClock>,
    /// Collectives that run in the background: each member, with when its exchange starts and ends.
    in_flight: BTreeMap<String, Vec<(usize, f64, f64)>>,
    bytes_sent: u64,
}

impl NodeClock {
    /// Holds the node up until the end of an exchange.
    fn block(&mut self, start: f64, end: f64) {
        self.spent.waiting += (start - self.now).max(0.0);
        self.spent.communicating += (end - start.max(self.now)).max(0.0);
        self.now = self.now.max(end);
    }
}

impl Clock {
    pub(crate) fn new(nodes: usize) -> Self {
        Self { nodes: vec![NodeClock::default(); nodes], in_flight: BTreeMap::new(), bytes_sent: 0 }
    }

    pub(crate) fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    pub(crate) fn now(&self, node: usize) -> f64 {
        self.nodes[node].now
    }

    /// When a node could start to send.
    pub(crate) fn ready(&self, node: usize) -> f64 {
        self.nodes[node].now.max(self.nodes[node].link_free)
    }

    /// A node's time up to `end`, the last of which it has spent down or waiting. Steps that it has
    /// taken beyond `end` are left out.
    pub(crate) fn spent(&self, node: usize, end: f64, is_down: bool) -> NodeTime {
        let NodeClock { now, mut spent, .. } = self.nodes[node];
        *(if is_down { &mut spent.down } else { &mut spent.waiting }) += (end - now).max(0.0);
        spent.computing = (spent.computing - (now - end).max(0.0)).max(0.0);
        spent
    }

    pub(crate) fn compute(&mut self, node: usize, seconds: f64) {
        self.nodes[node].now += seconds;
        self.nodes[node].spent.computing += seconds;
    }

    /// Makes a node that is late give up the steps that it would have taken after `time`.
    pub(crate) fn cut_off(&mut self, node: usize, time: f64) {
        let node = &mut self.nodes[node];
        let given_up = (node.now - time.max(node.link_free)).max(0.0);
        node.now -= given_up;
        node.spent.computing -= given_up;
    }

    pub(crate) fn wait_until(&mut self, node: usize, time: f64) {
        self.nodes[node].block(time, time);
    }

    /// Brings a node that was down back at `time`.
    pub(crate) fn revive(&mut self, node: usize, time: f64) {
        let node = &mut self.nodes[node];
        node.spent.down += (time - node.now).max(0.0);
        node.now = node.now.max(time);
    }

    /// Runs an exchange from the moment its last member is ready, and returns its end. Members wait for
    /// that, unless it has a `background` name to wait for later.
    pub(crate) fn charge(
        &mut self,
        members: &[usize],
        cost: Cost,
        background: Option<&str>,
    ) -> f64 {
        let start = members.iter().map(|&node| self.ready(node)).fold(0.0, f64::max);
        self.bytes_sent = self.bytes_sent.saturating_add(cost.bytes);
        members.iter().for_each(|&node| self.occupy(node, start, start + cost.seconds, background));
        start + cost.seconds
    }

    /// Lets each node receive a payload from each of those that it `hears`, once they are ready.
    pub(crate) fn gossip(
        &mut self,
        cluster: &Cluster,
        hears: &[Vec<usize>],
        payload: u64,
        background: Option<&str>,
    ) {
        let ready: Vec<_> = (0..self.nodes.len()).map(|node| self.ready(node)).collect();
        for (node, senders) in hears.iter().enumerate().filter(|(_, senders)| !senders.is_empty()) {
            let (members, bytes) =
                ([senders.as_slice(), &[node]].concat(), senders.len() as u64 * payload);
            let start = members.iter().map(|&member| ready[member]).fold(0.0, f64::max);
            self.bytes_sent = self.bytes_sent.saturating_add(bytes);
            self.occupy(
                node,
                start,
                start + cluster.link(&members).seconds(1.0, bytes as f64),
                background,
            );
        }
    }

    fn occupy(&mut self, node: usize, start: f64, end: f64, background: Option<&str>) {
        self.nodes[node].link_free = end;
        match background {
            Some(name) => {
                self.in_flight.entry(name.to_owned()).or_default().push((node, start, end))
            }
            None => self.nodes[node].block(start, end),
        }
    }

    pub(crate) fn wait(&mut self, name: &str, is_live: impl Fn(usize) -> bool) -> Result<()> {
        let unknown = || Error::Contract(format!("no collective named `{name}` is in flight"));
        for (node, start, end) in self.in_flight.remove(name).ok_or_else(unknown)? {
            if is_live(node) {
                self.nodes[node].block(start, end);
            }
        }
        Ok(())
    }
}
