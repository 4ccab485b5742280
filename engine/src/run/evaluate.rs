use burn::tensor::{Device, Tensor};
use rayon::prelude::*;

use super::global_rng;
use super::gradients::Workers;
use crate::trainer::SharedData;
use crate::{Error, Model, Pass, Result, Score, device, require};

/// Values that one evaluation pass may hold, where the model says how many an example takes.
pub(crate) const PASS_VALUES: usize = 1 << 22;

/// Scores models on a fixed validation set, in which each example counts once.
pub(super) struct Evaluator<Batch> {
    data: SharedData<Batch>,
    batch_size: usize,
    device: Device,
    uses_global_rng: bool,
}

/// How a model did on the whole set.
#[derive(Clone, Copy)]
pub(super) struct MeanScore {
    pub(super) loss: f64,
    /// If the model counts its correct answers.
    pub(super) accuracy: Option<f64>,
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
        let examples = self.data.examples();
        let score_batch = |index: usize| {
            let start = index * self.batch_size;
            let batch: Vec<_> = (start..examples.min(start + self.batch_size)).collect();
            let score = model.score(self.data.batch(&batch, &self.device), &Pass::inference());
            (score, self.data.terms(&batch))
        };
        let batches = 0..examples.div_ceil(self.batch_size);
        let scores: Vec<(Score, usize)> = if self.uses_global_rng {
            global_rng::exclusively(&self.device, || {
                self.device.seed(0);
                batches.map(score_batch).collect()
            })
        } else if device::is_cpu(&self.device) {
            batches.into_par_iter().map(score_batch).collect()
        } else {
            batches.map(score_batch).collect()
        };

        let mut loss = 0.0;
        let mut terms = 0;
        let mut correct = 0.0;
        let mut guesses = 0;
        for (score, count) in scores.into_iter().filter(|(_, count)| *count > 0) {
            loss += scalar(score.loss)? * count as f64;
            terms += count;
            if let Some((hits, rows)) = score.accuracy {
                correct += scalar(hits.float())?;
                guesses += rows;
            }
        }
        let accuracy = (guesses > 0).then(|| correct / guesses as f64);
        Ok(MeanScore { loss: loss / terms as f64, accuracy })
    }
}

fn scalar(tensor: Tensor<1>) -> Result<f64> {
    let values: Vec<f32> = tensor.try_into_vec_as().map_err(Error::device)?;
    match values[..] {
        [value] => Ok(value.into()),
        _ => Err(Error::Contract(format!("the model scored a batch with {} losses", values.len()))),
    }
}
