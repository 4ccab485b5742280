//! The norms of rows, and rows that are scaled to a norm. Neither waits for the device.

use cubecl::prelude::*;
use rayon::prelude::*;

use super::norm::{Squares, norm, squared_norm};
use crate::cpu::{self, TASK};
use crate::launch::{Gpu, Kernel, LANES, Lanes, dispatch, launch, thread};
use crate::rows::{Piece, Reach, for_pieces};
use crate::{Error, Result, Rows};

/// These bits are all set in a float that is not finite.
const EXPONENT_BITS: u32 = 0x7f80_0000;

impl Rows {
    /// The Euclidean norm of each row, as `[rows, 1]`.
    pub fn norms(&self) -> Result<Rows> {
        let mut norms = self.zeros_shaped(self.rows(), 1)?;
        if let Some(segment) = norms.segments_mut().first_mut() {
            let Squares { sums, parts } = Squares::of(self, self.rows())?;
            let kernel = Norms { rows: self.rows(), parts, stride: segment.stride };
            launch(kernel, [&mut segment.buffer], [&sums]);
        }
        Ok(norms)
    }

    /// Scales each row to the norm that `target`, of shape `[1, 1]`, holds. A row whose own norm is zero
    /// or not finite becomes zeros.
    pub fn set_norms(&mut self, target: &Rows) -> Result<()> {
        self.rescale(target, false)
    }

    /// As [`set_norms`](Self::set_norms), for only the rows whose norms are above `limit`.
    pub fn clip_norms(&mut self, limit: &Rows) -> Result<()> {
        self.rescale(limit, true)
    }

    fn rescale(&mut self, target: &Rows, only_shrinks: bool) -> Result<()> {
        if !self.has_values() {
            return Ok(());
        }
        target.require_values("rescale")?;
        if (target.rows(), target.width()) != (1, 1) || target.device() != self.device() {
            let got = format!("[{}, {}] on {:?}", target.rows(), target.width(), target.device());
            return Err(Error::mismatch("rescale", "a norm of [1, 1] on the same device", got));
        }
        let rows = self.rows();
        let norms = self.norms()?;
        let norms = norms.only_segment("rescale")?;
        let target = target.only_segment("rescale")?;
        for_pieces([self], [], Reach::alike, |Piece { stride, .. }, own, []| {
            let kernel = Rescale { rows, stride, norm_stride: norms.stride, only_shrinks };
            launch(kernel, own, [&norms.buffer, &target.buffer]);
        })
    }
}

/// Writes each row's norm to the start of a row of `stride` values.
struct Norms {
    rows: usize,
    parts: usize,
    stride: usize,
}

impl Kernel<1, 1> for Norms {
    fn cpu(&self, [norms]: [&mut [f32]; 1], [sums]: [&[f32]; 1]) {
        for (row, parts) in norms.chunks_mut(self.stride).zip(sums.chunks(self.parts)) {
            row[0] = norm(parts);
        }
    }

    fn gpu(&self, gpu: &Gpu, [norms]: [BufferArg; 1], [sums]: [BufferArg; 1]) {
        let Self { rows, parts, stride } = *self;
        // SAFETY: the kernel stays below `rows`, each of which has `parts` sums and `stride` results.
        unsafe { dispatch!(gpu, gpu.threads(rows), norms_kernel(norms, sums, rows, parts, stride)) }
    }
}

#[cube(launch_unchecked)]
fn norms_kernel(norms: &mut [f32], sums: &[f32], rows: usize, parts: usize, stride: usize) {
    let row = thread();
    if row < rows {
        norms[row * stride] = squared_norm(sums, row, parts).sqrt();
    }
}

struct Rescale {
    rows: usize,
    stride: usize,
    norm_stride: usize,
    only_shrinks: bool,
}

impl Kernel<1, 2> for Rescale {
    fn cpu(&self, [data]: [&mut [f32]; 1], [norms, target]: [&[f32]; 2]) {
        let rows = data.par_chunks_mut(self.stride).zip(norms.par_chunks(self.norm_stride));
        rows.with_min_len(TASK / self.stride).for_each(|(row, norm)| {
            let norm = norm[0];
            if self.only_shrinks && norm.is_finite() && norm <= target[0] {
                return;
            }
            if norm == 0.0 || !norm.is_finite() {
                return row.fill(0.0);
            }
            cpu::scale(row, target[0] / norm);
        });
    }

    fn gpu(&self, gpu: &Gpu, [data]: [BufferArg; 1], [norms, target]: [BufferArg; 2]) {
        let Self { rows, stride, norm_stride, only_shrinks } = *self;
        let vectors = stride / LANES;
        // SAFETY: the kernel stays below `rows` and `vectors`, and there is a norm for each row.
        unsafe {
            dispatch!(
                gpu,
                gpu.threads(rows * vectors),
                rescale_kernel(data, norms, target, rows, vectors, norm_stride, only_shrinks)
            )
        }
    }
}

#[cube(launch_unchecked)]
fn rescale_kernel(
    data: &mut [Lanes],
    norms: &[f32],
    target: &[f32],
    rows: usize,
    vectors: usize,
    norm_stride: usize,
    #[comptime] only_shrinks: bool,
) {
    let at = thread();
    let row = at / vectors;
    if row >= rows {
        terminate!();
    }
    let norm = norms[row * norm_stride];
    let is_finite = (u32::reinterpret(norm) & EXPONENT_BITS) != EXPONENT_BITS;
    let mut is_left_alone = false;
    if only_shrinks {
        is_left_alone = is_finite && norm <= target[0];
    }
    if is_left_alone {
        terminate!();
    }
    let mut value = Lanes::new(0.0f32);
    if is_finite && norm > 0.0f32 {
        value = Lanes::new(target[0] / norm) * data[at];
    }
    data[at] = value;
}
