//! How many times the baseline's tokens a strategy needs for the same loss, against size.
//!
//! Unlike a gap in loss, this means the same for any tokenizer, and however flat the loss has become.

use super::curve::{Curve, Interval};
use super::form::Quantity;
use super::ladder::{Ladder, Place};
use super::observation::Observation;

pub(crate) struct TokenFactor(Curve);

impl TokenFactor {
    /// Each run has its factor as its loss. One size is enough, though it leaves much open.
    pub(crate) fn fit(runs: &[Observation]) -> Option<Self> {
        runs.first()?;
        Curve::fit(Quantity::TokenFactor, &Ladder::of(runs.iter().collect()), false).map(Self)
    }

    /// With that many parameters.
    pub(crate) fn at(&self, params: f64) -> Interval {
        let Interval { low, middle, high } = self.0.at(Place { size: params.ln(), tokens: 0.0 });
        Interval { low: low.exp(), middle: middle.exp(), high: high.exp() }
    }
}
