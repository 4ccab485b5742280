//! The training loop.

mod client_accuracy;
mod clients;
mod consensus;
mod divergence;
mod evaluate;
mod expert_load;
mod global_rng;
mod gradients;
mod grouping;
pub mod internals;
mod length;
mod observe;
mod passes;
mod refusal;
mod replica;
mod resize;
mod resized_rows;
mod resume;
mod rounds;
mod sizing;
mod start;
mod stopwatch;
mod training_run;
mod workflow;

use std::sync::Arc;

use self::evaluate::Evaluator;
use self::gradients::Workers;
use self::resize::Resizes;
pub use self::sizing::Sizing;
pub use self::training_run::TrainingRun;
use manynode_base::Result;
use manynode_base::settings::Description;
use manynode_cluster::NodeTime;
use manynode_comm::{Measured, Network};
use manynode_kernels::device;
use manynode_store::{Checkpoints, History, Snapshot, is_due};

use self::stopwatch::Stopwatch;
use crate::step::{self, Simulation, Timetable};
use crate::trainer::{Settings, SharedData};
use crate::workflow::Supervision;
use crate::{Arrangement, Fleet, Footprint, Model, Observer, Quota, Record, Strategy};

/// Measures a model, and names the column of each figure.
type Figures<M> = Box<dyn Fn(&M) -> Result<Vec<(String, f64)>> + Send + Sync>;

/// A run that has been set up, and can be taken to its end or a step at a time.
pub struct Run<M: Model> {
    settings: Settings,
    description: Description,
    /// The card on which its step is timed, if the settings say nothing of that.
    assumed_card: Option<&'static str>,
    quota: Quota,
    /// The step with which it ends, as far as that is known.
    steps: u64,
    /// Whether the work that was under way after that step has reached the model.
    has_ended: bool,
    /// What the last checkpoint is to hold.
    before_ending: Option<Snapshot>,
    fleet: Fleet,
    footprint: Footprint,
    network: Network,
    timetable: Timetable,
    strategy: Arc<dyn Strategy>,
    workers: Workers<M>,
    evaluator: Option<Evaluator<M::Batch>>,
    /// What an evaluation measures of the mean model besides.
    further_figures: Option<Figures<M>>,
    /// Whether step 0 is evaluated and logged.
    evaluates_start: bool,
    /// The training sets, and then the validation set.
    data_sets: Vec<SharedData<M::Batch>>,
    history: Vec<Record>,
    /// The same as a table, which every checkpoint needs.
    history_table: History,
    /// For the next evaluation.
    distance_before_exchange: Option<f64>,
    resizes: Resizes,
    checkpoints: Option<Checkpoints>,
    saved_step: u64,
}

/// What a run leaves behind.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome<M> {
    /// The mean of the nodes, in inference mode.
    pub model: M,
    /// Every logged step.
    pub history: Vec<Record>,
    /// The last step, with its evaluation.
    pub last: Record,
    /// The number of trainable parameters, with tied ones counted once.
    pub params: usize,
    /// Those of the last step's `bytes_sent` that left a site, if the cluster has sites.
    pub cross_site_bytes: Option<u64>,
    /// For a language model, the tokens of all nodes whose work has reached the model.
    pub tokens: Option<u64>,
    /// Under a [`Syncer`](crate::Syncer), the steps that passed between two merges of a fragment.
    pub round_steps: Option<f64>,
    /// What each node spent the simulated time on.
    pub node_times: Vec<NodeTime>,
    /// Steps of single nodes in a second of real time, without warm-up, evaluation and observers.
    pub node_steps_per_second: f64,
    /// For a language model, the tokens of all nodes in such a second.
    pub tokens_per_second: Option<f64>,
    /// On a GPU, the most bytes that this process held there at a logged step or at the end.
    pub peak_device_bytes: Option<u64>,
    /// What communication really took, if the run was spread over MPI ranks.
    pub measured: Option<Measured>,
}

impl<M: Model> Run<M> {
    /// The steps that each node takes in the whole run. With a length in tokens or epochs, they grow as
    /// work is lost.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The parts that each batch is cut into.
    pub fn micro_batches(&self) -> usize {
        self.workers.grouping.micro_batches
    }

    /// How its nodes share the memory.
    pub fn arrangement(&self) -> &Arrangement {
        &self.workers.arrangement
    }

    /// The logged steps so far, with those before a resume.
    pub fn history(&self) -> &[Record] {
        &self.history
    }

    /// The nodes as they are now.
    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    /// Takes one step on every working node; under an asynchronous strategy, one for each node on
    /// average, and under local epochs a whole round. As a rule it reads nothing back from the device.
    pub fn step(&mut self) -> Result<()> {
        self.begin_step()?;
        self.catch_up()
    }

    /// Takes a step, whose work may stay in the backlog.
    fn begin_step(&mut self) -> Result<()> {
        self.fleet.lr_factor = self.next_lr_factor();
        let (mut simulation, workers) = self.simulation();
        simulation.take_step(workers)?;
        self.steps = self.last_step()?;
        Ok(())
    }

    /// Must come before any look at the nodes' values.
    fn catch_up(&mut self) -> Result<()> {
        let (mut simulation, workers) = self.simulation();
        simulation.catch_up(workers)
    }

    /// Lets all work end that has begun, and stops the watch.
    fn pause(&mut self, stopwatch: &mut Stopwatch) -> Result<()> {
        self.catch_up()?;
        stopwatch.pause()
    }

    fn simulation(&mut self) -> (Simulation<'_>, &mut Workers<M>) {
        let Self { fleet, network, strategy, timetable, workers, .. } = self;
        (Simulation { fleet, network, strategy: &**strategy, timetable }, workers)
    }

    /// Trains to the end, or until an observer asks to stop, and then saves a checkpoint. At the end, the
    /// work that is still under way reaches the model first.
    pub fn train(mut self, observers: &mut [&mut dyn Observer]) -> Result<Outcome<M>> {
        let checkpoints = self.checkpoints.take();
        let watch = &mut |_, _: &_| Ok(false);
        self.train_in_place(Supervision { checkpoints: checkpoints.as_ref(), observers, watch })
    }

    fn train_in_place(&mut self, supervision: Supervision) -> Result<Outcome<M>> {
        let Supervision { checkpoints, observers, watch } = supervision;
        let Settings { log_every, eval_every, .. } = self.settings;
        if self.log_start()? {
            // Step 0 has no checkpoint, so an interrupt is acted on after the first step.
            watch(0, &self.history_table)?;
        }
        let mut stopwatch =
            Stopwatch::new(self.steps.saturating_sub(self.fleet.step), &self.workers.device);
        let mut is_stopping = false;
        let mut peak_device_bytes = None;
        while self.fleet.step < self.steps && !is_stopping {
            self.measure_before_exchange(&mut stopwatch)?;
            if stopwatch.is_about_to_start() {
                self.catch_up()?;
            }
            stopwatch.start_step()?;
            self.begin_step()?;
            let step = self.fleet.step;
            if step == self.steps {
                self.pause(&mut stopwatch)?;
                self.end_if_due(checkpoints.is_some())?;
            }
            let is_evaluated = step == self.steps || step.is_multiple_of(eval_every);
            if is_evaluated || step.is_multiple_of(log_every) {
                self.pause(&mut stopwatch)?;
                let mut record = self.record()?;
                // CubeCL keeps what a step has freed for the next, so this is that step's peak.
                peak_device_bytes =
                    peak_device_bytes.max(device::reserved_memory(&self.workers.device));
                if is_evaluated {
                    self.add_evaluation(&mut record, self.evaluate_or_fail()?)?;
                }
                let is_asked_to_stop = self.run_observers(&mut record, observers)?;
                is_stopping = self.network.world.any(is_asked_to_stop)?;
                self.history_table.push(record.figures());
                self.history.push(record);
            }
            is_stopping |= watch(step, &self.history_table)?;
            for observer in observers.iter_mut() {
                is_stopping |= observer.after_step(step).is_break();
            }
            let is_last = is_stopping || step == self.steps;
            if is_last || checkpoints.map_or(Ok(false), |it| is_due(it, step))? {
                self.pause(&mut stopwatch)?;
                self.save(checkpoints, is_last)?;
            }
        }
        self.end_if_due(checkpoints.is_some())?;
        self.outcome(stopwatch.steps_per_second(), peak_device_bytes)
    }

    /// Logs step 0, if that is asked for and has something to show. Returns whether it did.
    fn log_start(&mut self) -> Result<bool> {
        let has_figures = self.evaluator.is_some() || self.further_figures.is_some();
        let is_due = self.evaluates_start && has_figures && self.fleet.step == 0;
        if is_due {
            let mut record = self.record()?;
            self.add_evaluation(&mut record, self.evaluate()?)?;
            self.history_table.push(record.figures());
            self.history.push(record);
        }
        Ok(is_due)
    }

    fn outcome(
        &mut self,
        steps_per_second: f64,
        peak_device_bytes: Option<u64>,
    ) -> Result<Outcome<M>> {
        let mut last = self.record()?;
        let logged = self.history.last().filter(|record| record.step == last.step);
        last.metrics = logged.map(|it| it.metrics.clone()).unwrap_or_default();
        let evaluation = logged.and_then(|it| it.evaluation.clone());
        self.add_evaluation(&mut last, evaluation.map_or_else(|| self.evaluate_or_fail(), Ok)?)?;
        let population = self.population();
        let node_steps_per_second = steps_per_second * population.node_steps_per_step();
        let tokens_per_example = self.workers.blueprint.module().tokens_per_example();
        let tokens_per_step =
            tokens_per_example.map(|it| it as f64 * population.examples_per_step());
        let timing = &self.network.timing;
        Ok(Outcome {
            cross_site_bytes: timing
                .clock
                .cross_site_bytes()
                .filter(|_| timing.cluster.has_sites()),
            tokens: self.counted_tokens()?,
            round_steps: step::real_round(&*self.strategy, &self.fleet),
            node_times: self.network.timing.node_times(last.sim_seconds),
            model: self.mean_model()?,
            params: self.fleet.params.width(),
            node_steps_per_second,
            tokens_per_second: tokens_per_step.map(|tokens| tokens * steps_per_second),
            peak_device_bytes: peak_device_bytes.max(device::reserved_memory(&self.workers.device)),
            measured: self.network.measured(),
            history: std::mem::take(&mut self.history),
            last,
        })
    }
}
