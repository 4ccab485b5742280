use burn::tensor::Tensor;

use crate::Key;
use crate::ops::dropout::dropout_factors;

/// Zeroes each value with the given probability and scales the rest up to keep the mean.
///
/// There is one key for each node. A node's mask depends on its key alone, so it is the same on
/// every device and however the nodes are grouped.
pub fn dropout<const D: usize>(input: Tensor<D>, probability: f64, keys: &[Key]) -> Tensor<D> {
    assert!(
        (0.0..1.0).contains(&probability),
        "dropout: probability {probability} is outside [0, 1)"
    );
    if probability == 0.0 {
        return input;
    }
    let (len, nodes) = (input.shape().num_elements(), keys.len());
    assert!(len > 0 && len.is_multiple_of(nodes), "dropout: {len} values for {nodes} nodes");
    let device = input.device().without_autodiff();
    let factors = dropout_factors(keys, len / nodes, 1.0 - probability, &device);
    let factors = factors.reshape(input.dims()).cast(input.dtype());
    input * factors
}
