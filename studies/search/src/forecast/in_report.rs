//! The fit on the page of a report, which stands below this crate and cannot fit anything itself.

use manynode_report::{Figure, Report, tailor};

use super::ladder::Ladder;
use super::observation::Observation;
use super::plot::Fits;
use super::runs::of_runs;
use super::scaling::{LEAST_SIZES, Scaling};

/// The plots go up to this many times the largest size.
const REACH: f64 = 10.0;

/// Adds the plots of loss and gap against size, if the report's runs allow a fit.
pub(crate) fn with_fit(report: Report) -> Report {
    let figures = figures(&report).unwrap_or_default();
    tailor::with_fit(report, figures)
}

fn figures(report: &Report) -> Option<Vec<Figure>> {
    let all = of_runs(&tailor::runs_of_sizes(report, LEAST_SIZES)?).ok()?;
    // A fit would warn of the others, although nobody has asked for one.
    let has_enough_sizes = |run: &&Observation| {
        let own = all.iter().filter(|it| it.strategy == run.strategy);
        Ladder::of(own.collect()).sizes() >= LEAST_SIZES
    };
    let runs: Vec<_> = all.iter().filter(has_enough_sizes).cloned().collect();
    let scaling = Scaling::fit(&runs, None).ok()?;
    let mut fits = Fits::up_to(&scaling, REACH * scaling.largest_params(), None).ok()?;
    let which = match fits.names.len() {
        ..=tailor::MOST_LINES => String::new(),
        count => format!(", for the best {} of {count}", tailor::MOST_LINES),
    };
    fits.names.truncate(tailor::MOST_LINES);
    let losses = Figure { caption: format!("Loss against size{which}"), svg: fits.of_losses() };
    let caption = format!("Gap to {} against size{which}", scaling.strategies[0].name);
    let gaps = fits.of_gaps().map(|svg| Figure { caption, svg });
    Some([losses].into_iter().chain(gaps).collect())
}
