//! Looking at a run, which never holds it up. Across MPI ranks, all must look at the same time.

use std::any::Any;

use manynode_base::{Error, Result};
use manynode_cluster::Collection;
use manynode_kernels::Rows;

use super::stopwatch::Stopwatch;
use super::{Run, consensus};
use crate::fleet::Differences;
use crate::step::{self, nodes_in_time};
use crate::strategy::Server;
use crate::{Evaluation, Model, Observer, Probe, Record};

impl<M: Model> Run<M> {
    /// The simulated present.
    pub(super) fn sim_seconds(&self) -> f64 {
        step::sim_seconds(&self.fleet, &self.network.timing, &*self.strategy)
    }

    /// The figures of the last step, without an evaluation. Waits for the device, and fails if any
    /// step so far was not finite.
    pub fn record(&self) -> Result<Record> {
        let status = self.status()?;
        let roster = &self.fleet.roster;
        let stepping = self.fleet.stepping_nodes();
        let mean = |local: Vec<f32>| -> Result<f64> {
            let values = self.network.world.gather(&local)?.concat();
            let weight = |&node: &usize| self.fleet.batch_weight(node);
            let sum: f64 = stepping.iter().map(|it| weight(it) * f64::from(values[*it])).sum();
            Ok(sum / stepping.iter().map(weight).sum::<f64>())
        };
        let collection = self.collection(self.fleet.noted_differences());
        Ok(Record {
            step: self.fleet.step,
            train_loss: mean(self.fleet.losses()?)?,
            lr: self.fleet.learning_rate(),
            grad_norm: mean(self.fleet.gradient_norms()?)?,
            bytes_sent: self.network.bytes_sent(),
            sim_seconds: self.sim_seconds(),
            collection_seconds: collection.seconds,
            collection_bytes: collection.bytes,
            live_nodes: roster.live().len(),
            staleness: (roster.arrivals > 0)
                .then(|| roster.staleness as f64 / roster.arrivals as f64),
            skipped_steps: status.skipped,
            loss_scale: self.fleet.guard.policy().scales_loss.then_some(status.loss_scale.into()),
            evaluation: None,
            metrics: Default::default(),
        })
    }

    fn collection(&self, differences: Differences) -> Collection {
        let has_server = self.strategy.is_asynchronous();
        self.network.timing.collection(self.fleet.values_to_collect(differences, has_server))
    }

    /// What the mean costs of nodes whose weights an evaluation has compared.
    pub(super) fn collection_after(&self, evaluation: &Evaluation) -> Result<Collection> {
        let buffers = &self.fleet.buffers;
        Ok(self.collection(Differences {
            weights: evaluation.consensus_distance != 0.0,
            statistics: buffers.width() > 0
                && self.consensus_of(buffers)?.consensus_distance != 0.0,
        }))
    }

    /// Adds an evaluation to a record, with the collection that it has found to be needed.
    pub(super) fn add_evaluation(&self, record: &mut Record, evaluation: Evaluation) -> Result<()> {
        let collection = self.collection_after(&evaluation)?;
        record.collection_seconds = collection.seconds;
        record.collection_bytes = collection.bytes;
        record.metrics.extend(evaluation.figures.clone());
        record.evaluation = Some(evaluation);
        Ok(())
    }

    /// The mean of the live nodes, or an asynchronous strategy's server, in inference mode. A
    /// [`Record`] says what it costs. Within a round, it leaves out a node that has not yet taken this step at the
    /// simulated present, because it will be late or fail.
    pub fn mean_model(&self) -> Result<M> {
        let live = nodes_in_time(&self.fleet, &self.network.timing, &*self.strategy);
        let params = match Server::of(&*self.strategy) {
            Some(server) => server.weights(&self.fleet)?,
            None => self.network.observe(&self.fleet.params, live.clone())?,
        };
        self.workers
            .blueprint
            .for_inference(&params, &self.network.observe(&self.fleet.buffers, live)?)
    }

    fn first_live_model(&self) -> Result<M> {
        let first = self.fleet.live_nodes()[..1].to_vec();
        let params = self.network.observe(&self.fleet.params, first.clone())?;
        let buffers = self.network.observe(&self.fleet.buffers, first)?;
        self.workers.blueprint.for_inference(&params, &buffers)
    }

    pub(super) fn consensus(&self) -> Result<Evaluation> {
        self.consensus_of(&self.fleet.params)
    }

    fn consensus_of(&self, rows: &Rows) -> Result<Evaluation> {
        consensus::measure(rows, &self.network.timing.is_live, self.network.world)
    }

    /// Measures how far the nodes are apart, if the next step ends with the last exchange before an
    /// evaluation. That evaluation may find them all equal.
    pub(super) fn measure_before_exchange(&mut self, stopwatch: &mut Stopwatch) -> Result<()> {
        if self.fleet.nodes() == 1 || self.strategy.steps_with_mean() {
            self.distance_before_exchange = Some(0.0);
            return Ok(());
        }
        let step = self.fleet.step + 1;
        let periodic = step.checked_next_multiple_of(self.settings.eval_every);
        let evaluated = periodic.unwrap_or(u64::MAX).min(self.steps);
        let exchanges = |step| self.strategy.exchanges_after(step);
        if exchanges(step) && !(step + 1..=evaluated).any(exchanges) {
            self.pause(stopwatch)?;
            self.distance_before_exchange = Some(self.consensus()?.consensus_distance);
        }
        Ok(())
    }

    /// Evaluates the mean of the nodes and the first live one, and measures how far the nodes are apart.
    pub fn evaluate(&self) -> Result<Evaluation> {
        let mut evaluation = self.consensus()?;
        evaluation.distance_before_exchange = self.distance_before_exchange;
        if !evaluation.consensus_distance.is_finite() {
            self.require_finite_weights()?;
        }
        if let Some(measure) = &self.further_figures {
            evaluation.figures.extend(measure(&self.mean_model()?)?);
        }
        let Some(evaluator) = &self.evaluator else { return Ok(evaluation) };
        let of_mean = evaluator.score(&self.mean_model()?)?;
        let are_equal = evaluation.consensus_distance == 0.0 && self.fleet.buffers.width() == 0;
        let of_local = if are_equal && !self.strategy.is_asynchronous() {
            of_mean.clone()
        } else {
            evaluator.score(&self.first_live_model()?)?
        };
        evaluation.val_loss = Some(of_mean.loss);
        evaluation.val_accuracy = of_mean.accuracy;
        evaluation.client_accuracy = of_mean.client_accuracy;
        evaluation.figures.extend(of_mean.figures);
        evaluation.local_val_loss = Some(of_local.loss);
        evaluation.local_val_accuracy = of_local.accuracy;
        Ok(evaluation)
    }

    /// Lets observers add to a record and then see it. Returns whether one asks to stop.
    pub(super) fn run_observers(
        &self,
        record: &mut Record,
        observers: &mut [&mut dyn Observer],
    ) -> Result<bool> {
        let mean_model = || Ok(Box::new(self.mean_model()?) as Box<dyn Any>);
        for observer in observers.iter_mut() {
            for (name, value) in
                observer.measure(record, &Probe { fleet: &self.fleet, mean_model: &mean_model })?
            {
                if Record::is_built_in(&name)
                    || record.metrics.insert(name.clone(), value).is_some()
                {
                    return Err(Error::Contract(format!(
                        "there is a metric named `{name}` already"
                    )));
                }
            }
        }
        observers.iter_mut().try_fold(false, |is_stopping, observer| {
            Ok(observer.observe(record)?.is_break() | is_stopping)
        })
    }
}
