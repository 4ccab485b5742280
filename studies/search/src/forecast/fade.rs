//! How a strategy's need for further tokens fades as models grow.
//!
//! The logarithm of its factor falls by a share for each factor of e in size. Within the runs that share is
//! constant. Beyond them it returns to the usual one, around which it wanders as an Ornstein-Uhlenbeck
//! process: a trend among small models says little about models that are a thousand times larger.

/// In the published runs of DiLoCo and MuLoCo, the share is between -0.15 and 0.2.
const USUAL_SHARE: f64 = 0.1;
const SPREAD_OF_SHARE: f64 = 0.15;
/// Among tiny models it varies this many times as much, and is cut down by that when it is carried on.
const EXAGGERATION: f64 = 3.0;
/// A trend lasts for about this many factors of e.
const MEMORY: f64 = 2.0;
/// The middles of nine equally likely parts of a standard normal distribution.
const NORMAL: [f64; 9] = [-1.593, -0.967, -0.589, -0.282, 0.0, 0.282, 0.589, 0.967, 1.593];

/// One course that the fading may take.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fade {
    /// The logarithm of the largest run's size.
    top: f64,
    /// How far the share is from the usual one within the runs, in standard deviations.
    trend: f64,
    /// How far it strays beyond them, in standard deviations.
    luck: f64,
}

impl Fade {
    /// Equally likely ones.
    pub(super) fn all(top: f64) -> impl Iterator<Item = Self> {
        NORMAL.into_iter().flat_map(move |trend| NORMAL.map(|luck| Self { top, trend, luck }))
    }

    /// What is left at the logarithm of a size, of what the largest run has.
    pub(super) fn left_at(self, size: f64) -> f64 {
        let distance = size - self.top;
        if distance <= 0.0 {
            let share = USUAL_SHARE + EXAGGERATION * SPREAD_OF_SHARE * self.trend;
            return (-share * distance).exp();
        }
        let kept = (-distance / MEMORY).exp();
        let variance = (2.0 * distance / MEMORY - 3.0 + 4.0 * kept - kept * kept).max(0.0);
        let straying = self.trend * (1.0 - kept) + self.luck * variance.sqrt();
        (-USUAL_SHARE * distance - SPREAD_OF_SHARE * MEMORY * straying).exp()
    }
}
