use std::path::Path;

use manynode_base::durable::write_atomically;
use manynode_base::{Error, Result, listener};
use manynode_figures::format::{count, printable};
use manynode_search::{Forecast, Scaling};

use crate::cli::args::ForecastArgs;
use crate::cli::caller::Caller;
use crate::cli::output::{self, row};

/// Without `--params`, the forecast is for this many times the largest size.
const USUAL_REACH: f64 = 10.0;

pub(in crate::cli) fn run(args: &ForecastArgs, caller: &Caller) -> Result<()> {
    let scaling = Scaling::read(&args.sources, args.baseline.as_deref())?;
    let largest = scaling.largest_params();
    let params = args.params.map_or(USUAL_REACH * largest, |params| params as f64);
    let tokens = args.tokens.map(|tokens| tokens as f64);
    let forecasts = scaling.forecast(params, tokens)?;
    if let Some(path) = &args.plot {
        write_plot(path, &scaling.plot(params, tokens)?, args.overwrite)?;
    }
    caller.result(&forecasts, |it| {
        let parts = [Some(heading(&it[0], largest)), Some(table(it)), verdict(it)];
        Vec::from_iter(parts.into_iter().flatten()).join("\n\n")
    })
}

fn write_plot(path: &Path, svg: &str, overwrite: bool) -> Result<()> {
    if !path.extension().is_some_and(|it| it.eq_ignore_ascii_case("svg")) {
        return Err(Error::input(path, "must end in .svg"));
    }
    if !overwrite && path.symlink_metadata().is_ok() {
        return Err(Error::input(
            path,
            "exists already; choose another --plot, or pass --overwrite",
        ));
    }
    write_atomically(path, svg.as_bytes())?;
    listener::status(format!("wrote {}", path.display()));
    Ok(())
}

fn heading(best: &Forecast, largest: f64) -> String {
    let tokens = best.tokens.map(|tokens| format!(" and {} tokens", count(tokens as usize)));
    format!(
        "At {} parameters{}, {:.1} times the largest size:",
        count(best.params as usize),
        tokens.unwrap_or_default(),
        best.params / largest
    )
}

fn table(forecasts: &[Forecast]) -> String {
    let line = |it: &Forecast| {
        let [gap, low, high] = [it.gap, it.gap_low, it.gap_high].map(|share| 100.0 * share);
        let gaps = if it.strategy == it.baseline {
            row!["baseline", "-"]
        } else {
            row![format!("{gap:+.2} %"), format!("{low:+.2} to {high:+.2} %")]
        };
        let [loss, low, high] = [it.loss, it.loss_low, it.loss_high].map(Some).map(output::loss);
        [row![printable(&it.strategy), loss, format!("{low} to {high}")], gaps].concat()
    };
    let titles = row!["strategy", "loss", "90 % interval", "gap", "90 % interval"];
    output::table([titles].into_iter().chain(forecasts.iter().map(line)), 1)
}

/// `None` for a single strategy.
fn verdict(forecasts: &[Forecast]) -> Option<String> {
    let [best, _, ..] = forecasts else { return None };
    let name = &best.strategy;
    Some(printable(&match &best.too_close_to[..] {
        [] => format!("{name} has the lowest loss."),
        rivals => format!("These are too close to call: {name}, {}.", rivals.join(", ")),
    }))
}
