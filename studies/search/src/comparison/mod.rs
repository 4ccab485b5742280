//! One experiment under several strategies, settings and seeds.

mod cases;
mod defaults;
pub(crate) mod grid;
mod idle_keys;
mod trainer;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use manynode_base::{Result, listener};
use manynode_experiment::job::{Job, LastJob};
use manynode_experiment::{Experiment, Request};
use manynode_report::{Report, tailor};
use manynode_store::OutputFolder;
use manynode_train::setters;
use manynode_train::workflow::Summary;
use serde::Serialize;

use self::cases::{Case, cases};
use crate::forecast::with_fit;
use crate::sweep::{self, PAGE, Trained};
use crate::unfinished;

/// Trains an [`Experiment`] under several strategies, settings and seeds, as `manynode compare` does.
///
/// Run again, it trains only what is left, and refuses a run whose settings have changed. A run that
/// diverges is marked, and the rest go on.
#[derive(Clone)]
#[must_use]
pub struct Comparison {
    request: Request,
    strategies: Vec<String>,
    sweeps: Vec<String>,
    seeds: u64,
    total_batch: Option<u64>,
    target_loss: Option<f64>,
    overwrite: bool,
    /// Whether its runs have been fitted to one budget.
    pub(crate) shares_budget: bool,
}

/// What a [`Comparison`] has come to.
#[non_exhaustive]
pub struct Compared {
    /// One for every strategy, swept value and seed that has been reached.
    pub runs: Vec<ComparedRun>,
    /// Those side by side.
    pub report: Report,
    /// Where that has been written.
    pub page: PathBuf,
    /// Whether every run has finished or failed.
    pub is_complete: bool,
}

/// One run of a comparison.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ComparedRun {
    /// Its result.
    #[serde(flatten)]
    pub summary: Summary,
    /// Its value of each swept key.
    pub sweep: toml::Table,
    /// If its strategy has a grid, whether its values are the best of that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub is_best: Option<bool>,
}

/// As [`Comparison::run_in`]. Without a folder, it takes the one under `runs/` in which it was cut short, or
/// else a new one.
pub fn compare(comparison: &Comparison, folder: Option<&Path>) -> Result<Compared> {
    comparison.run(folder)
}

impl Comparison {
    /// One seed under `ddp`, `fedavg`, `diloco`, `sparta` and `sparta-diloco`, or else under the strategy
    /// that was [`set`](Experiment::set), or else under those that have a grid.
    pub fn new(experiment: Experiment) -> Self {
        Self {
            request: Request::of(experiment),
            strategies: Vec::new(),
            sweeps: Vec::new(),
            seeds: 1,
            total_batch: None,
            target_loss: None,
            overwrite: false,
            shares_budget: false,
        }
    }

    /// Sets the kinds of strategy.
    pub fn strategies(self, kinds: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { strategies: kinds.into_iter().map(Into::into).collect(), ..self }
    }

    /// Tries each value of `KEY=V1,V2`, crossed with those of earlier calls. With `STRATEGY:KEY=V1,V2`,
    /// they belong to that strategy's grid, of which the report shows the best.
    pub fn sweep(mut self, values: &str) -> Self {
        self.sweeps.push(values.into());
        self
    }

    setters! {
        /// Repeats every run for this many seeds, from `seed` on.
        seeds: u64,
        /// Gives the nodes of every run this many examples in a step, together.
        total_batch: impl Into<Option<u64>>,
        /// Sets the loss to which time and bytes are counted.
        target_loss: impl Into<Option<f64>>,
        /// Sets whether runs that the folder holds already are replaced.
        overwrite: bool,
    }

    /// Trains what is left, and writes `report.html` into `folder`.
    pub fn run_in(&self, folder: impl AsRef<Path>) -> Result<Compared> {
        self.run(Some(folder.as_ref()))
    }

    fn run(&self, out: Option<&Path>) -> Result<Compared> {
        sweep::require_alone("a comparison")?;
        let cases = cases(self)?;
        let mut seen = HashSet::new();
        let distinct: Vec<_> = cases.iter().filter(|case| seen.insert(&case.folder)).collect();
        let settings: String =
            distinct.iter().map(|case| case.config.resolved.to_string()).collect();
        let chosen = out.map(PathBuf::from).or_else(|| unfinished::find(&settings));
        let mut jobs = LastJob::default();
        self.check(&distinct, chosen.as_deref(), &mut jobs)?;

        idle_keys::warn_of_unread(&cases);

        let root = chosen.map_or_else(|| unfinished::create("compare", &settings), Ok)?;
        for path in distinct.iter().map(|case| root.join(&case.folder)) {
            if self.overwrite && path.exists() {
                OutputFolder::at(path).lock_and_clear()?;
            }
        }

        let trained = trainer::train(&distinct, &root, &mut jobs, self.request.controls)?;
        let results: Vec<_> = trained.iter().map(|(case, run)| (*case, &run.summary)).collect();
        results.iter().for_each(|(case, summary)| warn(case, summary));
        idle_keys::warn_of_equal_results(&results);

        let page = root.join(PAGE);
        let report = self.report(&trained)?;
        report.write(&page)?;
        let has_ended = |summary: &Summary| summary.status == "finished" || summary.error.is_some();
        let is_complete = results.len() == distinct.len()
            && results.iter().all(|(_, summary)| has_ended(summary));
        if is_complete {
            unfinished::unmark(&root);
        }
        Ok(Compared { runs: compared_runs(&cases, &results, &report), report, page, is_complete })
    }

    fn report(&self, trained: &[(&Case, Trained)]) -> Result<Report> {
        let mut report = Trained::report(trained.iter().map(|(_, run)| run))?;
        if let Some(loss) = self.target_loss {
            report = report.target_loss(loss);
        }
        if self.shares_budget {
            report = tailor::sharing_a_budget(report);
        }
        let families = trained.iter().map(|(case, _)| (case.label.clone(), case.family.clone()));
        Ok(with_fit(tailor::best_of_each(report, &families.collect())))
    }

    /// A bad setting or a taken folder of the last run must show before the first one trains.
    fn check(&self, cases: &[&Case], root: Option<&Path>, jobs: &mut LastJob) -> Result<()> {
        root.map_or(Ok(()), sweep::require_room)?;
        let mut seen = HashSet::new();
        let readers: Vec<_> =
            cases.iter().filter(|case| seen.insert(case.config.inputs())).collect();
        let mut start = |case: &Case, folder: &Path| {
            trainer::start(jobs.get(&case.config, Job::load)?, case, folder, self.request.controls)
        };
        for case in cases {
            let taken = root.map(|root| root.join(&case.folder)).filter(|path| path.exists());
            if let Some(path) = taken {
                let mut started = start(case, &path)?;
                if self.overwrite {
                    let writer = &started.driver.writer;
                    readers.iter().try_for_each(|it| it.config.spare_inputs(&writer.folder))?;
                    writer.folder.require_writable(&writer.settings)?;
                } else {
                    started.check()?;
                }
            } else if case.config.trainer.seed == cases[0].config.trainer.seed {
                start(case, &case.folder)?;
            }
        }
        Ok(())
    }
}

/// One for each case that has a result, which it may share with others.
fn compared_runs(
    cases: &[Case],
    results: &[(&Case, &Summary)],
    report: &Report,
) -> Vec<ComparedRun> {
    let by_folder: BTreeMap<_, _> = results.iter().map(|&(case, it)| (&case.folder, it)).collect();
    let shown: HashSet<_> = report.standings().into_iter().map(|row| row.label).collect();
    let run = |case: &Case| {
        Some(ComparedRun {
            summary: Summary::clone(by_folder.get(&case.folder)?),
            sweep: case.swept.clone(),
            is_best: (case.label != case.family).then(|| shown.contains(&case.label)),
        })
    };
    cases.iter().filter_map(run).collect()
}

fn warn(case: &Case, summary: &Summary) {
    case.config.warn_about(summary);
    if let Some(error) = &summary.error {
        listener::warn(format!("{}, seed {}: {error}", case.label, summary.seed));
    }
}
