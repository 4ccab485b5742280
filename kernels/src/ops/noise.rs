//! Gaussian noise that is derived from a key where it is used, and never stored.

use std::f32::consts::TAU;
use std::ops::Range;
use std::sync::Arc;

use cubecl::prelude::*;
use manynode_base::Key;
use rayon::prelude::*;

use crate::control::sin_cos;
use crate::cpu::{math, vectorised};
use crate::launch::{Gpu, Kernel, dispatch, launch, thread};
use crate::random::{device_draw, draw};
use crate::rows::{Piece, Reach, for_pieces};
use crate::{Error, Result, Rows};

/// The distance between two uniform draws of 24 bits.
const GRAIN: f32 = 1.0 / 16_777_216.0;
/// Normal draws below which a task is not worth handing to another thread.
const DRAWS: usize = 1 << 13;

/// A row `centre + scale · noise(key)` for each of `terms`.
pub fn perturb(centre: &Rows, terms: &[(Key, f32)]) -> Result<Rows> {
    let mut members = Rows::zeros(terms.len(), centre.width(), centre.device())?;
    members.copy_from(&centre.beside(&members)?)?;
    add_noise(&mut members, terms, 1).map(|()| members)
}

/// One row like those of `like`, which holds `Σ weight · noise(key)`, summed in the order of `terms`.
pub fn recombine(like: &Rows, terms: &[(Key, f32)]) -> Result<Rows> {
    let mut sum = like.zeros_like(1)?;
    // In parts, so that no GPU thread loops too long.
    terms.chunks(Rows::MAX_ROWS).try_for_each(|terms| add_noise(&mut sum, terms, terms.len()))?;
    Ok(sum)
}

fn add_noise(rows: &mut Rows, terms: &[(Key, f32)], terms_per_row: usize) -> Result<()> {
    if let Some((_, factor)) = terms.iter().find(|(_, factor)| !factor.is_finite()) {
        return Err(Error::mismatch("add noise", "finite factors", factor));
    }
    let words = |(key, factor): &(Key, f32)| [key.words()[0], key.words()[1], factor.to_bits()];
    let terms: Arc<[_]> = terms.iter().map(words).collect();
    let reach = |operands: &[&Rows]| Reach::by_row(operands, Some);
    for_pieces([rows], [], reach, |Piece { columns, stride }, rows, []| {
        launch(AddNoise { terms: terms.clone(), terms_per_row, columns, stride }, rows, []);
    })
}

struct AddNoise {
    /// The two words of a key, and the bits of its factor.
    terms: Arc<[[u32; 3]]>,
    terms_per_row: usize,
    columns: Range<usize>,
    stride: usize,
}

impl Kernel<1, 0> for AddNoise {
    fn cpu(&self, [data]: [&mut [f32]; 1], []: [&[f32]; 0]) {
        let rows = data.par_chunks_mut(self.stride).zip(self.terms.par_chunks(self.terms_per_row));
        let run = (DRAWS / self.terms_per_row).max(1).next_multiple_of(64);
        rows.with_min_len(DRAWS / self.stride).for_each(|(row, terms)| {
            row.par_chunks_mut(run).enumerate().for_each(|(index, values)| {
                let first = (self.columns.start + index * run) as u32;
                vectorised!({
                    for &[low, high, factor] in terms {
                        for (offset, value) in values.iter_mut().enumerate() {
                            let at = first + offset as u32;
                            let radius = (-2.0 * math::ln(uniform(draw([low, high], at)))).sqrt();
                            let cosine = sin_cos(TAU * uniform(draw([high, low], at))).1;
                            *value += f32::from_bits(factor) * (radius * cosine);
                        }
                    }
                });
            });
            row[self.columns.len()..].fill(0.0);
        });
    }

    fn gpu(&self, gpu: &Gpu, [data]: [BufferArg; 1], []: [BufferArg; 0]) {
        let rows = self.terms.len() / self.terms_per_row;
        let width = self.columns.len();
        let terms = gpu.upload(self.terms.as_flattened());
        let span =
            SpanLaunch::new(rows, width, self.stride, self.columns.start, self.terms_per_row);
        // SAFETY: the kernel stays below `rows` and `width`, and there are terms for each row.
        unsafe { dispatch!(gpu, gpu.threads(rows * width), add_noise_kernel(data, terms, span)) }
    }
}

/// A number in `(0, 1]`.
#[cube]
#[inline(always)]
fn uniform(bits: u32) -> f32 {
    (((bits >> 8) + 1) as f32) * GRAIN
}

#[derive(CubeLaunch, CubeType)]
struct Span {
    rows: usize,
    width: usize,
    stride: usize,
    first_column: usize,
    terms_per_row: usize,
}

#[cube(launch_unchecked)]
fn add_noise_kernel(data: &mut [f32], terms: &[u32], span: &Span) {
    let row = thread() / span.width;
    let column = thread() % span.width;
    if row < span.rows {
        let at = (span.first_column + column) as u32;
        let mut value = data[row * span.stride + column];
        for index in 0..span.terms_per_row {
            let term = 3 * (row * span.terms_per_row + index);
            let low = terms[term];
            let high = terms[term + 1];
            // A GPU's logarithm of 1 need not be exactly 0.
            let radius = (-2.0f32 * uniform(device_draw(low, high, at)).ln()).abs().sqrt();
            let (_, cosine) = sin_cos(TAU * uniform(device_draw(high, low, at)));
            value += f32::reinterpret(terms[term + 2]) * (radius * cosine);
        }
        data[row * span.stride + column] = value;
    }
}
