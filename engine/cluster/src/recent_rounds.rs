//! A deadline that follows the times of the recent rounds.

use serde::{Deserialize, Serialize};

use super::Timing;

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

impl Timing {
    /// When a round closes whose members are ready at these times; infinity if it waits for all.
    pub fn closing_time(&self, ready: impl Iterator<Item = f64> + Clone) -> f64 {
        let by_settings = self.cluster.closing_time(ready.clone());
        let Some((factor, recent)) =
            self.cluster.deadline_factor.zip(self.clock.recent_rounds.as_ref())
        else {
            return by_settings;
        };
        let Some(usual) = lower_median(recent.seconds.clone()) else { return by_settings };
        let first_ready = ready.fold(f64::INFINITY, f64::min);
        by_settings.min(first_ready.max(recent.start + factor * usual))
    }

    /// When half of these nodes were ready, as a round that closed at `closed_at` has seen it; `None`
    /// unless the deadline follows that.
    pub fn half_ready(&self, nodes: impl Iterator<Item = usize>, closed_at: f64) -> Option<f64> {
        self.cluster.deadline_factor?;
        lower_median(nodes.map(|node| self.clock.ready(node).min(closed_at)).collect())
    }

    /// Notes a round in which half of the nodes were ready at `half_ready`, and whose exchange has ended.
    pub fn note_round(&mut self, half_ready: f64, end: f64) {
        let RecentRounds { start, seconds } = self.clock.recent_rounds.get_or_insert_default();
        // An exchange that follows another at once is no round.
        if half_ready > *start {
            seconds.push(half_ready - *start);
            seconds.drain(..seconds.len().saturating_sub(REMEMBERED));
        }
        *start = end;
    }
}

fn lower_median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len().saturating_sub(1) / 2).copied()
}
