//! A curve through a ladder, with what is not known about it.
//!
//! A run's value is the sum of a [`Form`], a drift away from that form, the scatter of its rung and the noise
//! of its seed. Given the form and the sizes of drift and scatter, that is a Gaussian process with a linear
//! trend, whose forecast is normal (Rasmussen and Williams, 2006, section 2.7). Each such candidate on a
//! grid is weighted by how well it explains the runs, so no random numbers are drawn.

use nalgebra::{DMatrix, DVector};

use super::form::{Form, Points, Quantity};
use super::ladder::{Ladder, Place, Rung};

/// The probability below an interval, and that above it.
const TAIL: f64 = 0.05;
/// The logarithms of drift and scatter over their usual sizes. Both have a standard normal prior.
const DRIFTS: [f64; 5] = [-2.0, -1.0, 0.0, 1.0, 2.0];
const SCATTERS: [f64; 7] = [-2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0];
/// A candidate whose log-weight is this far below the best one's is dropped.
const NEGLIGIBLE: f64 = 12.0;

/// A median, and the range that holds nine in ten runs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Interval {
    pub(crate) low: f64,
    pub(crate) middle: f64,
    pub(crate) high: f64,
}

impl Interval {
    pub(crate) const ONE: Self = Self { low: 1.0, middle: 1.0, high: 1.0 };

    /// That of the sum of two independent quantities. It is exact if both are normal.
    pub(super) fn plus(self, other: Self) -> Self {
        let middle = self.middle + other.middle;
        let below = (self.middle - self.low).hypot(other.middle - other.low);
        let above = (self.high - self.middle).hypot(other.high - other.middle);
        Self { low: middle - below, middle, high: middle + above }
    }

    pub(super) fn negated(self) -> Self {
        Self { low: -self.high, middle: -self.middle, high: -self.low }
    }
}

pub(super) struct Curve {
    quantity: Quantity,
    centre: Place,
    points: Points,
    variance_of_seeds: f64,
    forms: Vec<Form>,
    deviations: Vec<Deviation>,
    candidates: Vec<Candidate>,
}

/// One guess at how far runs are from the form.
struct Deviation {
    variance_of_drift: f64,
    variance_of_scatter: f64,
    /// The inverse of the rungs' covariance.
    precision: DMatrix<f64>,
    /// The part of a candidate's log-weight that does not depend on its form.
    log_weight: f64,
}

/// A form, fitted by generalised least squares under a deviation.
struct Candidate {
    /// Its position in the curve's list.
    form: usize,
    /// Likewise.
    deviation: usize,
    log_weight: f64,
    /// The multiples of the form's basis.
    factors: DVector<f64>,
    covariance_of_factors: DMatrix<f64>,
    /// The basis, with a column for each rung, times the precision.
    weighted_basis: DMatrix<f64>,
    /// What the form leaves unexplained, times the precision.
    weighted_residuals: DVector<f64>,
}

/// One candidate's forecast.
struct Normal {
    weight: f64,
    mean: f64,
    deviation: f64,
}

impl Curve {
    /// Tokens are ignored unless it `has_tokens`. `None` if no form can be fitted.
    pub(super) fn fit(quantity: Quantity, ladder: &Ladder, has_tokens: bool) -> Option<Self> {
        let centre = ladder.centre();
        let points = Points {
            places: ladder.places().map(|place| offset(place, centre, has_tokens)).collect(),
            values: DVector::from_vec(ladder.rungs.iter().map(Rung::mean).collect()),
            has_tokens,
        };
        let forms = quantity.forms(&points);
        let deviations = Deviation::grid(quantity, &points, ladder);
        let mut candidates = Vec::new();
        for (position, form) in forms.iter().enumerate() {
            candidates.extend(Candidate::all_of(form, position, &points, &deviations));
        }
        let best = candidates.iter().map(|it| it.log_weight).reduce(f64::max)?;
        candidates.iter_mut().for_each(|it| it.log_weight -= best);
        candidates.retain(|it| it.log_weight > -NEGLIGIBLE);
        let variance_of_seeds = ladder.variance_of_seeds();
        Some(Self { quantity, centre, points, variance_of_seeds, forms, deviations, candidates })
    }

    /// What one more run would give there.
    pub(super) fn at(&self, place: Place) -> Interval {
        let place = offset(place, self.centre, self.points.has_tokens);
        let covariances = self.points.places.iter().map(|&it| self.quantity.covariance(it, place));
        let shared = DVector::from_vec(covariances.collect());
        let variance_around_form = |it: &Deviation| {
            let explained = it.variance_of_drift * shared.dot(&(&it.precision * &shared));
            let unexplained = (self.quantity.covariance(place, place) - explained).max(0.0);
            it.variance_of_drift * unexplained + it.variance_of_scatter + self.variance_of_seeds
        };
        let variances: Vec<_> = self.deviations.iter().map(variance_around_form).collect();
        let terms: Vec<_> = self.forms.iter().map(|form| form.terms(place)).collect();

        let forecast = |it: &Candidate| {
            let terms = &terms[it.form];
            let shared = &shared * self.deviations[it.deviation].variance_of_drift;
            let leverage = &terms.basis - &it.weighted_basis * &shared;
            let variance_of_form = leverage.dot(&(&it.covariance_of_factors * &leverage));
            Normal {
                weight: it.log_weight.exp(),
                mean: terms.level
                    + terms.basis.dot(&it.factors)
                    + shared.dot(&it.weighted_residuals),
                deviation: (variances[it.deviation] + variance_of_form).sqrt(),
            }
        };
        let mixture: Vec<_> = self.candidates.iter().map(forecast).collect();
        let [low, middle, high] = [TAIL, 0.5, 1.0 - TAIL].map(|share| quantile(&mixture, share));
        Interval { low, middle, high }
    }
}

fn offset(place: Place, centre: Place, has_tokens: bool) -> Place {
    let tokens = if has_tokens { place.tokens - centre.tokens } else { 0.0 };
    Place { size: place.size - centre.size, tokens }
}

impl Deviation {
    fn grid(quantity: Quantity, points: &Points, ladder: &Ladder) -> Vec<Self> {
        let count = points.places.len();
        let of_drift = DMatrix::from_fn(count, count, |row, column| {
            quantity.covariance(points.places[row], points.places[column])
        });
        let usual_drift = quantity.usual_drift(points);
        let variance_of_seeds = ladder.variance_of_seeds();
        let guess = |drift: f64, scatter: f64| {
            let variance_of_drift = (usual_drift * drift.exp()).powi(2);
            let variance_of_scatter = (quantity.usual_scatter() * scatter.exp()).powi(2);
            let mut covariance = &of_drift * variance_of_drift;
            for (at, rung) in ladder.rungs.iter().enumerate() {
                covariance[(at, at)] +=
                    variance_of_scatter + variance_of_seeds / rung.samples.len() as f64;
            }
            let factored = covariance.cholesky()?;
            let log_weight = -0.5 * (drift.powi(2) + scatter.powi(2) + factored.ln_determinant());
            let precision = factored.inverse();
            Some(Self { variance_of_drift, variance_of_scatter, precision, log_weight })
        };
        DRIFTS.iter().flat_map(|&drift| SCATTERS.map(|it| guess(drift, it))).flatten().collect()
    }
}

impl Candidate {
    /// One for each deviation. Its weight is the restricted likelihood, which is that of what no choice of the
    /// factors can explain (Harville, 1974), so the scale of a form's basis does not matter.
    fn all_of(
        form: &Form,
        position: usize,
        points: &Points,
        deviations: &[Deviation],
    ) -> Vec<Self> {
        let mut rest = points.values.clone();
        let mut columns = Vec::new();
        for (at, &place) in points.places.iter().enumerate() {
            let terms = form.terms(place);
            rest[at] -= terms.level;
            columns.push(terms.basis);
        }
        let basis = DMatrix::from_columns(&columns);
        let design = basis.transpose();
        let Some(scale) = (&basis * &design).cholesky() else { return Vec::new() };
        let log_scale = scale.ln_determinant();

        let fit = |(at, deviation): (usize, &Deviation)| {
            let weighted_basis = &basis * &deviation.precision;
            let information = (&weighted_basis * &design).cholesky()?;
            let factors = information.solve(&(&weighted_basis * &rest));
            let residuals = &rest - &design * &factors;
            let weighted_residuals = &deviation.precision * &residuals;
            let misfit = residuals.dot(&weighted_residuals);
            let log_weight =
                deviation.log_weight - 0.5 * (misfit + information.ln_determinant() - log_scale);
            log_weight.is_finite().then(|| Self {
                form: position,
                deviation: at,
                log_weight,
                factors,
                covariance_of_factors: information.inverse(),
                weighted_basis,
                weighted_residuals,
            })
        };
        deviations.iter().enumerate().filter_map(fit).collect()
    }
}

/// The value that has `share` of a mixture below it, by bisection.
fn quantile(mixture: &[Normal], share: f64) -> f64 {
    let wanted = share * mixture.iter().map(|it| it.weight).sum::<f64>();
    let mut low = mixture.iter().map(|it| it.mean - 3.0 * it.deviation).fold(f64::MAX, f64::min);
    let mut high = mixture.iter().map(|it| it.mean + 3.0 * it.deviation).fold(f64::MIN, f64::max);
    for _ in 0..48 {
        let middle = f64::midpoint(low, high);
        let weight_below = |it: &Normal| {
            let distance = (it.mean - middle) / it.deviation;
            it.weight * libm::erfc(distance / std::f64::consts::SQRT_2) / 2.0
        };
        if mixture.iter().map(weight_below).sum::<f64>() < wanted {
            low = middle;
        } else {
            high = middle;
        }
    }
    f64::midpoint(low, high)
}
