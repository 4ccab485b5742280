//! The training loop.

mod consensus;
mod evaluate;
mod events;
mod failures;
mod global_rng;
mod gradients;
mod plan;
mod resume;
mod stopwatch;

use std::sync::Arc;

use burn::tensor::Device;
use manynode_kernels::{Guard, Policy};

use self::evaluate::Evaluator;
use self::gradients::Workers;
use self::plan::Plan;
use self::stopwatch::Stopwatch;
use crate::collectives::Simulated;
use crate::data::Shard;
use crate::model::Blueprint;
use crate::roster::Roster;
use crate::trainer::Settings;
use crate::{
    Checkpoints, Evaluation, Fleet, Footprint, Key, Model, NodeTime, Observer, Precision, Record,
    Result, Rows, State, Strategy, Trainer, require,
};

/// A run that has been set up, and can be taken to its end or a step at a time.
pub struct Run<M: Model> {
    settings: Settings,
    steps: u64,
    fleet: Fleet,
    network: Simulated,
    strategy: Arc<dyn Strategy>,
    workers: Workers<M>,
    evaluator: Option<Evaluator<M::Batch>>,
    history: Vec<Record>,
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
    /// What each node spent the simulated time on.
    pub node_times: Vec<NodeTime>,
    /// Steps of single nodes in a second of real time, without warm-up, evaluation and observers.
    pub node_steps_per_second: f64,
}

impl<M: Model> Run<M> {
    pub(crate) fn new(trainer: Trainer<M>) -> Result<Self> {
        let Trainer { model, source, validation, strategy, optimizer, device, settings } = trainer;
        let device = device.or_else(|| model.devices().into_iter().next());
        let device = device.unwrap_or_else(Device::flex).without_autodiff();
        let (nodes, key) = (settings.nodes, Key::new(settings.seed));
        settings.precision.check(&device)?;
        let (data, sampler) = settings.deal(source)?;
        let shard_sizes: Vec<_> = sampler.shards.iter().map(Shard::len).collect();
        let steps = settings.steps(shard_sizes.iter().sum());

        let blueprint = global_rng::exclusively(&device, || {
            // Burn draws a parameter's initial values when it is first used, which is here.
            for device in model.devices() {
                device.seed(key.with("initial weights").bits());
            }
            Blueprint::new(model, settings.precision, &device)
        });
        let width = blueprint.params.width();
        require(width > 0, "model", "a module with trainable parameters", "one with none")?;
        let footprint = Footprint::new(nodes, width, &*optimizer, strategy.state_rows(nodes));
        let plan = Plan::new(&blueprint, data.len() == 1, &settings, &footprint, &device)?;
        let policy = Policy {
            skips: settings.skip_non_finite,
            scales_loss: settings.precision != Precision::F32,
        };
        let params = blueprint.rows(&blueprint.params, nodes, &device)?;
        let mut fleet = Fleet {
            gradients: params.zeros_like(nodes)?,
            params,
            state: State::default(),
            buffers: blueprint.rows(&blueprint.buffers, nodes, &device)?,
            losses: Rows::zeros(nodes, 1, &device)?,
            guard: Guard::new(nodes, policy, &device),
            layout: blueprint.params.clone(),
            optimizer,
            clip_norm: settings.clip_norm.map(|norm| norm as f32),
            shard_sizes,
            roster: Roster::new(nodes),
            closes_rounds: settings.cluster.closes_rounds(),
            key,
            step: 0,
            lr_factor: 1.0,
        };
        strategy.start(&mut fleet)?;

        let workers = Workers::new(blueprint, data, sampler, plan, &fleet)?;
        let evaluator = validation.map(|data| Evaluator::new(data, &workers)).transpose()?;
        let network = Simulated::new(settings.cluster.clone(), nodes);
        Ok(Self {
            settings,
            steps,
            fleet,
            network,
            strategy,
            workers,
            evaluator,
            history: Vec::new(),
            checkpoints: None,
            saved_step: 0,
        })
    }

    /// The steps that each node takes in the whole run.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The parts that each batch is cut into.
    pub fn micro_batches(&self) -> usize {
        self.workers.plan.micro_batches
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
    /// average. It reads nothing back from the device.
    pub fn step(&mut self) -> Result<()> {
        self.fleet.lr_factor = self.settings.schedule.factor(self.fleet.step, self.steps);
        self.fleet.step += 1;
        self.fail_and_rejoin()?;
        match self.strategy.clone().asynchronous() {
            Some(strategy) => self.step_asynchronously(strategy),
            None => self.step_nodes(&self.fleet.roster.working()),
        }
    }

    /// `nodes` must be in rising order.
    fn step_nodes(&mut self, nodes: &[usize]) -> Result<()> {
        let fleet = &mut self.fleet;
        // What idle rows held from their last step must not count again.
        let stopping = fleet
            .roster
            .those(|node| node.is_stepping)
            .into_iter()
            .filter(|node| nodes.binary_search(node).is_err());
        let stopping = Vec::from_iter(stopping);
        for rows in
            [&mut fleet.gradients, &mut fleet.losses].into_iter().filter(|_| !stopping.is_empty())
        {
            rows.copy_into(&stopping, &rows.zeros_like(1)?)?;
        }
        fleet.roster.begin_step(nodes);

        let may_revert = fleet.guard.policy().may_skip() && fleet.buffers.width() > 0;
        let buffers_before = may_revert.then(|| fleet.buffers.clone());
        self.workers.compute_gradients(fleet, nodes)?;
        fleet.inspect(buffers_before)?;

        let key = fleet.key.with("step times");
        for &node in nodes {
            let seconds =
                self.network.cluster.step_seconds(node, fleet.roster.nodes[node].steps, key);
            self.network.clock.compute(node, seconds);
        }
        self.strategy.step(fleet, &mut self.network)
    }

    /// The simulated present: the time of the live node that is furthest along, or under an
    /// asynchronous strategy, whose nodes compute ahead, of the one that is furthest behind.
    fn sim_seconds(&self) -> f64 {
        let times = self.fleet.roster.live().into_iter().map(|node| self.network.clock.now(node));
        times
            .reduce(if self.strategy.asynchronous().is_some() { f64::min } else { f64::max })
            .unwrap_or(0.0)
    }

    /// Trains to the end, or until an observer asks to stop, and then saves a checkpoint.
    pub fn train(mut self, observers: &mut [&mut dyn Observer]) -> Result<Outcome<M>> {
        let Settings { log_every, eval_every, .. } = self.settings;
        let save_every = self.checkpoints.as_ref().map_or(0, |checkpoints| checkpoints.every);
        let mut stopwatch =
            Stopwatch::new(self.steps.saturating_sub(self.fleet.step), &self.workers.device);
        let mut is_stopping = false;
        while self.fleet.step < self.steps && !is_stopping {
            stopwatch.start_step()?;
            self.step()?;
            let step = self.fleet.step;
            let is_evaluated = step == self.steps || step.is_multiple_of(eval_every);
            if is_evaluated || step.is_multiple_of(log_every) {
                let mut record = self.record()?;
                stopwatch.pause()?;
                record.evaluation = is_evaluated.then(|| self.evaluate()).transpose()?;
                for observer in observers.iter_mut() {
                    is_stopping |= observer.observe(&record)?.is_break();
                }
                self.history.push(record);
            }
            for observer in observers.iter_mut() {
                is_stopping |= observer.after_step(step).is_break();
            }
            if is_stopping || step == self.steps || step.is_multiple_of(save_every) {
                stopwatch.pause()?;
                self.save()?;
            }
        }
        self.finish(stopwatch.steps_per_second())
    }

    /// The figures of the last step, without an evaluation. Waits for the device, and fails if any
    /// step so far was not finite.
    pub fn record(&self) -> Result<Record> {
        let status = self.fleet.status()?;
        let roster = &self.fleet.roster;
        let stepping = roster.those(|node| node.is_stepping);
        let mean = |values: Vec<f32>| {
            stepping.iter().map(|&node| f64::from(values[node])).sum::<f64>()
                / stepping.len() as f64
        };
        Ok(Record {
            step: self.fleet.step,
            train_loss: mean(self.fleet.losses()?),
            lr: self.fleet.learning_rate(),
            grad_norm: mean(self.fleet.gradient_norms()?),
            bytes_sent: self.network.clock.bytes_sent(),
            sim_seconds: self.sim_seconds(),
            live_nodes: roster.live().len(),
            staleness: (roster.arrivals > 0)
                .then(|| roster.staleness as f64 / roster.arrivals as f64),
            skipped_steps: status.skipped,
            loss_scale: self.fleet.guard.policy().scales_loss.then_some(status.loss_scale.into()),
            evaluation: None,
        })
    }

    /// The mean of the live nodes, or an asynchronous strategy's server, in inference mode. Nothing is
    /// charged for it.
    pub fn mean_model(&self) -> Result<M> {
        let params = match self.strategy.asynchronous() {
            Some(strategy) => strategy.server_params(&self.fleet)?,
            None => self.network.observe_mean(&self.fleet.params)?,
        };
        let buffers = self.network.observe_mean(&self.fleet.buffers)?;
        self.workers.blueprint.for_inference(&params, &buffers, 0)
    }

    /// Evaluates the mean of the nodes and the first live one, and measures how far the nodes are apart.
    pub fn evaluate(&self) -> Result<Evaluation> {
        let mut evaluation = consensus::measure(&self.fleet.params, &self.network.is_live)?;
        if !evaluation.consensus_distance.is_finite() {
            self.fleet.check_finite_params()?;
        }
        let Some(evaluator) = &self.evaluator else { return Ok(evaluation) };
        let of_mean = evaluator.score(&self.mean_model()?)?;
        let are_equal = evaluation.consensus_distance == 0.0 && self.fleet.buffers.width() == 0;
        let of_local = match are_equal && self.strategy.asynchronous().is_none() {
            true => of_mean,
            false => {
                let Fleet { params, buffers, .. } = &self.fleet;
                evaluator.score(&self.workers.blueprint.for_inference(
                    params,
                    buffers,
                    self.fleet.roster.live()[0],
                )?)?
            }
        };
        (evaluation.val_loss, evaluation.val_accuracy) = (Some(of_mean.0), of_mean.1);
        (evaluation.local_val_loss, evaluation.local_val_accuracy) = (Some(of_local.0), of_local.1);
        Ok(evaluation)
    }

    fn finish(self, steps_per_second: f64) -> Result<Outcome<M>> {
        let mut last = self.record()?;
        let logged = self.history.last().filter(|record| record.step == last.step);
        last.evaluation = match logged.and_then(|record| record.evaluation.clone()) {
            Some(evaluation) => Some(evaluation),
            None => Some(self.evaluate()?),
        };
        let spent = |(node, &is_live): (usize, &bool)| {
            self.network.clock.spent(node, last.sim_seconds, !is_live)
        };
        Ok(Outcome {
            node_times: self.network.is_live.iter().enumerate().map(spent).collect(),
            model: self.mean_model()?,
            params: self.fleet.params.width(),
            node_steps_per_second: steps_per_second * self.fleet.nodes() as f64,
            history: self.history,
            last,
        })
    }
}
