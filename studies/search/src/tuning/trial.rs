//! One run of a search, and how runs are ranked.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};
use toml::Table;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Trial {
    /// By dotted key.
    pub(super) settings: Table,
    /// `None` until it has ended.
    pub(super) outcome: Option<Outcome>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Outcome {
    pub(super) status: Status,
    /// Its evaluations whose loss is finite.
    pub(super) curve: Vec<Reading>,
}

/// How a trial has ended, from the best way to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Status {
    ReachedTarget,
    Finished,
    StoppedEarly,
    Diverged,
    /// No node was left.
    Failed,
    /// Not even one round fits.
    OverBudget,
}

/// One evaluation.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Reading {
    pub(super) step: u64,
    /// The share of its steps that the trial has taken.
    pub(super) progress: f64,
    pub(super) val_loss: f64,
    pub(super) sim_seconds: f64,
    pub(super) bytes_sent: u64,
    /// The first format of the journal has neither of these.
    #[serde(default)]
    pub(super) collection_seconds: f64,
    #[serde(default)]
    pub(super) collection_bytes: u64,
}

impl Reading {
    /// The time until the cluster holds the model that was scored.
    pub(super) fn seconds(&self) -> f64 {
        self.sim_seconds + self.collection_seconds
    }
}

impl Status {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::ReachedTarget => "reached-target",
            Self::Finished => "finished",
            Self::StoppedEarly => "stopped-early",
            Self::Diverged => "diverged",
            Self::Failed => "failed",
            Self::OverBudget => "over-budget",
        }
    }
}

impl Trial {
    pub(super) fn status(&self) -> Option<Status> {
        Some(self.outcome.as_ref()?.status)
    }

    pub(super) fn last_reading(&self) -> Option<&Reading> {
        self.outcome.as_ref()?.curve.last()
    }

    /// Its last evaluation, if it got to its end or to the target.
    pub(super) fn result(&self) -> Option<&Reading> {
        self.last_reading().filter(|_| self.status() <= Some(Status::Finished))
    }

    /// Its latest loss at this share of its steps, if it got that far.
    pub(super) fn loss_at(&self, progress: f64) -> Option<f64> {
        let curve = &self.outcome.as_ref()?.curve;
        let reading = curve.iter().rfind(|reading| reading.progress <= progress)?;
        (curve.last()?.progress >= progress).then_some(reading.val_loss)
    }

    fn compare(&self, other: &Self) -> Ordering {
        self.score().partial_cmp(&other.score()).unwrap_or(Ordering::Equal)
    }

    /// Less is better. Among trials that reached the target, the time decides before the loss.
    fn score(&self) -> (Option<Status>, f64, f64) {
        let last = self.last_reading();
        let has_reached = self.status() == Some(Status::ReachedTarget);
        let seconds = last.filter(|_| has_reached).map_or(0.0, Reading::seconds);
        (self.status(), seconds, last.map_or(f64::INFINITY, |it| it.val_loss))
    }
}

/// Those that have ended, the best first, and of equals the earlier.
pub(super) fn ranked(trials: &[Trial]) -> Vec<&Trial> {
    let mut ended: Vec<_> = trials.iter().filter(|trial| trial.outcome.is_some()).collect();
    ended.sort_by(|a, b| a.compare(b));
    ended
}

/// The best trial, if any has a [`result`](Trial::result); of equals, the earlier.
pub(super) fn winner(trials: &[Trial]) -> Option<&Trial> {
    trials
        .iter()
        .filter(|trial| trial.outcome.is_some() && trial.result().is_some())
        .min_by(|a, b| a.compare(b))
}

/// The trials that the next ones are chosen and judged by: of a long search, the best and the latest. With
/// all, its time would grow with the square of its trials.
pub(super) fn remembered(trials: &[Trial]) -> Vec<Trial> {
    const BEST: usize = 20;
    const LATEST: usize = 108;
    let (older, latest) = trials.split_at(trials.len().saturating_sub(LATEST));
    let mut best = Vec::from_iter(0..older.len());
    if best.len() > BEST {
        best.select_nth_unstable_by(BEST, |&a, &b| older[a].compare(&older[b]).then(a.cmp(&b)));
        best.truncate(BEST);
        best.sort_unstable();
    }
    best.into_iter().map(|at| &older[at]).chain(latest).cloned().collect()
}
