//! Sets up and trains the runs of a comparison.

use std::path::Path;

use manynode_base::Result;
use manynode_experiment::Controls;
use manynode_experiment::job::{Job, LastJob};
use manynode_store::OutputFolder;

use super::cases::Case;
use crate::concurrent::map_concurrently;
use crate::sweep::{Started, Trained};

/// Trains what is left of each case, until one is interrupted. Those that share their data train at the
/// same time.
pub(super) fn train<'a>(
    cases: &[&'a Case],
    root: &Path,
    jobs: &mut LastJob,
    controls: Controls,
) -> Result<Vec<(&'a Case, Trained)>> {
    let mut trained = Vec::new();
    for group in by_data(cases) {
        let job = jobs.get(&group[0].config, Job::load)?;
        let train = |case: &&Case| start(job, case, &root.join(&case.folder), controls)?.train();
        let most = fitting_runs(job, &group)?;
        let runs = map_concurrently(&group, most, train, |run| run.is_interrupted)?;
        trained.extend(group.into_iter().zip(runs).filter_map(|(case, run)| Some((case, run?))));
        if trained.iter().any(|(_, run)| run.is_interrupted) {
            break;
        }
    }
    Ok(trained)
}

pub(super) fn start(job: &Job, case: &Case, folder: &Path, controls: Controls) -> Result<Started> {
    let config = &case.config;
    let run = job.start_anew(config)?;
    let folder = OutputFolder::at(folder);
    let name = format!("{} seed={}", case.label, config.trainer.seed);
    let mut driver = config.driver(folder, &name, &job.device_info.name, controls)?;
    driver.label = Some(case.label.clone());
    driver.writer.identity.checksums = config.init_checksum()?;
    job.add_identity(&mut driver.writer, config, &run);
    Ok(Started { driver, run })
}

/// The cases that share their data, in the order in which each group first appears.
fn by_data<'a>(cases: &[&'a Case]) -> Vec<Vec<&'a Case>> {
    let mut keys = Vec::new();
    let mut groups = Vec::<Vec<_>>::new();
    for &case in cases {
        let key = Job::key(&case.config);
        if let Some(index) = keys.iter().position(|known| *known == key) {
            groups[index].push(case);
        } else {
            keys.push(key);
            groups.push(vec![case]);
        }
    }
    groups
}

/// How many of these cases may train at once, if all were the largest. A seed changes no size.
fn fitting_runs(job: &Job, cases: &[&Case]) -> Result<usize> {
    let seed = cases[0].config.trainer.seed;
    let mut most = cases.len().min(rayon::current_num_threads());
    for case in cases.iter().filter(|case| case.config.trainer.seed == seed) {
        if most > 1 {
            most = most.min(job.start(&case.config, None)?.fitting_runs);
        }
    }
    Ok(most)
}
