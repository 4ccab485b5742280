//! The order of events between a syncer and its learners.
//!
//! A learner sends and receives only between two steps. So its next step can be computed as soon as the end
//! of its last has been handled, and the ends of steps are handled in the order of time.

use manynode_base::Result;
use manynode_cluster::{
    Cluster, Messages, Timing, mean_step_seconds, message_cost, message_seconds,
};
use manynode_comm::Exchange;

use crate::roster::Roster;
use crate::roster::learners::{Answer, Download, HeldFragment, Learner, Round, SyncerState};
use crate::{Fleet, Layout, Strategy, Syncer};

/// Something that has been charged, and whose values are still to be moved; see [`Syncer`].
pub(super) enum Action {
    Upload { fragment: usize, learners: Vec<usize> },
    Merge { fragment: usize, steps: Vec<u64>, round: u64 },
    Download { fragment: usize, learners: Vec<usize> },
}

impl Action {
    /// Moves the values.
    pub(super) fn carry_out(self, syncer: &dyn Syncer, fleet: &mut Fleet) -> Result<()> {
        match self {
            Self::Upload { fragment, learners } => syncer.upload(fleet, fragment, &learners),
            Self::Merge { fragment, steps, round } => syncer.merge(fleet, fragment, &steps, round),
            Self::Download { fragment, learners } => syncer.download(fleet, fragment, &learners),
        }
    }
}

/// What decides when a syncer and its learners talk.
pub(super) struct Schedule {
    /// For each fragment.
    answer_bytes: Vec<u64>,
    result_bytes: Vec<u64>,
    steps_between_calls: u64,
    quorum: usize,
    grace_seconds: f64,
}

impl Schedule {
    pub(super) fn new(
        syncer: &dyn Syncer,
        cluster: &Cluster,
        nodes: usize,
        layout: &Layout,
    ) -> Self {
        let widths = syncer.fragment_widths(layout);
        let step_seconds: f64 = (0..nodes).map(|node| mean_step_seconds(cluster, node)).sum();
        Self {
            answer_bytes: widths.iter().map(|&width| syncer.answer_bytes(width) as u64).collect(),
            result_bytes: widths.iter().map(|&width| Exchange::everyone().payload(width)).collect(),
            steps_between_calls: syncer.steps_between_calls().max(1),
            quorum: syncer.least_answers().max(1),
            grace_seconds: syncer.grace_steps() * step_seconds / nodes as f64,
        }
    }

    /// Handles the ends of steps, until a step that is still to be computed could end first.
    pub(super) fn advance(&self, roster: &mut Roster, timing: &mut Timing) -> Vec<Action> {
        let live = roster.live();
        let mut pass = Pass::new(self, roster, timing);
        let (mut ended, free): (Vec<_>, Vec<_>) =
            live.into_iter().partition(|&node| pass.roster.nodes[node].round_steps > 0);
        let mut first_uncertain = pass.first_next_step_end(&free);
        let ends: Vec<_> =
            (0..pass.roster.nodes.len()).map(|it| pass.timing.clock.now(it)).collect();
        ended.sort_by(|&a, &b| ends[a].total_cmp(&ends[b]));
        for together in ended.chunk_by(|&a, &b| ends[a] == ends[b]) {
            let time = ends[together[0]];
            if time >= first_uncertain {
                break;
            }
            pass.end_steps(together, time);
            first_uncertain = first_uncertain.min(pass.first_next_step_end(together));
        }
        pass.lose_work_of_those_left_behind();
        pass.roster.syncer = Some(pass.state);
        pass.actions
    }

    /// After the last step, merges every fragment once more, from the learners that have stepped on it.
    pub(super) fn finish(&self, roster: &mut Roster, timing: &mut Timing) -> Vec<Action> {
        let mut pass = Pass::new(self, roster, timing);
        (0..self.result_bytes.len()).for_each(|fragment| pass.merge_last(fragment));
        let downloads = pass.state.learners.iter().flatten().map(|it| it.downlink_free);
        let clock = &mut pass.timing.clock;
        clock.last_arrival = downloads.fold(clock.last_arrival, f64::max);
        pass.roster.work.keep_all();
        pass.roster.syncer = Some(pass.state);
        pass.actions
    }
}

/// Under a syncer, the steps of the fastest learner between two merges of a fragment, on average.
pub(crate) fn real_round(strategy: &dyn Strategy, fleet: &Fleet) -> Option<f64> {
    let syncer = strategy.syncer()?;
    let fragments = syncer.fragment_widths(&fleet.layout).len() as f64;
    let merges: u64 = fleet.roster.syncer.iter().flat_map(|state| &state.versions).sum();
    let steps = fleet.roster.nodes.iter().map(|node| node.steps).max().unwrap_or(0) as f64;
    let rounds = (merges as f64 / fragments).max(1.0);
    Some((steps / rounds).max(syncer.steps_between_calls().max(1) as f64 * fragments))
}

/// One call of [`Schedule::advance`] or [`Schedule::finish`].
struct Pass<'a> {
    schedule: &'a Schedule,
    state: SyncerState,
    roster: &'a mut Roster,
    timing: &'a mut Timing,
    live: usize,
    actions: Vec<Action>,
}

impl<'a> Pass<'a> {
    fn new(schedule: &'a Schedule, roster: &'a mut Roster, timing: &'a mut Timing) -> Self {
        let nodes = roster.nodes.len();
        let new_state = || SyncerState::new(nodes, schedule.result_bytes.len());
        let state = roster.syncer.take().unwrap_or_else(new_state);
        let live = roster.live().len();
        let mut pass = Self { schedule, state, roster, timing, live, actions: Vec::new() };
        pass.follow_failures();
        pass
    }

    /// Forgets the learners that are down, with their answers. One that returns has the latest versions.
    fn follow_failures(&mut self) {
        let SyncerState { rounds, versions, learners, .. } = &mut self.state;
        for (learner, status) in learners.iter_mut().zip(&self.roster.nodes) {
            if status.down_until.is_some() {
                *learner = None;
            } else if learner.is_none() {
                *learner = Some(Learner::new(versions, status.steps));
            }
        }
        for round in rounds {
            round.answers.retain(|answer| learners[answer.node].is_some());
        }
    }

    fn first_next_step_end(&self, nodes: &[usize]) -> f64 {
        nodes.iter().map(|&node| self.timing.after_next_step(node)).fold(f64::INFINITY, f64::min)
    }

    /// Handles a moment at which these learners end a step.
    fn end_steps(&mut self, nodes: &[usize], time: f64) {
        // A learner that has just returned may be a little behind.
        self.state.time = self.state.time.max(time);
        self.call_if_due(nodes);
        nodes.iter().for_each(|&node| self.answer(node));
        self.close_if_due();
        self.merge_what_has_arrived();
        for &node in nodes {
            self.receive(node);
            self.roster.start_round(node);
        }
    }

    /// The next fragment is due when a learner has taken enough steps, both since the last call and since
    /// it received that fragment. So slow links slow the calls, and no queue grows.
    fn call_if_due(&mut self, nodes: &[usize]) {
        let fragment = (self.state.calls % self.state.versions.len() as u64) as usize;
        let interval = self.schedule.steps_between_calls;
        let has_stepped_enough = |&node: &usize| {
            let last_call = self.state.learners[node].as_ref().map_or(0, |it| it.step_of_call);
            self.roster.nodes[node].steps.saturating_sub(last_call) >= interval
                && self.steps_on_latest(node, fragment) >= interval
        };
        let is_in_flight = self.state.rounds.iter().any(|round| round.fragment == fragment);
        if is_in_flight
            || !nodes.iter().any(has_stepped_enough)
            || self.state.open_round().is_some()
        {
            return;
        }
        self.state.calls += 1;
        self.state.rounds.push(Round { fragment, answers: Vec::new(), closes_at: None });
        for (learner, status) in self.state.learners.iter_mut().zip(&self.roster.nodes) {
            let Some(learner) = learner else { continue };
            // The roster does not count a step until it has been computed.
            learner.step_of_call = status.steps + u64::from(status.round_steps == 0);
        }
    }

    /// The steps that a learner has taken on the latest version of a fragment; 0 if it lacks that.
    fn steps_on_latest(&self, node: usize, fragment: usize) -> u64 {
        let held = self.state.learners[node].as_ref().map(|learner| learner.fragments[fragment]);
        let latest = held.filter(|held| held.version == self.state.versions[fragment]);
        latest.map_or(0, |held| self.roster.nodes[node].steps - held.since)
    }

    /// Whether a fragment has been merged twice or more since the version that a learner holds.
    fn is_left_behind(&self, node: usize, fragment: usize) -> bool {
        let held = self.state.learners[node].as_ref().map(|learner| learner.fragments[fragment]);
        held.is_some_and(|held| held.version + 1 < self.state.versions[fragment])
    }

    /// The steps of a learner that is left behind in every fragment can reach no merge.
    fn lose_work_of_those_left_behind(&mut self) {
        for node in 0..self.roster.nodes.len() {
            if (0..self.state.versions.len()).all(|fragment| self.is_left_behind(node, fragment)) {
                self.roster.work.lose(node);
            }
        }
    }

    fn answer(&mut self, node: usize) {
        let Some(fragment) = self.state.open_round().map(|round| round.fragment) else { return };
        let steps = self.steps_on_latest(node, fragment);
        let SyncerState { time, calls, rounds, learners, .. } = &mut self.state;
        let learner = learners[node].as_mut().filter(|it| it.answered < *calls && steps > 0);
        let (Some(learner), Some(round)) = (learner, rounds.last_mut()) else { return };

        learner.answered = *calls;
        let message = Messages::push(self.schedule.answer_bytes[fragment]);
        let arrival = transmit(self.timing, node, message, *time, &mut learner.uplink_free);
        round.answers.push(Answer { node, steps, arrival });
        self.upload(node, fragment);
    }

    fn upload(&mut self, node: usize, fragment: usize) {
        self.roster.work.keep(node);
        match self.last_action_on(fragment) {
            Some(Action::Upload { learners, .. }) => learners.push(node),
            _ => self.actions.push(Action::Upload { fragment, learners: vec![node] }),
        }
    }

    /// A quorum starts the grace period, and the last live learner's answer ends it.
    fn close_if_due(&mut self) {
        let time = self.state.time;
        let Some(round) = self.state.open_round() else { return };
        if round.answers.len() >= self.live {
            round.closes_at = Some(time);
        } else if round.answers.len() >= self.schedule.quorum {
            round.closes_at.get_or_insert(time + self.schedule.grace_seconds);
        }
    }

    fn merge_what_has_arrived(&mut self) {
        loop {
            let rounds = self.state.rounds.iter().enumerate();
            // A round that is still open has many answers to look through, and cannot be merged.
            let closed =
                rounds.filter(|(_, it)| it.closes_at.is_some_and(|end| end <= self.state.time));
            let times = closed.filter_map(|(place, round)| Some((place, round.merge_time()?)));
            match times.min_by(|a, b| a.1.total_cmp(&b.1)) {
                Some((place, time)) if time <= self.state.time => {
                    let round = self.state.rounds.remove(place);
                    if self.merge(round.fragment, &round.answers, time) {
                        let nodes = 0..self.roster.nodes.len();
                        nodes.for_each(|node| self.send_latest(node, round.fragment, time));
                    }
                }
                _ => return,
            }
        }
    }

    /// Returns whether there was anything to merge: all who answered may have failed since.
    fn merge(&mut self, fragment: usize, answers: &[Answer], time: f64) -> bool {
        if answers.is_empty() {
            return false;
        }
        let mut steps = vec![0; self.roster.nodes.len()];
        answers.iter().for_each(|answer| steps[answer.node] = answer.steps);
        self.state.versions[fragment] += 1;
        self.actions.push(Action::Merge { fragment, steps, round: self.state.versions[fragment] });
        self.timing.clock.last_arrival = self.timing.clock.last_arrival.max(time);
        true
    }

    /// An answer that is on its way serves, unless its learner has stepped since. Nobody needs the result.
    fn merge_last(&mut self, fragment: usize) {
        let mut under_way = vec![None; self.roster.nodes.len()];
        for round in self.state.rounds.extract_if(.., |round| round.fragment == fragment) {
            round.answers.into_iter().for_each(|answer| under_way[answer.node] = Some(answer));
        }
        let mut answers = Vec::new();
        for (node, earlier) in under_way.into_iter().enumerate() {
            let Some(learner) = &mut self.state.learners[node] else { continue };
            let steps = self.roster.nodes[node].steps - learner.fragments[fragment].since;
            if let Some(answer) = earlier.filter(|answer| answer.steps == steps) {
                answers.push(answer);
            } else if steps > 0 {
                let message = Messages::push(self.schedule.answer_bytes[fragment]);
                let time = self.timing.clock.now(node);
                let arrival = transmit(self.timing, node, message, time, &mut learner.uplink_free);
                answers.push(Answer { node, steps, arrival });
                self.upload(node, fragment);
            }
        }
        let time = answers.iter().map(|answer| answer.arrival).fold(self.state.time, f64::max);
        self.timing.clock.last_arrival = self.timing.clock.last_arrival.max(time);
        // Such an answer would undo the merges that it has missed, and its many steps give it most weight.
        answers.retain(|answer| !self.is_left_behind(answer.node, fragment));
        self.merge(fragment, &answers, time);
    }

    /// Sends a fragment to a live learner, unless an older version is still on its way there.
    fn send_latest(&mut self, node: usize, fragment: usize, time: f64) {
        let Some(learner) = &mut self.state.learners[node] else { return };
        let incoming = &mut learner.fragments[fragment].incoming;
        if incoming.is_none_or(|download| download.arrival <= time) {
            let message = Messages::pull(self.schedule.result_bytes[fragment]);
            let arrival = transmit(self.timing, node, message, time, &mut learner.downlink_free);
            *incoming = Some(Download { version: self.state.versions[fragment], arrival });
        }
    }

    /// Lets a learner take the fragments that have reached it. One that is out of date is sent anew.
    fn receive(&mut self, node: usize) {
        let time = self.state.time;
        for fragment in 0..self.state.versions.len() {
            let Some(learner) = &mut self.state.learners[node] else { return };
            let held = &mut learner.fragments[fragment];
            let Some(Download { version, .. }) = held.incoming.filter(|it| it.arrival <= time)
            else {
                continue;
            };
            if version < self.state.versions[fragment] {
                self.send_latest(node, fragment, time);
                continue;
            }
            *held = HeldFragment { version, since: self.roster.nodes[node].steps, incoming: None };
            match self.last_action_on(fragment) {
                Some(Action::Download { learners, .. }) => learners.push(node),
                _ => self.actions.push(Action::Download { fragment, learners: vec![node] }),
            }
        }
    }

    /// Learners that do the same with a fragment share an action, and so its launches.
    fn last_action_on(&mut self, wanted: usize) -> Option<&mut Action> {
        self.actions.iter_mut().rfind(|action| {
            let (Action::Upload { fragment, .. }
            | Action::Merge { fragment, .. }
            | Action::Download { fragment, .. }) = action;
            *fragment == wanted
        })
    }
}

/// Charges a message in one direction of a learner's link, which is free from `link_free` on, and returns
/// when it arrives. It holds nobody up.
fn transmit(
    timing: &mut Timing,
    node: usize,
    message: Messages,
    time: f64,
    link_free: &mut f64,
) -> f64 {
    // A lone learner is its own syncer.
    if timing.is_live.len() == 1 {
        return time;
    }
    let cost = message_cost(&timing.cluster, node, message);
    timing.clock.count(cost);
    let arrival = link_free.max(time) + cost.seconds;
    // The next message can leave while this one is still travelling.
    let latency = message_seconds(&timing.cluster, &[node], Messages::pull(0));
    *link_free = arrival - latency.min(cost.seconds);
    arrival
}
