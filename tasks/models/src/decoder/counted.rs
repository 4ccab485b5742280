//! What counts of a batch: the targets that the loss is on, and the tokens that are no padding.

use burn::tensor::{DType, Tensor, TensorData};
use manynode_data::Sequences;
use manynode_train::Pass;
use manynode_train::layers::{Balance, Predictions};

pub(super) struct Counted {
    /// Those of all nodes.
    pub(super) total: usize,
    /// Those of each node, or `None` if all count.
    divisors: Option<Tensor<1>>,
}

impl Counted {
    pub(super) fn of(batch: &Sequences, pass: &Pass) -> Self {
        let Some(counts) = &batch.counted else {
            return Self { total: batch.targets.shape().num_elements(), divisors: None };
        };
        let of_node = |counts: &[usize]| counts.iter().sum::<usize>().max(1) as f32;
        let divisors = counts.chunks(counts.len() / pass.nodes()).map(of_node).collect();
        let divisors = TensorData::new(divisors, [pass.nodes()]);
        let device = batch.targets.device().without_autodiff();
        Self {
            total: counts.iter().sum(),
            divisors: Some(Tensor::from_data(divisors, (&device, DType::F32))),
        }
    }

    /// Each node's mean over them.
    pub(super) fn mean_losses(&self, predictions: Predictions) -> Tensor<1> {
        match &self.divisors {
            Some(divisors) => predictions.losses_over(divisors.clone()),
            None => predictions.losses(),
        }
    }
}

/// Those of all nodes.
pub(super) fn tokens_in(batch: &Sequences) -> usize {
    batch.lengths.as_ref().map_or(batch.inputs.shape().num_elements(), |it| it.iter().sum())
}

/// For a mixture of experts. It leaves out padding, as `transformers` does.
pub(super) fn balance_of(batch: &Sequences) -> Balance {
    let Some(lengths) = &batch.lengths else { return Balance::default() };
    let shape @ [_, context] = batch.inputs.dims();
    let mask = lengths.iter().flat_map(|&len| (0..context).map(move |at| f32::from(at < len)));
    let device = batch.inputs.device().without_autodiff();
    Balance::masked(Tensor::from_data(
        TensorData::new(mask.collect(), shape),
        (&device, DType::F32),
    ))
}
