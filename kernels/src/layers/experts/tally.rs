//! What each token adds to a balance that leaves out padding.

use cubecl::prelude::*;

use super::Sizes;
use crate::launch::{Buffer, Gpu, Kernel, dispatch, launch, thread};

/// Both are `[tokens, experts]`, with zeros for padding.
pub(super) struct Tally {
    pub(super) probabilities: Buffer,
    /// 1 for each expert that the token went to.
    pub(super) chosen: Buffer,
}

impl Tally {
    pub(super) fn new(all: &Buffer, choices: &Buffer, mask: &Buffer, sizes: Sizes) -> Self {
        assert_eq!(mask.tensor().dims(), [sizes.all_tokens()], "balance: a mask for each token");
        let scratch = || Buffer::scratch(sizes.all_tokens() * sizes.experts, &mask.device());
        let mut tally = Self { probabilities: scratch(), chosen: scratch() };
        launch(Mask(sizes), [&mut tally.probabilities, &mut tally.chosen], [all, choices, mask]);
        tally
    }
}

struct Mask(Sizes);

impl Kernel<2, 3> for Mask {
    fn cpu(&self, [probabilities, chosen]: [&mut [f32]; 2], [all, choices, mask]: [&[f32]; 3]) {
        let choices = bytemuck::cast_slice(choices);
        for token in 0..self.0.all_tokens() {
            tally(probabilities, chosen, all, choices, mask, token, &self.0);
        }
    }

    fn gpu(
        &self,
        gpu: &Gpu,
        [probabilities, chosen]: [BufferArg; 2],
        [all, choices, mask]: [BufferArg; 3],
    ) {
        let threads = gpu.threads(self.0.all_tokens());
        // SAFETY: the kernel stays below the sizes, and each choice names an expert.
        unsafe {
            dispatch!(
                gpu,
                threads,
                tally_kernel(probabilities, chosen, all, choices, mask, self.0.arg())
            )
        }
    }
}

#[cube(launch_unchecked)]
fn tally_kernel(
    probabilities: &mut [f32],
    chosen: &mut [f32],
    all: &[f32],
    choices: &[u32],
    mask: &[f32],
    sizes: &Sizes,
) {
    let token = thread();
    if token < sizes.nodes * sizes.tokens {
        tally(probabilities, chosen, all, choices, mask, token, sizes);
    }
}

#[cube]
#[inline(always)]
fn tally(
    probabilities: &mut [f32],
    chosen: &mut [f32],
    all: &[f32],
    choices: &[u32],
    mask: &[f32],
    token: usize,
    sizes: &Sizes,
) {
    let first = token * sizes.experts;
    for expert in 0..sizes.experts {
        probabilities[first + expert] = all[first + expert] * mask[token];
        chosen[first + expert] = 0.0f32;
    }
    for rank in 0..sizes.active {
        chosen[first + choices[token * sizes.active + rank] as usize] = mask[token];
    }
}
