//! The settings whose defaults are not the same in a comparison as in a single run.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use manynode_base::Result;
use manynode_experiment::job::{Job, LastJob};
use manynode_experiment::plan::{AssumedDevice, STEP_TIME, Workload, configured_size};
use manynode_experiment::{Config, REAL, Registry, Source};
use manynode_train::Length;

/// The usual interval would leave a run of fewer than so many steps with a point or two.
const SHORT_RUN: u64 = 600;
const EVALUATIONS: u64 = 6;

/// Gives each short run enough evaluations, and runs that differ in size the step times of one device.
pub(super) fn complete(sources: Vec<Source>, registry: &Registry) -> Result<Vec<Source>> {
    let configs = Config::compared(&sources, registry)?;
    let step_times = step_times(&sources, &configs)?;
    let mut completed = Vec::new();
    let mut jobs = LastJob::default();
    for ((mut source, config), step_time) in sources.into_iter().zip(&configs).zip(step_times) {
        if !source.has("eval.every")
            && let steps @ 1..SHORT_RUN = steps(config, &mut jobs)?
        {
            source = source.with(&format!("eval.every={}", steps.div_ceil(EVALUATIONS)))?;
        }
        completed.push(source.with_step_time(step_time.as_deref()));
    }
    Ok(completed)
}

fn steps(config: &Config, jobs: &mut LastJob) -> Result<u64> {
    match config.trainer.length {
        Length::Steps(steps) => Ok(steps),
        _ => Ok(Workload::of(config, config.model.context(), jobs)?.quota.steps),
    }
}

/// For each run, its time on the device of the first, where that is not its default.
fn step_times(sources: &[Source], configs: &[Config]) -> Result<Vec<Option<String>>> {
    let shape =
        |config: &Config| (config.resolved["model"].clone(), config.resolved["data"].clone());
    let is_given = |source: &Source| {
        [STEP_TIME, "cluster.accelerator", REAL].iter().any(|key| source.has(key))
    };
    if sources.iter().any(is_given) || configs.iter().all(|it| shape(it) == shape(&configs[0])) {
        return Ok(vec![None; configs.len()]);
    }
    let mut sizes = HashMap::new();
    let mut device = None;
    let mut times = Vec::new();
    for config in configs {
        let size = match sizes.entry(Job::key(config)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(configured_size(config)?),
        };
        device = device.or_else(|| AssumedDevice::of(config, size));
        times.push(device.map(|it| it.step_time(config, size)).transpose()?.flatten());
    }
    Ok(times)
}
