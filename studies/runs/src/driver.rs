//! The life of every kind of run: resume, log, advance, and write the results.

use manynode_base::{Error, Result, listener};
use manynode_store::folder::{CONFIG, METRICS, MODEL, SUMMARY, TIMELINE, Trace};
use manynode_train::weights::Weights;
use manynode_train::{Checkpoints, History, Resumed, Timeline, world};
use serde_json::json;

use crate::logs::Logs;
use crate::summary::RunSummary;
use crate::workflow::OutputFile;
use crate::{Notice, RunWriter};

/// What the driver needs of a kind of run.
pub(crate) trait Driven {
    /// What a program gets back, besides the summary.
    type Outcome;
    /// What `summary.json` holds.
    type Summary: RunSummary;

    /// The steps or rounds that it has at its end.
    fn steps(&self) -> u64;
    fn history(&self) -> History;
    fn weights(&self) -> Result<Weights>;
    /// Goes on from the newest of these checkpoints, if there is any, and saves there.
    fn resume_from(&mut self, checkpoints: Checkpoints) -> Result<Resumed>;
    /// Goes to its end, or until `recorder` says to stop, and saves a checkpoint there.
    fn advance(&mut self, recorder: &mut Recorder)
    -> Result<Results<Self::Outcome, Self::Summary>>;

    /// The summary to leave, if `failure` is a result of the run's own settings.
    fn summary_of_failure(&self, _failure: &Error, _writer: &RunWriter) -> Option<Self::Summary> {
        None
    }
}

/// What a run leaves when it ends or stops.
pub(crate) struct Results<Outcome, Summary> {
    pub(crate) outcome: Outcome,
    pub(crate) summary: Summary,
    pub(crate) weights: Weights,
    pub(crate) timeline: Timeline,
    pub(crate) files: Vec<OutputFile>,
}

/// Keeps the logs and the listener up to date while a run advances.
pub(crate) struct Recorder<'a> {
    pub(crate) writer: &'a mut RunWriter,
    logs: Logs,
}

impl Recorder<'_> {
    pub(crate) fn stepped(&mut self, step: u64) {
        (self.writer.listener)(Notice::Stepped(step));
    }

    /// `history` has gained the row of `step`.
    pub(crate) fn logged(&mut self, step: u64, history: &History) -> Result<()> {
        self.logs.catch_up(history)?;
        self.stepped(step);
        (self.writer.listener)(Notice::Logged(history));
        Ok(())
    }
}

impl RunWriter {
    /// Takes a run from the newest checkpoint, or from the start if there is none, and writes its results.
    pub(crate) fn drive<R: Driven>(
        &mut self,
        run: &mut R,
        checkpoints: Checkpoints,
    ) -> Result<(R::Outcome, R::Summary)> {
        let resumed = run.resume_from(self.configure(checkpoints))?;
        let earlier: Option<R::Summary> = self.folder.read_summary().unwrap_or_default();
        self.label = self.label.take().or_else(|| earlier.as_ref()?.label());
        let finished = earlier.filter(RunSummary::is_finished);

        let logs = self.begin(run, &resumed, finished.is_some())?;
        let results = run.advance(&mut Recorder { writer: self, logs }).inspect_err(|failure| {
            // A failed extension leaves the results of the run that had finished.
            if let Some(summary) =
                run.summary_of_failure(failure, self).filter(|_| finished.is_none())
            {
                // The failure is the error to report, even if this is one too.
                let _ = self.folder.write_summary(&summary);
            }
        })?;
        self.write_files(results.weights, &results.timeline, &results.files)?;

        // A run that had finished before keeps the times that it measured then.
        let is_of_this_length =
            |it: &R::Summary| json!(it)["steps"] == json!(results.summary)["steps"];
        let summary =
            match finished.filter(|it| resumed.step == run.steps() && is_of_this_length(it)) {
                Some(earlier) => earlier.kept_by(self),
                None => results.summary,
            };
        self.folder.write_summary(&summary)?;
        Ok((results.outcome, summary))
    }

    /// Makes the folder that of a run which has got as far as `resumed`. One that `had_finished` keeps its
    /// results until it has new ones.
    fn begin(&mut self, run: &impl Driven, resumed: &Resumed, had_finished: bool) -> Result<Logs> {
        let steps = run.steps();
        let weights = run.weights()?;
        self.check_stop_after(resumed.step, steps)?;
        self.folder.require_writable(&self.settings)?;
        self.require_same_identity()?;

        if let Some(warning) = &resumed.warning {
            listener::warn(warning);
        }
        (self.listener)(Notice::Started { resumed, steps });
        self.folder.claim(&[CONFIG, METRICS])?;
        // A program cannot vouch for the settings of steps whose run recorded none.
        let mut identity = self.identity.clone();
        let is_described = self.folder.inventory().is_some_and(|it| !it.description.is_empty());
        if resumed.step > 0 && !is_described && !self.has_every_setting {
            identity.description = Default::default();
        }
        self.folder.note_origin(&identity, self.chosen_keys.clone())?;
        if let Some(heritage) = &self.heritage {
            self.folder.write_heritage(heritage)?;
        }
        self.folder.write_config(&self.settings)?;
        if resumed.step < steps && !had_finished {
            self.folder.remove_results()?;
        }
        let mut logs = Logs::create(&self.folder, &self.settings, &weights)?;
        logs.catch_up(&run.history())?;
        Ok(logs)
    }

    fn check_stop_after(&self, taken: u64, steps: u64) -> Result<()> {
        if let Some(step) = self.stop_after.filter(|&step| step <= taken && taken < steps) {
            let problem = format!("must be above the {taken} steps already taken, not {step}");
            return Err(Error::setting("--stop-after", problem));
        }
        let stop_after = self.stop_after.map_or_else(|| "not set".into(), |step| step.to_string());
        world::require_same(&[("--stop-after".into(), stop_after)].into())
    }

    fn write_files(
        &self,
        mut weights: Weights,
        timeline: &Timeline,
        files: &[OutputFile],
    ) -> Result<()> {
        self.folder.claim(&[MODEL, TIMELINE, SUMMARY])?;
        if let Some(convert) = &self.convert_model {
            convert(&mut weights);
        }
        weights.note = self.model_note.clone().or(weights.note);
        if world::is_first() {
            weights.write(self.folder.model())?;
        }
        self.folder.write_json(TIMELINE, &Trace::from(timeline))?;
        files.iter().try_for_each(|file| self.folder.write(file.name, &file.bytes))
    }
}
