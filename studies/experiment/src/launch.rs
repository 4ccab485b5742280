//! Takes an experiment from its settings to its results in a folder.

use std::path::{Path, PathBuf};
use std::time::Instant;

use manynode_base::{Result, listener};
use manynode_store::{OutputFolder, RunWriter};
use manynode_train::workflow::Workflow;
use manynode_train::{Checkpoints, TrainingRun};

use crate::job::{Job, open_device};
use crate::workflows::{Evolve, LeagueConfig, Rl, WorkflowConfig};
use crate::{AnyOutcome, Command, Config, Driver, Ended, Request, Resolved};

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

    pub(crate) fn resumed(
        request: &'a Request,
        folder: OutputFolder,
        lock: Checkpoints,
    ) -> Result<Self> {
        let world = folder.world;
        let has_checkpoint =
            world.any(world.is_first() && !folder.checkpoint_steps().is_empty())?;
        let destination = Destination::NewOrSame(folder.path().into());
        let reads_init = !has_checkpoint;
        Ok(Self {
            resumed: Some(lock),
            has_checkpoint,
            reads_init,
            ..Self::new(request, destination)
        })
    }

    pub(crate) fn run(self) -> Result<Ended<AnyOutcome>> {
        match self.request.command {
            Command::Train => self.train(),
            Command::Evolve => self.run_workflow::<Evolve>(),
            Command::Rl => self.run_workflow::<Rl>(),
            Command::League => self.run_workflow::<LeagueConfig>(),
        }
    }

    fn train(mut self) -> Result<Ended<AnyOutcome>> {
        let config = Config::new(&self.request.source, &self.request.registry)?;
        self.require_room(&config)?;
        let job = Job::load(&config)?;
        let mut run = self.start(&job, &config)?;
        let mut driver = self.driver(config.strategy_name, &config, &job.device_info.name)?;
        let writer = &mut driver.writer;
        // A crash in an extension may leave the folder with two lengths, of which that in its settings counts.
        let is_extended = self.has_checkpoint || self.request.source.overrides_length();
        writer.is_extendable = self.resumed.is_some() && is_extended;
        writer.is_resizable = self.resumed.is_some();
        if self.resumed.is_some() {
            job.recall_heritage(&writer.folder);
        }
        job.add_identity(writer, &config, &run);
        let ended = self.drive(driver, &mut *run.workflow, |()| AnyOutcome::Training)?;
        config.warn_about(&ended.summary);
        Ok(ended)
    }

    /// Reads `model.init` unless a checkpoint will replace all of its weights.
    fn start(&mut self, job: &Job, config: &Config) -> Result<TrainingRun> {
        if !self.reads_init {
            let run = job.start(config, None)?;
            if config.init.is_none() || run.footprint.frozen_values() == 0 {
                return Ok(run);
            }
            self.reads_init = true;
        }
        job.start_anew(config)
    }

    fn run_workflow<Kind: WorkflowConfig>(self) -> Result<Ended<AnyOutcome>> {
        let config = Kind::resolve(&self.request.source, &self.request.registry)?;
        self.require_room(&config)?;
        let (info, device) = open_device(config.text("device").unwrap_or_default())?;
        let init = config.text("model.init").map(Path::new).filter(|_| self.reads_init);
        let mut workflow = config.start(device, init)?;
        let mut driver = self.driver(Kind::COMMAND.name(), &config, &info.name)?;
        driver.writer.identity.description = workflow.describe();
        self.drive(driver, &mut workflow, Kind::any_outcome)
    }

    /// After a failure, it says where the run can go on from.
    fn drive<W: Workflow + ?Sized>(
        self,
        mut driver: Driver,
        run: &mut W,
        any_outcome: fn(W::Outcome) -> AnyOutcome,
    ) -> Result<Ended<AnyOutcome>> {
        let checkpoints = self.take_folder(&driver.writer)?;
        let result = driver.drive(run, checkpoints, &mut []);
        let folder = driver.writer.folder.clone();
        // That ends the display of progress.
        drop(driver);
        if let (Err(_), Some(step)) = (&result, folder.checkpoint_steps().last()) {
            let path = folder.path().display();
            listener::status(format!("{path}: the last good checkpoint is that of step {step}"));
        }
        let Ended { outcome, summary, file } = result?;
        Ok(Ended { outcome: any_outcome(outcome), summary, file })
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
    fn driver<T>(&self, name: &str, config: &Resolved<T>, device: &str) -> Result<Driver> {
        // Loading may have taken long, so the folder is looked at again.
        self.require_room(config)?;
        let checksums = if self.reads_init { config.init_checksum()? } else { Default::default() };
        let folder = match &self.destination {
            Destination::Numbered => OutputFolder::fresh(name)?,
            Destination::New(path) | Destination::Replaced(path) | Destination::NewOrSame(path) => {
                OutputFolder::at(path)
            }
        };
        let mut driver = config.driver(folder, name, device, self.request.controls)?;
        driver.writer.identity.checksums = checksums;
        driver.writer.is_resumed = self.resumed.is_some();
        driver.started = self.started;
        Ok(driver)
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
