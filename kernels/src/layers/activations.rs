//! Functions of single values. The forward pass keeps their slopes, so the backward pass only multiplies.

use burn::tensor::Tensor;

use super::tape::Tape;
use crate::launch::{Buffer, launch};
use crate::ops::activation::{Activate, Function, Multiply};

/// `x · Φ(x)`: the exact GELU, not its approximation by `tanh`.
pub fn gelu<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    Function::Gelu.apply(input)
}

/// GELU's approximation by `tanh`, which GPT-2 was trained with.
pub fn gelu_tanh<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    Function::GeluTanh.apply(input)
}

/// `max(0, x)`, with a slope of zero at zero. A NaN stays one.
pub fn relu<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    Function::Relu.apply(input)
}

/// The hyperbolic tangent.
pub fn tanh<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    Function::Tanh.apply(input)
}

impl Function {
    /// Its value for each of `input`.
    pub fn apply<const D: usize>(self, input: Tensor<D>) -> Tensor<D> {
        let shape = input.dims();
        let len = shape.iter().product();
        let mut tape = Tape::default();
        let input = tape.input(input);
        let mut values = input.values;
        let mut slopes = Buffer::scratch_of(len, values.dtype(), &values.device());
        launch(Activate { function: self, len }, [&mut values, &mut slopes], []);

        tape.finish(values, shape, move |upstream, gradients| {
            gradients.of_input(input.gradient, || {
                launch(Multiply { len }, [&mut slopes], [&upstream]);
                slopes
            });
        })
    }
}
