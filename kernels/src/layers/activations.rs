use burn::tensor::Tensor;
use rayon::prelude::*;

use super::fused::{self, Layer, Operands};
use crate::cpu::{Floats, TASK, math, vectorised};

/// `x · Φ(x)`: the exact GELU, not its approximation by `tanh`.
pub fn gelu<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    if !fused::is_fusable(&input) {
        // Burn's own `gelu` has the derivative of the approximation there.
        return input.clone() * ((input * std::f64::consts::FRAC_1_SQRT_2).erf() + 1.0) * 0.5;
    }
    fuse(
        input,
        #[inline(always)]
        |x| {
            let (cdf, density) = math::normal_cdf_and_density(x);
            (x * cdf, x.mul_add(density, cdf))
        },
    )
}

/// The hyperbolic tangent.
pub fn tanh<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    if !fused::is_fusable(&input) {
        return input.tanh();
    }
    fuse(
        input,
        #[inline(always)]
        |x| {
            let value = math::tanh(x);
            (value, value.mul_add(-value, 1.0))
        },
    )
}

/// `function` gives a value and its slope.
fn fuse<const D: usize>(
    input: Tensor<D>,
    function: impl Fn(f32) -> (f32, f32) + Send + Sync + 'static,
) -> Tensor<D> {
    let shape = input.dims();
    let slopes = Floats::scratch(shape.iter().product());
    fused::apply(Pointwise { function, slopes }, Some(input), Vec::new(), shape)
}

struct Pointwise<F> {
    function: F,
    slopes: Floats,
}

impl<F: Fn(f32) -> (f32, f32) + Send + Sync + 'static> Layer for Pointwise<F> {
    const KEEPS_INPUT: bool = false;

    fn forward(&mut self, operands: &Operands) -> Floats {
        let mut output = Floats::scratch(self.slopes.len());
        let results = output.par_chunks_mut(TASK).zip(self.slopes.par_chunks_mut(TASK));
        results.zip(operands.input().par_chunks(TASK)).for_each(|((output, slopes), input)| {
            vectorised!({
                for ((out, slope), &x) in output.iter_mut().zip(slopes).zip(input) {
                    (*out, *slope) = (self.function)(x);
                }
            });
        });
        output
    }

    fn input_gradient(&self, _: &Operands, upstream: &[f32]) -> Floats {
        let mut gradient = Floats::scratch(upstream.len());
        vectorised!({
            for ((out, slope), upstream) in gradient.iter_mut().zip(&*self.slopes).zip(upstream) {
                *out = slope * upstream;
            }
        });
        gradient
    }
}
