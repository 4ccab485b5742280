//! From a token's logits to its experts and their weights, which are called gates.
//!
//! What is done for one token is compiled twice: as plain Rust, and by CubeCL.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;
use rayon::prelude::*;

use super::{Balance, Sizes};
use crate::cpu::math::exp;
use crate::cpu::{TASK, vectorised};
use crate::lanes::LOWEST;
use crate::launch::{Buffer, Gpu, Kernel, dispatch, launch, thread};
use crate::layers::tape::Tape;

pub(super) struct Routes {
    /// `[tokens, active]` as `u32`, from the likeliest expert down.
    pub(super) choices: Buffer,
    /// `[tokens, active]`
    pub(super) gates: Tensor<2>,
    /// `[tokens, experts]`. Their gradient comes through the [`Balance`].
    pub(super) probabilities: Buffer,
}

pub(super) fn route<const D: usize>(
    logits: Tensor<D>,
    sizes: Sizes,
    renormalises: bool,
    balance: Option<Balance>,
) -> Routes {
    let router = Router { sizes, renormalises };
    let mut tape = Tape::default();
    let logits = tape.input(logits);
    let mut probabilities = logits.values.cast(DType::F32);
    let device = probabilities.device();
    let mut choices = Buffer::scratch(sizes.all_choices(), &device);
    let mut gates = Buffer::scratch(sizes.all_choices(), &device);
    launch(Forward(router), [&mut probabilities, &mut choices, &mut gates], []);

    let kept = [probabilities.clone(), choices.clone(), gates.clone()];
    let gates =
        tape.finish(gates, [sizes.all_tokens(), sizes.active], move |upstream, gradients| {
            gradients.of_input(logits.gradient, || {
                let [mut values, choices, gates] = kept;
                let mask = balance.as_ref().and_then(Balance::mask);
                let kernel = Backward { router, is_masked: mask.is_some() };
                let mask = mask.unwrap_or_else(|| Buffer::unused(&device));
                let slopes = (balance.and_then(|balance| balance.slopes()))
                    .unwrap_or_else(|| Buffer::zeros(sizes.nodes * sizes.experts, &device));
                launch(kernel, [&mut values], [&choices, &gates, &upstream, &slopes, &mask]);
                values
            });
        });
    Routes { choices, gates, probabilities }
}

#[derive(Clone, Copy)]
struct Router {
    sizes: Sizes,
    renormalises: bool,
}

/// Replaces the logits by their probabilities.
struct Forward(Router);

impl Kernel<3, 0> for Forward {
    fn cpu(&self, [values, choices, gates]: [&mut [f32]; 3], []: [&[f32]; 0]) {
        let Router { sizes, renormalises } = self.0;
        let choices = bytemuck::cast_slice_mut(choices).par_chunks_mut(sizes.active);
        let tokens =
            (values.par_chunks_mut(sizes.experts), choices, gates.par_chunks_mut(sizes.active));
        let tokens = tokens.into_par_iter().with_min_len(TASK / sizes.experts / sizes.active);
        tokens.for_each(|(values, choices, gates)| {
            vectorised!({
                softmax(values, 0, sizes.experts);
                choose(values, choices, gates, 0, &sizes, renormalises);
            });
        });
    }

    fn gpu(&self, gpu: &Gpu, [values, choices, gates]: [BufferArg; 3], []: [BufferArg; 0]) {
        let Router { sizes, renormalises } = self.0;
        let threads = gpu.threads(sizes.all_tokens());
        // SAFETY: the kernel stays below the sizes, by which the buffers were made.
        unsafe {
            dispatch!(
                gpu,
                threads,
                router_kernel(values, choices, gates, sizes.arg(), renormalises)
            )
        }
    }
}

#[cube(launch_unchecked)]
fn router_kernel(
    values: &mut [f32],
    choices: &mut [u32],
    gates: &mut [f32],
    sizes: &Sizes,
    #[comptime] renormalises: bool,
) {
    let token = thread();
    if token < sizes.nodes * sizes.tokens {
        softmax(values, token * sizes.experts, sizes.experts);
        choose(&*values, choices, gates, token, sizes, renormalises);
    }
}

/// What CubeCL takes in place of the CPU's `exp`: it looks for a function's code in the module of that name.
mod exp {
    pub(super) use super::exp_of_device::expand;
}

#[cube]
fn exp_of_device(x: f32) -> f32 {
    x.exp()
}

#[cube]
#[inline(always)]
fn softmax(values: &mut [f32], first: usize, len: usize) {
    let mut largest = values[first];
    for at in 1..len {
        largest = largest.max(values[first + at]);
    }
    let mut sum = 0.0f32;
    for at in 0..len {
        let power = exp(values[first + at] - largest);
        values[first + at] = power;
        sum += power;
    }
    for at in 0..len {
        values[first + at] /= sum;
    }
}

/// Each choice is the best of those that rank below the one before. If the probabilities are not
/// numbers, the first experts are taken, and their gates carry the fault on.
#[cube]
#[inline(always)]
fn choose(
    probabilities: &[f32],
    choices: &mut [u32],
    gates: &mut [f32],
    token: usize,
    sizes: &Sizes,
    #[comptime] renormalises: bool,
) {
    let first = token * sizes.experts;
    let first_choice = token * sizes.active;
    let mut ceiling = 2.0f32;
    let mut previous = 0usize;
    let mut sum = 0.0f32;
    for rank in 0..sizes.active {
        let mut best = rank;
        let mut highest = f32::new(LOWEST);
        for expert in 0..sizes.experts {
            let probability = probabilities[first + expert];
            let is_free =
                (probability < ceiling) | ((probability == ceiling) & (expert > previous));
            let is_better = is_free & (probability > highest);
            best = select(is_better, expert, best);
            highest = select(is_better, probability, highest);
        }
        previous = best;
        ceiling = probabilities[first + best];
        choices[first_choice + rank] = best as u32;
        gates[first_choice + rank] = ceiling;
        sum += ceiling;
    }
    if renormalises {
        for rank in 0..sizes.active {
            gates[first_choice + rank] /= sum;
        }
    }
}

/// Replaces the probabilities by the logits' gradient. It is given that of the gates, and for each
/// node the slopes of the balancing loss by the probabilities of any token that is no padding.
struct Backward {
    router: Router,
    is_masked: bool,
}

impl Kernel<1, 5> for Backward {
    fn cpu(
        &self,
        [values]: [&mut [f32]; 1],
        [choices, gates, upstream, slopes, mask]: [&[f32]; 5],
    ) {
        let Router { sizes, renormalises } = self.router;
        let choices = bytemuck::cast_slice(choices);
        let tokens = values.par_chunks_mut(sizes.experts).enumerate();
        tokens.with_min_len(TASK / sizes.experts).for_each(|(token, values)| {
            let share = if self.is_masked { mask[token] } else { 1.0 };
            differentiate(
                values,
                0,
                choices,
                gates,
                upstream,
                slopes,
                share,
                token,
                &sizes,
                renormalises,
            );
        });
    }

    fn gpu(
        &self,
        gpu: &Gpu,
        [values]: [BufferArg; 1],
        [choices, gates, upstream, slopes, mask]: [BufferArg; 5],
    ) {
        let Router { sizes, renormalises } = self.router;
        let threads = gpu.threads(sizes.all_tokens());
        // SAFETY: the kernel stays below the sizes, and each choice names an expert. It reads a mask
        // only if there is one, whose length the forward pass has checked.
        unsafe {
            dispatch!(
                gpu,
                threads,
                router_gradient_kernel(
                    values,
                    choices,
                    gates,
                    upstream,
                    slopes,
                    mask,
                    sizes.arg(),
                    renormalises,
                    self.is_masked
                )
            )
        }
    }
}

#[cube(launch_unchecked)]
fn router_gradient_kernel(
    values: &mut [f32],
    choices: &[u32],
    gates: &[f32],
    upstream: &[f32],
    slopes: &[f32],
    mask: &[f32],
    sizes: &Sizes,
    #[comptime] renormalises: bool,
    #[comptime] is_masked: bool,
) {
    let token = thread();
    if token < sizes.nodes * sizes.tokens {
        let first = token * sizes.experts;
        let mut share = 1.0f32;
        if is_masked {
            share = mask[token];
        }
        differentiate(
            values,
            first,
            choices,
            gates,
            upstream,
            slopes,
            share,
            token,
            sizes,
            renormalises,
        );
    }
}

/// The gradient of a softmax is `p · (slope - Σ p · slope)`. Renormalised gates are a softmax of the
/// chosen logits alone, so only those get a part of their sum. The token has this `share` of the `slopes`.
#[cube]
#[inline(always)]
fn differentiate(
    values: &mut [f32],
    first: usize,
    choices: &[u32],
    gates: &[f32],
    upstream: &[f32],
    slopes: &[f32],
    share: f32,
    token: usize,
    sizes: &Sizes,
    #[comptime] renormalises: bool,
) {
    let first_choice = token * sizes.active;
    let first_slope = token / sizes.tokens * sizes.experts;
    let mut among_chosen = 0.0f32;
    let mut among_all = 0.0f32;
    for rank in 0..sizes.active {
        let term = gates[first_choice + rank] * upstream[first_choice + rank];
        if renormalises {
            among_chosen += term;
        } else {
            among_all += term;
        }
    }
    for expert in 0..sizes.experts {
        among_all += values[first + expert] * (share * slopes[first_slope + expert]);
    }
    for expert in 0..sizes.experts {
        values[first + expert] *= share * slopes[first_slope + expert] - among_all;
    }
    for rank in 0..sizes.active {
        let at = first_choice + rank;
        values[first + choices[at] as usize] += gates[at] * (upstream[at] - among_chosen);
    }
}
