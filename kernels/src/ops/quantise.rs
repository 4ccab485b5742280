//! Quantising sparse rows by their own statistics, as SparseLoCo does.

use burn::tensor::Tensor;
use cubecl::prelude::*;
use rayon::prelude::*;

use crate::cpu::TASK;
use crate::launch::{Buffer, Gpu, Kernel, again, dispatch, launch, thread};
use crate::{Error, Result};

/// Stands for a zero that was sent, because a true zero marks a position that was not.
pub const SENT_ZERO: f32 = 1e-30;
/// The bins together span this many deviations.
const DEVIATIONS: f32 = 6.0;
/// The fewest values that one GPU thread adds up.
const SHORTEST_PART: usize = 1024;

/// Quantises the values of each row that are not zero, and leaves the zeros.
///
/// With their mean μ, their deviation σ (divisor N − 1) and L = 2^`bits`, a value x falls in the bin
/// clamp(round((x − μ)/(6σ/L) + L/2), 0, L − 1), and becomes the mean of that bin. A row with σ = 0 or
/// a single value stays as it is.
///
/// # Shapes
/// - `values` and result: `[rows, width]`
pub fn quantise_to_bin_means(values: Tensor<2>, bits: u32) -> Result<Tensor<2>> {
    let [rows, width] = values.dims();
    if !(1..=8).contains(&bits) || rows == 0 || width == 0 {
        let got = format!("{bits} bits for [{rows}, {width}]");
        return Err(Error::mismatch("quantise", "1 to 8 bits for rows with values", got));
    }
    // Parts of about √width values keep the loops over a part and over the parts short.
    let parts = width.div_ceil(width.isqrt().max(SHORTEST_PART));
    let bins = 1 << bits;
    let device = values.device();
    let mut partial = Buffer::scratch(2 * rows * bins * parts, &device);
    let mut totals = Buffer::scratch(2 * rows * (FIRST_BIN + bins), &device);
    let mut buffer = Buffer::new(values.flatten(0, 1));
    launch(Quantise { rows, width, bins, parts }, [&mut buffer, &mut partial, &mut totals], []);
    Ok(buffer.take().reshape([rows, width]))
}

struct Quantise {
    rows: usize,
    width: usize,
    bins: usize,
    parts: usize,
}

impl Kernel<3, 0> for Quantise {
    fn cpu(&self, [values, _, _]: [&mut [f32]; 3], []: [&[f32]; 0]) {
        let rows = values.par_chunks_mut(self.width).with_min_len(TASK / self.width);
        rows.for_each(|row| quantise_row(row, self.bins));
    }

    fn gpu(&self, gpu: &Gpu, [values, partial, totals]: [BufferArg; 3], []: [BufferArg; 0]) {
        let Self { rows, width, bins, parts } = *self;
        let sizes = || SizesLaunch::new(rows, width, bins, parts);
        for slot in [VALUES, SQUARES, FIRST_BIN] {
            let sums = if slot == FIRST_BIN { bins } else { 1 };
            let values = again(&values);
            // SAFETY: the kernel stays below the sizes from which the buffers were made.
            unsafe {
                dispatch!(
                    gpu,
                    gpu.threads(rows * sums * parts),
                    sum_parts_kernel(again(&partial), values, again(&totals), sizes(), sums, slot)
                )
            }
            // SAFETY: as above.
            unsafe {
                dispatch!(
                    gpu,
                    gpu.threads(rows * sums),
                    total_kernel(again(&totals), again(&partial), sizes(), sums, slot)
                )
            }
        }
        // SAFETY: as above.
        unsafe {
            dispatch!(gpu, gpu.threads(rows * width), replace_kernel(values, totals, sizes()))
        }
    }
}

fn quantise_row(row: &mut [f32], bins: usize) {
    let mut kept: Vec<&mut f32> = row.iter_mut().filter(|value| **value != 0.0).collect();
    let exact = || kept.iter().map(|value| f64::from(**value));
    let count = kept.len() as f64;
    let mean = exact().sum::<f64>() / count;
    let squares: f64 = exact().map(|value| (value - mean).powi(2)).sum();
    if kept.len() < 2 || squares == 0.0 {
        return;
    }
    let bin_width = f64::from(DEVIATIONS) * (squares / (count - 1.0)).sqrt() / bins as f64;
    let bin_of = |value: f64| {
        let place = (value - mean) / bin_width + (bins / 2) as f64;
        (place.round_ties_even() as usize).min(bins - 1)
    };
    let mut sums = vec![0.0; bins];
    let mut counts = vec![0.0; bins];
    for value in exact() {
        sums[bin_of(value)] += value;
        counts[bin_of(value)] += 1.0;
    }
    for value in &mut kept {
        let bin = bin_of(f64::from(**value));
        let level = (sums[bin] / counts[bin]) as f32;
        **value = if level.abs() < SENT_ZERO { SENT_ZERO } else { level };
    }
}

// On a GPU each row has these slots of totals, and each slot holds a sum and then a count.
const VALUES: usize = 0;
/// Of the distances from the mean.
const SQUARES: usize = 1;
const FIRST_BIN: usize = 2;

#[derive(CubeLaunch, CubeType)]
struct Sizes {
    rows: usize,
    width: usize,
    bins: usize,
    parts: usize,
}

#[cube]
fn slot_start(sizes: &Sizes, row: usize, slot: usize) -> usize {
    2 * (row * (sizes.bins + FIRST_BIN) + slot)
}

#[cube]
fn slot_mean(totals: &[f32], sizes: &Sizes, row: usize, slot: usize) -> f32 {
    let start = slot_start(sizes, row, slot);
    totals[start] / max(totals[start + 1], 1.0f32)
}

#[cube]
fn bin_width(totals: &[f32], sizes: &Sizes, row: usize) -> f32 {
    let start = slot_start(sizes, row, SQUARES);
    let variance = totals[start] / max(totals[start + 1] - 1.0f32, 1.0f32);
    variance.sqrt() * DEVIATIONS / f32::cast_from(sizes.bins)
}

#[cube]
fn bin_of(value: f32, mean: f32, width: f32, bins: usize) -> usize {
    let place = (value - mean) / max(width, SENT_ZERO) + f32::cast_from(bins / 2);
    usize::cast_from(min(max(place.round(), 0.0f32), f32::cast_from(bins - 1)))
}

/// A thread for each row, sum and part. A part is every `parts`-th value, so neighbours read together.
#[cube(launch_unchecked)]
fn sum_parts_kernel(
    partial: &mut [f32],
    values: &[f32],
    totals: &[f32],
    sizes: &Sizes,
    sums: usize,
    slot: usize,
) {
    let index = thread();
    let row = index / sizes.parts / sums;
    if row < sizes.rows {
        let bin = index / sizes.parts % sums;
        // Each of these is used only once an earlier launch has filled its slot.
        let mean = slot_mean(totals, sizes, row, VALUES);
        let width = bin_width(totals, sizes, row);
        let mut sum = 0.0f32;
        let mut count = 0.0f32;
        for column in range_stepped(index % sizes.parts, sizes.width, sizes.parts) {
            let value = values[row * sizes.width + column];
            let mut counts = value != 0.0f32;
            if slot == FIRST_BIN {
                counts = counts && bin_of(value, mean, width, sizes.bins) == bin;
            }
            if counts {
                sum += select(slot == SQUARES, (value - mean) * (value - mean), value);
                count += 1.0f32;
            }
        }
        partial[2 * index] = sum;
        partial[2 * index + 1] = count;
    }
}

/// A thread for each row and sum.
#[cube(launch_unchecked)]
fn total_kernel(totals: &mut [f32], partial: &[f32], sizes: &Sizes, sums: usize, slot: usize) {
    let index = thread();
    let row = index / sums;
    if row < sizes.rows {
        let mut sum = 0.0f32;
        let mut count = 0.0f32;
        for part in 0..sizes.parts {
            sum += partial[2 * (index * sizes.parts + part)];
            count += partial[2 * (index * sizes.parts + part) + 1];
        }
        let start = slot_start(sizes, row, slot + index % sums);
        totals[start] = sum;
        totals[start + 1] = count;
    }
}

/// A thread for each value.
#[cube(launch_unchecked)]
fn replace_kernel(values: &mut [f32], totals: &[f32], sizes: &Sizes) {
    let index = thread();
    let row = index / sizes.width;
    if row < sizes.rows {
        let value = values[index];
        let width = bin_width(totals, sizes, row);
        if value != 0.0f32 && width > 0.0f32 {
            let bin = bin_of(value, slot_mean(totals, sizes, row, VALUES), width, sizes.bins);
            let level = slot_mean(totals, sizes, row, bin + FIRST_BIN);
            // A driver may round differently here than in the sums, and so name a bin that is empty.
            if totals[slot_start(sizes, row, bin + FIRST_BIN) + 1] > 0.0f32 {
                values[index] = select(level.abs() < SENT_ZERO, SENT_ZERO, level);
            }
        }
    }
}
