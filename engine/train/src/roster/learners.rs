//! What is under way between a syncer and its learners. A checkpoint holds it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SyncerState {
    /// The latest moment that has been handled.
    pub(crate) time: f64,
    /// The calls so far.
    pub(crate) calls: u64,
    /// The calls that have not been merged, from the oldest. Only the last can still take answers.
    pub(crate) rounds: Vec<Round>,
    /// How often each fragment has been merged.
    pub(crate) versions: Vec<u64>,
    /// `None` for a learner that is down.
    pub(crate) learners: Vec<Option<Learner>>,
}

/// A call for one fragment, with its answers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Round {
    pub(crate) fragment: usize,
    pub(crate) answers: Vec<Answer>,
    /// The end of its grace period, once it has a quorum.
    pub(crate) closes_at: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub(crate) node: usize,
    /// The steps that it holds.
    pub(crate) steps: u64,
    /// When it has reached the syncer.
    pub(crate) arrival: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Learner {
    /// The first of its steps that ended at the latest call or after it.
    pub(crate) step_of_call: u64,
    /// The number of the last call that it answered.
    pub(crate) answered: u64,
    /// When each direction of its link will have carried all that it was given.
    pub(crate) uplink_free: f64,
    pub(crate) downlink_free: f64,
    pub(crate) fragments: Vec<HeldFragment>,
}

/// A learner's copy of a fragment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct HeldFragment {
    pub(crate) version: u64,
    /// The step after which the learner received it.
    pub(crate) since: u64,
    /// A newer version that has been sent to it.
    pub(crate) incoming: Option<Download>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Download {
    pub(crate) version: u64,
    pub(crate) arrival: f64,
}

impl SyncerState {
    /// With no learner up yet.
    pub(crate) fn new(nodes: usize, fragments: usize) -> Self {
        Self {
            time: 0.0,
            calls: 0,
            rounds: Vec::new(),
            versions: vec![0; fragments],
            learners: vec![None; nodes],
        }
    }

    /// The round that takes answers now.
    pub(crate) fn open_round(&mut self) -> Option<&mut Round> {
        self.rounds.last_mut().filter(|round| round.closes_at.is_none_or(|end| self.time <= end))
    }
}

impl Round {
    /// When it has closed, and all its answers have arrived.
    pub(crate) fn merge_time(&self) -> Option<f64> {
        Some(self.answers.iter().map(|answer| answer.arrival).fold(self.closes_at?, f64::max))
    }
}

impl Learner {
    /// One that has received these versions after its step number `step`.
    pub(crate) fn new(versions: &[u64], step: u64) -> Self {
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
