use burn::tensor::{DType, Int, Tensor, activation};

use super::embedding::host_indices;
use super::fused::{self, Layer, Operands};
use crate::cpu::{Floats, math, vectorised};

/// Each node's mean cross-entropy, in nats, over its even share of the rows.
///
/// # Shapes
/// - `logits`: `[rows, classes]`
/// - `targets`: `[rows]`
/// - result: `[nodes]`
pub fn cross_entropy(logits: Tensor<2>, targets: Tensor<1, Int>, nodes: usize) -> Tensor<1> {
    let [rows, classes] = logits.dims();
    assert_eq!(targets.dims(), [rows], "cross-entropy: one target for each row");
    assert!(rows > 0 && rows.is_multiple_of(nodes), "cross-entropy: {rows} rows for {nodes} nodes");

    // Half precision is too coarse for a mean of logarithms.
    let logits = if logits.dtype() == DType::F32 { logits } else { logits.cast(DType::F32) };
    if fused::is_fusable(&logits) {
        let targets = host_indices("cross-entropy", targets, classes);
        let layer =
            CrossEntropy { nodes, classes, targets, slopes: Floats::scratch(rows * classes) };
        return fused::apply(layer, Some(logits), Vec::new(), [nodes]);
    }
    let likelihoods = activation::log_softmax(logits, 1).gather(1, targets.unsqueeze_dim(1));
    -likelihoods.reshape([nodes, rows / nodes]).mean_dim(1).reshape([nodes])
}

struct CrossEntropy {
    nodes: usize,
    classes: usize,
    targets: Vec<usize>,
    /// The softmax, less one at the target.
    slopes: Floats,
}

impl Layer for CrossEntropy {
    const KEEPS_INPUT: bool = false;

    fn forward(&mut self, operands: &Operands) -> Floats {
        let (classes, rows) = (self.classes, self.targets.len() / self.nodes);
        let mut losses = Floats::scratch(self.nodes);
        for (node, loss) in losses.iter_mut().enumerate() {
            let slopes = &mut self.slopes[node * rows * classes..][..rows * classes];
            let logits = operands.input()[node * rows * classes..].chunks_exact(classes);
            let targets = &self.targets[node * rows..];
            let mut total = 0.0;
            vectorised!({
                for ((row, logits), &target) in
                    slopes.chunks_exact_mut(classes).zip(logits).zip(targets)
                {
                    let largest = math::max(logits);
                    row.iter_mut().zip(logits).for_each(|(out, logit)| *out = logit - largest);
                    total -= f64::from(row[target]);
                }
                // One loop over all rows vectorises even when there are few classes.
                for slope in slopes.iter_mut() {
                    *slope = math::exp(*slope);
                }
                for (row, &target) in slopes.chunks_exact_mut(classes).zip(targets) {
                    let sum = math::sum(row);
                    total += f64::from(sum.ln());
                    let share = 1.0 / sum;
                    row.iter_mut().for_each(|slope| *slope *= share);
                    row[target] -= 1.0;
                }
            });
            *loss = (total / rows as f64) as f32;
        }
        losses
    }

    fn input_gradient(&self, _: &Operands, upstream: &[f32]) -> Floats {
        let mut gradient = Floats::scratch(self.slopes.len());
        let (len, rows) = (gradient.len() / self.nodes, self.targets.len() / self.nodes);
        vectorised!({
            let parts = gradient.chunks_exact_mut(len).zip(self.slopes.chunks_exact(len));
            for ((gradient, slopes), upstream) in parts.zip(upstream) {
                let factor = upstream / rows as f32;
                gradient.iter_mut().zip(slopes).for_each(|(out, slope)| *out = factor * slope);
            }
        });
        gradient
    }
}
