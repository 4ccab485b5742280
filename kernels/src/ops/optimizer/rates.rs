//! Each row's four rates in an optimizer step: whether it is active, its learning rate, and Adam's
//! two bias corrections.

use burn::tensor::Device;
use cubecl::prelude::*;

use super::{RowStep, Rule, Step};
use crate::launch::{Buffer, Gpu, Kernel, dispatch, launch, thread};
use crate::ops::guard::SKIPPED;

pub(super) fn rates(step: &Step, device: &Device) -> Buffer {
    let betas = match step.rule {
        Rule::Adam { betas, .. } | Rule::Timescale { betas, .. } => Some(betas),
        _ => None,
    };
    // Only the device knows how many steps were skipped.
    let skipping = step.guard.filter(|guard| betas.is_some() && guard.policy().may_skip());
    let of_row = |row: Option<RowStep>| {
        let Some(RowStep { lr, count }) = row else { return [0.0; 4] };
        let [mean, root] = match betas {
            Some(_) if skipping.is_some() => [count as f32, 0.0],
            Some(betas) => corrections(betas, count),
            None => [1.0; 2],
        };
        [1.0, lr as f32, mean, root]
    };

    // Rows are mostly in step. Then powers are taken once, and nothing is uploaded.
    let runs: Vec<_> = step.rows.chunk_by(PartialEq::eq).collect();
    let mut rates = if let [rows] = runs[..] {
        let mut rates = Buffer::scratch(4 * rows.len(), device);
        launch(Repeat { rates: of_row(rows[0]), rows: rows.len() }, [&mut rates], []);
        rates
    } else {
        let table: Vec<_> =
            runs.iter().flat_map(|rows| of_row(rows[0]).repeat(rows.len())).collect();
        Buffer::from_values(&table, device)
    };
    if let (Some(betas), Some(guard)) = (betas, skipping) {
        launch(BiasCorrection { betas, rows: step.rows.len() }, [&mut rates], [&guard.status]);
    }
    rates
}

/// The factors on Adam's mean and on the root of its square after `count` steps.
fn corrections(betas: [f64; 2], count: u64) -> [f32; 2] {
    let [first, second] = betas.map(|beta| 1.0 - beta.powf(count.max(1) as f64));
    [1.0 / first, 1.0 / second.sqrt()].map(|factor| factor as f32)
}

/// Gives all rows the same rates.
struct Repeat {
    rates: [f32; 4],
    rows: usize,
}

impl Kernel<1, 0> for Repeat {
    fn cpu(&self, [rates]: [&mut [f32]; 1], []: [&[f32]; 0]) {
        rates.as_chunks_mut().0.fill(self.rates);
    }

    fn gpu(&self, gpu: &Gpu, [rates]: [BufferArg; 1], []: [BufferArg; 0]) {
        let threads = gpu.threads(self.rows);
        // SAFETY: the kernel stays below `rows`, each of which has four rates.
        unsafe { dispatch!(gpu, threads, repeat_kernel(rates, self.rates.into(), self.rows)) }
    }
}

#[cube(launch_unchecked)]
fn repeat_kernel(rates: &mut [f32], of_row: Sequence<f32>, rows: usize) {
    if thread() < rows {
        #[unroll]
        for at in 0..4usize {
            rates[4 * thread() + at] = of_row[at];
        }
    }
}

/// Takes each row's third rate as its count of steps, and overwrites the last two rates with the
/// corrections for that count, less the steps that the guard skipped.
struct BiasCorrection {
    betas: [f64; 2],
    rows: usize,
}

impl Kernel<1, 1> for BiasCorrection {
    fn cpu(&self, [rates]: [&mut [f32]; 1], [status]: [&[f32]; 1]) {
        for rates in rates.chunks_exact_mut(4) {
            let count = (rates[2] - status[SKIPPED]) as u64;
            rates[2..].copy_from_slice(&corrections(self.betas, count));
        }
    }

    fn gpu(&self, gpu: &Gpu, [rates]: [BufferArg; 1], [status]: [BufferArg; 1]) {
        let [first, second] = self.betas.map(|beta| beta.ln().max(-80.0) as f32);
        let threads = gpu.threads(self.rows);
        // SAFETY: the kernel stays below `rows`, each of which has four rates.
        unsafe {
            dispatch!(gpu, threads, correction_kernel(rates, status, self.rows, first, second))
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
    rows: usize,
    log_first: f32,
    log_second: f32,
) {
    let row = thread();
    if row < rows {
        let count = (rates[4 * row + 2] - status[SKIPPED]).max(1.0f32);
        rates[4 * row + 2] = 1.0f32 / one_minus_exp(count * log_first);
        rates[4 * row + 3] = 1.0f32 / one_minus_exp(count * log_second).sqrt();
    }
}
