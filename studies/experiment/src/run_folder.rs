use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use manynode_base::settings::table::{merge, nest};
use manynode_base::{Result, listener};
use manynode_store::{Checkpoints, OutputFolder, RunWriter};
use manynode_train::workflow::{Summary, Workflow};
use manynode_train::{Model, Observer, Trainer, TrainingRun};

use crate::{Controls, Driver, PROGRAM};

/// Keeps a run as the command line does: settings, metrics, TensorBoard events, checkpoints, model and
/// timeline. If the folder holds that run already, it goes on from its newest checkpoint.
///
/// It refuses a folder whose run had other initial weights, other [data](manynode_train::Dataset::checksum)
/// or any other setting, and names that. A part of your own that does not
/// [describe](manynode_train::Strategy::describe) itself is taken to be the same, with a note.
#[must_use]
pub struct RunFolder {
    writer: RunWriter,
    controls: Controls,
}

impl RunFolder {
    /// The folder at `path`, which is created if need be.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let writer = RunWriter::new(OutputFolder::at(path));
        Self { writer, controls: Controls::default() }.setting("command", PROGRAM)
    }

    /// Records a setting under a dotted key. Reports show it, and a resume is refused if it has changed.
    pub fn setting(mut self, key: &str, value: impl Display) -> Self {
        let text = value.to_string();
        merge(
            &mut self.writer.settings,
            nest(key, text.parse().unwrap_or_else(|_| text.as_str().into())),
        );
        self.writer.identity.settings.insert(key.into(), text);
        self
    }

    /// Saves every `every` steps or rounds (with 0, only at the end), and keeps `keep` (by default 2).
    /// By default a run saves every minute, and on the CPU every 100 too.
    pub fn checkpoints(mut self, every: u64, keep: usize) -> Self {
        self.writer.cadence.every = Some(every);
        self.writer.keep = keep;
        self
    }

    /// Saves once this much real time has passed since the last save, besides the steps that
    /// [`checkpoints`](Self::checkpoints) asks for.
    pub fn checkpoint_interval(mut self, time: Duration) -> Self {
        self.writer.cadence.interval = Some(time);
        self
    }

    /// Lets a training run go on with more or fewer nodes than the folder's has, as `manynode resume --nodes`
    /// does.
    pub fn resizable(mut self) -> Self {
        self.writer.is_resizable = true;
        self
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

    /// Trains to the end, under a strategy that reports will call `strategy`.
    pub fn train<M: Model>(
        self,
        strategy: &str,
        trainer: Trainer<M>,
        observers: &mut [&mut dyn Observer],
    ) -> Result<Summary> {
        let (mut driver, mut run) = start_in(self, strategy, trainer)?;
        let checkpoints = reopen(&driver.writer)?;
        Ok(driver.drive(&mut *run.workflow, checkpoints, observers)?.summary)
    }

    /// Takes an evolution, an RL agent or a league to its end.
    pub fn run<W: Workflow>(self, workflow: &mut W) -> Result<W::Outcome> {
        let mut driver = self.driver(workflow, "")?;
        let checkpoints = reopen(&driver.writer)?;
        Ok(driver.drive(workflow, checkpoints, &mut [])?.outcome)
    }

    /// Ties the folder to `run`.
    fn driver(mut self, run: &impl Workflow, device: &str) -> Result<Driver> {
        for (key, value) in run.identity() {
            if !key.starts_with("checksum") {
                self = self.setting(&key, value);
            }
        }
        self.writer.identity.description = run.describe();
        if run.steps_taken() == 0 {
            self.writer.identity.checksums = run.checksums()?;
        }
        Ok(Driver::new(self.writer, self.controls, "", device))
    }
}

/// Sets up the run that [`RunFolder::train`] would train, without touching the folder.
pub fn start_in<M: Model>(
    folder: RunFolder,
    strategy: &str,
    trainer: Trainer<M>,
) -> Result<(Driver, TrainingRun)> {
    let run = trainer.start()?;
    let device = if run.is_on_gpu() { "gpu" } else { "cpu" };
    Ok((folder.setting("strategy.kind", strategy).driver(&run, device)?, run.into()))
}

fn reopen(writer: &RunWriter) -> Result<Checkpoints> {
    let checkpoints = writer.reopen()?;
    for note in writer.blind_spots() {
        listener::note(format_args!("{}: {note}", writer.folder.path().display()));
    }
    Ok(checkpoints)
}
