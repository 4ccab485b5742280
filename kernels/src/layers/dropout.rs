use burn::tensor::Tensor;
use manynode_base::Key;

use super::tape::Tape;
use crate::ops::dropout::Masks;

/// Zeroes each value with the given probability and scales the rest up to keep the mean.
///
/// There is one key for each node. A node's mask depends on its key alone, so it is the same on
/// every device and however the nodes are grouped.
pub fn dropout<const D: usize>(input: Tensor<D>, probability: f64, keys: &[Key]) -> Tensor<D> {
    match Masks::new(probability, keys, input.shape().num_elements()) {
        Some(masks) => masked(input, masks),
        None => input,
    }
}

pub(super) fn masked<const D: usize>(input: Tensor<D>, masks: Masks) -> Tensor<D> {
    let shape = input.dims();
    let mut tape = Tape::default();
    let input = tape.input(input);
    // The masks are drawn again, which is quicker than keeping them.
    tape.finish(masks.apply(input.values), shape, move |upstream, gradients| {
        gradients.of_input(input.gradient, || masks.apply(upstream));
    })
}
