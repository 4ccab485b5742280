use manynode_base::{Key, Result};

use super::recent_rounds::lower_median;
use super::{
    BackwardOverlap, Clock, Cluster, Collection, Collective, Cost, Event, Ledger, Messages,
    NodeTime, Nodes, Payloads, Timeline, busy_share, collection_cost, message_cost,
    server_bandwidth, stage_traffic,
};

/// A cluster at work. Training, re-timing and planning all charge through it, and so agree.
#[derive(Debug)]
pub struct Timing {
    /// The machines and links.
    pub cluster: Cluster,
    /// Each node's time.
    pub clock: Clock,
    /// Whether each node is up.
    pub is_live: Vec<bool>,
    /// The events so far, for timing the run again.
    pub ledger: Ledger,
    /// The nodes whose work the exchanges of the step at hand have left out.
    pub left_out: Vec<usize>,
    /// What is charged for the payloads of events.
    pub payloads: Payloads,
    key: Key,
    /// Kept, because finding it takes a look at every node.
    server_bandwidth: f64,
}

impl Timing {
    /// All nodes up, at time zero.
    pub fn new(cluster: &Cluster, nodes: usize, seed: u64) -> Self {
        let clock = Clock::new(nodes);
        let ledger = Ledger::new(cluster, nodes, seed);
        let key = Key::new(seed).with("step times");
        Self {
            cluster: cluster.clone(),
            clock,
            is_live: vec![true; nodes],
            ledger,
            left_out: Vec::new(),
            payloads: Payloads::default(),
            key,
            server_bandwidth: server_bandwidth(cluster),
        }
    }

    /// Times what follows on another cluster.
    pub fn set_cluster(&mut self, cluster: Cluster) {
        self.server_bandwidth = server_bandwidth(&cluster);
        self.cluster = cluster;
    }

    /// When a round closes whose members are ready at these times; infinity if it waits for all.
    pub fn closing_time(&self, ready: impl Iterator<Item = f64> + Clone) -> f64 {
        let by_settings = self.cluster.closing_time(ready.clone());
        let recent = self.cluster.deadline_factor.zip(self.clock.recent_rounds.as_ref());
        let Some(deadline) = recent.and_then(|(factor, recent)| recent.deadline(factor)) else {
            return by_settings;
        };
        let first_ready = ready.fold(f64::INFINITY, f64::min);
        by_settings.min(first_ready.max(deadline))
    }

    /// When half of these nodes were ready, as a round that closed at `closed_at` has seen it; `None`
    /// unless the deadline follows that.
    pub fn half_ready(&self, nodes: impl Iterator<Item = usize>, closed_at: f64) -> Option<f64> {
        self.cluster.deadline_factor?;
        lower_median(nodes.map(|node| self.clock.ready(node).min(closed_at)).collect())
    }

    /// Notes a round in which half of the nodes were ready at `half_ready`, and whose exchange has ended.
    pub fn note_round(&mut self, half_ready: f64, end: f64) {
        self.clock.recent_rounds.get_or_insert_default().note(half_ready, end);
    }

    /// The nodes that are up.
    pub fn live(&self) -> Vec<usize> {
        (0..self.is_live.len()).filter(|&node| self.is_live[node]).collect()
    }

    /// The time of the live node that is furthest along.
    pub fn latest(&self) -> f64 {
        self.live().into_iter().map(|node| self.clock.now(node)).fold(0.0, f64::max)
    }

    /// The time that the run has reached, which never falls and counts no work that is given up.
    pub fn present(&self) -> f64 {
        self.clock.present().unwrap_or_else(|| self.latest())
    }

    /// When the round would close if it ended with this step.
    fn progress(&self, lasting: &Nodes, returning: usize) -> f64 {
        let all_done = lasting.iter().map(|node| self.clock.now(node)).fold(0.0, f64::max);
        let ready = || lasting.iter().map(|node| self.clock.ready(node));
        // A node that returns goes on from the earliest one.
        let earliest = ready().fold(f64::INFINITY, f64::min);
        let closing_time =
            self.closing_time(ready().chain(std::iter::repeat_n(earliest, returning)));
        all_done.min(closing_time).max(self.clock.last_exchange())
    }

    /// What the mean of this many values of the live nodes would cost now.
    pub fn collection(&self, values: usize) -> Collection {
        let values = self.payloads.of_copy(values as u64) as usize;
        collection_cost(&self.cluster, &self.live(), values)
    }

    /// What each node has spent its time on, up to `end`.
    pub fn node_times(&self, end: f64) -> Vec<NodeTime> {
        let of_node = |(node, is_live): (usize, &bool)| {
            let mut spent = self.clock.spent(node, end, !is_live);
            let bubbles = spent.computing * (1.0 - busy_share(&self.cluster, node));
            spent.computing -= bubbles;
            spent.waiting += bubbles;
            spent
        };
        self.is_live.iter().enumerate().map(of_node).collect()
    }

    /// The same in order.
    pub fn timeline(&self, end: f64) -> Timeline {
        self.clock.timeline.closed(end, &self.is_live)
    }

    /// Charges an event, and notes it in the ledger.
    pub fn charge(&mut self, event: Event) -> Result<()> {
        let event = self.payloads.in_event(event);
        self.apply(&event).map(|()| self.ledger.note(event))
    }

    /// When a node will have ended its next step.
    pub fn after_next_step(&self, node: usize) -> f64 {
        self.clock.now(node) + self.cluster.step_seconds(node, self.clock.steps(node) + 1, self.key)
    }

    /// Lets a node take `steps` steps that share one draw of its jitter.
    pub fn compute(&mut self, node: usize, steps: u64) {
        let count = self.clock.count_step(node);
        self.clock.count(stage_traffic(&self.cluster, node, steps));
        self.clock.compute(node, steps as f64 * self.cluster.step_seconds(node, count, self.key));
    }

    pub(super) fn apply(&mut self, event: &Event) -> Result<()> {
        let Self { cluster, clock, is_live, ledger, .. } = self;
        match event {
            Event::Compute(nodes) => nodes.iter().for_each(|node| self.compute(node, 1)),
            Event::Collective { kind, members, payload, background, has_gradients } => {
                let members = Vec::from_iter(members.iter());
                // A lone node has nobody to talk to, not even a server.
                let mut cost = if is_live.len() == 1 && !ledger.is_of_cohort {
                    Cost::default()
                } else {
                    cluster.cost(*kind, &members, *payload)
                };
                if *has_gradients {
                    cost.hidden_seconds = self.hidden_by_backward_pass(&members, *payload, cost);
                }
                // A returning node's copy expects nobody else.
                if *kind != Collective::PointToPoint {
                    self.notice_failure(&members, *has_gradients);
                }
                self.clock.charge(&members, cost, background.as_deref());
            }
            Event::Gossip { hears, payload, background } => {
                self.notice_failure(&self.live(), false);
                self.clock.gossip(&self.cluster, hears, *payload, background.as_deref())
            }
            Event::Wait(name) => clock.wait(name, |node| is_live[node])?,
            Event::Follow { nodes, leader } => {
                nodes.iter().for_each(|node| clock.wait_until(node, clock.ready(*leader)))
            }
            Event::Revive { node, donor } => clock.revive(*node, *donor),
            Event::Outage { steps } => {
                let seconds = *steps as f64 * cluster.faults.spot.mean_step.unwrap_or(0.0);
                let start = self.present();
                self.clock.outage(start, start + seconds);
            }
            Event::Live(nodes) => {
                let was_live = is_live.clone();
                is_live.fill(false);
                nodes.iter().for_each(|node| is_live[node] = true);
                let has_failed = |node: usize| was_live[node] && !is_live[node];
                clock.has_unnoticed_failure |=
                    cluster.faults.spot.timeout.is_some() && (0..is_live.len()).any(has_failed);
                // What a failed node has computed past the present must not hold it up when it returns.
                if let Some(present) = clock.present() {
                    let down = (0..is_live.len()).filter(|&node| !is_live[node]);
                    down.for_each(|node| clock.cut_off(node, present));
                }
            }
            Event::Progress { lasting, returning } => {
                let time = self.progress(lasting, *returning);
                self.clock.reach(time);
            }
        }
        Ok(())
    }

    /// The first exchange after a failure waits for that node in vain. If it is of a step's gradients, its
    /// members give that step up, and take it again until none of them fails.
    fn notice_failure(&mut self, members: &[usize], loses_step: bool) {
        let Self { cluster, clock, key, .. } = self;
        if !std::mem::take(&mut clock.has_unnoticed_failure) {
            return;
        }
        let timeout = cluster.faults.spot.timeout.unwrap_or(0.0);
        let steps_taken = members.first().map_or(0, |&node| clock.steps(node));
        let repeats = cluster.repeats_of_step(members.len(), key.with("repeats").at(steps_taken));
        for &node in members {
            let step = cluster.step_seconds(node, clock.steps(node), *key);
            clock.hold_link(node, if loses_step { repeats * (timeout + step) } else { timeout });
        }
    }

    /// Gradients can leave in buckets once the backward pass has begun on every member.
    fn hidden_by_backward_pass(&self, members: &[usize], payload: u64, cost: Cost) -> f64 {
        let Self { cluster, clock, key, .. } = self;
        let Some(BackwardOverlap { share, bucket_bytes }) = cluster.backward_overlap else {
            return 0.0;
        };
        let latest =
            |time: &dyn Fn(usize) -> f64| members.iter().copied().map(time).fold(0.0, f64::max);
        let overlap = if cluster.counts_every_link {
            let pass = |node| share * cluster.step_seconds(node, clock.steps(node), *key);
            latest(&|node| clock.ready(node)) - latest(&|node| clock.ready(node) - pass(node))
        } else {
            share * latest(&|node| cluster.step_time.of(node))
        };
        // The last bucket is ready only when the pass ends.
        let last_bucket = cost.seconds * (bucket_bytes / payload.max(1) as f64).min(1.0);
        overlap.min(cost.seconds - last_bucket)
    }

    /// Charges messages between a node and something outside the fleet, such as a server.
    pub fn message(&mut self, node: usize, messages: Messages) {
        self.clock.charge(&[node], message_cost(&self.cluster, node, messages), None);
    }

    /// The same for a server whose link carries one node's at a time. They reach that link `delay` later
    /// than those of the best-placed node would, and do not hold it meanwhile.
    pub fn queued_message(&mut self, node: usize, messages: Messages, delay: f64) {
        let delay = if self.cluster.counts_every_link { delay } else { 0.0 };
        self.clock.queue(node, delay, messages.bytes() as f64 / self.server_bandwidth);
        self.message(node, messages);
    }
}
