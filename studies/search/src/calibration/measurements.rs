//! Measured times of exchanges, from a table or from the folder of a run.

use std::path::{Path, PathBuf};

use manynode_base::{Error, Result};
use manynode_cluster::slowest_link;
use manynode_data::{KnownColumn, Record, read_records};
use manynode_experiment::{Config, Registry, Source};
use manynode_store::Folder;
use manynode_store::folder::LEDGER;
use manynode_train::workflow::Summary;
use manynode_train::{Cluster, Ledger, ModelSize, Overheads, Plan};

use super::MBIT;
use super::fit::Terms;

/// Each is predicted from all others, which takes a fit for each.
const MOST_MEASUREMENTS: usize = 500;
const COLUMNS: [KnownColumn; 7] = [
    numbers("nodes", &[]),
    numbers("params", &[]),
    numbers("bandwidth_mbit", &["bandwidth"]),
    numbers("latency_ms", &["latency", "latencies", "latencyms", "lat", "rtt", "ping"]),
    numbers("step_seconds", &["step", "steptime", "compute"]),
    numbers("sync_seconds", &[]),
    KnownColumn {
        name: "strategy",
        has_words: true,
        hints: &["strategy", "method", "algorithm", "algo"],
    },
];

const fn numbers(name: &'static str, hints: &'static [&'static str]) -> KnownColumn {
    KnownColumn { name, has_words: false, hints }
}

pub(super) struct Measurement {
    pub(super) source: String,
    pub(super) strategy: String,
    /// Of the slowest link, in bytes per second.
    pub(super) bandwidth: f64,
    pub(super) latency: f64,
    pub(super) step_seconds: Option<f64>,
    /// What was measured.
    pub(super) seconds: f64,
    /// What the clock says.
    pub(super) terms: Terms,
}

impl Measurement {
    /// As a share of the measured time.
    pub(super) fn error(&self, overheads: Overheads) -> f64 {
        self.terms.seconds(overheads) / self.seconds - 1.0
    }
}

/// At least one measurement.
pub(super) fn read(sources: &[PathBuf], registry: &Registry) -> Result<Vec<Measurement>> {
    let mut measurements = Vec::new();
    for path in sources {
        if path.is_dir() {
            measurements.push(of_run(path)?);
            continue;
        }
        let records = read_records(path, &COLUMNS, MOST_MEASUREMENTS)?;
        let count = measurements.len() + records.len();
        if records.is_empty() || count > MOST_MEASUREMENTS {
            // The rows past the limit are not counted.
            let count = if count > MOST_MEASUREMENTS { "more".into() } else { count.to_string() };
            let problem =
                format!("must bring the measurements to 1 to {MOST_MEASUREMENTS}, not {count}");
            return Err(Error::input(path, problem));
        }
        for record in records {
            let in_line = |problem| Error::input(path, format!("line {}: {problem}", record.line));
            measurements.push(of_record(path, &record, registry).map_err(in_line)?);
        }
    }
    if measurements.is_empty() {
        return Err(Error::setting("calibrate", "needs a CSV file or the folder of a run"));
    }
    Ok(measurements)
}

/// One exchange of a strategy with its default settings.
fn of_record(path: &Path, record: &Record, registry: &Registry) -> Result<Measurement> {
    let optional = |name| record.numbers.get(name).copied();
    let positive = |name| match optional(name) {
        Some(value) if value > 0.0 => Ok(value),
        Some(value) => Err(Error::setting(name, format!("must be above 0, not {value}"))),
        None => Err(Error::setting(name, "is needed, as a column with a number in each row")),
    };
    let count = |name| match positive(name)? {
        value if value.fract() == 0.0 && value <= 1e15 => Ok(value as usize),
        value => {
            Err(Error::setting(name, format!("must be a whole number up to 1e15, not {value}")))
        }
    };
    let nodes = count("nodes")?;
    let size = ModelSize::of_transformer(count("params")?, None);
    let bandwidth = positive("bandwidth_mbit")? * MBIT;
    let latency = optional("latency_ms").unwrap_or(0.0) / 1e3;
    let step_seconds = optional("step_seconds");
    let seconds = positive("sync_seconds")?;

    let kind = record.words.get("strategy").map_or("diloco", String::as_str);
    let config = Config::new(&Source::default().with_text("strategy.kind", kind), registry)?;
    let cluster = Cluster::default()
        .bandwidth(bandwidth)
        .latency(latency)
        .step_time(step_seconds.unwrap_or(0.0));
    let terms = Terms::of(bandwidth, |overheads| {
        let plan = Plan::new(&[], nodes, 1, cluster.clone().overheads(overheads)).model(&size);
        Ok(plan.estimate(&config.strategy)?.sync_seconds)
    })?;
    if !terms.has_traffic() {
        return Err(Error::setting("nodes", "must be 2 or more, or nothing is exchanged"));
    }
    Ok(Measurement {
        source: format!("{}:{}", path.file_name().unwrap_or_default().display(), record.line),
        strategy: config.strategy_name.into(),
        bandwidth,
        latency,
        step_seconds,
        seconds,
        terms,
    })
}

/// All exchanges since the run was started or last resumed. Its `[cluster]` must have the real links.
fn of_run(path: &Path) -> Result<Measurement> {
    let refuse = |problem: &str| Error::input(path, problem);
    let folder = Folder::of_run(path)?;
    let summary: Summary =
        folder.read_summary()?.ok_or_else(|| refuse("holds a run that has not ended"))?;
    let seconds = summary.measured_communication_seconds.filter(|&seconds| seconds > 0.0);
    let seconds =
        seconds.ok_or_else(|| refuse("has no measured times; only a run under MPI has them"))?;
    if summary.ranks != summary.nodes {
        return Err(refuse(
            "has several nodes in a rank, which exchange without the network; give each node a rank",
        ));
    }
    let ledger: Ledger = folder.read(LEDGER)?.ok_or_else(|| refuse("holds no training run"))?;
    if let Some(why) = ledger.obstacle() {
        return Err(refuse(&format!("cannot be timed again: {why}")));
    }
    if ledger.has_background_exchanges() {
        return Err(refuse(
            "overlaps its exchanges with computing, which hides how long they take",
        ));
    }
    let first_step = summary.steps.saturating_sub(summary.measured_steps.unwrap_or(summary.steps));
    let cluster = ledger.cluster().clone().step_time(0.0);
    let [bandwidth, latency] = slowest_link(&cluster, summary.nodes);
    let terms = Terms::of(bandwidth.min(1e15), |overheads| {
        let retimed =
            ledger.retime(&cluster.clone().overheads(overheads), &[first_step, summary.steps])?;
        let [(start, _), (end, _)] = retimed.totals[..] else { return Ok(0.0) };
        Ok(end - start)
    })?;
    if !terms.has_traffic() {
        return Err(refuse("has exchanged nothing over a link of limited bandwidth"));
    }
    Ok(Measurement {
        source: path.display().to_string(),
        strategy: summary.strategy,
        bandwidth,
        latency,
        step_seconds: None,
        seconds,
        terms,
    })
}
