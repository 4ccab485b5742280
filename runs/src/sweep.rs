//! Several runs, side by side.

use std::path::PathBuf;

use manynode_engine::{Checkpoints, Error, Model, Result, Trainer, require, world};

use crate::{AnyRun, Filing, Report, RunFolder, Summary};

type Start<'a> = Box<dyn Fn(RunFolder, u64) -> Result<(Filing, Box<dyn AnyRun>)> + 'a>;

/// Trains several cases for several seeds, each in a folder of its own. Run again, it goes on where it
/// stopped. A run that diverges is marked, and the rest go on.
#[must_use]
pub struct Sweep<'a> {
    folder: PathBuf,
    seeds: u64,
    cases: Vec<(String, Start<'a>)>,
    prepare: Box<dyn Fn(RunFolder) -> RunFolder + 'a>,
}

impl<'a> Sweep<'a> {
    /// A sweep with one seed, 0, whose runs go into `folder`.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            seeds: 1,
            cases: Vec::new(),
            prepare: Box::new(|folder| folder),
        }
    }

    /// Repeats each case for the seeds from 0 to `count - 1`.
    pub fn seeds(self, count: u64) -> Self {
        Self { seeds: count, ..self }
    }

    /// Adds a case. `trainer` is given the seed, from which to make the model; the sweep sets it on the
    /// trainer, so that all cases see the same data.
    pub fn case<M: Model>(
        mut self,
        label: impl Into<String>,
        trainer: impl Fn(u64) -> Result<Trainer<M>> + 'a,
    ) -> Self {
        let label = label.into();
        self.cases.push((
            label.clone(),
            Box::new(move |folder, seed| folder.start(&label, trainer(seed)?.seed(seed))),
        ));
        self
    }

    /// Changes each run's folder, to add settings or choose how often it saves.
    pub fn folders(self, prepare: impl Fn(RunFolder) -> RunFolder + 'a) -> Self {
        Self { prepare: Box::new(prepare), ..self }
    }

    /// Trains what is left, and writes `report.html` into the sweep's folder.
    pub fn run(self) -> Result<Report> {
        world::require_alone("a sweep", "it is for choosing a strategy; run the chosen one alone")?;
        require(
            self.seeds > 0 && !self.cases.is_empty(),
            "sweep",
            "one with a case and a seed",
            "empty",
        )?;
        let names: Vec<_> =
            self.cases.iter().map(|(label, _)| crate::Folder::name_for(label)).collect();
        if let Some(at) = (0..names.len()).find(|&at| names[..at].contains(&names[at])) {
            return Err(Error::setting(
                "sweep",
                format!("has two cases labelled `{}`", self.cases[at].0),
            ));
        }
        let page = self.folder.join("report.html");
        Report::require_writable(&page)?;
        let mut folders = Vec::new();
        'seeds: for seed in 0..self.seeds {
            for ((label, start), name) in self.cases.iter().zip(&names) {
                let path = self.folder.join(name).join(format!("seed-{seed}"));
                let (mut filing, mut run) = start((self.prepare)(RunFolder::new(&path)), seed)?;
                filing.label = Some(label.clone());
                folders.push(path);
                let checkpoints = filing.reopen()?;
                if run_case(&mut filing, &mut *run, checkpoints)?.status == "interrupted" {
                    break 'seeds;
                }
            }
        }
        let report = Report::of(&folders)?;
        report.write(page).map(|()| report)
    }
}

/// Trains one run of a sweep. One that fails by its own settings is marked, and not tried again.
pub fn run_case(
    filing: &mut Filing,
    run: &mut dyn AnyRun,
    checkpoints: Checkpoints,
) -> Result<Summary> {
    let earlier = filing.folder.read_summary::<Summary>().unwrap_or_default();
    // A folder that does not say what its run started from cannot vouch for a failure.
    let has_failed = |it: &Summary| it.error.is_some() && !filing.folder.identity().is_empty();
    if let Some(earlier) = earlier.filter(|it| {
        has_failed(it) || (it.status == "stopped" && Some(it.steps) == filing.stop_after)
    }) {
        return Ok(earlier);
    }
    match filing.train(run, checkpoints, &mut []) {
        Err(failure @ (Error::Diverged { .. } | Error::NoNodeLeft { .. })) => {
            filing.folder.read_summary()?.ok_or(failure)
        }
        other => other,
    }
}
