use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use manynode_engine::{Inside, Model, Observer, Result, Trainer, device};

use crate::workflow::Workflow;
use crate::{AnyRun, Filing, Folder, Summary};
use manynode_engine::settings::table::{merge, nest};

/// Keeps a run as the command line does: settings, metrics, TensorBoard events, checkpoints, model and
/// timeline. If the folder holds that run already, it goes on from its newest checkpoint. It refuses to if
/// the initial weights, the [data](manynode_engine::Dataset::checksum) or a [setting](Self::setting) has changed.
#[must_use]
pub struct RunFolder(pub(crate) Filing);

impl RunFolder {
    /// The folder at `path`, which is created if need be.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(Filing::new(Folder::at(path))).setting("command", "library")
    }

    /// Records a setting under a dotted key. Reports show it, and a resume is refused if it has changed.
    pub fn setting(mut self, key: &str, value: impl Display) -> Self {
        let text = value.to_string();
        merge(
            &mut self.0.settings,
            nest(key, text.parse().unwrap_or_else(|_| text.as_str().into())),
        );
        self.0.pins.insert(key.into(), text);
        self
    }

    /// Saves every `every` steps or rounds (with 0, only at the end), and keeps `keep` (by default 2).
    /// By default a run saves every 100 on the CPU, and every minute on a GPU.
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
        let (mut filing, mut run) = self.start(strategy, trainer)?;
        filing.train(&mut *run, filing.reopen()?, observers)
    }

    /// Takes an evolution, an RL agent or a league to its end.
    pub fn run<W: Workflow>(self, workflow: &mut W) -> Result<W::Outcome> {
        let mut filing = self.described(workflow.identity());
        if workflow.rounds()[0] == 0 {
            filing.checksums = workflow.checksums()?;
        }
        Ok(filing.run(workflow, filing.reopen()?)?.0)
    }

    pub(crate) fn start<M: Model>(
        self,
        strategy: &str,
        trainer: Trainer<M>,
    ) -> Result<(Filing, Box<dyn AnyRun>)> {
        let run = Inside(trainer.start()?);
        let mut filing = self.setting("strategy.kind", strategy).described(run.identity());
        filing.checksums = run.checksums()?;
        filing.device =
            if device::is_cpu(run.0.fleet().params.device()) { "cpu" } else { "gpu" }.into();
        Ok((filing, Box::new(run)))
    }

    fn described(self, identity: impl IntoIterator<Item = (String, String)>) -> Filing {
        let settings = identity.into_iter().filter(|(key, _)| !key.starts_with("checksum"));
        settings.fold(self, |folder, (key, value)| folder.setting(&key, value)).0
    }
}
