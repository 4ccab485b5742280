use cubecl::prelude::*;

use super::{
    FAULT_ROW, FAULT_STEP, GROWTH_STREAK, HELD, LARGEST_SCALE, LOSS_SCALE, Policy, SKIPPED, STREAK,
    UNSCALE,
};
use crate::cpu;
use crate::launch::{Gpu, Kernel, LANES, Lanes, THREADS, dispatch, thread};
use crate::ops::norm::{norm, squared_norm};

/// Takes the norms, decides whether the step is held back, and updates the status.
pub(super) struct Judge {
    pub(super) case: Case,
    pub(super) policy: Policy,
}

#[derive(Clone, Copy, CubeLaunch, CubeType)]
pub(super) struct Case {
    pub(super) rows: usize,
    pub(super) parts: usize,
    pub(super) loss_stride: usize,
    pub(super) step_low: f32,
    pub(super) step_high: f32,
}

/// Updates the status, and gives the factor on all rows. `bad_loss` is the first row whose loss is not
/// finite, and `bad_row` the first whose loss or norm is not; each is the number of rows if there is none.
#[cube]
fn decide(
    status: &mut [f32],
    bad_loss: usize,
    bad_row: usize,
    case: &Case,
    #[comptime] policy: Policy,
) -> f32 {
    let scale = status[LOSS_SCALE];
    if bad_row < case.rows {
        if bad_loss == case.rows && scale > 1.0f32 {
            status[LOSS_SCALE] = scale / 2.0f32;
            status[STREAK] = 0.0f32;
        } else if comptime!(!policy.skips) {
            let is_first = status[FAULT_ROW] == 0.0f32;
            if is_first {
                status[FAULT_ROW] = (select(scale > 1.0f32, bad_loss, bad_row) + 1) as f32;
                status[FAULT_STEP] = case.step_low;
                status[FAULT_STEP + 1] = case.step_high;
            }
        }
        status[SKIPPED] += 1.0f32;
    } else if comptime!(policy.scales_loss) {
        status[STREAK] += 1.0f32;
        if status[STREAK] >= GROWTH_STREAK {
            status[LOSS_SCALE] = (scale * 2.0f32).min(LARGEST_SCALE);
            status[STREAK] = 0.0f32;
        }
    }
    let is_held = bad_row < case.rows || status[FAULT_ROW] != 0.0f32;
    status[UNSCALE] = select(is_held, 0.0f32, 1.0f32 / scale);
    select(is_held, HELD, 1.0f32)
}

impl Kernel<3, 2> for Judge {
    fn cpu(&self, [factors, norms, status]: [&mut [f32]; 3], [sums, losses]: [&[f32]; 2]) {
        let Case { rows, parts, loss_stride, .. } = self.case;
        let scale = status[LOSS_SCALE];
        for (out, parts) in norms.iter_mut().zip(sums.chunks_exact(parts)) {
            *out = norm(parts) / scale;
        }
        let bad_loss = (0..rows).find(|row| !losses[row * loss_stride].is_finite());
        let bad_loss = bad_loss.unwrap_or(rows);
        let bad_norm = norms.iter().position(|it| !it.is_finite()).unwrap_or(rows);
        factors.fill(decide(status, bad_loss, bad_norm.min(bad_loss), &self.case, self.policy));
    }

    fn gpu(
        &self,
        gpu: &Gpu,
        [factors, norms, status]: [BufferArg; 3],
        [sums, losses]: [BufferArg; 2],
    ) {
        let Self { case: Case { rows, parts, loss_stride, step_low, step_high }, policy } = *self;
        let case = CaseLaunch::new(rows, parts, loss_stride, step_low, step_high);
        // SAFETY: the kernel stays below `rows` and `parts`, by which the buffers were sized.
        unsafe {
            dispatch!(
                gpu,
                gpu.threads(1),
                judge_kernel(factors, norms, status, sums, losses, case, policy)
            )
        }
    }
}

/// Under fast-math a compiler may take any float for finite, and so fold a test of its bits away.
/// These bits are read from memory as integers, and never were a float in this kernel.
#[cube]
fn is_below(bits: u32, limit: u32) -> bool {
    (bits & 0x7fff_ffffu32) < limit
}

const INFINITY_BITS: u32 = f32::INFINITY.to_bits();
/// Fewer than 2^12 partial sums below this have a finite sum.
const LARGEST_PART_BITS: u32 = (f32::MAX / 4096.0).to_bits();

/// Runs as one workgroup, so that all rows can learn of trouble in any.
#[cube(launch_unchecked)]
fn judge_kernel(
    factors: &mut [f32],
    norms: &mut [f32],
    status: &mut [f32],
    sums: &[u32],
    losses: &[u32],
    case: &Case,
    #[comptime] policy: Policy,
) {
    let unit = UNIT_POS as usize;
    let scale = status[LOSS_SCALE];
    let mut bad_loss = case.rows;
    let mut bad_row = case.rows;
    for row in range_stepped(unit, case.rows, THREADS) {
        let mut squared = 0.0f32;
        for part in 0..case.parts {
            let bits = sums[row * case.parts + part];
            squared += f32::reinterpret(bits);
            if !is_below(bits, LARGEST_PART_BITS) {
                bad_row = bad_row.min(row);
            }
        }
        norms[row] = squared.sqrt() / scale;
        if !is_below(losses[row * case.loss_stride], INFINITY_BITS) {
            bad_loss = bad_loss.min(row);
        }
    }
    let mut found = Shared::<[usize]>::new_slice(2 * THREADS);
    let mut factor = Shared::<f32>::new();
    found[unit] = bad_loss;
    found[THREADS + unit] = bad_row.min(bad_loss);
    sync_cube();
    if unit == 0 {
        for other in 0..THREADS {
            bad_loss = bad_loss.min(found[other]);
            bad_row = bad_row.min(found[THREADS + other]);
        }
        *factor = decide(status, bad_loss, bad_row, case, policy);
    }
    sync_cube();
    for row in range_stepped(unit, case.rows, THREADS) {
        factors[row] = *factor;
    }
}

/// Takes the norms, and turns the factors of rows that are not held back into those of clipping.
pub(super) struct Clip {
    pub(super) rows: usize,
    pub(super) parts: usize,
    pub(super) max_norm: f32,
}

impl Kernel<2, 1> for Clip {
    fn cpu(&self, [factors, norms]: [&mut [f32]; 2], [sums]: [&[f32]; 1]) {
        for (row, parts) in sums.chunks_exact(self.parts).enumerate() {
            if factors[row] != HELD {
                norms[row] = norm(parts);
                factors[row] = (self.max_norm / (norms[row] + 1e-6)).min(1.0);
            }
        }
    }

    fn gpu(&self, gpu: &Gpu, [factors, norms]: [BufferArg; 2], [sums]: [BufferArg; 1]) {
        let Self { rows, parts, max_norm } = *self;
        let threads = gpu.threads(rows);
        // SAFETY: the kernel stays below `rows` and `parts`, by which the buffers were sized.
        unsafe { dispatch!(gpu, threads, clip_kernel(factors, norms, sums, rows, parts, max_norm)) }
    }
}

#[cube(launch_unchecked)]
fn clip_kernel(
    factors: &mut [f32],
    norms: &mut [f32],
    sums: &[f32],
    rows: usize,
    parts: usize,
    max_norm: f32,
) {
    let row = thread();
    if row >= rows {
        terminate!();
    }
    if factors[row] != HELD {
        let norm = squared_norm(sums, row, parts).sqrt();
        norms[row] = norm;
        factors[row] = (max_norm / (norm + 1e-6f32)).min(1.0f32);
    }
}

/// Undoes the loss scale, or zeroes the gradients of a step that is held back.
pub(super) struct Unscale {
    pub(super) len: usize,
}

impl Kernel<1, 1> for Unscale {
    fn cpu(&self, [gradients]: [&mut [f32]; 1], [status]: [&[f32]; 1]) {
        let factor = status[UNSCALE];
        if factor == 0.0 {
            gradients.fill(0.0);
        } else if factor != 1.0 {
            cpu::scale(gradients, factor);
        }
    }

    fn gpu(&self, gpu: &Gpu, [gradients]: [BufferArg; 1], [status]: [BufferArg; 1]) {
        let vectors = self.len / LANES;
        // SAFETY: the kernel stays below `vectors`, the buffer's length.
        unsafe { dispatch!(gpu, gpu.threads(vectors), unscale_kernel(gradients, status, vectors)) }
    }
}

#[cube(launch_unchecked)]
fn unscale_kernel(gradients: &mut [Lanes], status: &[f32], vectors: usize) {
    let at = thread();
    let factor = status[UNSCALE];
    if at >= vectors || factor == 1.0f32 {
        terminate!();
    }
    if factor == 0.0f32 {
        gradients[at] = Lanes::new(0.0f32);
    } else {
        gradients[at] *= Lanes::new(factor);
    }
}
