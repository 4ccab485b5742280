//! Takes an experiment from its settings to its results in a folder.

use std::path::PathBuf;
use std::time::Instant;

use manynode_base::{Result, listener};
use manynode_runs::workflow::Workflow;
use manynode_runs::{AnyRun, RunWriter};
use manynode_store::OutputFolder;
use manynode_train::{Checkpoints, world};

use crate::job::{Job, open_device};
use crate::workflows::{Evolve, LeagueConfig, Rl, WorkflowConfig};
use crate::{Command, Config, Ended, Request, Resolved};

/// The folder that a run goes to.
pub enum Destination {
    /// The next free one under `runs/`.
    Numbered,
    /// One that holds no run.
    New(PathBuf),
    /// One whose run, if it holds one, is deleted.
    Replaced(PathBuf),
    /// One that holds no run, or this same one, which then goes on.
    NewOrSame(PathBuf),
}

/// A run that has been asked for.
pub(crate) struct Launch<'a> {
    request: &'a Request,
    destination: Destination,
    /// The lock on the folder of a run that is resumed from its own settings.
    resumed: Option<Checkpoints>,
    has_checkpoint: bool,
    /// Whether the initial weights are needed. If they are not, their file may be gone by now.
    reads_init: bool,
    started: Instant,
}

impl<'a> Launch<'a> {
    pub(crate) fn new(request: &'a Request, destination: Destination) -> Self {
        Self {
            request,
            destination,
            resumed: None,
            has_checkpoint: false,
            reads_init: true,
            started: Instant::now(),
        }
    }

    pub(crate) fn resumed(request: &'a Request, folder: OutputFolder, lock: Checkpoints) -> Self {
        let has_checkpoint = world::any(world::is_first() && !folder.checkpoint_steps().is_empty());
        let destination = Destination::NewOrSame(folder.path().into());
        let reads_init = !has_checkpoint;
        Self { resumed: Some(lock), has_checkpoint, reads_init, ..Self::new(request, destination) }
    }

    pub(crate) fn run(self) -> Result<Ended> {
        match self.request.command {
            Command::Train => self.train(),
            Command::Evolve => self.run_workflow::<Evolve>(),
            Command::Rl => self.run_workflow::<Rl>(),
            Command::League => self.run_workflow::<LeagueConfig>(),
        }
    }

    fn train(mut self) -> Result<Ended> {
        let config = Config::new(&self.request.source, &self.request.registry)?;
        self.require_room(&config)?;
        let job = Job::load(&config)?;
        let mut run = self.start(&job, &config)?;
        let mut writer = self.writer(config.strategy_name, &config, &job.device_info.name)?;
        // A crash in an extension may leave the folder with two lengths, of which that in its settings counts.
        let is_extended = self.has_checkpoint || self.request.source.overrides_length();
        writer.is_extendable = self.resumed.is_some() && is_extended;
        if self.resumed.is_some() {
            job.recall_heritage(&writer.folder);
        }
        job.add_identity(&mut writer, &config, &*run);
        let checkpoints = self.take_folder(&writer)?;
        let result = writer.train(&mut *run, checkpoints, &mut []);
        let summary = close(writer, result)?;
        config.warn_about(&summary);
        Ok(Ended::Training { summary: Box::new(summary) })
    }

    /// Reads `model.init` unless a checkpoint will replace all of its weights.
    fn start(&mut self, job: &Job, config: &Config) -> Result<Box<dyn AnyRun>> {
        if !self.reads_init {
            let run = job.start(config, None)?;
            if config.init.is_none() || run.footprint().frozen_values() == 0 {
                return Ok(run);
            }
            self.reads_init = true;
        }
        job.start_anew(config)
    }

    fn run_workflow<Kind: WorkflowConfig>(self) -> Result<Ended> {
        let config = Kind::resolve(&self.request.source, &self.request.registry)?;
        self.require_room(&config)?;
        let (info, device) = open_device(config.device())?;
        let init = config.init().filter(|_| self.reads_init);
        let mut workflow = config.start(device, init)?;
        let mut writer = self.writer(Kind::COMMAND.name(), &config, &info.name)?;
        writer.identity.description = workflow.describe();
        let checkpoints = self.take_folder(&writer)?;
        let result = writer.run(&mut workflow, checkpoints);
        let (outcome, summary) = close(writer, result)?;
        Ok(Kind::ended(outcome, summary))
    }

    /// Refuses a folder that is taken, before any work is done.
    fn require_room<T>(&self, config: &Resolved<T>) -> Result<()> {
        match &self.destination {
            Destination::New(path) => OutputFolder::at(path).require_vacant(),
            Destination::Replaced(path) => {
                let folder = OutputFolder::at(path);
                config.spare_inputs(&folder)?;
                folder.require_writable(&config.resolved)
            }
            Destination::Numbered | Destination::NewOrSame(_) => Ok(()),
        }
    }

    /// A new folder under `runs/` is called after `name`.
    fn writer<T>(&self, name: &str, config: &Resolved<T>, device: &str) -> Result<RunWriter> {
        // Loading may have taken long, so the folder is looked at again.
        self.require_room(config)?;
        let checksums = if self.reads_init { config.init_checksum()? } else { Default::default() };
        let folder = match &self.destination {
            Destination::Numbered => OutputFolder::fresh(name)?,
            Destination::New(path) | Destination::Replaced(path) | Destination::NewOrSame(path) => {
                OutputFolder::at(path)
            }
        };
        let mut writer = config.writer(folder, name, device, self.request.controls)?;
        writer.identity.checksums = checksums;
        writer.started = self.started;
        if self.resumed.is_some() {
            writer.chosen_keys = None;
        }
        Ok(writer)
    }

    fn take_folder(self, writer: &RunWriter) -> Result<Checkpoints> {
        if let Some(lock) = self.resumed {
            // A checkpoint notices a changed setting by itself.
            if !self.has_checkpoint {
                writer
                    .require_same_settings(|key| self.request.source.overridden(key).is_some())?;
            }
            // After a crash, the newest checkpoint may be from before the run was extended.
            let is_training = self.request.command == Command::Train;
            return Ok(if is_training { lock.extendable() } else { lock });
        }
        match self.destination {
            Destination::NewOrSame(_) => writer.reopen(),
            _ => writer.folder.lock_and_clear(),
        }
    }
}

/// Ends the progress display, and after a failure says where the run can go on from.
fn close<T>(writer: RunWriter, result: Result<T>) -> Result<T> {
    let folder = writer.folder.clone();
    drop(writer);
    if let (Err(_), Some(step)) = (&result, folder.checkpoint_steps().last()) {
        listener::status(format!(
            "{}: the last good checkpoint is that of step {step}",
            folder.path().display()
        ));
    }
    result
}
