use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use manynode_base::settings::Description;
use manynode_base::settings::table::{merge, nest};
use manynode_base::{Result, listener};
use manynode_store::OutputFolder;
use manynode_train::{Checkpoints, Model, Observer, RunInternals, Trainer, device};

use crate::workflow::Workflow;
use crate::{Case, RunWriter, Summary};

/// Keeps a run as the command line does: settings, metrics, TensorBoard events, checkpoints, model and
/// timeline. If the folder holds that run already, it goes on from its newest checkpoint.
///
/// It refuses a folder whose run had other initial weights, other [data](manynode_train::Dataset::checksum)
/// or any other setting, and names that. A part of your own that does not
/// [describe](manynode_train::Strategy::describe) itself is taken to be the same, with a note on standard error.
#[must_use]
pub struct RunFolder(pub(crate) RunWriter);

impl RunFolder {
    /// The folder at `path`, which is created if need be.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(RunWriter::new(OutputFolder::at(path))).setting("command", "library")
    }

    /// Records a setting under a dotted key. Reports show it, and a resume is refused if it has changed.
    pub fn setting(mut self, key: &str, value: impl Display) -> Self {
        let text = value.to_string();
        merge(
            &mut self.0.settings,
            nest(key, text.parse().unwrap_or_else(|_| text.as_str().into())),
        );
        self.0.identity.settings.insert(key.into(), text);
        self
    }

    /// Saves every `every` steps or rounds (with 0, only at the end), and keeps `keep` (by default 2).
    /// By default a run saves every minute, and on the CPU every 100 too.
    pub fn checkpoints(mut self, every: u64, keep: usize) -> Self {
        self.0.cadence.every = Some(every);
        self.0.keep = keep;
        self
    }

    /// Saves once this much real time has passed since the last save, besides the steps that
    /// [`checkpoints`](Self::checkpoints) asks for.
    pub fn checkpoint_interval(mut self, time: Duration) -> Self {
        self.0.cadence.interval = Some(time);
        self
    }

    /// Stops with a checkpoint after this step or round.
    pub fn stop_after(mut self, step: u64) -> Self {
        self.0.stop_after = Some(step);
        self
    }

    /// Stops with a checkpoint once `flag` is set, as by a signal handler.
    pub fn interrupt_on(mut self, flag: &'static AtomicBool) -> Self {
        self.0.interrupt = Some(flag);
        self
    }

    /// Trains to the end, under a strategy that reports will call `strategy`.
    pub fn train<M: Model>(
        self,
        strategy: &str,
        trainer: Trainer<M>,
        observers: &mut [&mut dyn Observer],
    ) -> Result<Summary> {
        let Case { mut writer, mut run } = self.start(strategy, trainer)?;
        let checkpoints = reopen(&writer)?;
        writer.train(&mut *run, checkpoints, observers)
    }

    /// Takes an evolution, an RL agent or a league to its end.
    pub fn run<W: Workflow>(self, workflow: &mut W) -> Result<W::Outcome> {
        let mut writer = self.with_settings(workflow.identity());
        writer.identity.description = workflow.describe();
        if workflow.rounds_taken() == 0 {
            writer.identity.checksums = workflow.checksums()?;
        }
        let checkpoints = reopen(&writer)?;
        let (outcome, _summary) = writer.run(workflow, checkpoints)?;
        Ok(outcome)
    }

    pub(crate) fn start<M: Model>(self, strategy: &str, trainer: Trainer<M>) -> Result<Case> {
        let run = RunInternals(trainer.start()?);
        let mut writer = self.setting("strategy.kind", strategy).with_settings(run.identity());
        // A number of parts that was set replaces this.
        let auto = Description::default().part("data.micro_batches", Description::value("auto"));
        writer.identity.description = auto.and(run.describe());
        writer.identity.checksums = run.checksums()?;
        let is_on_cpu = device::is_cpu(run.0.fleet().params.device());
        writer.device = if is_on_cpu { "cpu" } else { "gpu" }.into();
        Ok(Case { writer, run: Box::new(run) })
    }

    fn with_settings(mut self, identity: BTreeMap<String, String>) -> RunWriter {
        for (key, value) in identity.into_iter().filter(|(key, _)| !key.starts_with("checksum")) {
            self = self.setting(&key, value);
        }
        self.0
    }
}

fn reopen(writer: &RunWriter) -> Result<Checkpoints> {
    let checkpoints = writer.reopen()?;
    for note in writer.blind_spots() {
        listener::note(format_args!("{}: {note}", writer.folder.path().display()));
    }
    Ok(checkpoints)
}
