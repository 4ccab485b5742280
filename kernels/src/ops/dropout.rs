//! Dropout masks from keys.

use burn::tensor::{Device, Tensor};
use cubecl::prelude::*;

use crate::Key;
use crate::cpu::vectorised;
use crate::launch::{Buffer, Gpu, Kernel, launch, thread};
use crate::random::{device_draw, draw, threshold};

/// For each key, `len` factors that are `1 / keep` with probability `keep`, and otherwise 0.
pub(crate) fn dropout_factors(keys: &[Key], len: usize, keep: f64, device: &Device) -> Tensor<1> {
    let mut factors = Buffer::scratch(keys.len() * len, device);
    let words = keys.iter().map(|key| key.words()).collect();
    let kernel = Dropout { words, len, threshold: threshold(keep), factor: (1.0 / keep) as f32 };
    launch(kernel, [&mut factors], []);
    factors.take()
}

struct Dropout {
    words: Vec<[u32; 2]>,
    len: usize,
    threshold: u32,
    factor: f32,
}

impl Kernel<1, 0> for Dropout {
    fn cpu(&self, [factors]: [&mut [f32]; 1], []: [&[f32]; 0]) {
        let Self { threshold, factor, .. } = *self;
        for (factors, &words) in factors.chunks_exact_mut(self.len).zip(&self.words) {
            vectorised!({
                for (index, out) in factors.iter_mut().enumerate() {
                    *out = if draw(words, index as u32) <= threshold { factor } else { 0.0 };
                }
            });
        }
    }

    fn gpu(&self, gpu: &Gpu, [factors]: [BufferArg; 1], []: [BufferArg; 0]) {
        let Self { len, threshold, factor, .. } = *self;
        let (total, words) = (self.words.len() * len, gpu.upload(self.words.as_flattened()));
        let (count, dim) = gpu.threads(total);
        // SAFETY: the kernel stays below `total`, for which there are factors and keys.
        unsafe {
            dropout_kernel::launch_unchecked(
                &gpu.client,
                count,
                dim,
                factors,
                words,
                total,
                len,
                threshold,
                factor,
            );
        }
    }
}

#[cube(launch_unchecked)]
fn dropout_kernel(
    factors: &mut [f32],
    words: &[u32],
    total: usize,
    len: usize,
    threshold: u32,
    factor: f32,
) {
    let at = thread();
    if at < total {
        let key = at / len * 2;
        let bits = device_draw(words[key], words[key + 1], (at % len) as u32);
        factors[at] = select(bits <= threshold, factor, 0.0f32);
    }
}
