//! How the CPU reduces a whole strip of rows.

use super::{Group, as_cells};
use crate::cpu::line::LINE;
use crate::cpu::prefetch_run;

/// Columns that the CPU sums in registers. Every strip is a multiple of it.
pub(in crate::ops) const TILE: usize = crate::cpu::ALIGNMENT;

/// The processor follows about this many rows at once.
const FEW_SOURCES: usize = 16;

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
            let lines = rows[0].len() / LINE;
            return self.apply_in_runs::<LINE>(
                &as_cells(rows),
                lines,
                |line| line * LINE,
                #[inline(always)]
                |first, results| {
                    let tiles = results.as_flattened_mut().as_chunks_mut().0;
                    for (index, tile) in tiles.iter_mut().enumerate() {
                        finish(first * LINE + index * TILE, tile);
                    }
                },
            );
        }
        for start in (0..rows[0].len()).step_by(TILE) {
            let mut tile = self.tile(|row| &rows[row][start..]);
            finish(start, &mut tile);
            for &row in &self.targets {
                let out = &mut rows[row][start..start + TILE];
                out.copy_from_slice(&tile);
                // These writes hit the cache, so the memory is free to fetch what comes next; the
                // processor does not follow this many streams on its own.
                prefetch_run(out.as_ptr().wrapping_add(2 * TILE), TILE);
            }
        }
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
