//! Loss against size, and the gap against size, with the fit and its band.

use manynode_base::Result;
use manynode_figures::plots::{Chart, Line, Unit};

use super::ladder::{Ladder, Rung};
use super::scaling::{Forecast, Scaling};

/// The straight pieces of a curve.
const PIECES: u32 = 24;

impl Scaling {
    /// An SVG of the mean losses that were measured, and of each strategy's forecast with its interval, from
    /// the smallest run up to `params`. All sizes have as many tokens for each parameter as that one.
    pub fn plot(&self, params: f64, tokens: Option<f64>) -> Result<String> {
        Ok(Fits::up_to(self, params, tokens)?.of_losses())
    }
}

/// The forecasts from the smallest run up to some size, for plots.
pub(crate) struct Fits<'a> {
    scaling: &'a Scaling,
    /// The strategies to draw. A strategy's place here is its style.
    pub(crate) names: Vec<String>,
    /// By size.
    forecasts: Vec<Forecast>,
}

impl<'a> Fits<'a> {
    /// Of all strategies, the one with the best loss at `params` first.
    pub(crate) fn up_to(scaling: &'a Scaling, params: f64, tokens: Option<f64>) -> Result<Self> {
        let names = scaling.forecast(params, tokens)?.into_iter().map(|it| it.strategy).collect();
        let places = scaling.strategies.iter().flat_map(|it| it.ladder.places());
        let smallest = places.map(|place| place.size.exp()).fold(params, f64::min);
        let largest = scaling.largest_params().max(params);
        let mut forecasts = Vec::new();
        for piece in 0..=PIECES {
            let size = smallest * (largest / smallest).powf(f64::from(piece) / f64::from(PIECES));
            let tokens = tokens.filter(|_| scaling.law.has_tokens).map(|it| it * size / params);
            forecasts.extend(scaling.forecast(size, tokens)?);
        }
        Ok(Self { scaling, names, forecasts })
    }

    /// An SVG of the losses.
    pub(crate) fn of_losses(&self) -> String {
        let lines = self.lines(|it| [it.params, it.loss, it.loss_low, it.loss_high]);
        let marks = self.marks(None, f64::exp);
        let axes = [("parameters", Unit::Size), ("loss", Unit::Level)];
        Chart { axes, lines, is_scatter: false }.svg_with_marks(&marks)
    }

    /// An SVG of the gaps to the baseline, or `None` if there is no other strategy.
    pub(crate) fn of_gaps(&self) -> Option<String> {
        let [baseline, _, ..] = &self.scaling.strategies[..] else { return None };
        let lines = self.lines(|it| [it.params, it.gap, it.gap_low, it.gap_high]);
        let marks = self.marks(Some(&baseline.ladder), f64::exp_m1);
        let title = format!("loss above {}", baseline.name);
        let axes = [("parameters", Unit::Size), (title.as_str(), Unit::Share)];
        Some(Chart { axes, lines, is_scatter: false }.svg_with_marks(&marks))
    }

    fn lines(&self, point: fn(&Forecast) -> [f64; 4]) -> Vec<Line> {
        self.for_each(|name| {
            self.forecasts.iter().filter(|it| it.strategy == name).map(point).collect()
        })
    }

    /// What was measured, less the `baseline` if there is one. `plain` undoes the logarithm.
    fn marks(&self, baseline: Option<&Ladder>, plain: fn(f64) -> f64) -> Vec<Line> {
        let mark = |rung: Rung| {
            let mean = plain(rung.mean());
            [rung.place.size.exp(), mean, mean, mean]
        };
        self.for_each(|name| {
            let own = self.scaling.strategies.iter().filter(|it| it.name == name);
            let ladders = own.map(|own| match baseline {
                Some(baseline) => own.ladder.gaps_to(baseline),
                None => own.ladder.clone(),
            });
            ladders.flat_map(|it| it.rungs).map(mark).collect()
        })
    }

    fn for_each(&self, points: impl Fn(&str) -> Vec<[f64; 4]>) -> Vec<Line> {
        let line = |(style, name): (usize, &String)| Line {
            label: name.clone(),
            style,
            points: points(name),
        };
        self.names.iter().enumerate().map(line).collect()
    }
}
