//! The DCT on the CPU, a vector of lines at a time.
//!
//! Cosines of even frequency are symmetric about the middle, and the others antisymmetric. So the sums of
//! mirrored values give the even coefficients and their differences the odd ones, each by a matrix of half
//! the side. The even half is a DCT again, and is folded again.

use super::basis;
use crate::cpu::Floats;
use crate::cpu::copy::{copy_rows, transpose};
use crate::cpu::line::{LINE, for_lines, with_lines};
use crate::cpu::matmul::{Matrix, matmul};
use crate::ops::tiling::Axis;

/// The lines that are transformed at once.
const BATCH: usize = 64;
/// Folding a shorter side would save less than it costs.
const LEAST_FOLDED: usize = 24;

/// The DCT or its inverse, along every axis.
pub(super) struct Transform(Vec<AlongAxis>);

struct AlongAxis {
    axis: Axis,
    is_inverse: bool,
    /// For each fold the basis of its odd frequencies, and last that of what remains. Each is square.
    bases: Vec<Vec<f32>>,
}

impl Transform {
    pub(super) fn new(axes: &[Axis], is_inverse: bool) -> Self {
        let long_axes = axes.iter().filter(|axis| axis.side > 1);
        Self(long_axes.map(|&axis| AlongAxis::new(axis, is_inverse)).collect())
    }

    /// Both hold whole tiles.
    pub(super) fn apply(&self, output: &mut [f32], input: &[f32]) {
        if self.0.is_empty() {
            return output.copy_from_slice(input);
        }
        for (index, along) in self.0.iter().enumerate() {
            along.apply(output, (index == 0).then_some(input));
        }
    }
}

impl AlongAxis {
    fn new(axis: Axis, is_inverse: bool) -> Self {
        let whole = basis(axis.side, false);
        let frequencies = |first, step| whole.chunks(axis.side).skip(first).step_by(step);
        let mut bases = Vec::new();
        let mut side = axis.side;
        let mut step = 1;
        while side >= LEAST_FOLDED && side.is_multiple_of(2) {
            side /= 2;
            // Differences lie in the order of the mirror images.
            let odd = frequencies(step, 2 * step).flat_map(|row| row[..side].iter().rev());
            bases.push(odd.copied().collect());
            step *= 2;
        }
        bases.push(frequencies(0, step).flat_map(|row| &row[..side]).copied().collect());
        Self { axis, is_inverse, bases }
    }

    /// Without `input`, it works in place.
    fn apply(&self, values: &mut [f32], input: Option<&[f32]>) {
        let Axis { side, stride, .. } = self.axis;
        let mut lines = Floats::scratch(side * BATCH);
        let mut results = Floats::scratch(side * BATCH);
        if stride == 1 {
            for start in (0..values.len()).step_by(side * BATCH) {
                let count = BATCH.min((values.len() - start) / side);
                let source = &input.unwrap_or(values)[start..];
                transpose(&mut lines, BATCH, source, side, [count, side]);
                if self.is_inverse {
                    self.inverse(&mut results, &lines, count);
                } else {
                    self.forward(&mut results, BATCH, &mut lines, count);
                }
                transpose(&mut values[start..], side, &results, BATCH, [side, count]);
            }
            return;
        }
        for block in (0..values.len()).step_by(side * stride) {
            for column in (0..stride).step_by(BATCH) {
                let count = BATCH.min(stride - column);
                let start = block + column;
                let source = &input.unwrap_or(values)[start..];
                copy_rows(&mut lines, BATCH, source, stride, [side, count], |_| 1.0);
                if self.is_inverse {
                    self.inverse(&mut results, &lines, count);
                    copy_rows(&mut values[start..], stride, &results, BATCH, [side, count], |_| {
                        1.0
                    });
                } else {
                    self.forward(&mut values[start..], stride, &mut lines, count);
                }
            }
        }
    }

    /// The parts of a folded line, each of which has a product of its own.
    fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        self.bases.iter().enumerate().map(|(fold, basis)| {
            // The differences of a fold lie after its sums.
            let is_rest = fold == self.folds();
            let side = self.axis.side >> if is_rest { fold } else { fold + 1 };
            Part {
                basis: Matrix::new(basis, side, side),
                side,
                first_place: if is_rest { 0 } else { side },
                first_frequency: if is_rest { 0 } else { 1 << fold },
                frequency_step: if is_rest { 1 << fold } else { 2 << fold },
            }
        })
    }

    fn folds(&self) -> usize {
        self.bases.len() - 1
    }

    /// `lines` is `[side, BATCH]`, of which the first `count` columns matter, and is used up.
    fn forward(&self, out: &mut [f32], stride: usize, lines: &mut [f32], count: usize) {
        for fold in 0..self.folds() {
            butterflies(&mut lines[..(self.axis.side >> fold) * BATCH], count);
        }
        for part in self.parts() {
            let folded =
                Matrix::strided(&lines[part.first_place * BATCH..], part.side, count, BATCH);
            let out = &mut out[part.first_frequency * stride..];
            matmul(out, part.frequency_step * stride, part.basis, folded);
        }
    }

    /// Both are `[side, BATCH]`.
    fn inverse(&self, results: &mut [f32], lines: &[f32], count: usize) {
        for part in self.parts() {
            let first = &lines[part.first_frequency * BATCH..];
            let coefficients =
                Matrix::strided(first, part.side, count, part.frequency_step * BATCH);
            let out = &mut results[part.first_place * BATCH..];
            matmul(out, BATCH, part.basis.transpose(), coefficients);
        }
        for fold in (0..self.folds()).rev() {
            butterflies(&mut results[..(self.axis.side >> fold) * BATCH], count);
        }
    }
}

/// Some places of a folded line, which alone give every so many frequencies.
struct Part<'a> {
    basis: Matrix<'a>,
    side: usize,
    first_place: usize,
    first_frequency: usize,
    frequency_step: usize,
}

/// Replaces each row of the upper half and its mirror image by their sum and their difference.
fn butterflies(rows: &mut [f32], count: usize) {
    let rows: &mut [[f32; BATCH]] = rows.as_chunks_mut().0;
    let (upper, lower) = rows.split_at_mut(rows.len() / 2);
    with_lines!(|vectors| {
        for (upper, lower) in upper.iter_mut().zip(lower.iter_mut().rev()) {
            // Columns past `count` hold anything, and are never used.
            for_lines!(at in count.min(BATCH).next_multiple_of(LINE) => {
                let [first, second] = [vectors.read(&upper[at]), vectors.read(&lower[at])];
                (first + second).write(&mut upper[at]);
                (first - second).write(&mut lower[at]);
            });
        }
    });
}
