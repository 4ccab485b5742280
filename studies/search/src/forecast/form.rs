//! The forms that a curve may have, and how far it is expected to stray from them.
//!
//! `N` is the size and `D` the tokens. Places are counted from the centre of the runs.

use nalgebra::{DMatrix, DVector};

use super::fade::Fade;
use super::ladder::{Place, mean};

/// The usual distance of a run from the smooth curve, as a share of its loss, beyond the noise of seeds.
const USUAL_SCATTER: f64 = 0.003;
/// Whenever the size grows by a factor of e, the slope of the loss usually strays by this share of itself.
/// That is about how much published laws bend, so the unforeseen is taken to be as large as the foreseen.
const USUAL_DRIFT_OF_SLOPE: f64 = 0.1;
/// The same for a gap, which in published runs fades by about this share.
const USUAL_DRIFT_OF_GAP: f64 = 0.3;
/// Both for a factor on tokens, as shares of it. They are larger since a loss falls slowly with tokens.
const USUAL_SCATTER_OF_TOKENS: f64 = 0.04;
const USUAL_DRIFT_OF_TOKENS: f64 = 0.04;

/// What a curve describes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Quantity {
    /// The logarithm of the loss.
    Loss,
    /// That less the baseline's.
    Gap,
    /// The logarithm of the factor on the baseline's tokens that gives its loss.
    TokenFactor,
}

/// What a curve is fitted to.
pub(super) struct Points {
    pub(super) places: Vec<Place>,
    pub(super) values: DVector<f64>,
    /// Whether tokens are an axis of their own. If not, they are zero in all places.
    pub(super) has_tokens: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Exponents {
    of_size: f64,
    of_tokens: Option<f64>,
}

#[derive(Clone, Debug)]
pub(super) enum Form {
    /// A loss of `A / (N^α D^β)`.
    Power { has_tokens: bool },
    /// A loss of `E + A / N^α + B / D^β` (Hoffmann et al., 2022), with `E`, `A` and `B` near `factors`.
    Floor { exponents: Exponents, factors: DVector<f64> },
    /// A gap of `A / (N^α D^β)`, of either sign.
    Fading(Exponents),
    /// A multiple of what is left under this.
    Faded(Fade),
}

/// A form's value in one place: `level`, plus unknown multiples of the `basis`.
pub(super) struct Terms {
    pub(super) level: f64,
    pub(super) basis: DVector<f64>,
}

impl Quantity {
    /// Those that are equally likely before the points are looked at.
    pub(super) fn forms(self, points: &Points) -> Vec<Form> {
        let has_tokens = points.has_tokens;
        match self {
            Self::Loss => {
                let grid = Exponents::grid(has_tokens, |share| 0.05 * 20_f64.powf(share));
                let floors = grid.into_iter().filter_map(|it| Form::with_floor(it, points));
                floors.chain([Form::Power { has_tokens }]).collect()
            }
            // A gap may also grow slowly.
            Self::Gap => {
                let grid = Exponents::grid(has_tokens, |share| 1.2 * share - 0.2);
                grid.into_iter().map(Form::Fading).collect()
            }
            Self::TokenFactor => {
                let top = points.places.iter().map(|it| it.size).fold(f64::MIN, f64::max);
                Fade::all(top).map(Form::Faded).collect()
            }
        }
    }

    /// The distance of a run from the smooth curve that is likeliest before the points are looked at.
    pub(super) fn usual_scatter(self) -> f64 {
        match self {
            Self::Loss | Self::Gap => USUAL_SCATTER,
            Self::TokenFactor => USUAL_SCATTER_OF_TOKENS,
        }
    }

    /// The factor of the drift that is likeliest before the points' shape is looked at.
    pub(super) fn usual_drift(self, points: &Points) -> f64 {
        let spread_around =
            |centre: f64| mean(points.values.iter().map(|it| (it - centre).powi(2))).sqrt();
        match self {
            Self::Loss => {
                let distances = points.places.iter().map(|it| it.size.powi(2) + it.tokens.powi(2));
                let slope = spread_around(points.values.mean()) / mean(distances).sqrt();
                USUAL_DRIFT_OF_SLOPE * slope
            }
            Self::Gap => USUAL_DRIFT_OF_GAP * spread_around(0.0).hypot(USUAL_SCATTER),
            Self::TokenFactor => USUAL_DRIFT_OF_TOKENS,
        }
    }

    /// The covariance of the drift in two places, for a factor of one.
    ///
    /// Outwards from the centre, the slope of a loss takes a random walk, and so does a gap itself.
    pub(super) fn covariance(self, a: Place, b: Place) -> f64 {
        let along_axis = |a: f64, b: f64| {
            let near = a.abs().min(b.abs());
            let far = a.abs().max(b.abs());
            match self {
                _ if a * b <= 0.0 => 0.0,
                Self::Loss => near * near * (3.0 * far - near) / 6.0,
                Self::Gap | Self::TokenFactor => near,
            }
        };
        along_axis(a.size, b.size) + along_axis(a.tokens, b.tokens)
    }
}

impl Exponents {
    /// `exponent` is given shares from 0 to 1.
    fn grid(has_tokens: bool, exponent: impl Fn(f64) -> f64) -> Vec<Self> {
        let steps = if has_tokens { 12 } else { 24 };
        let values: Vec<_> = (0..=steps).map(|at| exponent(at as f64 / steps as f64)).collect();
        let mut grid = Vec::new();
        for &of_size in &values {
            if has_tokens {
                grid.extend(values.iter().map(|&it| Self { of_size, of_tokens: Some(it) }));
            } else {
                grid.push(Self { of_size, of_tokens: None });
            }
        }
        grid
    }

    /// `1`, `1 / N^α` and perhaps `1 / D^β`.
    fn powers(self, place: Place) -> DVector<f64> {
        let mut powers = vec![1.0, (-self.of_size * place.size).exp()];
        powers.extend(self.of_tokens.map(|it| (-it * place.tokens).exp()));
        DVector::from_vec(powers)
    }
}

impl Form {
    /// With the factors of the least relative errors, unless one of them is not positive.
    fn with_floor(exponents: Exponents, points: &Points) -> Option<Self> {
        let relative = |(&place, value): (&Place, &f64)| exponents.powers(place) / value.exp();
        let columns: Vec<_> = points.places.iter().zip(&points.values).map(relative).collect();
        let design = DMatrix::from_columns(&columns);
        let factors = (&design * design.transpose()).cholesky()?.solve(&design.column_sum());
        factors.iter().all(|&it| it > 0.0).then_some(Self::Floor { exponents, factors })
    }

    pub(super) fn terms(&self, place: Place) -> Terms {
        match self {
            Self::Power { has_tokens } => {
                let mut basis = vec![1.0, place.size];
                basis.extend(has_tokens.then_some(place.tokens));
                Terms { level: 0.0, basis: DVector::from_vec(basis) }
            }
            // The logarithm is nearly linear in small changes of the factors.
            Self::Floor { exponents, factors } => {
                let powers = exponents.powers(place);
                let loss = powers.dot(factors);
                Terms { level: loss.ln(), basis: powers / loss }
            }
            Self::Fading(Exponents { of_size, of_tokens }) => {
                let decay = of_size * place.size + of_tokens.unwrap_or(0.0) * place.tokens;
                Terms { level: 0.0, basis: DVector::from_element(1, (-decay).exp()) }
            }
            Self::Faded(fade) => {
                Terms { level: 0.0, basis: DVector::from_element(1, fade.left_at(place.size)) }
            }
        }
    }
}
