//! A run as a value.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use manynode_base::Result;
use manynode_train::workflow::Summary;

use crate::launch::Launch;
use crate::{AnyOutcome, Controls, Destination, Ended, Registry, Request, Source};

/// A run as a configuration describes it. It does what the command line does with the same settings,
/// to the bit.
///
/// The key `command` says what kind of run it is: `train`, which is the default, `evolve`, `rl` or
/// `league`.
#[derive(Clone)]
#[must_use]
pub struct Experiment(pub(crate) Request);

impl Experiment {
    /// Reads settings that name only built-in kinds, and refuses an unknown key or a value of the wrong
    /// type. Paths are relative to the current folder.
    pub fn from_toml(text: &str) -> Result<Self> {
        Self::from_toml_with(text, &Registry::default())
    }

    /// The same, with the kinds of `registry`.
    pub fn from_toml_with(text: &str, registry: &Registry) -> Result<Self> {
        Self::checked(Source::of_text(text)?, registry)
    }

    /// The same for a file. Its paths are relative to it.
    pub fn from_file(path: impl AsRef<Path>, registry: &Registry) -> Result<Self> {
        Self::checked(Source::new(Some(path.as_ref()), &[])?, registry)
    }

    fn checked(source: Source, registry: &Registry) -> Result<Self> {
        let request = Request::new(source.kind_of_run(), source, registry, Controls::default());
        request.settings()?;
        Ok(Self(request))
    }

    /// Changes a setting, as `--set KEY=VALUE` does. The key and value are checked when it is used.
    pub fn set(self, assignment: &str) -> Result<Self> {
        Ok(Self(Request { source: self.0.source.with(assignment)?, ..self.0 }))
    }

    /// Stops with a checkpoint after this step or round.
    pub fn stop_after(mut self, step: u64) -> Self {
        self.0.controls.stop_after = Some(step);
        self
    }

    /// Stops with a checkpoint once `flag` is set, as by a signal handler.
    pub fn interrupt_on(mut self, flag: &'static AtomicBool) -> Self {
        self.0.controls.interrupt = Some(flag);
        self
    }

    /// Every setting, with the defaults filled in.
    pub fn settings(&self) -> Result<toml::Table> {
        self.0.settings()
    }

    /// Runs to the end, and keeps the run in `folder`. If that holds this same run, it goes on from the
    /// newest checkpoint. If it holds another, the error names what differs.
    ///
    /// For evolution, RL and leagues, the figures that training lacks, such as `eval_return`, are among
    /// the summary's `metrics`.
    pub fn run_in(&self, folder: impl Into<PathBuf>) -> Result<Summary> {
        Ok(self.0.launch(Destination::NewOrSame(folder.into()))?.summary)
    }
}

impl Request {
    /// What an experiment holds.
    pub fn of(experiment: Experiment) -> Self {
        experiment.0
    }

    /// The same as users hold it.
    pub fn into_experiment(self) -> Experiment {
        Experiment(self)
    }

    /// Runs to the end, and gives all that the command line prints.
    pub fn launch(&self, destination: Destination) -> Result<Ended<AnyOutcome>> {
        Launch::new(self, destination).run()
    }
}
