//! The overheads with the least sum of relative errors.
//!
//! Unlike least squares, that is hardly moved by a few measurements which had traffic of another kind.
//! The time is linear in each overhead, so it is a linear program.

use manynode_base::{Error, Result};
use manynode_train::Overheads;
use microlp::{ComparisonOp, OptimizationDirection, Problem};

use super::measurements::Measurement;

/// What it costs the fit to explain a whole measurement by a fixed overhead, or twice this by congestion.
/// That decides only where the measurements do not, as when all have one bandwidth.
const RELUCTANCE: f64 = 1e-3;
const LEAST_FACTOR: f64 = 0.01;
/// The measurements that a second fit starts by looking at one by one.
const NEAREST: usize = 24;

/// The time that the clock gives a measurement, by what each overhead adds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    of_latency: f64,
    per_second: f64,
    per_factor: f64,
    per_congestion: f64,
}

impl Terms {
    /// Finds them by asking the clock. `bandwidth` only gives the congestion a size that it shows at.
    pub(super) fn of(bandwidth: f64, time: impl Fn(Overheads) -> Result<f64>) -> Result<Self> {
        let plain = time(Overheads::default())?;
        let added_by = |seconds, transfer_factor, congestion| {
            time(overheads(seconds, transfer_factor, congestion)).map(|time| time - plain)
        };
        let per_factor = added_by(0.0, 2.0, 0.0)?;
        Ok(Self {
            of_latency: plain - per_factor,
            per_second: added_by(1.0, 1.0, 0.0)?,
            per_factor,
            per_congestion: added_by(0.0, 1.0, bandwidth)? / bandwidth,
        })
    }

    pub(super) fn seconds(self, overheads: Overheads) -> f64 {
        self.of_latency
            + self.per_second * overheads.seconds
            + self.per_factor * overheads.transfer_factor
            + self.per_congestion * overheads.congestion
    }

    pub(super) fn has_traffic(self) -> bool {
        self.per_factor > 0.0
    }
}

fn overheads(seconds: f64, transfer_factor: f64, congestion: f64) -> Overheads {
    let mut overheads = Overheads::default();
    overheads.seconds = seconds;
    overheads.transfer_factor = transfer_factor;
    overheads.congestion = congestion;
    overheads
}

pub(super) fn fit(measurements: &[&Measurement]) -> Result<Overheads> {
    solve(measurements, measurements.iter().map(std::slice::from_ref))
}

/// The same in far less time, if the result is likely to be `near` an earlier one.
///
/// Errors that keep their sign add up to the error of their sum. So only the measurements whose errors may
/// change sign need their own place in the program (Portnoy and Koenker, 1997).
pub(super) fn fit_near(measurements: &[&Measurement], near: Overheads) -> Result<Overheads> {
    if measurements.len() <= NEAREST {
        return fit(measurements);
    }
    let mut single = measurements.to_vec();
    single.select_nth_unstable_by(NEAREST, |a, b| {
        a.error(near).abs().total_cmp(&b.error(near).abs())
    });
    let (mut too_long, mut too_short): (Vec<_>, Vec<_>) =
        single.split_off(NEAREST).into_iter().partition(|it| it.error(near) > 0.0);
    loop {
        let groups = single.iter().map(std::slice::from_ref).chain([&too_long[..], &too_short[..]]);
        let overheads = solve(measurements, groups)?;
        let before = single.len();
        single.extend(too_long.extract_if(.., |it| it.error(overheads) < 0.0));
        single.extend(too_short.extract_if(.., |it| it.error(overheads) > 0.0));
        if single.len() == before {
            return Ok(overheads);
        }
    }
}

/// Makes the sizes of the `groups`' summed errors least. Together, the groups are the `measurements`.
fn solve<'a>(
    measurements: &[&Measurement],
    groups: impl Iterator<Item = &'a [&'a Measurement]>,
) -> Result<Overheads> {
    // The solver's tolerances are absolute. So each unknown is counted in the amount of it that would
    // explain the whole of some measurement.
    let unit = |term: fn(Terms) -> f64| {
        let amounts = measurements.iter().map(|it| it.seconds / term(it.terms));
        amounts.fold(f64::MAX, f64::min)
    };
    let seconds_unit = unit(|terms| terms.per_second);
    let factor_unit = unit(|terms| terms.per_factor);
    let congestion_unit = unit(|terms| terms.per_congestion);

    let mut problem = Problem::new(OptimizationDirection::Minimize);
    let seconds = problem.add_var(RELUCTANCE, (0.0, f64::INFINITY));
    let factor = problem.add_var(0.0, (LEAST_FACTOR / factor_unit, f64::INFINITY));
    let congestion = problem.add_var(2.0 * RELUCTANCE, (0.0, f64::INFINITY));
    for group in groups.filter(|group| !group.is_empty()) {
        let share = |term: fn(Terms) -> f64| -> f64 {
            group.iter().map(|it| term(it.terms) / it.seconds).sum()
        };
        let too_short = problem.add_var(1.0, (0.0, f64::INFINITY));
        let too_long = problem.add_var(1.0, (0.0, f64::INFINITY));
        let predicted = [
            (seconds, share(|terms| terms.per_second) * seconds_unit),
            (factor, share(|terms| terms.per_factor) * factor_unit),
            (congestion, share(|terms| terms.per_congestion) * congestion_unit),
            (too_short, 1.0),
            (too_long, -1.0),
        ];
        let rest = group.len() as f64 - share(|terms| terms.of_latency);
        problem.add_constraint(predicted, ComparisonOp::Eq, rest);
    }
    let failed = |why: String| Error::setting("calibrate", format!("found no fit: {why}"));
    let outcome = problem.solve().map_err(|error| failed(error.to_string()))?;
    let solution = outcome.into_solution().map_err(|_| failed("it was interrupted".into()))?;
    let value = |unknown| solution.var_value(unknown).max(0.0);
    Ok(overheads(
        value(seconds) * seconds_unit,
        value(factor) * factor_unit,
        value(congestion) * congestion_unit,
    ))
}
