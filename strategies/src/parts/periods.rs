//! Exchanges that each have a period of their own.

use std::ops::Range;

use manynode_base::Result;
use manynode_base::settings::{SearchRange, check};

/// By default, the moments are averaged once in so many rounds of the weights.
pub(crate) const MOMENT_ROUNDS: u64 = 3;

/// Refuses a period of 0.
pub(crate) fn check_period(key: &str, period: Option<u64>) -> Result<()> {
    check::at_least_one(key, period.unwrap_or(1))
}

/// The periods of a moment that `tune` searches.
pub(crate) fn moment_periods() -> SearchRange {
    SearchRange::one_of([20_u64, 100, 300, 1000]).sets_traffic()
}

/// The first of `steps` by which each of the periods that ends in them has done so.
pub(crate) fn all_ended_by(periods: &[u64], steps: Range<u64>) -> Option<u64> {
    let ends = periods.iter().filter_map(|&period| steps.start.checked_next_multiple_of(period));
    ends.filter(|end| steps.contains(end)).max()
}
