use std::collections::BTreeMap;

use burn::tensor::{Device, Tensor};
use manynode_base::{Error, Result, require};
use manynode_kernels::device;
use rayon::prelude::*;

use super::client_accuracy::ClientTally;
use super::expert_load::ExpertLoad;
use super::global_rng;
use super::gradients::Workers;
use crate::data::examples_by_client;
use crate::memory::PASS_VALUES;
use crate::metrics::SOURCE_LOSS;
use crate::trainer::SharedData;
use crate::{Model, Pass, Score, Spread};

/// Scores models on a fixed validation set, in which each example counts once.
pub(super) struct Evaluator<Batch> {
    data: SharedData<Batch>,
    batch_size: usize,
    device: Device,
    uses_global_rng: bool,
}

/// How a model did on the whole set.
#[derive(Clone)]
pub(super) struct MeanScore {
    pub(super) loss: f64,
    /// If the model counts its correct answers.
    pub(super) accuracy: Option<f64>,
    /// If the examples have clients too.
    pub(super) client_accuracy: Option<Spread>,
    /// Further ones, by the name of their column.
    pub(super) figures: BTreeMap<String, f64>,
}

/// The sum of some losses, and their number.
#[derive(Default)]
struct LossSum {
    sum: f64,
    terms: usize,
}

impl LossSum {
    fn add(&mut self, mean: f64, terms: usize) {
        self.sum += mean * terms as f64;
        self.terms += terms;
    }

    fn mean(&self) -> f64 {
        self.sum / self.terms as f64
    }
}

impl<Batch: Send> Evaluator<Batch> {
    pub(super) fn new<M: Model<Batch = Batch>>(
        data: SharedData<Batch>,
        workers: &Workers<M>,
    ) -> Result<Self> {
        require(
            data.examples() > 0,
            "data.validation",
            "a data set with examples",
            "an empty one",
        )?;
        let module = workers.blueprint.module();
        let activations = module.activations().map(|it| it + module.pass_memory().chunked_logits);
        let fitting = activations.map_or(0, |values| (PASS_VALUES / values.max(1)).min(1024));
        Ok(Self {
            data,
            batch_size: fitting.max(workers.grouping.micro_batch_size),
            device: workers.device.clone(),
            uses_global_rng: workers.uses_global_rng,
        })
    }

    pub(super) fn score<M: Model<Batch = Batch>>(&self, model: &M) -> Result<MeanScore> {
        if !self.uses_global_rng {
            return self.score_all(model, device::is_cpu(&self.device));
        }
        global_rng::exclusively(&self.device, || {
            self.device.seed(0);
            self.score_all(model, false)
        })
    }

    fn score_all<M: Model<Batch = Batch>>(
        &self,
        model: &M,
        in_parallel: bool,
    ) -> Result<MeanScore> {
        let batches = self.batches(model)?;
        let score = |batch: &Vec<usize>| self.score_batch(model, batch);
        let scores: Result<_> = if in_parallel {
            batches.par_iter().map(score).collect()
        } else {
            batches.iter().map(score).collect()
        };
        self.add_up(&batches, scores?)
    }

    fn score_batch<M: Model<Batch = Batch>>(&self, model: &M, batch: &[usize]) -> Result<Score> {
        let batch = self.data.batch(batch, &self.device);
        match model.foreign() {
            Some(model) => model.evaluate(batch),
            None => Ok(model.score(batch, &Pass::inference())),
        }
    }

    /// A model that only counts its correct answers, and does not mark each example, gets one client's
    /// examples at a time.
    fn batches<M: Model<Batch = Batch>>(&self, model: &M) -> Result<Vec<Vec<usize>>> {
        let only_counts = || -> Result<bool> {
            let Score { accuracy, marks, .. } = self.score_batch(model, &[0])?;
            Ok(accuracy.is_some() && marks.is_none_or(|marks| marks.dims() != [1]))
        };
        if self.data.client(0).is_some()
            && only_counts()?
            && let Some(clients) = examples_by_client(&*self.data)
        {
            let batches = clients.iter().flat_map(|examples| examples.chunks(self.batch_size));
            return Ok(batches
                .map(|batch| batch.iter().map(|&it| it as usize).collect())
                .collect());
        }
        // No batch has examples of two sources.
        let mut bounds =
            Vec::from_iter(self.data.sources().iter().map(|source| source.examples.start));
        bounds.insert(0, 0);
        bounds.push(self.data.examples());
        let batches_in = |run: &[usize]| {
            let end = run[1];
            let batch = move |start: usize| Vec::from_iter(start..end.min(start + self.batch_size));
            (run[0]..end).step_by(self.batch_size).map(batch)
        };
        Ok(bounds.windows(2).flat_map(batches_in).collect())
    }

    fn add_up(&self, batches: &[Vec<usize>], scores: Vec<Score>) -> Result<MeanScore> {
        let mut tally = ClientTally::default();
        let mut loss = LossSum::default();
        let mut by_source = BTreeMap::<_, LossSum>::new();
        let mut expert_load = ExpertLoad::default();
        let mut correct = 0.0;
        let mut guesses = 0;
        for (batch, score) in batches.iter().zip(scores) {
            let count = self.data.terms(batch);
            if count == 0 {
                continue;
            }
            let mean = scalar(score.loss)?;
            loss.add(mean, count);
            if let Some(source) =
                self.data.sources().iter().find(|it| it.examples.contains(&batch[0]))
            {
                by_source
                    .entry(format!("{SOURCE_LOSS}{}", source.name))
                    .or_default()
                    .add(mean, count);
            }
            if let Some((shares, tokens)) = score.expert_load {
                expert_load.add(shares, tokens)?;
            }
            if let Some((hits, rows)) = score.accuracy {
                let hits = scalar(hits.float())?;
                correct += hits;
                guesses += rows;
                let clients: Option<Vec<_>> =
                    batch.iter().map(|&it| self.data.client(it)).collect();
                tally.add(&clients.unwrap_or_default(), hits, rows, score.marks)?;
            }
        }
        let accuracy = (guesses > 0).then(|| correct / guesses as f64);
        let losses = by_source.into_iter().map(|(column, loss)| (column, loss.mean()));
        let figures = losses.chain(expert_load.figures()).collect();
        Ok(MeanScore { loss: loss.mean(), accuracy, client_accuracy: tally.spread(), figures })
    }
}

pub(super) fn scalar(tensor: Tensor<1>) -> Result<f64> {
    let values: Vec<f32> = tensor.try_into_vec_as().map_err(Error::device)?;
    match values[..] {
        [value] => Ok(value.into()),
        _ => Err(Error::Contract(format!("the model scored a batch with {} losses", values.len()))),
    }
}
