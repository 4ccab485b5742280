//! The folder of a run that a configuration has started.

use std::path::Path;

use manynode_base::{Error, Result};
use manynode_store::{Folder, OutputFolder};
use manynode_train::weights::Weights;
use manynode_train::workflow::Summary;

use crate::launch::Launch;
use crate::{AnyOutcome, Command, Controls, Ended, PROGRAM, Registry, Request, Source};

/// A run in its folder, to be resumed, evaluated, inspected or sampled from.
#[derive(Clone)]
#[must_use]
pub struct SavedRun {
    pub(crate) folder: Folder,
    pub(crate) registry: Registry,
    pub(crate) overrides: Vec<String>,
}

impl SavedRun {
    /// The run in `folder`. `registry` must have the kinds that it was started with.
    pub fn open(folder: impl AsRef<Path>, registry: &Registry) -> Result<Self> {
        let folder = Folder::of_run(folder.as_ref())?;
        Ok(Self { folder, registry: registry.clone(), overrides: Vec::new() })
    }

    /// Changes a setting, as `--set KEY=VALUE` does: a `device`, a `data.path` that has moved, or more
    /// `steps` or other `nodes` for a training run.
    pub fn set(mut self, assignment: &str) -> Self {
        self.overrides.push(assignment.into());
        self
    }

    /// Takes it from its newest checkpoint to its end, as `manynode resume` does.
    pub fn resume(&self) -> Result<Summary> {
        Ok(resume(self, Controls::default())?.summary)
    }

    /// Writes the policy of a run of `rl` without its critic, to a file that must not exist yet.
    pub fn save_policy(&self, file: impl AsRef<Path>) -> Result<()> {
        let file = file.as_ref();
        if Source::of_run(&self.folder, &[])?.kind_of_run() != Command::Rl {
            let problem = "is no run of `rl`, and only those have a critic to leave out";
            return Err(Error::input(self.folder.path(), problem));
        }
        if file.symlink_metadata().is_ok() {
            return Err(Error::input(file, "exists already; choose another file"));
        }
        manynode_rl::without_critic(Weights::read(self.folder.existing_model()?)?).write(file)
    }

    /// `advice` says what to do instead, if a program has made the run.
    pub(crate) fn request(&self, controls: Controls, advice: &str) -> Result<Request> {
        let source = Source::of_run(&self.folder, &self.overrides)?;
        if source.command() == Some(PROGRAM) {
            let problem = format!("was made by a program with a model of its own; {advice}");
            return Err(Error::input(self.folder.path(), problem));
        }
        Ok(Request::new(source.kind_of_run(), source, &self.registry, controls))
    }
}

/// As [`SavedRun::resume`], giving all that the command line prints.
pub fn resume(run: &SavedRun, controls: Controls) -> Result<Ended<AnyOutcome>> {
    let folder = OutputFolder::at(run.folder.path());
    folder.require_resumable()?;
    let checkpoints = folder.lock()?;
    let request = run.request(controls, "run that again to continue it")?;
    if request.source.overrides_length() && request.command != Command::Train {
        let problem = "is no run of `train`, and only those can be extended";
        return Err(Error::input(run.folder.path(), problem));
    }
    if request.source.overridden("nodes").is_some() && request.command != Command::Train {
        let problem = "is no run of `train`, and only those can go on with other nodes";
        return Err(Error::input(run.folder.path(), problem));
    }
    Launch::resumed(&request, folder, checkpoints)?.run()
}
