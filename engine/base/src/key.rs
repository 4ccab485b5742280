//! Randomness without a generator: a draw is a function of its key, so there is no state to share or save.

/// Names one stream of random numbers, for example `Key::new(seed).with("dropout").at(step)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    /// The root key of a run.
    pub fn new(seed: u64) -> Self {
        Self(split_mix(seed))
    }

    /// An independent key for the named purpose.
    #[must_use]
    pub fn with(self, purpose: &str) -> Self {
        let key = purpose.bytes().fold(self, |key, byte| key.at(byte.into()));
        key.at(u64::MAX)
    }

    /// An independent key for a node, a step or another counter.
    #[must_use]
    #[inline]
    pub fn at(self, index: u64) -> Self {
        Self(split_mix(self.0 ^ split_mix(index)))
    }

    /// The 64 random bits that this key stands for.
    #[inline]
    pub fn bits(self) -> u64 {
        self.0
    }

    /// A number drawn uniformly from `[0, 1)`.
    #[inline]
    pub fn uniform(self) -> f64 {
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }

    /// A number drawn from the standard normal distribution (Box-Muller).
    pub fn normal(self) -> f64 {
        let radius = (-2.0 * (1.0 - self.uniform()).ln()).sqrt();
        radius * (std::f64::consts::TAU * self.at(0).uniform()).cos()
    }

    /// The place of one of `weights`, drawn in proportion to them. One that is 0 is never drawn, unless all are.
    pub fn pick(self, weights: impl Iterator<Item = f64> + Clone) -> usize {
        let mut rest = self.uniform() * weights.clone().sum::<f64>();
        let mut last = 0;
        for (place, weight) in weights.enumerate().filter(|(_, weight)| *weight > 0.0) {
            if rest < weight {
                return place;
            }
            (rest, last) = (rest - weight, place);
        }
        last
    }

    /// The two words that kernels take in place of the key.
    pub fn words(self) -> [u32; 2] {
        [self.0 as u32, (self.0 >> 32) as u32]
    }
}

#[inline]
fn split_mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normal_draws_have_zero_mean_and_unit_variance() {
        let draws: Vec<f64> = (0..100_000).map(|index| Key::new(1).at(index).normal()).collect();
        let moment = |power| draws.iter().map(|draw| draw.powi(power)).sum::<f64>() / 1e5;
        assert!(moment(1).abs() < 0.01 && (moment(2) - 1.0).abs() < 0.02);
    }

    #[test]
    fn keys_depend_on_the_order_of_their_parts() {
        let key = Key::new(0);
        assert_ne!(key.at(1).at(2), key.at(2).at(1));
        assert_ne!(key.with("ab").with("c"), key.with("a").with("bc"));
    }
}
