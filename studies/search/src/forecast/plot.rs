//! Loss against size, with the fit and its band.

use manynode_base::Result;
use manynode_figures::plots::{Chart, Line, Unit};

use super::ladder::Rung;
use super::scaling::Scaling;

/// The straight pieces of a curve.
const PIECES: u32 = 24;

impl Scaling {
    /// An SVG of the mean losses that were measured, and of each strategy's forecast with its interval, from
    /// the smallest run up to `params`. All sizes have as many tokens for each parameter as that one.
    pub fn plot(&self, params: f64, tokens: Option<f64>) -> Result<String> {
        let ranking = self.forecast(params, tokens)?;
        let places = self.strategies.iter().flat_map(|it| it.ladder.places());
        let smallest = places.map(|place| place.size.exp()).fold(params, f64::min);
        let largest = self.largest_params().max(params);
        let mut forecasts = Vec::new();
        for piece in 0..=PIECES {
            let size = smallest * (largest / smallest).powf(f64::from(piece) / f64::from(PIECES));
            let tokens = tokens.filter(|_| self.law.has_tokens).map(|it| it * size / params);
            forecasts.extend(self.forecast(size, tokens)?);
        }

        let mut lines = Vec::new();
        let mut marks = Vec::new();
        for (style, label) in ranking.into_iter().map(|it| it.strategy).enumerate() {
            let own = self.strategies.iter().filter(|it| it.name == label);
            let measured = own.flat_map(|it| &it.ladder.rungs).map(mark).collect();
            let own = forecasts.iter().filter(|it| it.strategy == label);
            let points = own.map(|it| [it.params, it.loss, it.loss_low, it.loss_high]).collect();
            marks.push(Line { label: label.clone(), style, points: measured });
            lines.push(Line { label, style, points });
        }
        let axes = [("parameters", Unit::Level), ("loss", Unit::Level)];
        Ok(Chart { axes, lines, is_scatter: false }.svg_with_marks(&marks))
    }
}

fn mark(rung: &Rung) -> [f64; 4] {
    let loss = rung.mean().exp();
    [rung.place.size.exp(), loss, loss, loss]
}
