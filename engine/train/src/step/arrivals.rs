//! The order of events under an asynchronous strategy.
//!
//! A node's steps within a round depend on nothing else, so all nodes that are in a round take their
//! steps together, ahead of the present. Only arrivals are events, and the earliest is handled as soon
//! as no node can still produce an earlier one.

use std::collections::BTreeMap;

use manynode_base::Result;
use manynode_cluster::{Cluster, Messages, Timing, message_cost, relative_speeds};
use manynode_comm::Exchange;

use crate::roster::{NodeStatus, Roster};
use crate::strategy::Server;
use crate::{Asynchronous, Fleet};

/// Something that has been charged, and whose values are still to be moved.
pub(super) enum Message {
    /// A node's contribution, which is the server's arrival number `arrival`.
    Push { node: usize, arrival: u64 },
    /// The weights that a node's next round starts from.
    Reply { node: usize },
}

impl Message {
    /// Moves the values.
    pub(super) fn carry_out(self, server: &dyn Asynchronous, fleet: &mut Fleet) -> Result<()> {
        match self {
            Self::Push { node, arrival } => server.receive(fleet, node, arrival),
            Self::Reply { node } => server.reply(fleet, node),
        }
    }
}

/// What decides when an asynchronous strategy's nodes step and talk.
pub(super) struct Arrivals {
    /// The steps in each node's round.
    round_lengths: Vec<u64>,
    push_bytes: u64,
    reply_bytes: u64,
    /// If messages queue at the server, the least time that any node's push takes.
    quickest_push: Option<f64>,
    max_lead: Option<u64>,
    ending: Option<Ending>,
}

/// After the run's last step, each node sends its round as far as it has got. The run does not wait for a
/// slow node if the others can make up for its steps sooner.
struct Ending {
    /// The steps of single nodes that the server must have.
    work: u64,
    /// Each node's steps at that moment.
    steps: Vec<u64>,
}

impl Arrivals {
    pub(super) fn new(server: Server, cluster: &Cluster, nodes: usize, width: usize) -> Self {
        let push_bytes = server.upload_bytes(width);
        let push_time = |node| message_cost(cluster, node, Messages::push(push_bytes)).seconds;
        let quickest_push = || (0..nodes).map(push_time).fold(f64::INFINITY, f64::min);
        let speeds = relative_speeds(cluster, nodes);
        Self {
            round_lengths: speeds.map(|speed| server.round_steps(speed)).collect(),
            push_bytes,
            reply_bytes: Exchange::everyone().payload(width),
            quickest_push: server.has_queue().then(quickest_push),
            max_lead: server.max_lead(),
            ending: None,
        }
    }

    /// Notes that the run has taken its last step.
    pub(super) fn begin_ending(&mut self, roster: &Roster) {
        let steps = roster.nodes.iter().map(|node| node.steps).collect();
        self.ending = Some(Ending { work: roster.work.total(), steps });
    }

    pub(super) fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    /// The nodes that step next, in rising order; `None` once all have taken `steps` steps on average, or
    /// at the end once the server has those.
    pub(super) fn next_to_step(
        &self,
        steps: u64,
        roster: &mut Roster,
        timing: &Timing,
    ) -> Option<Vec<usize>> {
        let wanted = match &self.ending {
            None => (steps * roster.nodes.len() as u64).saturating_sub(roster.node_steps) as usize,
            Some(ending) if roster.work.kept() < ending.work => usize::MAX,
            Some(_) => {
                roster.work.lose_all();
                0
            }
        };
        if wanted == 0 {
            return None;
        }
        let mut nodes = roster.live();
        nodes.retain(|&node| !self.has_ended_round(roster, node));
        if nodes.len() > wanted {
            nodes.sort_by(|&a, &b| timing.clock.now(a).total_cmp(&timing.clock.now(b)));
            nodes.truncate(wanted);
            nodes.sort_unstable();
        }
        roster.work.add(&nodes, 1);
        Some(nodes)
    }

    /// Charges messages until the earliest thing to happen is a step, and returns them in order.
    pub(super) fn deliver(&self, roster: &mut Roster, timing: &mut Timing) -> Vec<Message> {
        let progress = DeliveredSteps::new(roster, self.max_lead);
        let mut delivery = Delivery {
            rules: self,
            roster,
            timing,
            progress,
            first_uncertain: f64::INFINITY,
            messages: Vec::new(),
        };
        let certain = delivery.certain_arrivals();
        delivery.release();
        for Arrival { time, node } in certain {
            if time > delivery.first_uncertain {
                break;
            }
            delivery.arrive(node);
        }
        delivery.messages
    }

    fn has_ended_round(&self, roster: &Roster, node: usize) -> bool {
        let NodeStatus { steps, round_steps, .. } = roster.nodes[node];
        let is_cut_short = |ending: &Ending| round_steps > 0 && steps == ending.steps[node];
        round_steps >= self.round_lengths[node] || self.ending.as_ref().is_some_and(is_cut_short)
    }
}

/// The simulated present: the time of the latest arrival, or else of the node that is furthest behind.
/// It never falls, though a node that returns or is released may start before it.
pub(super) fn present(roster: &Roster, timing: &Timing) -> f64 {
    let times = under_way(roster).into_iter().map(|node| timing.clock.now(node));
    let furthest_behind = times.reduce(f64::min).unwrap_or(0.0);
    furthest_behind.max(timing.clock.last_arrival).max(timing.clock.present().unwrap_or(0.0))
}

fn under_way(roster: &Roster) -> Vec<usize> {
    roster.those(|node| node.down_until.is_none() && !node.is_held_back)
}

struct Arrival {
    time: f64,
    node: usize,
}

/// One call of [`Arrivals::deliver`]. An arrival must not cost a look at every node, or a round of many
/// nodes would take quadratic time.
struct Delivery<'a> {
    rules: &'a Arrivals,
    roster: &'a mut Roster,
    timing: &'a mut Timing,
    progress: DeliveredSteps,
    /// The earliest that a node which is still in its round could arrive.
    first_uncertain: f64,
    messages: Vec<Message>,
}

impl Delivery<'_> {
    /// The arrivals of the nodes that have ended their rounds, earliest first.
    fn certain_arrivals(&mut self) -> Vec<Arrival> {
        let mut certain = Vec::new();
        for node in under_way(self.roster) {
            if self.rules.has_ended_round(self.roster, node) {
                let time = self.timing.clock.ready(node) + self.push_time(node);
                certain.push(Arrival { time, node });
            } else {
                self.expect(node);
            }
        }
        certain.sort_by(|a, b| a.time.total_cmp(&b.time));
        certain
    }

    /// Notes that `node` could arrive after its next step.
    fn expect(&mut self, node: usize) {
        let time = self.timing.after_next_step(node) + self.push_time(node);
        self.first_uncertain = self.first_uncertain.min(time);
    }

    fn arrive(&mut self, node: usize) {
        let Arrivals { push_bytes, reply_bytes, .. } = *self.rules;
        let allowed_before = self.progress.furthest_allowed();
        let status = self.roster.nodes[node];
        self.progress.add_round(&status);
        self.roster.staleness += self.roster.arrivals - status.round_start;
        self.roster.arrivals += 1;
        self.roster.work.keep(node);
        self.messages.push(Message::Push { node, arrival: self.roster.arrivals });

        let mut pull_time = 0.0;
        if status.steps > self.progress.furthest_allowed() {
            self.roster.nodes[node].is_held_back = true;
            self.talk_to_server(node, Messages::push(push_bytes));
        } else {
            self.talk_to_server(node, Messages::round_trip(push_bytes, reply_bytes));
            self.start_round(node);
            if self.has_server() {
                pull_time =
                    message_cost(&self.timing.cluster, node, Messages::pull(reply_bytes)).seconds;
            }
        }
        let clock = &mut self.timing.clock;
        clock.last_arrival = clock.last_arrival.max(clock.now(node) - pull_time);
        if self.progress.furthest_allowed() > allowed_before {
            self.release();
        }
    }

    /// Replies to the nodes that were held back and are no longer too far ahead.
    fn release(&mut self) {
        let furthest = self.progress.furthest_allowed();
        let is_free = |node: &NodeStatus| {
            node.down_until.is_none() && node.is_held_back && node.steps <= furthest
        };
        for node in self.roster.those(is_free) {
            let clock = &mut self.timing.clock;
            clock.wait_until(node, clock.last_arrival);
            self.talk_to_server(node, Messages::pull(self.rules.reply_bytes));
            self.start_round(node);
        }
    }

    fn start_round(&mut self, node: usize) {
        self.roster.start_round(node);
        self.messages.push(Message::Reply { node });
        self.expect(node);
    }

    fn talk_to_server(&mut self, node: usize, messages: Messages) {
        match self.rules.quickest_push {
            _ if !self.has_server() => {}
            None => self.timing.message(node, messages),
            Some(quickest) => {
                let delay =
                    if messages.bytes_up > 0 { self.push_time(node) - quickest } else { 0.0 };
                self.timing.queued_message(node, messages, delay);
            }
        }
    }

    /// A lone node is its own server.
    fn has_server(&self) -> bool {
        self.roster.nodes.len() > 1
    }

    fn push_time(&self, node: usize) -> f64 {
        message_cost(&self.timing.cluster, node, Messages::push(self.rules.push_bytes)).seconds
    }
}

/// How many of its steps each live node has brought to the server. Only a bound on the lead needs it.
struct DeliveredSteps {
    nodes_by_steps: BTreeMap<u64, usize>,
    max_lead: Option<u64>,
}

impl DeliveredSteps {
    fn new(roster: &Roster, max_lead: Option<u64>) -> Self {
        let mut nodes_by_steps = BTreeMap::new();
        if max_lead.is_some() {
            for node in roster.nodes.iter().filter(|node| node.down_until.is_none()) {
                let undelivered = if node.is_held_back { 0 } else { node.round_steps };
                *nodes_by_steps.entry(node.steps - undelivered).or_default() += 1;
            }
        }
        Self { nodes_by_steps, max_lead }
    }

    /// Counts the round that `node` has just brought.
    fn add_round(&mut self, node: &NodeStatus) {
        let before = node.steps - node.round_steps;
        let Some(count) = self.nodes_by_steps.remove(&before) else { return };
        if count > 1 {
            self.nodes_by_steps.insert(before, count - 1);
        }
        *self.nodes_by_steps.entry(node.steps).or_default() += 1;
    }

    /// The most steps that a node may have brought and still be replied to.
    fn furthest_allowed(&self) -> u64 {
        let slowest = self.nodes_by_steps.keys().next();
        slowest.zip(self.max_lead).map_or(u64::MAX, |(steps, lead)| steps.saturating_add(lead))
    }
}
