//! The product of one row and a matrix, of which writing a text consists.
//!
//! It takes as long as reading the matrix does. So that is read once, as it lies, and in its own type.

use burn::tensor::bf16;
use pulp::Simd;
use rayon::prelude::*;

use super::Onto;
use crate::cpu::line::{LINE, Line, Lines, for_lines, with_lines};
use crate::cpu::math::widen;
use crate::cpu::prefetch_at;

/// The bytes of a matrix below which a task is not worth handing to another thread.
const TASK_BYTES: usize = 96 << 10;
/// How far ahead the memory is asked.
const AHEAD_BYTES: usize = 4 << 10;
/// The rows of a matrix that are added to the result at once.
const ROWS_AT_ONCE: usize = 4;

/// A type that a matrix may be stored in. The result has the same bits in each.
pub(crate) trait Stored: Copy + Sync {
    /// As [`Lines::read`].
    fn line<S: Simd>(lines: Lines<S>, values: &[Self]) -> Line<S>;
}

impl Stored for f32 {
    #[inline(always)]
    fn line<S: Simd>(lines: Lines<S>, values: &[Self]) -> Line<S> {
        lines.read(values)
    }
}

impl Stored for bf16 {
    #[inline(always)]
    fn line<S: Simd>(lines: Lines<S>, values: &[Self]) -> Line<S> {
        let mut floats = [0.0; LINE];
        for (float, &half) in floats.iter_mut().zip(values) {
            *float = widen(half);
        }
        lines.of(floats)
    }
}

/// `out = onto + row · matrix`
pub(crate) struct OneRow<'a, T> {
    pub(crate) row: &'a [f32],
    pub(crate) matrix: &'a [T],
    /// From one stored row of the matrix to the next.
    pub(crate) stride: usize,
    /// Whether a stored row belongs to one result, and not to one value of `row`.
    pub(crate) is_transposed: bool,
    pub(crate) onto: Onto<'a>,
}

impl<T: Stored> OneRow<'_, T> {
    pub(crate) fn write(&self, out: &mut [f32]) {
        match self.onto {
            Onto::Zeros => out.fill(0.0),
            Onto::Itself => {}
            Onto::Row(bias) => out.copy_from_slice(bias),
        }
        let least = TASK_BYTES.div_ceil(self.row.len() * size_of::<T>());
        // Otherwise the runs that a task reads would be short.
        let of_thread =
            if self.is_transposed { 0 } else { out.len().div_ceil(rayon::current_num_threads()) };
        let share = least.max(of_thread).next_multiple_of(LINE);
        out.par_chunks_mut(share).enumerate().for_each(|(task, out)| {
            with_lines!(|lines| {
                if self.is_transposed {
                    self.add_dots(lines, out, &self.matrix[task * share * self.stride..]);
                } else {
                    self.add_rows(lines, out, &self.matrix[task * share..]);
                }
            });
        });
    }

    #[inline(always)]
    fn add_dots<S: Simd>(&self, lines: Lines<S>, out: &mut [f32], matrix: &[T]) {
        let (fours, rest) = self.row.as_chunks::<{ 4 * LINE }>();
        for (at, out) in out.iter_mut().enumerate() {
            let stored = &matrix[at * self.stride..][..self.row.len()];
            let (stored_fours, stored_rest) = stored.as_chunks::<{ 4 * LINE }>();
            // Four sums do not wait for each other.
            let mut sums = [lines.splat(0.0); 4];
            for (values, stored) in fours.iter().zip(stored_fours) {
                for (line, sum) in sums.iter_mut().enumerate() {
                    let stored = &stored[line * LINE..][..LINE];
                    ask_ahead(stored, AHEAD_BYTES);
                    *sum = T::line(lines, stored).mul_add(lines.read(&values[line * LINE..]), *sum);
                }
            }
            for (values, stored) in rest.chunks(LINE).zip(stored_rest.chunks(LINE)) {
                sums[0] = T::line(lines, stored).mul_add(lines.read(values), sums[0]);
            }
            *out += ((sums[0] + sums[1]) + (sums[2] + sums[3])).sum();
        }
    }

    #[inline(always)]
    fn add_rows<S: Simd>(&self, lines: Lines<S>, out: &mut [f32], matrix: &[T]) {
        let (groups, rest) = self.row.as_chunks::<ROWS_AT_ONCE>();
        for (group, factors) in groups.iter().enumerate() {
            self.add_few_rows(lines, out, factors, &matrix[group * ROWS_AT_ONCE * self.stride..]);
        }
        if !rest.is_empty() {
            self.add_few_rows(
                lines,
                out,
                rest,
                &matrix[groups.len() * ROWS_AT_ONCE * self.stride..],
            );
        }
    }

    #[inline(always)]
    fn add_few_rows<S: Simd>(&self, lines: Lines<S>, out: &mut [f32], factors: &[f32], rows: &[T]) {
        for_lines!(at in out.len() => {
            let mut sum = lines.read(&out[at]);
            for (row, &factor) in factors.iter().enumerate() {
                let stored = &rows[row * self.stride + at.start..][..at.len];
                ask_ahead(stored, ROWS_AT_ONCE * self.stride * size_of::<T>());
                sum = T::line(lines, stored).mul_add(lines.splat(factor), sum);
            }
            sum.write(&mut out[at]);
        });
    }
}

#[inline(always)]
fn ask_ahead<T>(values: &[T], bytes: usize) {
    prefetch_at(values.as_ptr().wrapping_byte_add(bytes).cast());
}

#[cfg(test)]
mod tests {
    use manynode_base::Key;

    use super::*;

    #[test]
    fn both_types_and_layouts_give_the_exact_sums() {
        // Small whole numbers, whose sums no order can round.
        let values = |seed, len: usize| {
            Vec::from_iter(
                (0..len as u64).map(|at| (Key::new(seed).at(at).bits() % 9) as f32 - 4.0),
            )
        };
        for [inner, columns] in [[1, 1], [7, 5], [64, 48], [131, 77], [600, 1030]] {
            for is_transposed in [false, true] {
                let [height, width] =
                    if is_transposed { [columns, inner] } else { [inner, columns] };
                let stride = width + 3;
                let (row, bias) = (&values(1, inner), values(2, columns));
                let matrix = &values(3, (height - 1) * stride + width);
                let halves = Vec::from_iter(matrix.iter().map(|&it| bf16::from_f32(it)));
                let term = |at: usize, column: usize| {
                    row[at]
                        * matrix[if is_transposed {
                            column * stride + at
                        } else {
                            at * stride + column
                        }]
                };
                let sum = |column| (0..inner).map(|at| term(at, column)).sum::<f32>();

                let mut out = vec![f32::NAN; columns];
                OneRow { row, matrix, stride, is_transposed, onto: Onto::Row(&bias) }
                    .write(&mut out);
                OneRow { row, matrix: &halves, stride, is_transposed, onto: Onto::Itself }
                    .write(&mut out);
                assert_eq!(out, Vec::from_iter((0..columns).map(|it| bias[it] + 2.0 * sum(it))));
            }
        }
    }
}
