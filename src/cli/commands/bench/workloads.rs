//! Whole training steps on synthetic data, through the same code as any other run.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use manynode::{Record, Result};
use serde::Serialize;

use super::timing::Spread;
use crate::cli::config::{Config, Source};
use crate::cli::job::Job;
use crate::cli::output;

const WORKLOADS: [(&str, &str); 4] = [
    ("mlp", "nodes=8 data.batch_size=64 data.features=784 model.hidden=256"),
    ("swarm", "nodes=1024 data.batch_size=16 data.features=64 model.hidden=32"),
    ("gpt-tiny", "nodes=4 data.batch_size=8 model.kind=gpt model.layers=2 model.width=64"),
    ("gpt-small", "nodes=4 data.batch_size=12 model.kind=gpt model.layers=4 model.width=128"),
];
/// Each logged step waits for the device, and ends a round of ten steps with one synchronisation.
const COMMON: &str =
    "data.kind=synthetic data.validation=0 eval.every=0 log.every=10 steps=1000000";
const STRATEGIES: [&str; 2] = ["strategy.kind=diloco strategy.sync_every=10", "strategy.kind=ddp"];
const LEAST_ROUNDS: usize = 3;

#[derive(Serialize)]
pub(super) struct WorkloadResult {
    pub(super) workload: &'static str,
    pub(super) strategy: &'static str,
    pub(super) nodes: usize,
    pub(super) params: usize,
    pub(super) node_steps_per_second: Spread,
}

pub(super) fn names() -> Vec<&'static str> {
    WORKLOADS.iter().map(|(name, _)| *name).collect()
}

pub(super) fn measure(
    device: &str,
    budget: Duration,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<WorkloadResult>> {
    let mut results = Vec::new();
    for (workload, settings) in WORKLOADS.into_iter().filter(|(name, _)| is_wanted(name)) {
        let config = |strategy: &&str| {
            let settings = format!("device={device} {COMMON} {settings} {strategy}");
            Config::new(&Source::new(
                None,
                &settings.split(' ').map(String::from).collect::<Vec<_>>(),
            )?)
        };
        let configs: Vec<_> = STRATEGIES.iter().map(config).collect::<Result<_>>()?;
        let job = Job::load(&configs[0])?;
        for config in &configs {
            output::note(format!("measuring {workload} under {}", config.strategy_name));
            results.push(time_rounds(workload, &job, config, budget)?);
        }
    }
    Ok(results)
}

/// The first round warms up, and each later one is a sample.
fn time_rounds(
    workload: &'static str,
    job: &Job,
    config: &Config,
    budget: Duration,
) -> Result<WorkloadResult> {
    let mut run = job.start(config, None)?;
    let (params, mut ends) = (run.params(), Vec::<(u64, Instant)>::new());
    run.train(&mut [&mut |record: &Record| {
        ends.push((record.step, Instant::now()));
        let is_enough = ends.len() > LEAST_ROUNDS && ends[0].1.elapsed() >= budget;
        Ok(if is_enough { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }])?;
    let rate = |round: &[(u64, Instant)]| {
        (config.nodes as u64 * (round[1].0 - round[0].0)) as f64
            / (round[1].1 - round[0].1).as_secs_f64()
    };
    let node_steps_per_second = Spread::of(ends.windows(2).map(rate));
    Ok(WorkloadResult {
        workload,
        strategy: config.strategy_name,
        nodes: config.nodes,
        params,
        node_steps_per_second,
    })
}
