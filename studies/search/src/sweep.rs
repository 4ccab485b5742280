//! Several runs, side by side.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use manynode_base::durable::create_folder;
use manynode_base::{Error, Result, listener, require};
use manynode_comm::World;
use manynode_experiment::{Driver, RunFolder, start_in};
use manynode_report::{Report, tailor};
use manynode_store::{Folder, OutputFolder};
use manynode_train::workflow::{self, Summary};
use manynode_train::{Model, Trainer, TrainingRun};

use crate::forecast::with_fit;

/// The name of a sweep's page.
pub(crate) const PAGE: &str = "report.html";

type Start<'a> = Box<dyn Fn(RunFolder, u64) -> Result<(Driver, TrainingRun)> + 'a>;

/// Trains several cases for several seeds, each in a folder of its own. Run again, it goes on where it
/// stopped, and refuses a case that has changed, as a [`RunFolder`] does. A run that diverges is marked,
/// and the rest go on.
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
            Box::new(move |folder, seed| start_in(folder, &label, trainer(seed)?.seed(seed))),
        ));
        self
    }

    /// Changes each run's folder, to add settings or choose how often it saves.
    pub fn folders(self, prepare: impl Fn(RunFolder) -> RunFolder + 'a) -> Self {
        Self { prepare: Box::new(prepare), ..self }
    }

    /// Trains what is left, and writes `report.html` into the sweep's folder.
    pub fn run(self) -> Result<Report> {
        require_alone("a sweep")?;
        require(
            self.seeds > 0 && !self.cases.is_empty(),
            "sweep",
            "one with a case and a seed",
            "empty",
        )?;
        let names: Vec<_> =
            self.cases.iter().map(|(label, _)| OutputFolder::name_for(label)).collect();
        if let Some(at) = (0..names.len()).find(|&at| names[..at].contains(&names[at])) {
            return Err(Error::setting(
                "sweep",
                format!("has two cases labelled `{}`", self.cases[at].0),
            ));
        }
        let page = self.folder.join(PAGE);
        tailor::require_writable(&page)?;
        let start = |seed: u64, index: usize| -> Result<Started> {
            let (label, start) = &self.cases[index];
            let path = self.folder.join(&names[index]).join(format!("seed-{seed}"));
            let (mut driver, run) = start((self.prepare)(RunFolder::new(path)), seed)?;
            driver.label = Some(label.clone());
            Ok(Started { driver, run })
        };
        let count = self.cases.len();
        let mut runs = Vec::new();
        for case in (0..self.seeds).flat_map(|seed| (0..count).map(move |index| start(seed, index)))
        {
            let trained = case?.train()?;
            let is_interrupted = trained.is_interrupted;
            runs.push(trained);
            if is_interrupted {
                break;
            }
        }
        let report = with_fit(Trained::report(&runs)?);
        report.write(page)?;
        Ok(report)
    }
}

/// Refuses to run `study` across MPI ranks.
pub(crate) fn require_alone(study: &str) -> Result<()> {
    let why = "it is for choosing a strategy; run the chosen one alone";
    World::of_process().require_alone(study, why)
}

/// Creates the folder if need be. No other search can use it while the result lives.
pub(crate) fn lock(folder: &Path) -> Result<File> {
    let unusable = |error| Error::input(folder, format!("cannot be written to: {error}"));
    create_folder(folder).map_err(unusable)?;
    let file = File::options()
        .create(true)
        .append(true)
        .open(folder.join(".search.lock"))
        .map_err(unusable)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::input(folder, "is in use by another search")),
        // Some network file systems have no locks.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}

/// Refuses a folder that holds a single run.
pub(crate) fn require_no_run(root: &Path) -> Result<()> {
    if Folder::at(root).config().exists() {
        return Err(Error::input(root, "holds a single run; choose another --out"));
    }
    Ok(())
}

/// Refuses a folder that cannot take the runs and the page of a study.
pub(crate) fn require_room(root: &Path) -> Result<()> {
    require_no_run(root)?;
    tailor::require_writable(root.join(PAGE))
}

/// One run of a sweep, set up and with its folder.
pub(crate) struct Started {
    /// Its folder and identity.
    pub(crate) driver: Driver,
    /// At its first step.
    pub(crate) run: TrainingRun,
}

/// What one run of a sweep has come to.
pub(crate) struct Trained {
    /// Its result.
    pub(crate) summary: Summary,
    /// Whether it was told to stop, so that no further run should start.
    pub(crate) is_interrupted: bool,
    folder: PathBuf,
    /// What could not be compared with the run that its folder held.
    notes: Vec<String>,
}

impl Trained {
    /// These runs side by side. Their notes are also told.
    pub(crate) fn report<'a>(runs: impl IntoIterator<Item = &'a Self>) -> Result<Report> {
        let mut folders = Vec::new();
        let mut notes = Vec::new();
        for run in runs {
            folders.push(&run.folder);
            for note in &run.notes {
                if !notes.contains(note) {
                    listener::note(note);
                    notes.push(note.clone());
                }
            }
        }
        Ok(tailor::with_notes(Report::of(&folders)?, notes))
    }
}

impl Started {
    /// Refuses a folder that holds another run, whether that shows in its settings or its checkpoints.
    pub(crate) fn check(&mut self) -> Result<()> {
        let writer = &self.driver.writer;
        workflow::resume(&mut *self.run.workflow, writer.configure(writer.reopen()?)).map(drop)
    }

    /// Trains what is left of it.
    pub(crate) fn train(mut self) -> Result<Trained> {
        let label = self.driver.label.clone().unwrap_or_default();
        let notes = self
            .driver
            .writer
            .blind_spots()
            .into_iter()
            .map(|it| format!("{label}: {it}"))
            .collect();
        Ok(Trained {
            summary: self.summary_at_end()?,
            is_interrupted: self.driver.controls.is_interrupted(),
            folder: self.driver.writer.folder.path().to_owned(),
            notes,
        })
    }

    /// A run that fails by its own settings is marked, and not tried again.
    fn summary_at_end(&mut self) -> Result<Summary> {
        let Self { driver, run } = self;
        let writer = &driver.writer;
        let checkpoints = writer.reopen()?;
        if let Some(earlier) = writer.folder.read_summary::<Summary>().unwrap_or_default() {
            // A folder that does not say what its run started from cannot vouch for a failure.
            let has_failed = earlier.error.is_some() && !writer.folder.identity().is_empty();
            let has_stopped =
                earlier.status == "stopped" && Some(earlier.steps) == driver.controls.stop_after;
            if has_failed || has_stopped {
                return Ok(earlier);
            }
        }
        match driver.drive(&mut *run.workflow, checkpoints, &mut []) {
            Err(failure @ (Error::Diverged { .. } | Error::NoNodeLeft { .. })) => {
                driver.writer.folder.read_summary()?.ok_or(failure)
            }
            other => Ok(other?.summary),
        }
    }
}
