//! Trains stand-ins for as long as the budget lasts, and remembers their losses.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use manynode_base::settings::table::merge;
use manynode_base::{Error, Key, Result};
use manynode_experiment::job::Job;
use manynode_experiment::{Config, Notice, Request, Source};
use manynode_store::Checkpoints;
use manynode_train::TrainingRun;
use manynode_train::workflow::{self, Supervision};
use toml::Table;

use super::corpus::Corpus;
use super::journal::Journal;

/// The folder with the checkpoints of runs that have not ended.
const UNDER_WAY: &str = "under-way";
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);
/// Operations in a second, which any device reaches. It is assumed until a run has been timed.
const LEAST_SPEED: f64 = 1e8;

/// Why there is no result.
pub(super) enum Halt {
    /// It would take time that there is not, or that was not to be spent on it.
    Later,
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What may have to wait for another budget.
pub(super) type Attempt<T> = std::result::Result<T, Halt>;

/// `None` for what has to wait.
pub(super) fn if_done<T>(attempt: Attempt<T>) -> Result<Option<T>> {
    match attempt {
        Ok(value) => Ok(Some(value)),
        Err(Halt::Later) => Ok(None),
        Err(Halt::Failed(error)) => Err(error),
    }
}

/// What to do about a run that has not been trained.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Train,
    Recall,
}

/// One run of a stand-in.
pub(super) struct Specimen {
    pub(super) label: String,
    /// Without those of the corpus.
    pub(super) settings: Table,
    /// All its arithmetic.
    pub(super) operations: f64,
}

pub(super) struct Lab<'a> {
    request: &'a Request,
    pub(super) corpus: &'a Corpus,
    folder: PathBuf,
    opened: Instant,
    deadline: Instant,
    /// The runs that may train at the same time, if memory allows.
    pub(super) most_at_once: usize,
    journal: Mutex<Journal>,
    /// By their [`Job::key`].
    jobs: Mutex<Vec<(String, Arc<Job>)>>,
}

impl<'a> Lab<'a> {
    pub(super) fn open(
        folder: &Path,
        request: &'a Request,
        corpus: &'a Corpus,
        deadline: Instant,
    ) -> Result<Self> {
        let journal = Mutex::new(Journal::open(folder)?);
        let jobs = Mutex::default();
        let most_at_once = if corpus.is_on_cpu { rayon::current_num_threads() } else { 1 };
        Ok(Self {
            request,
            corpus,
            folder: folder.into(),
            opened: Instant::now(),
            deadline,
            most_at_once,
            journal,
            jobs,
        })
    }

    pub(super) fn journal(&self) -> MutexGuard<'_, Journal> {
        self.journal.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Zero once the budget is spent, or the user has interrupted it.
    pub(super) fn seconds_left(&self) -> f64 {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if self.request.controls.is_interrupted() { 0.0 } else { left.as_secs_f64() }
    }

    /// Of the time from its opening to its deadline.
    pub(super) fn share_spent(&self) -> f64 {
        self.opened.elapsed().div_duration_f64(self.deadline.saturating_duration_since(self.opened))
    }

    /// The operations in a second of all runs together, at their best so far.
    pub(super) fn speed(&self) -> f64 {
        self.journal().contents.speed.max(LEAST_SPEED) * self.most_at_once as f64
    }

    /// Its last validation loss, which is infinite if it diverges.
    pub(super) fn loss(&self, specimen: &Specimen, mode: Mode) -> Attempt<f64> {
        let key = Key::new(0).with(&self.corpus.identity).with(&specimen.label);
        let key = format!("{:016x}", key.with(&specimen.settings.to_string()).bits());
        if let Some(loss) = self.journal().contents.losses.get(&key) {
            return Ok(loss.unwrap_or(f64::INFINITY));
        }
        if mode == Mode::Recall || self.seconds_left() == 0.0 {
            return Err(Halt::Later);
        }
        let folder = self.folder.join(UNDER_WAY).join(&key);
        let loss = self.train(specimen, &folder)?;
        let mut journal = self.journal();
        journal.contents.losses.insert(key, loss);
        journal.save()?;
        fs::remove_dir_all(&folder).map_err(|error| Error::output(&folder, error))?;
        Ok(loss.unwrap_or(f64::INFINITY))
    }

    /// Sets it up at its first step, which checks its settings and its memory.
    pub(super) fn start(&self, specimen: &Specimen) -> Result<TrainingRun> {
        let config = Config::new(&self.source(specimen), &self.request.registry)?;
        self.job(&config)?.start_trial(&config)
    }

    fn source(&self, specimen: &Specimen) -> Source {
        let mut settings = self.corpus.settings.clone();
        merge(&mut settings, specimen.settings.clone());
        Source::of_table(settings)
    }

    /// Loading may use the kernels' threads, which may take up another run meanwhile, so it holds no lock.
    fn job(&self, config: &Config) -> Result<Arc<Job>> {
        let key = Job::key(config);
        let jobs = || self.jobs.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, job)) = jobs().iter().find(|(known, _)| *known == key) {
            return Ok(job.clone());
        }
        let job = Arc::new(Job::load_quietly(config)?);
        jobs().push((key, job.clone()));
        Ok(job)
    }

    fn train(&self, specimen: &Specimen, folder: &Path) -> Attempt<Option<f64>> {
        let mut run = self.start(specimen)?.workflow;
        let checkpoints = Checkpoints::open(folder)?.interval(CHECKPOINT_INTERVAL).keep(1);
        let (checkpoints, resumed) = workflow::resume(&mut *run, checkpoints)?;
        let steps = run.steps_in_all();
        let mut listener = self.request.controls.listener(&specimen.label);
        listener(Notice::Started { resumed: &resumed, steps });

        let started = Instant::now();
        let watch = &mut |step, _: &_| {
            listener(Notice::Stepped(step));
            Ok(self.seconds_left() == 0.0)
        };
        let ended =
            run.advance(Supervision { checkpoints: Some(&checkpoints), observers: &mut [], watch });
        let summary = match ended {
            Err(Error::Diverged { .. } | Error::NoNodeLeft { .. }) => return Ok(None),
            ended => ended?.summary,
        };
        let share = (run.steps_taken() - resumed.step) as f64 / steps as f64;
        let speed = share * specimen.operations / started.elapsed().as_secs_f64();
        let contents = &mut self.journal().contents;
        contents.speed = contents.speed.max(speed);
        if run.steps_taken() < run.steps_in_all() {
            return Err(Halt::Later);
        }
        Ok(summary.val_loss.filter(|loss| loss.is_finite()))
    }
}
