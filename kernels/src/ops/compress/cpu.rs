use rayon::prelude::*;

use super::{
    Codec, Compress, F16_STEPS_IN_ONE, LARGEST_BF16, LARGEST_F16, MAGNITUDE, MiniFloat, Rounding,
    SMALLEST_NORMAL_F16,
};
use crate::cpu::line::LINE;
use crate::cpu::{Floats, TASK, vectorised};
use crate::ops::tiling::Runs;

pub(super) fn compress(kernel: &Compress, values: &mut [f32], residual: &mut [f32]) {
    let Compress { codec, decay, width, stride, .. } = *kernel;
    let task = if kernel.tiling.is_some() { width } else { TASK.next_multiple_of(codec.run) };
    let mut residuals = residual.chunks_mut(stride).filter(|_| decay.is_some());
    let mut tasks = Vec::new();
    for (row, &is_chosen) in values.chunks_mut(stride).zip(&*kernel.is_chosen) {
        let mut residual = residuals.next().unwrap_or_default().chunks_mut(task);
        if is_chosen {
            tasks.extend(
                row[..width]
                    .chunks_mut(task)
                    .map(|values| (values, residual.next().unwrap_or_default())),
            );
        }
    }
    let runs = kernel.tiling.as_ref().map(|[starts, offsets]| Runs::new(starts.clone(), offsets));
    tasks.into_par_iter().with_min_len(TASK / width).for_each(|(values, residual)| match &runs {
        Some(runs) => keep_largest_in_tiles(values, runs, codec.kept(codec.run)),
        None => vectorised!({ compress_runs(codec, values, residual, decay.unwrap_or(0.0)) }),
    });
}

/// Zeroes all but the `count` values of largest magnitude in each tile.
pub(in crate::ops) fn keep_largest_in_tiles(values: &mut [f32], runs: &Runs, count: usize) {
    let mut tile = Floats::scratch(runs.offsets.len() * runs.len);
    let count = count.clamp(1, tile.len());
    for &start in &runs.tile_starts {
        let values = &mut values[start as usize..];
        for (run, &at) in tile.chunks_exact_mut(runs.len).zip(&runs.offsets) {
            run.copy_from_slice(&values[at as usize..][..runs.len]);
        }
        vectorised!({
            let (threshold, last_tie) = select(&tile, count);
            for (index, (run, &at)) in tile.chunks_exact(runs.len).zip(&runs.offsets).enumerate() {
                let out = &mut values[at as usize..][..runs.len];
                for (place, (out, &value)) in (index * runs.len..).zip(out.iter_mut().zip(run)) {
                    *out = if is_kept(value, place, threshold, last_tie) { value } else { 0.0 };
                }
            }
        });
    }
}

/// Without error feedback, `residual` is empty.
#[inline(always)]
fn compress_runs(codec: Codec, values: &mut [f32], residual: &mut [f32], decay: f32) {
    let mut residuals = residual.chunks_mut(codec.run);
    for run in values.chunks_mut(codec.run) {
        let residual = residuals.next().unwrap_or_default();
        for (value, residual) in run.iter_mut().zip(&mut *residual) {
            *value += decay * *residual;
            *residual = *value;
        }
        compress_run(codec, run);
        for (residual, value) in residual.iter_mut().zip(&*run) {
            *residual -= value;
        }
    }
}

#[inline(always)]
fn compress_run(codec: Codec, run: &mut [f32]) {
    let (threshold, last_tie) = select(run, codec.kept(run.len()));
    let mut least = i32::MAX;
    let mut greatest = i32::MIN;
    for (at, value) in run.iter_mut().enumerate() {
        let is_kept = is_kept(*value, at, threshold, last_tie);
        // Comparing floats as ordered integers vectorises; comparing them as floats does not.
        least = least.min(if is_kept { ordered(value.to_bits() as i32) } else { i32::MAX });
        greatest = greatest.max(if is_kept { ordered(value.to_bits() as i32) } else { i32::MIN });
        *value = if is_kept { *value } else { 0.0 };
    }
    match codec.rounding {
        Rounding::Exact => {}
        Rounding::F16 => {
            for value in run {
                let tiny = (*value * F16_STEPS_IN_ONE).round_ties_even() / F16_STEPS_IN_ONE;
                *value = if magnitude(*value) < SMALLEST_NORMAL_F16 {
                    tiny
                } else {
                    shorten(*value, 13, LARGEST_F16)
                };
            }
        }
        Rounding::Bf16 => {
            for value in run {
                *value = shorten(*value, 16, LARGEST_BF16);
            }
        }
        Rounding::Levels { bits } => {
            let [least, greatest] =
                [least, greatest].map(|bits| f32::from_bits(ordered(bits) as u32));
            let step = (greatest - least) / ((1 << bits) - 1) as f32;
            let divisor = step.max(f32::MIN_POSITIVE);
            for (at, value) in run.iter_mut().enumerate() {
                let level = least + ((*value - least) / divisor).round_ties_even() * step;
                *value = if is_kept(*value, at, threshold, last_tie) { level } else { 0.0 };
            }
        }
        Rounding::Mini(format) => {
            let top = MiniFloat::top_exponent(run);
            for value in run {
                *value = format.round(*value, top);
            }
        }
        Rounding::Sign => {
            let scale = sum_of_magnitudes(run) / codec.kept(run.len()) as f32;
            for (at, value) in run.iter_mut().enumerate() {
                let signed = if *value < 0.0 { -scale } else { scale };
                *value = if is_kept(*value, at, threshold, last_tie) { signed } else { 0.0 };
            }
        }
    }
}

/// In lanes, which vectorises and has the same order on every instruction set.
#[inline(always)]
fn sum_of_magnitudes(run: &[f32]) -> f32 {
    let mut sums = [0.0; LINE];
    for values in run.chunks(sums.len()) {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += value.abs();
        }
    }
    sums.iter().sum()
}

/// Maps a float's bits to an integer with the same order, and back.
#[inline(always)]
fn ordered(bits: i32) -> i32 {
    bits ^ ((bits >> 31) & i32::MAX)
}

#[inline(always)]
fn magnitude(value: f32) -> u32 {
    value.to_bits() & MAGNITUDE
}

#[inline(always)]
fn is_kept(value: f32, at: usize, threshold: u32, last_tie: u32) -> bool {
    (magnitude(value) > threshold) | ((magnitude(value) == threshold) & (at as u32 <= last_tie))
}

/// Drops the lowest bits of the mantissa, rounding to even.
#[inline(always)]
fn shorten(value: f32, bits: u32, largest: u32) -> f32 {
    let rounded =
        (magnitude(value) + (1 << (bits - 1)) - 1 + (magnitude(value) >> bits & 1)) >> bits << bits;
    f32::from_bits(rounded.min(largest)).copysign(value)
}

/// A magnitude that `count` values reach, and the last position at which one that equals it is kept.
#[inline(always)]
fn select(run: &[f32], count: usize) -> (u32, u32) {
    let mut space = [0.0; MOST_CANDIDATES];
    let (threshold, reached) =
        find_threshold(candidates(run, count, &mut space).unwrap_or(run), count);
    if reached == count {
        return (threshold, u32::MAX);
    }
    let last_tie =
        (0..run.len()).rev().filter(|&at| magnitude(run[at]) == threshold).nth(reached - count);
    (threshold, last_tie.unwrap_or(0) as u32)
}

const COLUMNS: usize = 128;
const MOST_CANDIDATES: usize = 256;

/// Few values of a long run, which are more than its `count` largest and include all that are larger than
/// the least of them. The run is taken as rows of [`COLUMNS`]: what the largest values of more than
/// `count` columns reach, so many values reach.
#[inline(always)]
fn candidates<'a>(
    run: &[f32],
    count: usize,
    space: &'a mut [f32; MOST_CANDIDATES],
) -> Option<&'a [f32]> {
    let (rows, rest) = run.as_chunks::<COLUMNS>();
    if rows.len() < 8 || count > COLUMNS / 2 {
        return None;
    }
    let mut largest = [0; COLUMNS];
    for row in rows {
        for column in 0..COLUMNS {
            largest[column] = largest[column].max(magnitude(row[column]));
        }
    }
    let (bound, _) = find_threshold(bytemuck::cast_slice(&largest), count + 1);
    let mut found = 0;
    let columns = (0..COLUMNS).filter(|&column| largest[column] >= bound);
    for column in columns {
        for row in rows {
            *space.get_mut(found)? = row[column];
            found += usize::from(magnitude(row[column]) >= bound);
        }
    }
    for &value in rest {
        *space.get_mut(found)? = value;
        found += usize::from(magnitude(value) >= bound);
    }
    Some(&space[..found])
}

/// A magnitude that `count` values reach, or as few more as ties allow, and how many do. It is found bit by
/// bit through counting, which vectorises and needs no sorting.
#[inline(always)]
fn find_threshold(values: &[f32], count: usize) -> (u32, usize) {
    let mut threshold = 0;
    let mut reached = values.len();
    for bit in (0..31).rev() {
        if reached == count {
            break;
        }
        let candidate = threshold | 1 << bit;
        let mut reaching = 0u32;
        for &value in values {
            reaching += u32::from(magnitude(value) >= candidate);
        }
        if reaching as usize >= count {
            threshold = candidate;
            reached = reaching as usize;
        }
    }
    (threshold, reached)
}
