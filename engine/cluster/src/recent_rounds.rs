//! A deadline that follows the times of the recent rounds.

use serde::{Deserialize, Serialize};

/// The rounds that a deadline follows.
const REMEMBERED: usize = 5;

/// What such a deadline must remember.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RecentRounds {
    /// When the last round's exchange ended.
    start: f64,
    /// How long each round took until half of its nodes were ready, or until it closed if that was sooner.
    seconds: Vec<f64>,
}

impl RecentRounds {
    /// When the round at hand has taken `factor` times as long as usual; `None` before the first has ended.
    pub(crate) fn deadline(&self, factor: f64) -> Option<f64> {
        lower_median(self.seconds.clone()).map(|usual| self.start + factor * usual)
    }

    /// Notes a round in which half of the nodes were ready at `half_ready`, and whose exchange has ended.
    pub(crate) fn note(&mut self, half_ready: f64, end: f64) {
        // An exchange that follows another at once is no round.
        if half_ready > self.start {
            self.seconds.push(half_ready - self.start);
            self.seconds.drain(..self.seconds.len().saturating_sub(REMEMBERED));
        }
        self.start = end;
    }
}

pub(crate) fn lower_median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len().saturating_sub(1) / 2).copied()
}
