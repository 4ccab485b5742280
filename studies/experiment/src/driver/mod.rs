//! The life of every kind of run: resume, log, advance, and write the results.

mod logs;
mod summary_file;

use std::time::Instant;

use manynode_base::settings::table::{lookup, plain};
use manynode_base::{Error, Result, listener};
use manynode_store::{Checkpoints, History, Resumed, RunWriter};
use manynode_train::Observer;
use manynode_train::workflow::{self, Conclusion, Summary, Supervision, Workflow};

use self::logs::Logs;
pub use self::summary_file::SummaryFile;
use crate::controls::Listener;
use crate::{Controls, Notice};

/// Takes one run to its end, and keeps it in its folder.
pub struct Driver {
    /// Its folder and identity.
    pub writer: RunWriter,
    /// When it is to stop.
    pub controls: Controls,
    /// What a report calls the run.
    pub label: Option<String>,
    /// The name of the device.
    pub(crate) device: String,
    /// When the process turned to this run.
    pub(crate) started: Instant,
    listener: Listener,
}

/// A run that has ended or stopped.
pub struct Ended<T> {
    /// What only its kind of run has.
    pub outcome: T,
    /// What every kind has.
    pub summary: Summary,
    /// What `summary.json` holds.
    pub file: SummaryFile,
}

impl Driver {
    /// Progress is shown under `name`.
    pub(crate) fn new(writer: RunWriter, controls: Controls, name: &str, device: &str) -> Self {
        let listener = controls.listener(name);
        Self {
            writer,
            controls,
            label: None,
            device: device.into(),
            started: Instant::now(),
            listener,
        }
    }

    /// Takes a run from the newest checkpoint, or from the start if there is none, and writes its results.
    pub fn drive<W: Workflow + ?Sized>(
        &mut self,
        run: &mut W,
        checkpoints: Checkpoints,
        observers: &mut [&mut dyn Observer],
    ) -> Result<Ended<W::Outcome>> {
        let (checkpoints, resumed) = workflow::resume(run, self.writer.configure(checkpoints))?;
        let earlier: Option<Summary> = self.writer.folder.read_summary().unwrap_or_default();
        self.label = self.label.take().or_else(|| earlier.as_ref()?.label.clone());
        let finished = earlier.filter(|summary| summary.status == "finished");

        let mut logs = self.begin(run, &resumed, finished.is_some())?;
        let watch = &mut |step, history: &_| self.after_step(step, history, &mut logs);
        let advanced =
            run.advance(Supervision { checkpoints: Some(&checkpoints), observers, watch });
        let Conclusion { outcome, mut summary, ranking } = advanced.inspect_err(|failure| {
            // A failed extension leaves the results of the run that had finished.
            if let Some(summary) = run.summary_of_failure(failure).filter(|_| finished.is_none()) {
                // The failure is the error to report, even if this is one too.
                let _ = self.writer.write_summary(&self.placed(summary));
            }
        })?;
        summary.status = self.status(run).into();
        summary.wall_seconds = self.started.elapsed().as_secs_f64();
        self.writer.write_results(run.weights()?, &run.timeline(), &run.files()?)?;

        // A run that had finished before keeps the times that it measured then.
        let kept =
            finished.filter(|it| resumed.step == run.steps_in_all() && it.steps == summary.steps);
        let mut summary = self.placed(summary);
        let file = match (kept, ranking) {
            (Some(kept), _) => SummaryFile::keep(kept, &mut summary, ranking, &self.writer)?,
            (None, Some(ranking)) => {
                SummaryFile::of_rounds(&summary, &outcome, ranking, &self.writer)
            }
            (None, None) => SummaryFile::of_training(&summary),
        };
        self.writer.write_summary(&file)?;
        Ok(Ended { outcome, summary, file })
    }

    /// Makes the folder that of a run which has got as far as `resumed`, and starts its logs.
    fn begin(
        &mut self,
        run: &(impl Workflow + ?Sized),
        resumed: &Resumed,
        had_finished: bool,
    ) -> Result<Logs> {
        let steps = run.steps_in_all();
        let weights = run.weights()?;
        self.check_stop_after(resumed.step, steps)?;
        self.writer.begin(resumed.step, had_finished || resumed.step >= steps)?;
        if let Some(warning) = &resumed.warning {
            listener::warn(warning);
        }
        (self.listener)(Notice::Started { resumed, steps });
        let mut logs = Logs::create(&self.writer.folder, &self.writer.settings, &weights)?;
        logs.catch_up(run.logged())?;
        Ok(logs)
    }

    fn check_stop_after(&self, taken: u64, steps: u64) -> Result<()> {
        let stop_after = self.controls.stop_after;
        if let Some(step) = stop_after.filter(|&step| step <= taken && taken < steps) {
            let problem = format!("must be above the {taken} steps already taken, not {step}");
            return Err(Error::setting("--stop-after", problem));
        }
        let stop_after = stop_after.map_or_else(|| "not set".into(), |step| step.to_string());
        self.writer.folder.world.require_same(&[("--stop-after".into(), stop_after)].into())
    }

    /// Keeps the logs and the listener up to date. Returns whether the run is to stop.
    fn after_step(&mut self, step: u64, history: &History, logs: &mut Logs) -> Result<bool> {
        (self.listener)(Notice::Stepped(step));
        let world = self.writer.folder.world;
        let is_interrupted = if logs.is_behind(history) {
            logs.catch_up(history)?;
            (self.listener)(Notice::Logged(history));
            world.any(self.controls.is_interrupted())?
        } else {
            // Ranks hear of an interrupt at different steps, so they act on it at a logged one.
            world.is_alone() && self.controls.is_interrupted()
        };
        Ok(is_interrupted || self.controls.stop_after == Some(step))
    }

    fn status(&self, run: &(impl Workflow + ?Sized)) -> &'static str {
        if run.steps_taken() == run.steps_in_all() {
            "finished"
        } else if self.controls.is_interrupted() {
            "interrupted"
        } else {
            "stopped"
        }
    }

    /// Adds what a run does not know of itself.
    fn placed(&self, mut summary: Summary) -> Summary {
        let strategy = lookup(&self.writer.settings, "strategy.kind");
        summary.strategy = strategy.map(plain).unwrap_or_default();
        summary.folder = self.writer.folder.path().display().to_string();
        summary.label = self.label.clone();
        summary.device = self.device.clone();
        summary.ranks = self.writer.folder.world.count();
        summary
    }
}
