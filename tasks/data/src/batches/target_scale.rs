//! Lets a model learn standardised values, while its loss and its file stay in the targets' own units.

use burn::tensor::{DType, Tensor, TensorData};
use manynode_train::Score;
use manynode_train::weights::Weights;

use super::Targets;

/// The mean and deviation of each value to predict. While a model trains, its outputs stand for
/// `output * deviation + mean`. Its file has that folded into the last of its `layers`.
#[derive(Clone, Debug, PartialEq)]
pub struct TargetScale {
    pub(crate) mean: Vec<f64>,
    pub(crate) deviation: Vec<f64>,
}

impl TargetScale {
    /// Makes the weights of a model in training those of a model that predicts in the targets' units.
    pub fn fold_into(&self, weights: &mut Weights) {
        self.map_last_layer(weights, |value, offset, deviation| value * deviation + offset);
    }

    /// Undoes [`fold_into`](Self::fold_into).
    pub fn unfold(&self, weights: &mut Weights) {
        self.map_last_layer(weights, |value, offset, deviation| (value - offset) / deviation);
    }

    /// Each node's squared error in the targets' units, with the gradient of the standardised error. So
    /// the optimizer's settings mean the same for targets of any size.
    pub fn loss(&self, targets: Targets, outputs: Tensor<2>, nodes: usize) -> Tensor<1> {
        let Targets::Values(values) = &targets else { return targets.loss(outputs, nodes) };
        let mean = row_like(&self.mean, values);
        let deviation = row_like(&self.deviation, values);
        let standardised = Targets::Values((values.clone() - mean) / deviation);
        let learned = standardised.loss(outputs.clone(), nodes);
        let reported = targets.loss(self.predictions(outputs.without_autodiff()), nodes);
        (learned.clone() - learned.without_autodiff()) + reported
    }

    /// How close `outputs` are to `targets`, in the units of the file.
    pub fn score(&self, targets: Targets, outputs: Tensor<2>) -> Score {
        targets.score(self.predictions(outputs))
    }

    fn predictions(&self, outputs: Tensor<2>) -> Tensor<2> {
        let mean = row_like(&self.mean, &outputs);
        let deviation = row_like(&self.deviation, &outputs);
        outputs.cast(DType::F32) * deviation + mean
    }

    /// `map` takes a weight or bias, the offset for it, and the deviation of its output. Tensors of the
    /// wrong shape or type are left for the model to refuse.
    fn map_last_layer(&self, weights: &mut Weights, map: fn(f64, f64, f64) -> f64) {
        let layers =
            (0..).take_while(|it| weights.tensors.contains_key(&format!("layers.{it}.weight")));
        let Some(last) = layers.last() else { return };
        let no_offsets = vec![0.0; self.mean.len()];
        for (name, offsets) in [("weight", &no_offsets), ("bias", &self.mean)] {
            let Some(tensor) = weights.tensors.get_mut(&format!("layers.{last}.{name}")) else {
                continue;
            };
            if tensor.shape().as_slice().first() != Some(&offsets.len())
                || !tensor.dtype().is_float()
            {
                continue;
            }
            let per_output = tensor.num_elements() / offsets.len();
            let mapped = tensor.iter::<f64>().enumerate().map(|(at, value)| {
                let output = at / per_output;
                map(value, offsets[output], self.deviation[output]) as f32
            });
            *tensor = TensorData::new(mapped.collect(), tensor.shape().clone());
        }
    }
}

/// `[1, values.len()]`, on the device of `other`.
fn row_like(values: &[f64], other: &Tensor<2>) -> Tensor<2> {
    let row = TensorData::new(values.iter().map(|&it| it as f32).collect(), [1, values.len()]);
    Tensor::from_data(row, (&other.device().without_autodiff(), DType::F32))
}
