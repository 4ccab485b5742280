//! Sets up and trains the runs of a comparison.

use std::path::Path;

use manynode_base::Result;
use manynode_experiment::job::Job;
use manynode_experiment::{Config, Controls};
use manynode_store::OutputFolder;

use super::cases::Case;
use crate::concurrent::map_concurrently;
use crate::sweep::Trained;

pub(super) struct CaseTrainer {
    controls: Controls,
    /// The data that was loaded last, which most cases share, with its [`Job::key`].
    last: Option<(String, Job)>,
}

impl CaseTrainer {
    pub(super) fn new(controls: Controls) -> Self {
        Self { controls, last: None }
    }

    pub(super) fn start(&mut self, case: &Case, folder: &Path) -> Result<crate::sweep::Case> {
        let controls = self.controls;
        start(self.job(&case.config)?, case, folder, controls)
    }

    /// Trains what is left of each case, until one is interrupted. Those that share their data train at
    /// the same time.
    pub(super) fn train<'a>(
        &mut self,
        cases: &[&'a Case],
        root: &Path,
    ) -> Result<Vec<(&'a Case, Trained)>> {
        let controls = self.controls;
        let mut trained = Vec::new();
        for group in by_data(cases) {
            let job = self.job(&group[0].config)?;
            let train =
                |case: &&Case| start(job, case, &root.join(&case.folder), controls)?.train();
            let most = fitting_runs(job, &group)?;
            let runs = map_concurrently(&group, most, train, |run| run.is_interrupted)?;
            trained
                .extend(group.into_iter().zip(runs).filter_map(|(case, run)| Some((case, run?))));
            if trained.iter().any(|(_, run)| run.is_interrupted) {
                break;
            }
        }
        Ok(trained)
    }

    fn job(&mut self, config: &Config) -> Result<&Job> {
        let key = Job::key(config);
        // The old data is given up before the new is loaded.
        let kept = self.last.take().filter(|(last, _)| *last == key);
        let job = match kept {
            Some((_, job)) => job,
            None => Job::load(config)?,
        };
        Ok(&self.last.insert((key, job)).1)
    }
}

fn start(job: &Job, case: &Case, folder: &Path, controls: Controls) -> Result<crate::sweep::Case> {
    let config = &case.config;
    let run = job.start_anew(config)?;
    let folder = OutputFolder::at(folder);
    let mut driver = config.driver(folder, &case.label, &job.device_info.name, controls)?;
    driver.label = Some(case.label.clone());
    driver.writer.identity.checksums = config.init_checksum()?;
    job.add_identity(&mut driver.writer, config, &run);
    Ok(crate::sweep::Case { driver, run })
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
