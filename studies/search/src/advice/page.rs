//! The page of the advice.

use manynode_base::settings::table::plain;
use manynode_figures::plots::{self, Chart, Line, Unit};
use manynode_figures::row;
use manynode_report::{Figure, Page};

use super::climb::Climb;
use super::conclusion::{Conclusion, Finalist};
use super::evidence::Reading;
use super::results::{Advice, Advised};
use super::rungs::LEAST_RUNGS;
use crate::forecast::{Fits, Scaling};

/// The straight pieces of a curve.
const PIECES: u32 = 16;
/// More bands hide each other.
const MOST_CURVES: usize = 4;

pub(super) fn of(Conclusion { advice, finalists }: &Conclusion, climb: &Climb) -> String {
    let mut page = Page::new("Advice");
    let sentences = [advice.verdict(), advice.remarks.clone()].concat();
    page.verdict(&sentences[0]);
    sentences[1..].iter().for_each(|sentence| page.paragraph(sentence));
    if !advice.ranking.is_empty() {
        page.table(&advice.table(), 1);
        page.paragraph("Each row is for the loss that DDP has after the tokens that were given.");
        let days = |it: &Advised| Some([it.days, it.days_low, it.days_high]);
        let figures = [
            intervals(advice, "days", days),
            intervals(advice, "cost", Advised::costs),
            factors(finalists, climb),
            losses(finalists, climb),
        ];
        page.figures(figures.iter().flatten());
        page.heading("Settings");
        page.table(&settings(advice), 2);
    }
    if !advice.set_aside.is_empty() {
        page.heading("Set aside");
        let rows = advice.set_aside.iter().map(|it| row![it.label, it.reason]);
        page.table(&Vec::from_iter([row!["strategy", "why"]].into_iter().chain(rows)), 2);
    }
    page.html()
}

fn settings(advice: &Advice) -> Vec<Vec<String>> {
    let line = |it: &Advised| {
        let settings = it.settings.iter().map(|(key, value)| {
            format!("{}={}", key.trim_start_matches("strategy."), plain(value))
        });
        let file = it.config.file_name().unwrap_or_default();
        row![file.display(), Vec::from_iter(settings).join(" ")]
    };
    [row!["file", "chosen and tuned"]].into_iter().chain(advice.ranking.iter().map(line)).collect()
}

fn intervals(advice: &Advice, title: &str, of: fn(&Advised) -> Option<[f64; 3]>) -> Option<Figure> {
    let interval = |(style, row): (usize, &Advised)| {
        let [value, low, high] = of(row)?;
        Some(plots::Interval { label: row.label.clone(), style, value, low, high })
    };
    let rows = Vec::from_iter(advice.ranking.iter().enumerate().filter_map(interval));
    let svg = plots::intervals((title, Unit::Amount), &rows)?;
    Some(Figure { caption: format!("The real run's {title}, with 90 % intervals"), svg })
}

/// From the smallest stand-in to the real model.
fn factors(finalists: &[Finalist], climb: &Climb) -> Option<Figure> {
    let smallest = climb.rungs[0].params as f64;
    let growth = climb.stand_ins[0].candidate.plan.params as f64 / smallest;
    let mut lines = Vec::new();
    let mut marks = Vec::new();
    for (style, Finalist { evidence, .. }) in finalists.iter().enumerate().take(MOST_CURVES) {
        let Some(curve) = &evidence.curve else { continue };
        let forecast = |piece| {
            let size = smallest * growth.powf(f64::from(piece) / f64::from(PIECES));
            let factor = curve.at(size);
            [size, factor.middle, factor.low, factor.high]
        };
        let mark = |it: &Reading| {
            [climb.rungs[it.place.rung].params as f64, it.factor, it.factor, it.factor]
        };
        let line = |points| Line { label: evidence.stand_in.label.clone(), style, points };
        lines.push(line((0..=PIECES).map(forecast).collect()));
        marks.push(line(evidence.readings.iter().map(mark).collect()));
    }
    lines.first()?;
    let axes = [("parameters", Unit::Size), ("times DDP's tokens", Unit::Level)];
    let svg = Chart { axes, lines, is_scatter: false }.svg_with_marks(&marks);
    Some(Figure { caption: "The tokens for DDP's loss, as measured and forecast".into(), svg })
}

/// Only as far as the stand-ins go: they read letters, and the real model does not.
fn losses(finalists: &[Finalist], climb: &Climb) -> Option<Figure> {
    let evidence = finalists.iter().map(|it| &it.evidence);
    let fitted = evidence.clone().filter(|it| it.sizes().len() >= LEAST_RUNGS);
    let runs = Vec::from_iter(fitted.flat_map(|it| it.observations(climb.rungs, |run| run.loss)));
    let scaling = Scaling::fit(&runs, Some(&climb.stand_ins[0].label)).ok()?;
    let mut fits = Fits::up_to(&scaling, scaling.largest_params(), None).ok()?;
    fits.names = evidence.map(|it| it.stand_in.label.clone()).collect();
    Some(Figure { caption: "The stand-ins' validation loss".into(), svg: fits.of_losses() })
}
