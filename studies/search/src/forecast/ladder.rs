//! One strategy's runs, gathered by size and tokens. All figures here are natural logarithms.

use super::observation::Observation;

/// Sizes or tokens that differ by less than this share are the same.
const NEAR: f64 = 0.02;

/// A size and a number of tokens, or the distance between two such.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub(super) size: f64,
    /// Zero if they are not known.
    pub(super) tokens: f64,
}

impl Place {
    pub(super) fn of(run: &Observation) -> Self {
        Self { size: run.params.ln(), tokens: run.tokens.map_or(0.0, f64::ln) }
    }

    pub(super) fn is_near(self, other: Self) -> bool {
        (self.size - other.size).abs() < NEAR && (self.tokens - other.tokens).abs() < NEAR
    }
}

/// A run's loss, or its gap to the baseline.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sample {
    seed: Option<u64>,
    pub(super) value: f64,
}

/// The runs at one place.
#[derive(Clone, Debug)]
pub(super) struct Rung {
    pub(super) place: Place,
    pub(super) samples: Vec<Sample>,
}

impl Rung {
    pub(super) fn mean(&self) -> f64 {
        mean(self.samples.iter().map(|sample| sample.value))
    }

    /// Each run less the baseline's with its seed, or else less the mean of the baseline's.
    fn gaps_to(&self, baseline: &Self) -> Self {
        let gap = |own: &Sample| {
            let twin = baseline.samples.iter().find(|it| it.seed.is_some() && it.seed == own.seed);
            Sample { value: own.value - twin.map_or(baseline.mean(), |it| it.value), ..*own }
        };
        Self { place: self.place, samples: self.samples.iter().map(gap).collect() }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Ladder {
    /// By size, and then by tokens.
    pub(super) rungs: Vec<Rung>,
}

impl Ladder {
    /// The order of the runs has no effect, and a copy of a run with a seed counts once.
    pub(super) fn of(mut runs: Vec<&Observation>) -> Self {
        runs.sort_by(|a, b| {
            let by_tokens = Place::of(a).tokens.total_cmp(&Place::of(b).tokens);
            let by_place = a.params.total_cmp(&b.params).then(by_tokens);
            by_place.then(a.seed.cmp(&b.seed)).then(a.loss.total_cmp(&b.loss))
        });
        runs.dedup_by(|a, b| a.seed.is_some() && a == b);
        let mut rungs = Vec::<Rung>::new();
        for run in runs {
            let place = Place::of(run);
            let sample = Sample { seed: run.seed, value: run.loss.ln() };
            match rungs.iter_mut().find(|rung| rung.place.is_near(place)) {
                Some(rung) => rung.samples.push(sample),
                None => rungs.push(Rung { place, samples: vec![sample] }),
            }
        }
        Self { rungs }
    }

    /// The gaps at the places that both have.
    pub(super) fn gaps_to(&self, baseline: &Self) -> Self {
        let gaps = |own: &Rung| {
            Some(own.gaps_to(baseline.rungs.iter().find(|it| it.place.is_near(own.place))?))
        };
        Self { rungs: self.rungs.iter().filter_map(gaps).collect() }
    }

    pub(super) fn places(&self) -> impl ExactSizeIterator<Item = Place> {
        self.rungs.iter().map(|rung| rung.place)
    }

    /// How many different sizes it has.
    pub(super) fn sizes(&self) -> usize {
        let mut sizes: Vec<_> = self.places().map(|place| place.size).collect();
        sizes.dedup_by(|larger, smaller| *larger - *smaller < NEAR);
        sizes.len()
    }

    pub(super) fn centre(&self) -> Place {
        Place {
            size: mean(self.places().map(|place| place.size)),
            tokens: mean(self.places().map(|place| place.tokens)),
        }
    }

    /// Between the runs of one rung, pooled over all rungs. Zero if no run was repeated.
    pub(super) fn variance_of_seeds(&self) -> f64 {
        let mut squares = 0.0;
        let mut repeats = 0;
        for rung in &self.rungs {
            let mean = rung.mean();
            squares += rung.samples.iter().map(|it| (it.value - mean).powi(2)).sum::<f64>();
            repeats += rung.samples.len() - 1;
        }
        squares / repeats.max(1) as f64
    }
}

pub(super) fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len();
    values.sum::<f64>() / count as f64
}
