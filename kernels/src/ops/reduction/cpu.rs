//! How the CPU reduces a strip of rows.

use super::Group;
use crate::cpu::{Floats, prefetch};

/// Columns that the CPU sums in registers. Every strip is a multiple of it.
pub(in crate::ops) const TILE: usize = crate::cpu::ALIGNMENT;

/// The processor follows about this many rows at once.
const FEW_SOURCES: usize = 16;
/// The values of all rows in a run: 1 MiB.
const RUN_VALUES: usize = 1 << 18;

impl Group {
    /// Reduces a strip of `rows` a tile at a time, lets `finish` change each result, given its
    /// first column within the strip, and writes it to the targets.
    #[inline(always)]
    pub(in crate::ops) fn apply(
        &self,
        rows: &mut [&mut [f32]],
        mut finish: impl FnMut(usize, &mut [f32; TILE]),
    ) {
        if self.sources.len() > FEW_SOURCES && !self.is_sparse {
            return self.apply_in_runs(rows, finish);
        }
        for start in (0..rows[0].len()).step_by(TILE) {
            let mut tile = self.tile(|row| &rows[row][start..]);
            finish(start, &mut tile);
            for &row in &self.targets {
                let out = &mut rows[row][start..start + TILE];
                out.copy_from_slice(&tile);
                // These writes hit the cache, so the memory is free to fetch what comes next; the
                // processor does not follow this many streams on its own.
                for line in (0..TILE).step_by(16) {
                    prefetch(out, 2 * TILE + line);
                }
            }
        }
    }

    #[inline(always)]
    fn apply_in_runs(
        &self,
        rows: &mut [&mut [f32]],
        mut finish: impl FnMut(usize, &mut [f32; TILE]),
    ) {
        let len = rows[0].len();
        let mut space = Floats::scratch(self.run_len());
        for start in (0..len).step_by(space.len()) {
            let results = &mut space[..self.run_len().min(len - start)];
            self.reduce_run(|row| &rows[row][start..], results);
            for (column, tile) in (start..).step_by(TILE).zip(results.as_chunks_mut().0) {
                finish(column, tile);
            }
            for &row in &self.targets {
                rows[row][start..start + results.len()].copy_from_slice(results);
            }
        }
    }

    /// The columns in a run: long, so that each row is a stream for a while, but few enough that the rows
    /// are still in the last cache when the results are written.
    pub(in crate::ops) fn run_len(&self) -> usize {
        (RUN_VALUES / self.sources.len()).clamp(8 * TILE, 64 * TILE).next_multiple_of(TILE)
    }

    /// The reduced values of whole tiles from the start of each source, which must not be sparse. A few
    /// rows are read at a time, in the order of [`tile`](Self::tile).
    #[inline(always)]
    pub(in crate::ops) fn reduce_run<'a>(
        &self,
        source: impl Fn(usize) -> &'a [f32],
        results: &mut [f32],
    ) {
        results.fill(0.0);
        let len = results.len();
        let (fours, rest) = self.sources.as_chunks::<4>();
        for four in fours {
            let [a, b, c, d] = four.map(|(row, _)| &source(row)[..len]);
            let weights = four.map(|(_, weight)| weight);
            for (at, sum) in results.iter_mut().enumerate() {
                *sum = *sum
                    + weights[0] * a[at]
                    + weights[1] * b[at]
                    + weights[2] * c[at]
                    + weights[3] * d[at];
            }
        }
        for &(row, weight) in rest {
            results.iter_mut().zip(source(row)).for_each(|(sum, value)| *sum += weight * value);
        }
        results.iter_mut().for_each(|sum| *sum /= self.divisor);
    }

    /// The reduced value of the first [`TILE`] columns of each source.
    #[inline(always)]
    pub(in crate::ops) fn tile<'a>(&self, source: impl Fn(usize) -> &'a [f32]) -> [f32; TILE] {
        let mut sums = [0.0; TILE];
        for &(row, weight) in &self.sources {
            let values = &source(row)[..TILE];
            for lane in 0..TILE {
                sums[lane] += weight * values[lane];
            }
        }
        let mut divisors = [self.divisor; TILE];
        if self.is_sparse {
            divisors = [0.0; TILE];
            for &(row, _) in &self.sources {
                for (count, &value) in divisors.iter_mut().zip(&source(row)[..TILE]) {
                    *count += if value == 0.0 { 0.0 } else { 1.0 };
                }
            }
        }
        for lane in 0..TILE {
            sums[lane] /= if divisors[lane] == 0.0 { 1.0 } else { divisors[lane] };
        }
        sums
    }
}
