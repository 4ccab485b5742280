//! The baseline's law, the other strategies' gaps to it, and what they forecast together.

use std::path::Path;

use manynode_base::{Error, Result, listener};
use manynode_report::find_runs;
use serde::Serialize;

use super::curve::{Curve, Interval};
use super::form::Quantity;
use super::ladder::{Ladder, Place};
use super::law::Law;
use super::observation::{Observation, of_table, require_positive};
use super::runs::of_runs;

/// Fewer cannot show how a curve bends.
pub(super) const LEAST_SIZES: usize = 3;
/// A fit takes time with the cube of this.
const MOST_RUNGS: usize = 200;

/// How the loss of some strategies falls with the size of the model, as `manynode forecast` finds it.
pub struct Scaling {
    /// The baseline's.
    pub(super) law: Law,
    /// The baseline first.
    pub(super) strategies: Vec<Fitted>,
    has_tokens: bool,
}

pub(super) struct Fitted {
    pub(super) name: String,
    pub(super) ladder: Ladder,
    course: Course,
}

/// What a strategy's forecast follows from.
enum Course {
    Baseline,
    Gap(Curve),
    /// Too few of its runs have the size and tokens of one of the baseline's.
    Apart(Law),
}

/// What one strategy is expected to reach. Each interval is meant to hold nine in ten such runs.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Forecast {
    /// Its name in the observations.
    pub strategy: String,
    /// The size that the forecast is for.
    pub params: f64,
    /// The tokens that it is for, if the observations have any.
    pub tokens: Option<f64>,
    /// The median.
    pub loss: f64,
    /// The lower end of its interval.
    pub loss_low: f64,
    /// The upper end.
    pub loss_high: f64,
    /// The strategy that gaps are counted from.
    pub baseline: String,
    /// The loss over the baseline's, less 1. It is usually known far better than either.
    pub gap: f64,
    /// The lower end of its interval.
    pub gap_low: f64,
    /// The upper end.
    pub gap_high: f64,
    /// The other strategies whose gap's interval overlaps this one's, the best first.
    pub too_close_to: Vec<String>,
}

impl Scaling {
    /// Fits the runs in tables, and in or below folders.
    pub fn read(sources: &[impl AsRef<Path>], baseline: Option<&str>) -> Result<Self> {
        let mut observations = Vec::new();
        let mut folders = Vec::new();
        for path in sources.iter().map(AsRef::as_ref) {
            if path.is_dir() {
                folders.extend(find_runs(path)?);
            } else {
                observations.extend(of_table(path)?);
            }
        }
        observations.extend(of_runs(&folders)?);
        Self::fit(&observations, baseline)
    }

    /// Fits the strategies that have at least three sizes, and warns of the others. The baseline is by
    /// default the data-parallel strategy, or else the first.
    pub fn fit(observations: &[Observation], baseline: Option<&str>) -> Result<Self> {
        observations.iter().try_for_each(Observation::check)?;
        let has_tokens = observations.iter().any(|it| it.tokens.is_some());
        if has_tokens && observations.iter().any(|it| it.tokens.is_none()) {
            return Err(Error::setting("tokens", "must be given for every run, or for none"));
        }
        let mut strategies = with_enough_sizes(observations)?;
        let position = position_of_baseline(&strategies, baseline)?;
        strategies[..=position].rotate_right(1);

        let no_fit = |name: &str| Error::setting("forecast", format!("found no fit for `{name}`"));
        let baseline = strategies[0].ladder.clone();
        let law = Law::fit(&baseline).ok_or_else(|| no_fit(&strategies[0].name))?;
        for strategy in &mut strategies[1..] {
            let gaps = strategy.ladder.gaps_to(&baseline);
            let course = if gaps.sizes() >= LEAST_SIZES {
                Curve::fit(Quantity::Gap, &gaps, law.has_tokens).map(Course::Gap)
            } else {
                Law::fit(&strategy.ladder).map(Course::Apart)
            };
            strategy.course = course.ok_or_else(|| no_fit(&strategy.name))?;
        }
        Ok(Self { law, strategies, has_tokens })
    }

    /// The size of the largest run that was fitted.
    pub fn largest_params(&self) -> f64 {
        let places = self.strategies.iter().flat_map(|it| it.ladder.places());
        places.map(|place| place.size).fold(f64::MIN, f64::max).exp().round()
    }

    /// Each strategy's loss with that many parameters, the best first.
    ///
    /// Without `tokens`, they grow with the size as they do in the runs. If the runs have several lengths for a
    /// size, the tokens for each parameter are those of the largest, longest one.
    pub fn forecast(&self, params: f64, tokens: Option<f64>) -> Result<Vec<Forecast>> {
        require_positive("params", params)?;
        if let Some(tokens) = tokens {
            require_positive("tokens", tokens)?;
            if !self.has_tokens {
                return Err(Error::setting("tokens", "cannot be chosen, since the runs have none"));
            }
        }
        let place = self.law.place(params, tokens)?;
        let of_baseline = self.law.curve.at(place);
        let mut forecasts = Vec::new();
        for strategy in &self.strategies {
            let forecast = match &strategy.course {
                Course::Baseline => Expected { place, loss: of_baseline, gap: Interval::default() },
                Course::Gap(curve) => {
                    let gap = curve.at(place);
                    Expected { place, loss: of_baseline.plus(gap), gap }
                }
                Course::Apart(law) => {
                    let place = law.place(params, tokens)?;
                    let loss = law.curve.at(place);
                    Expected { place, loss, gap: loss.plus(of_baseline.negated()) }
                }
            };
            forecasts.push(self.row(strategy, params, &forecast));
        }
        if !forecasts.iter().all(|it| (it.loss_high + it.gap_high).is_finite()) {
            return Err(Error::setting("params", "is too far from the runs for any forecast"));
        }
        forecasts.sort_by(|a, b| a.loss.total_cmp(&b.loss));
        Ok(forecasts.iter().map(|it| it.among(&forecasts)).collect())
    }

    fn row(&self, strategy: &Fitted, params: f64, expected: &Expected) -> Forecast {
        let Expected { place, loss, gap } = expected;
        Forecast {
            strategy: strategy.name.clone(),
            params,
            tokens: self.has_tokens.then(|| place.tokens.exp().round()),
            loss: loss.middle.exp(),
            loss_low: loss.low.exp(),
            loss_high: loss.high.exp(),
            baseline: self.strategies[0].name.clone(),
            gap: gap.middle.exp_m1(),
            gap_low: gap.low.exp_m1(),
            gap_high: gap.high.exp_m1(),
            too_close_to: Vec::new(),
        }
    }
}

/// A forecast in logarithms.
struct Expected {
    place: Place,
    loss: Interval,
    gap: Interval,
}

impl Forecast {
    /// With those of `all` that it is too close to.
    fn among(&self, all: &[Self]) -> Self {
        let others = all.iter().filter(|it| it.strategy != self.strategy);
        let close = others.filter(|it| it.gap_low <= self.gap_high && self.gap_low <= it.gap_high);
        Self { too_close_to: close.map(|it| it.strategy.clone()).collect(), ..self.clone() }
    }
}

/// At least one, in the order in which they first appear, and none fitted yet.
fn with_enough_sizes(observations: &[Observation]) -> Result<Vec<Fitted>> {
    let mut strategies = Vec::<Fitted>::new();
    for Observation { strategy: name, .. } in observations {
        if strategies.iter().any(|it| it.name == *name) {
            continue;
        }
        let ladder = Ladder::of(observations.iter().filter(|it| it.strategy == *name).collect());
        if ladder.rungs.len() > MOST_RUNGS {
            let problem = format!(
                "takes at most {MOST_RUNGS} pairs of size and tokens, and `{name}` has more; give each run's last loss alone"
            );
            return Err(Error::setting("forecast", problem));
        }
        strategies.push(Fitted { name: name.clone(), ladder, course: Course::Baseline });
    }
    let most = strategies.iter().map(|it| it.ladder.sizes()).max().unwrap_or(0);
    if most < LEAST_SIZES {
        let problem =
            format!("needs a strategy with runs of {LEAST_SIZES} sizes or more, not {most}");
        return Err(Error::setting("forecast", problem));
    }
    for it in strategies.extract_if(.., |it| it.ladder.sizes() < LEAST_SIZES) {
        listener::warn(format!("`{}` is left out: it has fewer than {LEAST_SIZES} sizes", it.name));
    }
    Ok(strategies)
}

fn position_of_baseline(strategies: &[Fitted], chosen: Option<&str>) -> Result<usize> {
    let names: Vec<_> = strategies.iter().map(|it| it.name.as_str()).collect();
    let position = names.iter().position(|&name| name == chosen.unwrap_or("ddp"));
    if let Some(chosen) = chosen {
        let problem = format!("must be one of `{}`, not `{chosen}`", names.join("`, `"));
        return position.ok_or_else(|| Error::setting("baseline", problem));
    }
    let is_data_parallel = |name: &&str| {
        let letters = name.to_lowercase().replace(['-', '_', ' '], "");
        letters.contains("ddp") || letters.contains("dataparallel")
    };
    Ok(position.or(names.iter().position(is_data_parallel)).unwrap_or(0))
}
