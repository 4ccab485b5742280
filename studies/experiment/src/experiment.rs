//! A run as a value.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use manynode_base::Result;
use manynode_runs::Summary;

use crate::launch::Launch;
use crate::workflows::{Evolve, LeagueConfig, Rl, WorkflowConfig};
use crate::{Config, Controls, Destination, Ended, Registry, Source};

/// A run as a configuration describes it. It does what the command line does with the same settings,
/// to the bit.
///
/// The key `command` says what kind of run it is: `train`, which is the default, `evolve`, `rl` or
/// `league`. Notes and warnings go to standard error.
#[derive(Clone)]
#[must_use]
pub struct Experiment {
    pub(crate) command: Command,
    pub(crate) source: Source,
    pub(crate) registry: Registry,
    pub(crate) controls: Controls,
}

/// A kind of run, by the command that starts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// `train`
    Train,
    /// `evolve`
    Evolve,
    /// `rl`
    Rl,
    /// `league`
    League,
}

impl Command {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Train => "train",
            Self::Evolve => "evolve",
            Self::Rl => "rl",
            Self::League => "league",
        }
    }

    /// The one that these settings are for. Reading them as those of `train` refuses an unknown one.
    pub(crate) fn of(source: &Source) -> Self {
        let is_named = |command: &Self| source.command() == Some(command.name());
        [Self::Evolve, Self::Rl, Self::League].into_iter().find(is_named).unwrap_or(Self::Train)
    }

    /// The key that says how long its run is.
    pub fn length_key(self) -> &'static str {
        match self {
            Self::Train => "steps",
            Self::Evolve => "generations",
            Self::Rl => "env_steps",
            Self::League => "rounds",
        }
    }
}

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

    /// As the command line has it. Its settings are read when it is used.
    #[doc(hidden)]
    pub fn new(command: Command, source: Source, registry: &Registry, controls: Controls) -> Self {
        Self { command, source, registry: registry.clone(), controls }
    }

    fn checked(source: Source, registry: &Registry) -> Result<Self> {
        let experiment = Self::new(Command::of(&source), source, registry, Controls::default());
        experiment.settings()?;
        Ok(experiment)
    }

    /// Changes a setting, as `--set KEY=VALUE` does. The key and value are checked when it is used.
    pub fn set(self, assignment: &str) -> Result<Self> {
        Ok(Self { source: self.source.with(assignment)?, ..self })
    }

    /// Stops with a checkpoint after this step or round.
    pub fn stop_after(mut self, step: u64) -> Self {
        self.controls.stop_after = Some(step);
        self
    }

    /// Stops with a checkpoint once `flag` is set, as by a signal handler.
    pub fn interrupt_on(mut self, flag: &'static AtomicBool) -> Self {
        self.controls.interrupt = Some(flag);
        self
    }

    /// Every setting, with the defaults filled in.
    pub fn settings(&self) -> Result<toml::Table> {
        let Self { source, registry, .. } = self;
        Ok(match self.command {
            Command::Train => Config::new(source, registry)?.resolved,
            Command::Evolve => Evolve::resolve(source, registry)?.resolved,
            Command::Rl => Rl::resolve(source, registry)?.resolved,
            Command::League => LeagueConfig::resolve(source, registry)?.resolved,
        })
    }

    /// Runs to the end, and keeps the run in `folder`. If that holds this same run, it goes on from the
    /// newest checkpoint. If it holds another, the error names what differs.
    ///
    /// For evolution, RL and leagues, the figures that training lacks, such as `eval_return`, are among
    /// the summary's `metrics`.
    pub fn run_in(&self, folder: impl Into<PathBuf>) -> Result<Summary> {
        self.launch(Destination::NewOrSame(folder.into()))?.into_summary()
    }

    /// Runs to the end, and gives all that the command line prints.
    #[doc(hidden)]
    pub fn launch(&self, destination: Destination) -> Result<Ended> {
        Launch::new(self, destination).run()
    }
}
