use burn::module::Module;
use burn::tensor::{DType, Tensor, activation};
use manynode_base::settings::Description;
use manynode_train::{Model, Pass};

use crate::Networks;
use crate::samples::Fields;

/// Networks with the loss of PPO (Schulman et al., arXiv 1707.06347). With ρ the ratio of an action's
/// probability to the one that it was taken with:
///
/// ```text
/// −min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A) + value_weight·(V − R)² − entropy_weight·H
/// ```
#[derive(Module, Debug)]
pub(crate) struct Learner<N> {
    pub(crate) networks: N,
    pub(crate) clip: f64,
    pub(crate) value_weight: f64,
    pub(crate) entropy_weight: f64,
}

impl<N: Networks> Learner<N> {
    /// Each row's log-probability, up to the constant of a Gaussian, and its entropy if that counts.
    fn judge(
        &self,
        outputs: Tensor<2>,
        actions: Tensor<2>,
        masks: Option<Tensor<2>>,
        pass: &Pass,
    ) -> (Tensor<2>, Option<Tensor<2>>) {
        let counts_entropy = self.entropy_weight != 0.0;
        let [rows, width] = outputs.dims();
        let Some(log_deviation) = self.networks.log_deviation() else {
            let logits = match masks {
                Some(masks) => outputs + masks,
                None => outputs,
            };
            let all = activation::log_softmax(logits, 1);
            let entropy = counts_entropy.then(|| -(all.clone().exp() * all.clone()).sum_dim(1));
            return ((all * actions).sum_dim(1), entropy);
        };
        let of_nodes = full(pass.weight(log_deviation).stacked::<2>()).unsqueeze_dim::<3>(1);
        let log_deviation =
            of_nodes.expand([pass.nodes(), rows / pass.nodes(), width]).reshape([rows, width]);
        let distance = (actions - outputs) * (-log_deviation.clone()).exp();
        (
            (distance.square() * -0.5 - log_deviation.clone()).sum_dim(1),
            counts_entropy.then(|| log_deviation.sum_dim(1)),
        )
    }
}

/// The loss is always taken in `f32`.
fn full(tensor: Tensor<2>) -> Tensor<2> {
    if tensor.dtype() == DType::F32 { tensor } else { tensor.cast(DType::F32) }
}

impl<N: Networks> Model for Learner<N> {
    type Batch = Fields<Option<Tensor<2>>>;

    fn describe(&self) -> Description {
        self.networks.describe()
    }

    fn loss(&self, batch: Self::Batch, pass: &Pass) -> Tensor<1> {
        let needed = [
            batch.observations,
            batch.actions,
            batch.log_probabilities,
            batch.advantages,
            batch.returns,
        ];
        let [observations, actions, taken_with, advantages, returns] =
            needed.map(|field| field.expect("every batch has it"));
        let critic_inputs = batch.critic_inputs.unwrap_or_else(|| observations.clone());
        let [outputs, values] =
            self.networks.both(pass.cast(observations), pass.cast(critic_inputs), pass).map(full);

        let (log_probabilities, entropy) = self.judge(outputs, actions, batch.masks, pass);
        // The clipped term is the lesser exactly where ρ·A exceeds A + ε·|A|.
        let ceiling = advantages.clone().abs() * self.clip + advantages.clone();
        let gain =
            ((log_probabilities - taken_with).clamp_max(20.0).exp() * advantages).min_pair(ceiling);
        let losses = (values - returns).square() * self.value_weight - gain;
        let losses = entropy
            .into_iter()
            .fold(losses, |losses, entropy| losses - entropy * self.entropy_weight);
        let [rows, _] = losses.dims();
        losses.reshape([pass.nodes(), rows / pass.nodes()]).mean_dim(1).reshape([pass.nodes()])
    }

    fn stacked_activations(&self) -> Option<usize> {
        self.networks.stacked_activations()
    }
}
