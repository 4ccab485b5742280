//! The DCT on the CPU, a vector of lines at a time.
//!
//! Cosines of even frequency are symmetric about the middle, and the others antisymmetric. So the sums of
//! mirrored values give the even coefficients and their differences the odd ones, each by a matrix of half
//! the side. The even half is a DCT again, and is folded again.

use super::basis;
use crate::cpu::Floats;
use crate::cpu::line::{LINE, for_lines, with_lines};
use crate::cpu::lookahead::{self, Region};
use crate::cpu::matmul::{Matrix, matmul};
use crate::cpu::transpose::transpose;
use crate::ops::tiling::Axis;

/// The lines that are transformed at once.
const LINES: usize = 64;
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
        // A thread's next task is most likely the one that follows in memory.
        let len = input.len();
        lookahead::expect(&[Region::run(input, len, len), Region::run(output, len, len)]);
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
        let mut lines = Floats::scratch(side * LINES);
        let mut results = Floats::scratch(side * LINES);
        // Lines past the last are transformed too, and must only not be slow.
        lines.fill(0.0);
        if stride == 1 {
            for start in (0..values.len()).step_by(side * LINES) {
                let count = LINES.min((values.len() - start) / side);
                let source = &input.unwrap_or(values)[start..];
                transpose(&mut lines, LINES, source, side, [count, side]);
                self.transform(&mut results, &mut lines, count);
                transpose(&mut values[start..], side, &results, LINES, [side, count]);
            }
            return;
        }
        for block in (0..values.len()).step_by(side * stride) {
            for column in (0..stride).step_by(LINES) {
                let count = LINES.min(stride - column);
                let start = block + column;
                let source = &input.unwrap_or(values)[start..];
                copy_lines(&mut lines, LINES, source, stride, [side, count]);
                self.transform(&mut results, &mut lines, count);
                copy_lines(&mut values[start..], stride, &results, LINES, [side, count]);
            }
        }
    }

    /// Both are `[side, LINES]`, of which the first `count` columns matter. `lines` is used up.
    fn transform(&self, results: &mut [f32], lines: &mut [f32], count: usize) {
        let columns = count.next_multiple_of(LINE / 2);
        let folds = self.bases.len() - 1;
        let side_at = |fold: usize| self.axis.side >> fold;
        if !self.is_inverse {
            (0..folds).for_each(|fold| butterflies(&mut lines[..side_at(fold) * LINES], count));
        }
        for (fold, basis) in self.bases.iter().enumerate() {
            // The differences of a fold lie after its sums, and its frequencies are every so many rows.
            let [side, first_place, first_frequency, step] = if fold < folds {
                [side_at(fold + 1), side_at(fold + 1), 1 << fold, 2 << fold]
            } else {
                [side_at(fold), 0, 0, 1 << fold]
            };
            let basis = Matrix::new(basis, side, side);
            if self.is_inverse {
                let coefficients =
                    Matrix::strided(&lines[first_frequency * LINES..], side, columns, step * LINES);
                matmul(
                    &mut results[first_place * LINES..],
                    LINES,
                    basis.transpose(),
                    coefficients,
                    false,
                );
            } else {
                let folded = Matrix::strided(&lines[first_place * LINES..], side, columns, LINES);
                matmul(&mut results[first_frequency * LINES..], step * LINES, basis, folded, false);
            }
        }
        if self.is_inverse {
            (0..folds)
                .rev()
                .for_each(|fold| butterflies(&mut results[..side_at(fold) * LINES], count));
        }
    }
}

/// Replaces each row of the upper half and its mirror image by their sum and their difference.
fn butterflies(rows: &mut [f32], count: usize) {
    let rows: &mut [[f32; LINES]] = rows.as_chunks_mut().0;
    let (upper, lower) = rows.split_at_mut(rows.len() / 2);
    with_lines!(|lines| {
        for (upper, lower) in upper.iter_mut().zip(lower.iter_mut().rev()) {
            for_lines!(at in count.min(LINES).next_multiple_of(LINE) => {
                let [first, second] = [lines.read(&upper[at]), lines.read(&lower[at])];
                (first + second).write(&mut upper[at]);
                (first - second).write(&mut lower[at]);
            });
        }
    });
}

fn copy_lines(
    out: &mut [f32],
    out_stride: usize,
    values: &[f32],
    stride: usize,
    [rows, count]: [usize; 2],
) {
    with_lines!(|lines| {
        for row in 0..rows {
            let out = &mut out[row * out_stride..][..count];
            let values = &values[row * stride..][..count];
            for_lines!(at in count => {
                lines.read(&values[at]).write(&mut out[at]);
            });
        }
    });
}
