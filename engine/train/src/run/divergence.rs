//! Finds that a run has diverged, and whether an outer update came just before.

use std::sync::Arc;

use burn::tensor::Device;
use manynode_base::{Error, Result};
use manynode_kernels::Status;

use super::Run;
use super::evaluate::Evaluator;
use crate::trainer::SharedData;
use crate::{Dataset, Evaluation, Model};

/// About the root of the largest `f32`. No model that can still learn has such a loss.
const HOPELESS_LOSS: f64 = 1e19;

impl<M: Model> Run<M> {
    /// What the guard has seen, or an error if a loss or gradient was not finite. Waits for the device.
    pub(super) fn status(&self) -> Result<Status> {
        // A step's loss comes from the weights that the step before left.
        self.fleet.status().map_err(|error| self.name_outer_update(error, 1))
    }

    pub(super) fn require_finite_weights(&self) -> Result<()> {
        self.fleet.check_finite_params().map_err(|error| self.name_outer_update(error, 0))
    }

    /// Evaluates, and fails if the last update has left weights that overflow the loss. They may be finite
    /// themselves, and no later step may come to show it.
    pub(super) fn evaluate_or_fail(&self) -> Result<Evaluation> {
        let evaluation = self.evaluate()?;
        let step = self.fleet.step;
        let follows_outer_update = self.fleet.outer_updates.last() == Some(&step);
        // A run that skips steps goes on from ruined weights, and no error has ended it.
        let is_stuck = self.settings.skip_non_finite && self.fleet.is_step_skipped()?;
        // The training data tells ruined weights from a validation set with a bad value.
        let has_diverged = match evaluation.val_loss {
            Some(loss) if loss.is_finite() => false,
            Some(_) => !(..HOPELESS_LOSS).contains(&self.training_loss()?.abs()),
            None if is_stuck => !self.training_loss()?.is_finite(),
            None => {
                step == self.steps && follows_outer_update && !self.training_loss()?.is_finite()
            }
        };
        if has_diverged {
            let node = self.fleet.live_nodes()[0];
            let outer_update = follows_outer_update.then_some(step);
            return Err(Error::diverged(node, step, outer_update));
        }
        Ok(evaluation)
    }

    /// The mean model's loss on one batch.
    fn training_loss(&self) -> Result<f64> {
        let batch = FirstExamples {
            data: self.data_sets[0].clone(),
            count: self.workers.grouping.micro_batch_size,
        };
        let evaluator = Evaluator::new(Arc::new(batch), &self.workers)?;
        Ok(evaluator.score(&self.mean_model()?)?.loss)
    }

    /// Adds to a divergence the outer update that was made `steps_earlier`, if there was one.
    fn name_outer_update(&self, mut error: Error, steps_earlier: u64) -> Error {
        if let Error::Diverged { step, outer_update, .. } = &mut error {
            let suspect = step.checked_sub(steps_earlier);
            *outer_update = suspect.filter(|step| self.fleet.outer_updates.contains(step));
        }
        error
    }
}

struct FirstExamples<Batch> {
    data: SharedData<Batch>,
    count: usize,
}

impl<Batch> Dataset for FirstExamples<Batch> {
    type Batch = Batch;

    fn examples(&self) -> usize {
        self.count.min(self.data.examples())
    }

    fn batch(&self, examples: &[usize], device: &Device) -> Batch {
        self.data.batch(examples, device)
    }
}
