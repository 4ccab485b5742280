use std::collections::BTreeMap;

use manynode_base::{Error, Result};
use serde::{Deserialize, Serialize};

use super::recent_rounds::RecentRounds;
use super::{Activity, Cluster, Cost, Timeline};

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

impl NodeTime {
    /// The seconds spent on each of [`Activity::ALL`].
    pub fn parts(&mut self) -> [&mut f64; 4] {
        [&mut self.computing, &mut self.communicating, &mut self.waiting, &mut self.down]
    }

    /// The seconds for which a node is communicating or waiting, on average.
    pub fn held_up(nodes: &[Self]) -> f64 {
        nodes.iter().map(|it| it.communicating + it.waiting).sum::<f64>()
            / nodes.len().max(1) as f64
    }

    /// The share of the nodes' time that they compute for.
    pub fn utilisation(nodes: &[Self]) -> Option<f64> {
        let all: f64 =
            nodes.iter().map(|it| it.computing + it.communicating + it.waiting + it.down).sum();
        (all > 0.0).then(|| nodes.iter().map(|it| it.computing).sum::<f64>() / all)
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct NodeClock {
    now: f64,
    /// When its link will have carried everything that was given to it.
    link_free: f64,
    /// The steps that it has been charged for, from which the next one's jitter follows.
    steps: u64,
    spent: NodeTime,
    /// The time of its exchanges since a plan last asked, whether or not they held it up.
    #[serde(skip)]
    exchanging: f64,
}

/// Each node's simulated time, and the bytes sent so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Clock {
    nodes: Vec<NodeClock>,
    /// Collectives that run in the background: each member, with when its exchange starts and ends.
    in_flight: BTreeMap<String, Vec<(usize, f64, f64)>>,
    bytes_sent: u64,
    /// Those of them that left a site. Version 0.1.0 did not count them.
    #[serde(default)]
    cross_site_bytes: Option<u64>,
    /// As a node's `link_free`, for a server at which messages queue.
    server_free: f64,
    /// When the latest contribution of an asynchronous strategy reached its server.
    pub last_arrival: f64,
    /// The time that the run has reached. It is absent while that is the time of the latest node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    present: Option<f64>,
    /// Only under a deadline that follows them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) recent_rounds: Option<RecentRounds>,
    /// Whether a node has failed that the next exchange still expects.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_unnoticed_failure: bool,
    /// Too long for a manifest, and so saved apart.
    #[serde(skip)]
    pub timeline: Timeline,
}

impl Clock {
    /// All nodes at time zero.
    pub fn new(nodes: usize) -> Self {
        let timeline = Timeline::new(nodes);
        let nodes = vec![NodeClock::default(); nodes];
        Self { nodes, timeline, cross_site_bytes: Some(0), ..Self::default() }
    }

    /// Drops the last nodes, or adds some whose time begins at `time`.
    pub fn resize(&mut self, nodes: usize, time: f64) {
        self.nodes.resize(nodes, NodeClock { now: time, ..NodeClock::default() });
        self.in_flight.values_mut().for_each(|members| members.retain(|it| it.0 < nodes));
        self.timeline.resize(nodes, time);
    }

    /// Lets the time of the latest node be the present again.
    pub fn forget_present(&mut self) {
        self.present = None;
    }

    /// Lets a node spend its time until `end`, if that is still to come.
    fn advance(&mut self, node: usize, activity: Activity, end: f64) {
        let NodeClock { now, spent, .. } = &mut self.nodes[node];
        if end > *now {
            *spent.parts()[activity as usize] += end - *now;
            *now = end;
            self.timeline.extend(node, activity, end);
        }
    }

    /// Holds a node up until the end of an exchange.
    fn block(&mut self, node: usize, start: f64, end: f64) {
        self.advance(node, Activity::Waiting, start);
        self.advance(node, Activity::Communicating, end);
    }

    /// Those of all nodes so far.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    /// Those that have left a site, if they are known.
    pub fn cross_site_bytes(&self) -> Option<u64> {
        self.cross_site_bytes
    }

    /// What all exchanges so far have cost, with the time of the node that has had most of them. The
    /// count then starts again.
    pub fn take_costs(&mut self) -> Cost {
        let times = self.nodes.iter_mut().map(|node| std::mem::take(&mut node.exchanging));
        Cost {
            seconds: times.fold(0.0, f64::max),
            bytes: std::mem::take(&mut self.bytes_sent),
            cross_site_bytes: self.cross_site_bytes.replace(0).unwrap_or(0),
            hidden_seconds: 0.0,
        }
    }

    /// The time that a node has reached.
    pub fn now(&self, node: usize) -> f64 {
        self.nodes[node].now
    }

    /// The time that the run as a whole has reached, if that has been noted.
    pub fn present(&self) -> Option<f64> {
        self.present
    }

    /// Moves the present to `time`, unless it is past that.
    pub fn reach(&mut self, time: f64) {
        self.present = Some(self.present.unwrap_or(0.0).max(time));
    }

    /// The latest time that any node, up or down, has reached within an exchange. Nothing undoes that.
    pub(crate) fn last_exchange(&self) -> f64 {
        self.nodes.iter().map(|node| node.now.min(node.link_free)).fold(0.0, f64::max)
    }

    /// When a node could start to send.
    pub fn ready(&self, node: usize) -> f64 {
        self.nodes[node].now.max(self.nodes[node].link_free)
    }

    /// A node's time up to `end`, the last of which it has spent down or waiting. What it has done beyond
    /// `end` is left out: its steps since its last exchange, then that exchange, then the wait for it.
    pub(crate) fn spent(&self, node: usize, end: f64, is_down: bool) -> NodeTime {
        let NodeClock { now, link_free, mut spent, .. } = self.nodes[node];
        *(if is_down { &mut spent.down } else { &mut spent.waiting }) += (end - now).max(0.0);
        let mut excess = (now - end).max(0.0);
        let limits = [(now - link_free).max(0.0), f64::MAX, f64::MAX, f64::MAX];
        for (part, limit) in spent.parts().into_iter().zip(limits) {
            let taken = excess.min(limit).min(*part);
            *part -= taken;
            excess -= taken;
        }
        spent.computing -= excess;
        spent
    }

    /// The steps that a node has been charged for.
    pub fn steps(&self, node: usize) -> u64 {
        self.nodes[node].steps
    }

    /// Counts a step, and returns its number.
    pub(crate) fn count_step(&mut self, node: usize) -> u64 {
        self.nodes[node].steps += 1;
        self.nodes[node].steps
    }

    /// Charges a node for work.
    pub fn compute(&mut self, node: usize, seconds: f64) {
        self.advance(node, Activity::Computing, self.nodes[node].now + seconds);
    }

    /// Makes a node that is late or has failed give up the steps that it would have taken after `time`.
    pub fn cut_off(&mut self, node: usize, time: f64) {
        let NodeClock { now, link_free, spent, .. } = &mut self.nodes[node];
        let given_up = (*now - time.max(*link_free)).max(0.0);
        *now -= given_up;
        spent.computing -= given_up;
        self.timeline.cut(node, *now);
    }

    /// Lets a node idle, unless it is past that time.
    pub fn wait_until(&mut self, node: usize, time: f64) {
        self.advance(node, Activity::Waiting, time);
    }

    /// Lets a node's next exchange start so much later.
    pub(crate) fn hold_link(&mut self, node: usize, seconds: f64) {
        self.nodes[node].link_free = self.ready(node) + seconds;
    }

    /// Brings a node that was down back, as far along as `donor`.
    pub(crate) fn revive(&mut self, node: usize, donor: usize) {
        self.advance(node, Activity::Down, self.nodes[donor].now);
        self.nodes[node].steps = self.nodes[donor].steps;
    }

    /// Takes all nodes down between these times. What they have computed past the `start` is lost.
    pub(crate) fn outage(&mut self, start: f64, end: f64) {
        for node in 0..self.nodes.len() {
            self.cut_off(node, start);
            self.advance(node, Activity::Down, end);
        }
        self.reach(end);
    }

    /// Lets a node wait for the server's link, which it needs for `seconds` after a `delay` on its own.
    pub(crate) fn queue(&mut self, node: usize, delay: f64, seconds: f64) {
        let start = self.ready(node).max(self.server_free - delay);
        self.wait_until(node, start);
        self.server_free = start + delay + seconds;
    }

    /// Runs an exchange from the moment its last member is ready. Members wait for its end,
    /// unless it has a `background` name to wait for later.
    pub fn charge(&mut self, members: &[usize], cost: Cost, background: Option<&str>) {
        let start = members.iter().map(|&node| self.ready(node)).fold(0.0, f64::max);
        self.count(cost);
        members.iter().for_each(|&node| self.occupy(node, start, cost, background));
    }

    /// Counts the bytes of an exchange, and none of its time.
    pub fn count(&mut self, cost: Cost) {
        self.bytes_sent = self.bytes_sent.saturating_add(cost.bytes);
        self.cross_site_bytes =
            self.cross_site_bytes.map(|bytes| bytes.saturating_add(cost.cross_site_bytes));
    }

    /// Lets each node receive a payload from each of those that it `hears`, once they are ready.
    pub fn gossip(
        &mut self,
        cluster: &Cluster,
        hears: &[Vec<usize>],
        payload: u64,
        background: Option<&str>,
    ) {
        let ready: Vec<_> = (0..self.nodes.len()).map(|node| self.ready(node)).collect();
        let mut sent = vec![0; self.nodes.len()];
        hears.iter().flatten().for_each(|&sender| sent[sender] += 1);
        let on_uplinks = cluster.gossip_on_uplinks(hears, payload);
        for (node, senders) in hears.iter().enumerate().filter(|(_, senders)| !senders.is_empty()) {
            let start = senders.iter().map(|&sender| ready[sender]).fold(ready[node], f64::max);
            let most_sent = senders.iter().map(|&sender| sent[sender]).fold(0, u64::max);
            let mut cost = cluster.gossip_cost(node, senders, most_sent, payload);
            if cost.cross_site_bytes > 0 {
                cost.seconds = cost.seconds.max(on_uplinks);
            }
            self.count(cost);
            self.occupy(node, start, cost, background);
        }
    }

    fn occupy(&mut self, node: usize, start: f64, cost: Cost, background: Option<&str>) {
        let end = start + (cost.seconds - cost.hidden_seconds);
        self.nodes[node].exchanging += cost.seconds;
        self.nodes[node].link_free = end;
        match background {
            Some(name) => {
                self.in_flight.entry(name.to_owned()).or_default().push((node, start, end))
            }
            None => self.block(node, start, end),
        }
    }

    /// The exchanges in the background that nobody has waited for.
    pub fn names_in_flight(&self) -> Vec<String> {
        self.in_flight.keys().cloned().collect()
    }

    /// Lets the live members of an exchange in the background wait for its end.
    pub fn wait(&mut self, name: &str, is_live: impl Fn(usize) -> bool) -> Result<()> {
        let unknown = || Error::Contract(format!("no collective named `{name}` is in flight"));
        for (node, start, end) in self.in_flight.remove(name).ok_or_else(unknown)? {
            if is_live(node) {
                self.block(node, start, end);
            }
        }
        Ok(())
    }
}
