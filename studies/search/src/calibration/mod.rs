//! Fits the clock's overheads to measured runs.

mod fit;
mod measurements;

use std::path::{Path, PathBuf};

use manynode_base::durable::write_atomically;
use manynode_base::{Error, Result, listener};
use manynode_experiment::Registry;
use manynode_train::Overheads;
use serde::Serialize;

use self::fit::{fit, fit_near};
use self::measurements::Measurement;

/// The clock's overheads for one network, and how well they predict what was measured on it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Calibration {
    /// Those that were fitted to all measurements.
    pub overheads: Overheads,
    /// Each measurement, with what the clock makes of it.
    pub rows: Vec<CalibratedRow>,
    /// The errors without any overheads.
    pub uncalibrated: Errors,
    /// The errors with the fitted ones.
    pub fitted: Errors,
    /// The errors when each measurement is predicted from all others, if there are any.
    pub each_row_left_out: Option<Errors>,
    /// The same when all measurements at its bandwidth are left out.
    pub each_bandwidth_left_out: Option<Errors>,
    /// The text of a file with a `[cluster]` table that has the overheads.
    pub settings: String,
}

/// The time of an exchange, or of all exchanges of a run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CalibratedRow {
    /// Where it comes from.
    pub source: String,
    /// Its `strategy.kind`.
    pub strategy: String,
    /// That of the slowest link.
    pub bandwidth_mbit: f64,
    /// In reality.
    pub measured_seconds: f64,
    /// Without any overheads.
    pub uncalibrated_seconds: f64,
    /// With the fitted ones.
    pub fitted_seconds: f64,
}

/// Differences between predicted and measured times, as shares of the measured ones.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Errors {
    /// Of their sizes.
    pub median: f64,
    /// Likewise.
    pub worst: f64,
}

/// Fits the clock to CSV files of measurements and to folders of runs that were made under MPI, as
/// `manynode calibrate` does.
pub fn calibrate(sources: &[PathBuf], registry: &Registry) -> Result<Calibration> {
    let measurements = measurements::read(sources, registry)?;
    let overheads = fit(&Vec::from_iter(&measurements))?;
    if !PLAUSIBLE_FACTORS.contains(&overheads.transfer_factor) {
        listener::warn(format!(
            "a `transfer_factor` of {:.2} is unlikely; check that the bandwidths are in Mbit/s, the latencies one way, and the payloads `f32`",
            overheads.transfer_factor
        ));
    }
    let errors_with = |overheads| Errors::of(measurements.iter().map(|it| it.error(overheads)));
    let row = |it: &Measurement| CalibratedRow {
        source: it.source.clone(),
        strategy: it.strategy.clone(),
        bandwidth_mbit: it.bandwidth / MBIT,
        measured_seconds: it.seconds,
        uncalibrated_seconds: it.terms.seconds(Overheads::default()),
        fitted_seconds: it.terms.seconds(overheads),
    };
    Ok(Calibration {
        overheads,
        rows: measurements.iter().map(row).collect(),
        uncalibrated: errors_with(Overheads::default()),
        fitted: errors_with(overheads),
        each_row_left_out: cross_validate(&measurements, overheads, |index, _| index as u64)?,
        each_bandwidth_left_out: cross_validate(&measurements, overheads, |_, it| {
            it.bandwidth.to_bits()
        })?,
        settings: settings(&measurements, overheads),
    })
}

impl Calibration {
    /// Writes [`settings`](Self::settings) to a file, which must not exist unless it is to be replaced.
    pub fn write(&self, path: &Path, overwrite: bool) -> Result<()> {
        if !overwrite && path.symlink_metadata().is_ok() {
            return Err(Error::input(
                path,
                "exists already; choose another --out, or pass --overwrite",
            ));
        }
        write_atomically(path, self.settings.as_bytes())
    }
}

const PLAUSIBLE_FACTORS: std::ops::Range<f64> = 0.8..4.0;

/// In bytes per second.
const MBIT: f64 = 125e3;

impl Errors {
    fn of(errors: impl Iterator<Item = f64>) -> Self {
        let sizes: Vec<_> = errors.map(f64::abs).collect();
        Self { worst: sizes.iter().copied().fold(0.0, f64::max), median: median(sizes) }
    }
}

/// `values` must not be empty.
fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}

/// Predicts each group of measurements from a fit to all other groups. `None` if there is only one.
fn cross_validate(
    measurements: &[Measurement],
    of_all: Overheads,
    group_of: impl Fn(usize, &Measurement) -> u64,
) -> Result<Option<Errors>> {
    let grouped: Vec<_> =
        measurements.iter().enumerate().map(|(at, it)| (group_of(at, it), it)).collect();
    let groups = std::collections::BTreeSet::from_iter(grouped.iter().map(|(group, _)| *group));
    if groups.len() < 2 {
        return Ok(None);
    }
    let mut errors = Vec::new();
    for left_out in groups {
        let (unseen, seen): (Vec<_>, Vec<_>) =
            grouped.iter().partition(|(group, _)| *group == left_out);
        let overheads = fit_near(&Vec::from_iter(seen.into_iter().map(|&(_, it)| it)), of_all)?;
        errors.extend(unseen.into_iter().map(|&(_, it): &(u64, &Measurement)| it.error(overheads)));
    }
    Ok(Some(Errors::of(errors.into_iter())))
}

fn settings(measurements: &[Measurement], overheads: Overheads) -> String {
    let bandwidths: Vec<_> = measurements.iter().map(|it| it.bandwidth / MBIT).collect();
    let slowest = bandwidths.iter().copied().fold(f64::INFINITY, f64::min);
    let fastest = bandwidths.iter().copied().fold(0.0, f64::max);
    let latency = median(measurements.iter().map(|it| it.latency).collect());
    let step_times: Vec<_> = measurements.iter().filter_map(|it| it.step_seconds).collect();
    let mut lines = vec![
        format!(
            "# Fitted to {} measurements at {} to {} Mbit/s. Far outside that range, or on another network, it may not hold.",
            measurements.len(), rounded(slowest), rounded(fastest)
        ),
        "[cluster]".into(),
        format!("overhead = \"{} ms\"", rounded(overheads.seconds * 1e3)),
        format!("transfer_factor = {:?}", rounded(overheads.transfer_factor)),
        format!("congestion = \"{} Mbit/s\"", rounded(overheads.congestion / MBIT)),
        "# The medians of those measurements. The three keys above still apply when these are changed.".into(),
        format!("bandwidth = \"{} Mbit/s\"", rounded(median(bandwidths))),
        format!("latency = \"{} ms\"", rounded(latency * 1e3)),
    ];
    if !step_times.is_empty() {
        lines.push(format!("step_time = \"{} ms\"", rounded(median(step_times) * 1e3)));
    }
    lines.join("\n") + "\n"
}

/// To five digits, which is more than any measurement has.
fn rounded(value: f64) -> f64 {
    format!("{value:.4e}").parse().unwrap_or(value)
}
