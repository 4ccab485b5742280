//! A training run in its folder.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use manynode_engine::weights::Weights;
use manynode_engine::{
    Checkpoints, Costs, Error, Evaluation, Footprint, History, Inside, Layout, Model, NodeTime,
    Observer, Outcome, Precision, Record, Result, Resumed, world,
};
use serde::{Deserialize, Serialize};

use crate::filing::{Logs, model_summary};
use crate::folder::LEDGER;
use crate::{Filing, Notice};

/// `summary.json` of a training run; `docs/files.md` explains the fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are those of the file")]
pub struct Summary {
    pub status: String,
    pub error: Option<String>,
    pub folder: String,
    pub label: Option<String>,
    pub device: String,
    pub precision: String,
    pub strategy: String,
    pub nodes: usize,
    pub steps: u64,
    pub seed: u64,
    pub params: usize,
    pub micro_batches: usize,
    pub train_loss: Option<f64>,
    pub val_loss: Option<f64>,
    pub val_accuracy: Option<f64>,
    pub local_val_loss: Option<f64>,
    pub local_val_accuracy: Option<f64>,
    pub consensus_distance: Option<f64>,
    pub correlation: Option<f64>,
    pub metrics: BTreeMap<String, Option<f64>>,
    pub skipped_steps: u64,
    pub bytes_sent: u64,
    pub sim_seconds: f64,
    pub utilisation: Option<f64>,
    pub live_nodes: usize,
    pub staleness: Option<f64>,
    pub optimizer_bytes_per_node: u64,
    pub optimizer_bytes_saved_per_node: u64,
    pub ranks: usize,
    pub sim_communication_seconds: f64,
    pub measured_communication_seconds: Option<f64>,
    pub measured_bytes: Option<u64>,
    pub node_times: Vec<NodeTime>,
    pub wall_seconds: f64,
    pub node_steps_per_second: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_device_bytes: Option<u64>,
}

/// A run of any model.
#[expect(missing_docs, reason = "the methods are those of `Run` and `Inside`")]
pub trait AnyRun {
    fn steps(&self) -> u64;
    fn micro_batches(&self) -> usize;
    fn precision(&self) -> Precision;
    fn params(&self) -> usize;
    fn layout(&self) -> Arc<Layout>;
    fn footprint(&self) -> Footprint;
    fn identity(&self) -> BTreeMap<String, String>;
    fn history(&self) -> History;
    fn evaluate(&self) -> Result<Evaluation>;
    fn weights(&self) -> Result<Weights>;
    fn layers(&self) -> Result<BTreeMap<String, usize>>;
    fn buffer_values(&self) -> usize;
    fn costs(&self) -> Costs<'_>;
    fn resume_from(&mut self, checkpoints: Checkpoints) -> Result<Resumed>;
    fn train(&mut self, observers: &mut [&mut dyn Observer]) -> Result<Outcome<Weights>>;
}

impl<M: Model> AnyRun for Inside<M> {
    fn steps(&self) -> u64 {
        self.0.steps()
    }

    fn micro_batches(&self) -> usize {
        self.0.micro_batches()
    }

    fn precision(&self) -> Precision {
        self.precision()
    }

    fn params(&self) -> usize {
        self.0.fleet().params.width()
    }

    fn layout(&self) -> Arc<Layout> {
        self.0.fleet().layout()
    }

    fn footprint(&self) -> Footprint {
        self.footprint()
    }

    fn identity(&self) -> BTreeMap<String, String> {
        self.identity()
    }

    fn history(&self) -> History {
        self.history()
    }

    fn evaluate(&self) -> Result<Evaluation> {
        self.0.evaluate()
    }

    fn weights(&self) -> Result<Weights> {
        Weights::of(&self.0.mean_model()?)
    }

    fn layers(&self) -> Result<BTreeMap<String, usize>> {
        Ok(manynode_engine::weights::layers_by_type(&self.0.mean_model()?))
    }

    fn buffer_values(&self) -> usize {
        self.buffer_values()
    }

    fn costs(&self) -> Costs<'_> {
        self.costs()
    }

    fn resume_from(&mut self, checkpoints: Checkpoints) -> Result<Resumed> {
        self.0.resume_from(checkpoints)
    }

    fn train(&mut self, observers: &mut [&mut dyn Observer]) -> Result<Outcome<Weights>> {
        self.train(observers)
    }
}

/// Keeps the logs and the listener up to date, and stops the run when asked.
struct Clerk<'a> {
    filing: &'a mut Filing,
    logs: Logs,
    history: History,
}

impl Observer for Clerk<'_> {
    fn observe(&mut self, record: &Record) -> Result<ControlFlow<()>> {
        self.history.push(record.figures());
        self.logs.catch_up(&self.history)?;
        (self.filing.listener)(Notice::Stepped(record.step));
        (self.filing.listener)(Notice::Logged(&self.history));
        Ok(stop_if(self.filing.is_interrupted()))
    }

    fn after_step(&mut self, step: u64) -> ControlFlow<()> {
        (self.filing.listener)(Notice::Stepped(step));
        // Ranks hear of an interrupt at different steps, so they act on it at a logged one.
        stop_if(
            self.filing.stop_after == Some(step)
                || (self.filing.is_interrupted() && world::count() == 1),
        )
    }
}

fn stop_if(is_stopping: bool) -> ControlFlow<()> {
    if is_stopping { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

impl Filing {
    /// What is known of a run before it has trained.
    fn blank_summary(&self, run: &dyn AnyRun) -> Summary {
        let (identity, footprint) = (run.identity(), run.footprint());
        Summary {
            folder: self.folder.path().display().to_string(),
            label: self.label.clone(),
            device: self.device.clone(),
            strategy: manynode_engine::settings::table::lookup(&self.settings, "strategy.kind")
                .map(manynode_engine::settings::table::plain)
                .unwrap_or_default(),
            nodes: identity["nodes"].parse().unwrap_or_default(),
            seed: identity["seed"].parse().unwrap_or_default(),
            precision: run.precision().name().into(),
            params: run.params(),
            micro_batches: run.micro_batches(),
            optimizer_bytes_per_node: footprint.optimizer_bytes(),
            optimizer_bytes_saved_per_node: footprint.saved_bytes(),
            ranks: world::count(),
            ..Summary::default()
        }
    }

    /// Refuses a folder that holds another run, whether that shows in its settings or its checkpoints.
    pub fn check(&self, run: &mut dyn AnyRun) -> Result<()> {
        run.resume_from(self.pin(self.reopen()?)).map(drop)
    }

    /// Writes the summary of a run that its own settings have ended.
    fn mark(&self, failure: &Error, run: &dyn AnyRun) {
        let (status, steps) = match *failure {
            Error::Diverged { step, .. } => ("diverged", step),
            Error::NoNodeLeft { step, .. } => ("failed", step),
            _ => return,
        };
        let summary = Summary {
            status: status.into(),
            error: Some(failure.to_string()),
            steps,
            ..self.blank_summary(run)
        };
        // The failure is the error to report, even if this is one too.
        let _ = self.folder.write_summary(&summary);
    }

    /// Trains on from the newest checkpoint, or from the start if there is none, and writes the results.
    pub fn train(
        &mut self,
        run: &mut dyn AnyRun,
        checkpoints: Checkpoints,
        observers: &mut [&mut dyn Observer],
    ) -> Result<Summary> {
        let (resumed, steps) = (run.resume_from(self.pin(checkpoints))?, run.steps());
        let (history, earlier) =
            (run.history(), self.folder.read_summary::<Summary>().unwrap_or_default());
        self.label = self.label.take().or_else(|| earlier.as_ref()?.label.clone());
        let logs = self.open_logs(&resumed, steps, &history, &model_summary(&run.weights()?))?;
        let mut clerk = Clerk { filing: self, logs, history };
        let mut all: Vec<&mut dyn Observer> = vec![&mut clerk];
        all.extend(observers.iter_mut().map(|observer| &mut **observer as &mut dyn Observer));
        let Outcome {
            model: mut weights,
            last,
            node_times,
            node_steps_per_second,
            tokens_per_second,
            peak_device_bytes,
            measured,
            ..
        } = run.train(&mut all).inspect_err(|failure| self.mark(failure, run))?;

        let Costs { timeline, ledger } = run.costs();
        weights.note = self.model_note.clone();
        self.write_model(&weights, &timeline)?;
        self.folder.write_json(LEDGER, ledger)?;
        // A run that had finished before keeps the times that it measured then.
        if let Some(earlier) = earlier.filter(|it| it.status == "finished" && resumed.step == steps)
        {
            let summary = Summary {
                folder: self.folder.path().display().to_string(),
                label: self.label.clone(),
                ..earlier
            };
            return self.folder.write_summary(&summary).map(|()| summary);
        }
        let evaluation = last.evaluation.unwrap_or_default();
        let summary = Summary {
            status: self.status(last.step, steps).into(),
            steps: last.step,
            train_loss: Some(last.train_loss),
            val_loss: evaluation.val_loss,
            val_accuracy: evaluation.val_accuracy,
            local_val_loss: evaluation.local_val_loss,
            local_val_accuracy: evaluation.local_val_accuracy,
            consensus_distance: Some(evaluation.consensus_distance),
            correlation: evaluation.correlation,
            metrics: last.metrics.into_iter().map(|(name, value)| (name, Some(value))).collect(),
            skipped_steps: last.skipped_steps,
            bytes_sent: last.bytes_sent,
            sim_seconds: last.sim_seconds,
            utilisation: NodeTime::utilisation(&node_times),
            live_nodes: last.live_nodes,
            staleness: last.staleness,
            sim_communication_seconds: NodeTime::held_up(&node_times),
            measured_communication_seconds: measured.map(|it| it.seconds),
            measured_bytes: measured.map(|it| it.bytes),
            node_times,
            wall_seconds: self.started.elapsed().as_secs_f64(),
            node_steps_per_second,
            tokens_per_second,
            peak_device_bytes,
            ..self.blank_summary(run)
        };
        self.folder.write_summary(&summary).map(|()| summary)
    }
}
