use serde::{Deserialize, Serialize};

/// How a figure is spread over clients, each of which counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Spread {
    /// The mean.
    pub mean: f64,
    /// The root of the mean squared distance from that.
    pub std: f64,
    /// The 10th percentile, interpolated between two clients where need be.
    pub p10: f64,
    /// The median.
    pub median: f64,
    /// The 90th percentile.
    pub p90: f64,
}

impl Spread {
    /// `None` without values.
    pub(crate) fn of(mut values: Vec<f64>) -> Option<Self> {
        let last = values.len().checked_sub(1)?;
        values.sort_unstable_by(f64::total_cmp);
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count;
        let quantile = |share: f64| {
            let place = share * last as f64;
            let below = values[place as usize];
            below + place.fract() * (values[place.ceil() as usize] - below)
        };
        let [p10, median, p90] = [0.1, 0.5, 0.9].map(quantile);
        Some(Self { mean, std: variance.sqrt(), p10, median, p90 })
    }
}
