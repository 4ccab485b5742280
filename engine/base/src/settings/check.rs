//! The usual checks of a setting. Each takes its dotted key and its value.

use crate::{Result, require};

/// Refuses 0.
pub fn at_least_one<T: TryInto<u64>>(key: &str, count: T) -> Result<()> {
    require(count.try_into().is_ok_and(|count| count > 0), key, "1 or more", 0)
}

/// Refuses a number outside `[0, 1]`.
pub fn share(key: &str, share: f64) -> Result<()> {
    require((0.0..=1.0).contains(&share), key, "from 0 to 1", share)
}

/// Refuses a number outside `(0, 1]`.
pub fn positive_share(key: &str, share: f64) -> Result<()> {
    require(share > 0.0 && share <= 1.0, key, "above 0 and at most 1", share)
}

/// Refuses a number outside `[0, 1)`, as a momentum must not be.
pub fn below_one(key: &str, factor: f64) -> Result<()> {
    require((0.0..1.0).contains(&factor), key, "at least 0 and below 1", factor)
}

/// Refuses a number that is negative, or not finite as an `f32`.
pub fn non_negative(key: &str, size: f64) -> Result<()> {
    require((0.0..=f32::MAX.into()).contains(&size), key, "a finite number, 0 or more", size)
}

/// Applies `check` to a setting that need not be set.
pub fn if_set<T>(
    check: impl FnOnce(&str, T) -> Result<()>,
) -> impl FnOnce(&str, Option<T>) -> Result<()> {
    |key, value| value.map_or(Ok(()), |value| check(key, value))
}

/// Calls a check. Going through this gives a closure in [`settings!`](crate::settings!) its types.
pub fn apply<T: Clone>(
    key: &str,
    value: &T,
    check: impl FnOnce(&str, T) -> Result<()>,
) -> Result<()> {
    check(key, value.clone())
}
