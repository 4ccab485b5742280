use manynode_base::{Error, Result};
use manynode_search::{CalibratedRow, Calibration, Errors, calibrate};

use crate::cli::args::CalibrateArgs;
use crate::cli::caller::Caller;
use crate::cli::output::{self, row};

pub(in crate::cli) fn run(args: &CalibrateArgs, caller: &Caller) -> Result<()> {
    let calibration = calibrate(&args.sources, caller.registry)?;
    if let Some(path) = &args.out {
        let is_output =
            |source: &std::path::PathBuf| source.canonicalize().ok() == path.canonicalize().ok();
        if path.exists() && args.sources.iter().any(is_output) {
            return Err(Error::input(path, "holds the measurements; choose another --out"));
        }
        calibration.write(path, args.overwrite)?;
    }
    caller.result(&calibration, |it| {
        format!("{}\n\n{}\n\n{}", measurements(it), errors(it), it.settings.trim_end())
    })
}

fn measurements(calibration: &Calibration) -> String {
    let line = |it: &CalibratedRow| {
        let error =
            |seconds: f64| format!("{:+.1} %", 100.0 * (seconds / it.measured_seconds - 1.0));
        row![
            it.source,
            it.strategy,
            it.bandwidth_mbit,
            output::duration(it.measured_seconds),
            error(it.uncalibrated_seconds),
            error(it.fitted_seconds)
        ]
    };
    let titles = row!["measurement", "strategy", "Mbit/s", "measured", "uncalibrated", "fitted"];
    output::table([titles].into_iter().chain(calibration.rows.iter().map(line)), 2)
}

fn errors(calibration: &Calibration) -> String {
    let kinds = [
        ("uncalibrated", Some(calibration.uncalibrated)),
        ("fitted", Some(calibration.fitted)),
        ("each row left out", calibration.each_row_left_out),
        ("each bandwidth left out", calibration.each_bandwidth_left_out),
    ];
    let line = |(kind, errors): (&str, Option<Errors>)| {
        let Errors { median, worst, .. } = errors?;
        Some(row![kind, output::percent(Some(median)), output::percent(Some(worst))])
    };
    output::table(
        [row!["error", "median", "worst"]].into_iter().chain(kinds.into_iter().filter_map(line)),
        1,
    )
}
