//! Chooses the settings to try next: first spread over the ranges, and then by a tree-structured Parzen
//! estimator (Bergstra et al., "Algorithms for Hyper-Parameter Optimization", 2011).

use std::convert::Infallible;

use manynode_base::Key;
use manynode_train::Permutation;
use toml::Table;
use tpe::TpeOptimizerBuilder;

use super::dimension::Dimension;
use super::trial::{Trial, ranked};

/// So many trials follow the first one, and lie each in its own slice of every range.
const SPREAD_TRIALS: usize = 7;
/// The share of the trials that the estimator takes for good.
const GOOD_SHARE: f64 = 0.15;
/// It proposes the likeliest of this many draws. With more, it would seldom leave what it knows.
const CANDIDATES: usize = 6;
/// After this many proposals that were of no use, the next ones are drawn evenly.
const GUIDED_ATTEMPTS: u64 = 4;

/// The settings of trial `number`, to try after the `earlier` ones, and beside those that are `under_way`. There is at
/// least one of those. Each `attempt` gives others.
pub(super) fn propose(
    dimensions: &[Dimension],
    number: usize,
    earlier: &[Trial],
    under_way: &[Trial],
    attempt: u64,
    seed: u64,
) -> Table {
    // Trials under way count as the worst, or all of a wave would go to the same place.
    let mut known = ranked(earlier);
    known.extend(under_way);
    let setting = |dimension: &Dimension| {
        // Strategies that share a key start from the same values of it, so that luck favours none.
        let key = Key::new(seed).with("search").with(&dimension.key);
        let draw = key.at(number as u64).at(attempt);
        let position = match attempt {
            0 if number <= SPREAD_TRIALS => Some(spread(number, key, draw)),
            0..GUIDED_ATTEMPTS if number > SPREAD_TRIALS => estimate(dimension, &known, draw),
            _ => None,
        };
        (dimension.key.clone(), dimension.value_at(position.unwrap_or_else(|| draw.uniform())))
    };
    dimensions.iter().map(setting).collect()
}

/// One coordinate of a Latin hypercube.
fn spread(number: usize, key: Key, draw: Key) -> f64 {
    let slice = Permutation::new(key.with("slices"), SPREAD_TRIALS as u32).get(number as u32 - 1);
    (f64::from(slice) + draw.uniform()) / SPREAD_TRIALS as f64
}

/// A position that is likely among the good trials, and not among the others. `ranked` has the best first.
fn estimate(dimension: &Dimension, ranked: &[&Trial], draw: Key) -> Option<f64> {
    let (estimator, end) = match dimension.categories() {
        Some(count) => (tpe::histogram_estimator(), count as f64),
        None => (tpe::parzen_estimator(), 1.0),
    };
    let range = tpe::range(0.0, end).ok()?;
    let mut optimizer = TpeOptimizerBuilder::new()
        .gamma(GOOD_SHARE)
        .candidates(CANDIDATES)
        .build(estimator, range)
        .ok()?;
    for (rank, trial) in ranked.iter().enumerate() {
        let position = trial.settings.get(&dimension.key).and_then(|it| dimension.position_of(it));
        // The estimator's range is open at its end, and it takes NaN for a value that was not used.
        let value = position.map_or(f64::NAN, |position| (position * end).min(end.next_down()));
        optimizer.tell(value, rank as f64).ok()?;
    }
    let value = optimizer.ask(&mut Draws { key: draw, taken: 0 }).ok()?;
    Some(if dimension.categories().is_some() { (value.floor() + 0.5) / end } else { value })
}

/// The project's own generator, for a crate that wants one of `rand`.
struct Draws {
    key: Key,
    taken: u64,
}

impl rand::TryRng for Draws {
    type Error = Infallible;

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        self.taken += 1;
        Ok(self.key.at(self.taken).bits())
    }

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        Ok(self.try_next_u64()? as u32)
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        for byte in bytes {
            *byte = self.try_next_u64()? as u8;
        }
        Ok(())
    }
}
