//! What is under way between a syncer and its learners. A checkpoint holds it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SyncerState {
    /// The latest moment that has been handled.
    pub(super) time: f64,
    /// The calls so far.
    pub(super) calls: u64,
    /// The calls that have not been merged, from the oldest. Only the last can still take answers.
    pub(super) rounds: Vec<Round>,
    /// How often each fragment has been merged.
    pub(super) versions: Vec<u64>,
    /// `None` for a learner that is down.
    pub(super) learners: Vec<Option<Learner>>,
}

/// A call for one fragment, with its answers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Round {
    pub(super) fragment: usize,
    pub(super) answers: Vec<Answer>,
    /// The end of its grace period, once it has a quorum.
    pub(super) closes_at: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Answer {
    pub(super) node: usize,
    /// The steps that it holds.
    pub(super) steps: u64,
    /// When it has reached the syncer.
    pub(super) arrival: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Learner {
    /// The first of its steps that ended at the latest call or after it.
    pub(super) step_of_call: u64,
    /// The number of the last call that it answered.
    pub(super) answered: u64,
    /// When each direction of its link will have carried all that it was given.
    pub(super) uplink_free: f64,
    pub(super) downlink_free: f64,
    pub(super) fragments: Vec<HeldFragment>,
}

/// A learner's copy of a fragment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct HeldFragment {
    pub(super) version: u64,
    /// The step after which the learner received it.
    pub(super) since: u64,
    /// A newer version that has been sent to it.
    pub(super) incoming: Option<Download>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Download {
    pub(super) version: u64,
    pub(super) arrival: f64,
}

impl SyncerState {
    /// With no learner up yet.
    pub(super) fn new(nodes: usize, fragments: usize) -> Self {
        Self {
            time: 0.0,
            calls: 0,
            rounds: Vec::new(),
            versions: vec![0; fragments],
            learners: vec![None; nodes],
        }
    }

    /// The round that takes answers now.
    pub(super) fn open_round(&mut self) -> Option<&mut Round> {
        self.rounds.last_mut().filter(|round| round.closes_at.is_none_or(|end| self.time <= end))
    }
}

impl Round {
    /// When it has closed, and all its answers have arrived.
    pub(super) fn merge_time(&self) -> Option<f64> {
        Some(self.answers.iter().map(|answer| answer.arrival).fold(self.closes_at?, f64::max))
    }
}

impl Learner {
    /// One that has received these versions after its step number `step`.
    pub(super) fn new(versions: &[u64], step: u64) -> Self {
        let held = |&version| HeldFragment { version, since: step, incoming: None };
        Self {
            step_of_call: step,
            answered: 0,
            uplink_free: 0.0,
            downlink_free: 0.0,
            fragments: versions.iter().map(held).collect(),
        }
    }
}
