//! A training run in its folder.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use manynode_base::settings::Description;
use manynode_base::settings::table::{lookup, plain};
use manynode_base::{Error, Result};
use manynode_store::folder::LEDGER;
use manynode_train::weights::Weights;
use manynode_train::{
    Checkpoints, Costs, Evaluation, Footprint, History, Layout, Model, ModelSize, NodeTime,
    Observer, Outcome, Precision, Record, Resumed, RunInternals, world,
};

use crate::driver::{Driven, Recorder, Results};
use crate::workflow::OutputFile;
use crate::{RunWriter, Summary};

/// A run of any model.
#[expect(missing_docs, reason = "the methods are those of `Run` and `RunInternals`")]
pub trait AnyRun {
    fn steps(&self) -> u64;
    fn micro_batches(&self) -> usize;
    fn clients_per_round(&self) -> Option<usize>;
    fn shard_sizes(&self) -> Vec<usize>;
    fn assumed_card(&self) -> Option<&'static str>;
    fn precision(&self) -> Precision;
    fn params(&self) -> usize;
    fn layout(&self) -> Arc<Layout>;
    fn footprint(&self) -> Footprint;
    fn fitting_runs(&self) -> usize;
    fn identity(&self) -> BTreeMap<String, String>;
    fn describe(&self) -> Description;
    fn history(&self) -> History;
    fn evaluate(&self) -> Result<Evaluation>;
    fn weights(&self) -> Result<Weights>;
    fn layers(&self) -> Result<BTreeMap<String, usize>>;
    fn model_size(&self) -> ModelSize;
    fn costs(&self) -> Costs<'_>;
    fn resume_from(&mut self, checkpoints: Checkpoints) -> Result<Resumed>;
    fn train(&mut self, observers: &mut [&mut dyn Observer]) -> Result<Outcome<Weights>>;
}

impl<M: Model> AnyRun for RunInternals<M> {
    fn steps(&self) -> u64 {
        self.0.steps()
    }

    fn micro_batches(&self) -> usize {
        self.0.micro_batches()
    }

    fn clients_per_round(&self) -> Option<usize> {
        self.clients_per_round()
    }

    fn shard_sizes(&self) -> Vec<usize> {
        self.shard_sizes()
    }

    fn assumed_card(&self) -> Option<&'static str> {
        self.assumed_card()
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

    fn fitting_runs(&self) -> usize {
        self.fitting_runs()
    }

    fn identity(&self) -> BTreeMap<String, String> {
        self.identity()
    }

    fn describe(&self) -> Description {
        self.describe()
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
        Ok(manynode_train::weights::layers_by_type(&self.0.mean_model()?))
    }

    fn model_size(&self) -> ModelSize {
        self.model_size()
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

impl RunWriter {
    /// Trains on from the newest checkpoint, or from the start if there is none, and writes the results.
    pub fn train(
        &mut self,
        run: &mut dyn AnyRun,
        checkpoints: Checkpoints,
        observers: &mut [&mut dyn Observer],
    ) -> Result<Summary> {
        let observers = observers.iter_mut().map(|it| &mut **it as &mut dyn Observer).collect();
        let ((), summary) =
            self.drive(&mut Training { run, observers, first_step: 0 }, checkpoints)?;
        Ok(summary)
    }
}

/// A training run as the driver sees it.
struct Training<'a> {
    run: &'a mut dyn AnyRun,
    observers: Vec<&'a mut dyn Observer>,
    /// The steps that it had taken when this process took it up.
    first_step: u64,
}

impl Driven for Training<'_> {
    type Outcome = ();
    type Summary = Summary;

    fn steps(&self) -> u64 {
        self.run.steps()
    }

    fn history(&self) -> History {
        self.run.history()
    }

    fn weights(&self) -> Result<Weights> {
        self.run.weights()
    }

    fn resume_from(&mut self, checkpoints: Checkpoints) -> Result<Resumed> {
        self.run.resume_from(checkpoints).inspect(|resumed| self.first_step = resumed.step)
    }

    fn advance(&mut self, recorder: &mut Recorder) -> Result<Results<(), Summary>> {
        let mut recording = Recording { recorder, history: self.run.history() };
        let mut observers: Vec<&mut dyn Observer> = vec![&mut recording];
        observers.extend(self.observers.iter_mut().map(|it| &mut **it as &mut dyn Observer));
        let outcome = self.run.train(&mut observers)?;

        let Costs { timeline, ledger } = self.run.costs();
        let bytes = serde_json::to_vec(ledger).map_err(|error| Error::output(LEDGER, error))?;
        Ok(Results {
            outcome: (),
            summary: self.summary(&outcome, recorder.writer),
            weights: outcome.model,
            timeline,
            files: vec![OutputFile { name: LEDGER, bytes }],
        })
    }

    fn summary_of_failure(&self, failure: &Error, writer: &RunWriter) -> Option<Summary> {
        let (status, steps) = match *failure {
            Error::Diverged { step, .. } => ("diverged", step),
            Error::NoNodeLeft { step, .. } => ("failed", step),
            _ => return None,
        };
        let error = Some(failure.to_string());
        Some(Summary { status: status.into(), error, steps, ..self.blank_summary(writer) })
    }
}

impl Training<'_> {
    /// What is known of the run before it has trained.
    fn blank_summary(&self, writer: &RunWriter) -> Summary {
        let identity = self.run.identity();
        let footprint = self.run.footprint();
        Summary {
            folder: writer.folder.path().display().to_string(),
            label: writer.label.clone(),
            device: writer.device.clone(),
            strategy: lookup(&writer.settings, "strategy.kind").map(plain).unwrap_or_default(),
            nodes: identity["nodes"].parse().unwrap_or_default(),
            clients_per_round: self.run.clients_per_round(),
            seed: identity["seed"].parse().unwrap_or_default(),
            precision: self.run.precision().name().into(),
            assumed_accelerator: self.run.assumed_card().map(String::from),
            params: self.run.params(),
            micro_batches: self.run.micro_batches(),
            optimizer_bytes_per_node: footprint.optimizer_bytes(),
            optimizer_bytes_saved_per_node: footprint.saved_bytes(),
            ranks: world::count(),
            ..Summary::default()
        }
    }

    fn summary(&self, outcome: &Outcome<Weights>, writer: &RunWriter) -> Summary {
        let Outcome { last, node_times, measured, .. } = outcome;
        let evaluation = last.evaluation.clone().unwrap_or_default();
        Summary {
            status: writer.status(last.step, self.run.steps()).into(),
            steps: last.step,
            tokens: outcome.tokens,
            round_steps: outcome.round_steps,
            train_loss: Some(last.train_loss),
            val_loss: evaluation.val_loss,
            val_accuracy: evaluation.val_accuracy,
            client_accuracy: evaluation.client_accuracy,
            local_val_loss: evaluation.local_val_loss,
            local_val_accuracy: evaluation.local_val_accuracy,
            consensus_distance: Some(evaluation.consensus_distance),
            correlation: evaluation.correlation,
            metrics: last
                .metrics
                .iter()
                .map(|(name, value)| (name.clone(), Some(*value)))
                .collect(),
            skipped_steps: last.skipped_steps,
            bytes_sent: last.bytes_sent,
            cross_site_bytes: outcome.cross_site_bytes,
            sim_seconds: last.sim_seconds,
            collection_seconds: last.collection_seconds,
            collection_bytes: last.collection_bytes,
            utilisation: NodeTime::utilisation(node_times),
            live_nodes: last.live_nodes,
            staleness: last.staleness,
            sim_communication_seconds: NodeTime::held_up(node_times),
            measured_communication_seconds: measured.map(|it| it.seconds),
            measured_bytes: measured.map(|it| it.bytes),
            measured_steps: measured.map(|_| last.step - self.first_step),
            node_times: node_times.clone(),
            wall_seconds: writer.started.elapsed().as_secs_f64(),
            node_steps_per_second: outcome.node_steps_per_second,
            tokens_per_second: outcome.tokens_per_second,
            peak_device_bytes: outcome.peak_device_bytes,
            ..self.blank_summary(writer)
        }
    }
}

/// Passes each step of the training loop on to the recorder, and stops the loop when asked.
struct Recording<'a, 'writer> {
    recorder: &'a mut Recorder<'writer>,
    history: History,
}

impl Observer for Recording<'_, '_> {
    fn observe(&mut self, record: &Record) -> Result<ControlFlow<()>> {
        self.history.push(record.figures());
        self.recorder.logged(record.step, &self.history)?;
        Ok(stop_if(self.recorder.writer.is_interrupted()))
    }

    fn after_step(&mut self, step: u64) -> ControlFlow<()> {
        self.recorder.stepped(step);
        let writer = &self.recorder.writer;
        // Ranks hear of an interrupt at different steps, so they act on it at a logged one.
        stop_if(writer.stop_after == Some(step) || (writer.is_interrupted() && world::count() == 1))
    }
}

fn stop_if(is_stopping: bool) -> ControlFlow<()> {
    if is_stopping { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}
