//! How the CPU reduces a whole strip of rows.

use super::runs::place_at;
use super::{Group, Strip};
use crate::cpu::line::LINE;
use crate::cpu::prefetch_run;

/// Columns that the CPU sums in registers. Every strip is a multiple of it.
pub(in crate::ops) const TILE: usize = crate::cpu::ALIGNMENT;

/// The processor follows about this many rows at once.
const FEW_SOURCES: usize = 16;

impl Group {
    /// Reduces a strip a tile at a time, lets `finish` change each result, given its
    /// first column within the strip, and writes it to the targets.
    #[inline(always)]
    pub(in crate::ops) fn apply(
        &self,
        strip: &mut Strip,
        mut finish: impl FnMut(usize, &mut [f32; TILE]),
    ) {
        let width = strip.rows[0].len();
        if self.sources.len() > FEW_SOURCES && !self.is_sparse {
            // A run is one tile, so that a thousand rows are still in the cache when its results are written.
            return self.apply_in_runs::<LINE, { TILE / LINE }>(
                strip,
                width / LINE,
                |line| line * LINE,
                #[inline(always)]
                |first, results| {
                    if let Some(tile) = results.as_flattened_mut().first_chunk_mut() {
                        finish(first * LINE, tile);
                    }
                },
            );
        }
        for start in (0..width).step_by(TILE) {
            let tile_of = |row: usize| place_at::<TILE>(strip.rows[row], start);
            // SAFETY: nothing is written while the sources are read.
            let mut tile = self.tile(|row| unsafe { &*tile_of(row).as_ptr() });
            finish(start, &mut tile);
            for &row in &self.targets {
                tile_of(row).set(tile);
                // These writes hit the cache, so the memory is free to fetch what comes next; the
                // processor does not follow this many streams on its own.
                prefetch_run(tile_of(row).as_ptr().wrapping_add(2).cast(), TILE);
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
