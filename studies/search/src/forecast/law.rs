//! One strategy's loss against size, and against tokens if its runs can tell the two apart.

use manynode_base::{Error, Result};

use super::curve::Curve;
use super::form::Quantity;
use super::ladder::{Ladder, Place};

/// Tokens are an axis of their own if they vary by this factor, beyond what follows from the size.
const LEAST_VARIATION: f64 = 1.5;
/// A law with both axes has three factors, so it takes more rungs than that.
const LEAST_RUNGS_FOR_TOKENS: usize = 4;
/// Otherwise, tokens that are asked for must be within this factor of those that follow from the size.
const TOLERANCE: f64 = 1.2;

pub(super) struct Law {
    pub(super) curve: Curve,
    /// Whether tokens are an axis of their own.
    pub(super) has_tokens: bool,
    /// The tokens of a size for which none are asked.
    usual: Trend,
}

/// Tokens as a power of the size.
struct Trend {
    through: Place,
    exponent: f64,
}

impl Trend {
    fn fit(ladder: &Ladder) -> Self {
        let centre = ladder.centre();
        let moment = |of: fn(Place) -> f64| -> f64 {
            ladder.places().map(|it| (it.size - centre.size) * (of(it) - of(centre))).sum()
        };
        Self { through: centre, exponent: moment(|it| it.tokens) / moment(|it| it.size) }
    }

    fn tokens(&self, size: f64) -> f64 {
        self.through.tokens + self.exponent * (size - self.through.size)
    }
}

impl Law {
    pub(super) fn fit(ladder: &Ladder) -> Option<Self> {
        let trend = Trend::fit(ladder);
        let excesses = || ladder.places().map(|place| place.tokens - trend.tokens(place.size));
        let variation = excesses().reduce(f64::max)? - excesses().reduce(f64::min)?;
        let has_tokens =
            variation >= LEAST_VARIATION.ln() && ladder.rungs.len() >= LEAST_RUNGS_FOR_TOKENS;
        let as_largest_run = Trend { through: ladder.places().last()?, exponent: 1.0 };
        let usual = if has_tokens { as_largest_run } else { trend };
        Some(Self { curve: Curve::fit(Quantity::Loss, ladder, has_tokens)?, has_tokens, usual })
    }

    /// Refuses tokens about which the runs say nothing.
    pub(super) fn place(&self, params: f64, tokens: Option<f64>) -> Result<Place> {
        let size = params.ln();
        let usual = self.usual.tokens(size);
        match tokens.map(f64::ln) {
            Some(tokens) if self.has_tokens => Ok(Place { size, tokens }),
            Some(tokens) if (tokens - usual).abs() > TOLERANCE.ln() => {
                let problem = format!(
                    "must be about {:.2e} at this size, since the runs' tokens follow from their sizes; add longer or shorter runs",
                    usual.exp()
                );
                Err(Error::setting("tokens", problem))
            }
            _ => Ok(Place { size, tokens: usual }),
        }
    }
}
