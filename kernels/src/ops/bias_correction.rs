//! Adam's bias corrections when only the device knows how many steps were skipped.

use cubecl::prelude::*;

use super::guard::SKIPPED;
use crate::launch::{Gpu, Kernel, thread};

/// The factors on Adam's mean and on the root of its square after `count` steps.
pub(super) fn corrections(betas: [f64; 2], count: u64) -> [f32; 2] {
    let [first, second] = betas.map(|beta| 1.0 - beta.powf(count.max(1) as f64));
    [1.0 / first, 1.0 / second.sqrt()].map(|factor| factor as f32)
}

/// Overwrites the last two of each row's four rates with the corrections for its count of steps,
/// less those that the guard skipped.
pub(super) struct BiasCorrection {
    pub(super) betas: [f64; 2],
    pub(super) counts: Vec<u64>,
}

impl Kernel<1, 1> for BiasCorrection {
    fn cpu(&self, [rates]: [&mut [f32]; 1], [status]: [&[f32]; 1]) {
        for (rates, count) in rates.chunks_exact_mut(4).zip(&self.counts) {
            rates[2..].copy_from_slice(&corrections(
                self.betas,
                count.saturating_sub(status[SKIPPED] as u64),
            ));
        }
    }

    fn gpu(&self, gpu: &Gpu, [rates]: [BufferArg; 1], [status]: [BufferArg; 1]) {
        let counts: Vec<_> = self.counts.iter().map(|&count| count as f32).collect();
        let [first, second] = self.betas.map(|beta| beta.ln().max(-80.0) as f32);
        let (rows, (count, dim)) = (counts.len(), gpu.threads(counts.len()));
        let counts = gpu.upload(&counts);
        // SAFETY: the kernel stays below `rows`, for which there are rates and counts.
        unsafe {
            correction_kernel::launch_unchecked(
                &gpu.client,
                count,
                dim,
                rates,
                status,
                counts,
                rows,
                first,
                second,
            )
        }
    }
}

/// `1 - e^x` for `x < 0`. Near zero it takes the series, because the subtraction would lose digits.
#[cube]
fn one_minus_exp(x: f32) -> f32 {
    let mut series = 1.0f32;
    #[unroll]
    for term in 0..7u32 {
        series = 1.0f32 + series * x / (8 - term) as f32;
    }
    select(x > -0.5f32, -x * series, 1.0f32 - x.exp())
}

#[cube(launch_unchecked)]
fn correction_kernel(
    rates: &mut [f32],
    status: &[f32],
    counts: &[f32],
    rows: usize,
    log_first: f32,
    log_second: f32,
) {
    let row = thread();
    if row < rows {
        let count = (counts[row] - status[SKIPPED]).max(1.0f32);
        rates[4 * row + 2] = 1.0f32 / one_minus_exp(count * log_first);
        rates[4 * row + 3] = 1.0f32 / one_minus_exp(count * log_second).sqrt();
    }
}
