//! Plays a short run in full, and of a long one a start, a stretch that stands for many, and the rest.

use std::ops::Range;

use super::Plan;
use crate::cluster::Timing;
use crate::{NodeTime, Result, require};

/// About how many steps of single nodes a stretch has.
const STRETCH: u64 = 1 << 19;
/// A stretch of few rounds would be a poor sample, so one may grow to this many.
const WANTED_ROUNDS: u64 = 16;
const LONGEST_STRETCH: u64 = 8 * STRETCH;

/// What some steps cost.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub(super) bytes: f64,
    pub(super) seconds: f64,
    /// The seconds for which a node computes, on average.
    pub(super) computing: f64,
}

impl Totals {
    pub(super) fn plus(self, times: f64, other: Self) -> Self {
        Self {
            bytes: self.bytes + times * other.bytes,
            seconds: self.seconds + times * other.seconds,
            computing: self.computing + times * other.computing,
        }
    }
}

/// The clock that training uses, with a count of bytes that a whole run cannot overflow.
pub(super) struct Meter {
    pub(super) timing: Timing,
    bytes: u128,
    params: usize,
}

impl Meter {
    pub(super) fn new(plan: &Plan) -> Self {
        let mut timing = Timing::new(&plan.cluster, plan.nodes, plan.seed);
        timing.ledger.give_up("it is a plan");
        Self { timing, bytes: 0, params: plan.layout.width() }
    }

    /// Must follow each step that has sent anything.
    pub(super) fn count_bytes(&mut self) -> Result<()> {
        let bytes = self.timing.clock.take_bytes();
        self.bytes += u128::from(bytes);
        let allowed = "few enough for the bytes of a round to be counted";
        require(bytes < u64::MAX, "params", allowed, self.params)
    }

    pub(super) fn totals(&self) -> Totals {
        let seconds = self.timing.present();
        let utilisation = NodeTime::utilisation(&self.timing.node_times(seconds)).unwrap_or(0.0);
        Totals { bytes: self.bytes as f64, seconds, computing: utilisation * seconds }
    }
}

/// What was played of some steps, and what was left out.
pub(super) struct Played {
    /// The totals after the last step, without the stretches that were left out.
    pub(super) totals: Totals,
    pub(super) stretch: Totals,
    pub(super) stretches_left_out: u64,
}

/// The steps in a stretch: whole periods, and more if each `spacing` steps are played as one.
pub(super) fn stretch_steps(nodes: usize, period: u64, spacing: u64) -> u64 {
    let affordable = |budget: u64| (budget / nodes as u64).max(1).saturating_mul(spacing);
    let wanted = period.saturating_mul(WANTED_ROUNDS);
    let steps = wanted.clamp(affordable(STRETCH), affordable(LONGEST_STRETCH));
    steps.checked_next_multiple_of(period).unwrap_or(u64::MAX)
}

/// Whether playing a run of `steps` would take too long, because even one stretch is.
pub(super) fn is_too_long(nodes: usize, steps: u64, stretch: u64) -> bool {
    steps.min(stretch).saturating_mul(nodes as u64) > 2 * LONGEST_STRETCH
}

/// Plays the steps after `steps.start` up to `steps.end`. `play` does so for a part, and gives the totals.
pub(super) fn play_scaled(
    steps: Range<u64>,
    stretch: u64,
    mut play: impl FnMut(Range<u64>) -> Result<Totals>,
) -> Result<Played> {
    let stretches_left_out = ((steps.end - steps.start) / stretch).saturating_sub(2);
    let last = steps.end - stretches_left_out * stretch;
    let stretch_start = steps.start.saturating_add(stretch).min(last);
    let stretch_end = stretch_start.saturating_add(stretch).min(last);
    let before = play(steps.start..stretch_start)?;
    let after = play(stretch_start..stretch_end)?;
    let totals = play(stretch_end..last)?;
    Ok(Played { totals, stretch: after.plus(-1.0, before), stretches_left_out })
}
