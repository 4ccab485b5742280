use std::time::{Duration, Instant};

use burn::tensor::Device;
use manynode::Result;
use manynode_train::device::synchronise;
use serde::Serialize;

/// The median of some samples, and their quartiles.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Spread {
    pub(super) median: f64,
    pub(super) low: f64,
    pub(super) high: f64,
}

impl Spread {
    pub(super) fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut samples = Vec::from_iter(samples);
        samples.sort_by(f64::total_cmp);
        let quantile = |share: f64| {
            let place = share * (samples.len() - 1) as f64;
            let below = samples[place.floor() as usize];
            let above = samples[place.ceil() as usize];
            below + place.fract() * (above - below)
        };
        Self { median: quantile(0.5), low: quantile(0.25), high: quantile(0.75) }
    }
}

/// Something to time, which is repeated within one sample often enough to hide the wait for the device.
pub(super) struct Timer<'a> {
    device: &'a Device,
    repeats: u32,
}

impl<'a> Timer<'a> {
    /// Warms `work` up, and finds how many repeats take about `sample`.
    pub(super) fn new(
        device: &'a Device,
        sample: Duration,
        mut work: impl FnMut() -> Result<()>,
    ) -> Result<Self> {
        let mut timer = Self { device, repeats: 1 };
        timer.seconds(&mut work)?;
        timer.repeats = (sample.as_secs_f64() / timer.seconds(work)?).clamp(1.0, 1000.0) as u32;
        Ok(timer)
    }

    /// The time of one call, from an idle device to an idle device.
    pub(super) fn seconds(&self, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
        synchronise(self.device)?;
        let start = Instant::now();
        (0..self.repeats).try_for_each(|_| work())?;
        synchronise(self.device)?;
        Ok(start.elapsed().as_secs_f64() / f64::from(self.repeats))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_interpolate_between_samples() {
        let Spread { median, low, high } = Spread::of([4.0, 1.0, 3.0, 2.0]);
        assert_eq!([low, median, high], [1.75, 2.5, 3.25]);
    }
}
