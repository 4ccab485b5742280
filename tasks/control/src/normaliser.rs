use manynode_train::weights::Weights;
use serde::{Deserialize, Serialize};

/// The running mean and deviation of vectors, by which they are standardised.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Normaliser {
    count: f64,
    mean: Vec<f64>,
    deviation: Vec<f64>,
    /// The sums of squared distances from the mean.
    squares: Vec<f64>,
}

impl Normaliser {
    /// One that has seen nothing, and so changes nothing.
    pub fn new(width: usize) -> Self {
        Self {
            count: 0.0,
            mean: vec![0.0; width],
            deviation: vec![1.0; width],
            squares: vec![0.0; width],
        }
    }

    /// The one that the note of `weights` has under this name: `observations`, or for a critic `values`.
    pub fn saved_with(weights: &Weights, name: &str) -> Option<Self> {
        let mut note: serde_json::Value = serde_json::from_str(weights.note.as_deref()?).ok()?;
        let is_whole = |it: &Self| {
            !it.mean.is_empty() && [it.deviation.len(), it.squares.len()] == [it.mean.len(); 2]
        };
        serde_json::from_value(note.get_mut(name)?.take()).ok().filter(is_whole)
    }

    /// What is subtracted from each value.
    pub fn mean(&self) -> &[f64] {
        &self.mean
    }

    /// What each value is then divided by.
    pub fn deviation(&self) -> &[f64] {
        &self.deviation
    }

    /// Standardises vectors that lie end to end.
    pub fn apply(&self, values: &mut [f32]) {
        for (value, (mean, deviation)) in
            values.iter_mut().zip(self.mean.iter().zip(&self.deviation).cycle())
        {
            *value = (*value - *mean as f32) * (1.0 / deviation) as f32;
        }
    }
}

/// An empty tally: a count, then the sums of the vectors' distances from the mean as it is now, and
/// then the sums of their squares.
pub fn empty_tally(normaliser: &Normaliser) -> Vec<f64> {
    vec![0.0; 1 + 2 * normaliser.mean.len()]
}

/// Adds vectors that lie end to end to a tally.
pub fn add_to_tally(normaliser: &Normaliser, values: &[f32], tally: &mut [f64]) {
    let width = normaliser.mean.len();
    for vector in values.chunks_exact(width) {
        tally[0] += 1.0;
        for (at, (&value, &mean)) in vector.iter().zip(&normaliser.mean).enumerate() {
            let distance = f64::from(value - mean as f32);
            tally[1 + at] += distance;
            tally[1 + width + at] += distance * distance;
        }
    }
}

/// Takes in tallies in their order, but none that is not finite.
pub fn merge_tallies<'a>(
    normaliser: &mut Normaliser,
    tallies: impl IntoIterator<Item = &'a [f64]>,
) {
    let origins = Vec::from_iter(normaliser.mean.iter().map(|&mean| f64::from(mean as f32)));
    let width = normaliser.mean.len();
    for tally in
        tallies.into_iter().filter(|tally| tally[0] > 0.0 && tally.iter().all(|it| it.is_finite()))
    {
        let count = tally[0];
        let total = normaliser.count + tally[0];
        for (at, origin) in origins.iter().enumerate() {
            let sum = tally[1 + at];
            let squares = tally[1 + width + at];
            let gap = origin + sum / count - normaliser.mean[at];
            normaliser.mean[at] += gap * count / total;
            normaliser.squares[at] += (squares - sum * sum / count).max(0.0)
                + gap * gap * normaliser.count * count / total;
            normaliser.deviation[at] = (normaliser.squares[at] / total + 1e-8).sqrt();
        }
        normaliser.count = total;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_tallies_give_the_mean_and_deviation_of_all_values() {
        let mut normaliser = Normaliser::new(1);
        for parts in
            [[&[2.0, 4.0][..], &[4.0]], [&[4.0, 5.0, 5.0], &[7.0, 9.0]], [&[f32::NAN], &[]]]
        {
            let tallies = parts.map(|values| {
                let mut tally = empty_tally(&normaliser);
                add_to_tally(&normaliser, values, &mut tally);
                tally
            });
            merge_tallies(&mut normaliser, tallies.iter().map(Vec::as_slice));
        }
        assert!(
            (normaliser.mean[0] - 5.0).abs() < 1e-6 && (normaliser.deviation[0] - 2.0).abs() < 1e-6
        );
    }
}
