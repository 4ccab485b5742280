//! What actors hand to learners, as a data set whose content changes with each update.

use std::sync::{PoisonError, RwLock};

use burn::tensor::{DType, Device, Tensor, TensorData};
use manynode_control::environments::{Actions, Spec};
use manynode_train::Dataset;

/// Added to the logit of an action that is not allowed.
pub(crate) const FORBIDDEN: f32 = -1e9;

/// The fields of some decisions, each with a row for every decision.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fields<T> {
    pub(crate) observations: T,
    /// Absent unless the critic is central.
    pub(crate) critic_inputs: T,
    /// One-hot if they are discrete.
    pub(crate) actions: T,
    /// 0 or [`FORBIDDEN`] for each discrete action; absent if all were allowed.
    pub(crate) masks: T,
    /// Of the action, when it was taken.
    pub(crate) log_probabilities: T,
    pub(crate) advantages: T,
    pub(crate) returns: T,
}

impl<T> Fields<T> {
    pub(crate) fn all(&self) -> [&T; 7] {
        [
            &self.observations,
            &self.critic_inputs,
            &self.actions,
            &self.masks,
            &self.log_probabilities,
            &self.advantages,
            &self.returns,
        ]
    }
}

/// Learner `k` has the examples from `k · per_learner` on.
pub(crate) struct Samples {
    widths: [usize; 7],
    pub(crate) per_learner: usize,
    /// Empty for the learners of other processes, and before the first update.
    learners: RwLock<Vec<Fields<Vec<f32>>>>,
}

impl Samples {
    pub(crate) fn new(spec: Spec, is_central: bool, learners: usize, per_learner: usize) -> Self {
        let central = if is_central { spec.players * spec.observations } else { 0 };
        let masks = if let Actions::Discrete(count) = spec.actions { count } else { 0 };
        let widths = [spec.observations, central, spec.actions.outputs(), masks, 1, 1, 1];
        Self { widths, per_learner, learners: RwLock::new(vec![Fields::default(); learners]) }
    }

    pub(crate) fn values_each(&self) -> usize {
        self.widths.iter().sum()
    }

    pub(crate) fn replace(&self, learner: usize, fields: Fields<Vec<f32>>) {
        self.learners.write().unwrap_or_else(PoisonError::into_inner)[learner] = fields;
    }
}

impl Dataset for Samples {
    type Batch = Fields<Option<Tensor<2>>>;

    fn examples(&self) -> usize {
        self.per_learner * self.learners.read().unwrap_or_else(PoisonError::into_inner).len()
    }

    fn batch(&self, examples: &[usize], device: &Device) -> Self::Batch {
        let learners = self.learners.read().unwrap_or_else(PoisonError::into_inner);
        let places: Vec<_> = examples
            .iter()
            .map(|at| (learners[at / self.per_learner].all(), at % self.per_learner))
            .collect();
        let tensor = |field: usize| {
            let width = self.widths[field];
            let is_mask = field == 3;
            if width == 0 || (is_mask && places.iter().all(|(fields, _)| fields[field].is_empty()))
            {
                return None;
            }
            let mut values = vec![0.0; examples.len() * width];
            for (out, (fields, row)) in values.chunks_exact_mut(width).zip(&places) {
                out.iter_mut()
                    .zip(fields[field].get(row * width..).unwrap_or_default())
                    .for_each(|(out, value)| *out = *value);
            }
            Some(Tensor::from_data(
                TensorData::new(values, [examples.len(), width]),
                (device, DType::F32),
            ))
        };
        let [observations, critic_inputs, actions, masks, log_probabilities, advantages, returns] =
            std::array::from_fn(tensor);
        Fields {
            observations,
            critic_inputs,
            actions,
            masks,
            log_probabilities,
            advantages,
            returns,
        }
    }

    /// A batch that was made a step ahead could be of the update before.
    fn is_on_device(&self) -> bool {
        true
    }
}
