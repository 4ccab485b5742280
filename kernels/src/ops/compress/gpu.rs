//! A workgroup for each run. Each thread reads and writes only its own positions.

use cubecl::prelude::*;

use super::mini_float::{EXPONENT, LOWEST_TOP, MiniFloat};
use super::{
    Compress, F16_STEPS_IN_ONE, LARGEST_BF16, LARGEST_F16, MAGNITUDE, Rounding, SMALLEST_NORMAL_F16,
};
use crate::launch::{Gpu, dispatch};

pub(super) fn compress(kernel: &Compress, gpu: &Gpu, values: BufferArg, residual: BufferArg) {
    let Compress { codec, decay, width, stride, .. } = *kernel;
    let chosen: Vec<u32> =
        (0..).zip(&*kernel.is_chosen).filter_map(|(row, &is)| is.then_some(row)).collect();
    if chosen.is_empty() {
        return;
    }
    let runs = width.div_ceil(codec.run);
    let last_len = width - (runs - 1) * codec.run;
    let form = Form {
        threads: if codec.run > 4096 { 128 } else { 32 },
        is_tiled: kernel.tiling.is_some(),
        has_feedback: decay.is_some(),
        selects: codec.kept(codec.run) < codec.run,
        rounding: codec.rounding,
    };
    let job = JobLaunch::new(
        chosen.len(),
        stride,
        width,
        runs,
        codec.run,
        codec.kept(codec.run) as u32,
        codec.kept(last_len) as u32,
        decay.unwrap_or(0.0),
    );
    let places =
        gpu.upload(&kernel.tiling.as_ref().map_or_else(|| vec![0], |places| places.concat()));
    let threads = (gpu.workgroups(chosen.len() * runs), CubeDim::new_1d(form.threads as u32));
    let chosen = gpu.upload(&chosen);
    // SAFETY: the chosen rows were checked, runs and tiles lie within the width, and the residual is
    // touched only with feedback, when it has the values' shape.
    unsafe { dispatch!(gpu, threads, compress_kernel(values, residual, chosen, places, job, form)) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Form {
    threads: usize,
    is_tiled: bool,
    has_feedback: bool,
    selects: bool,
    rounding: Rounding,
}

#[derive(CubeLaunch, CubeType)]
struct Job {
    rows: usize,
    stride: usize,
    width: usize,
    runs: usize,
    run_len: usize,
    kept: u32,
    kept_in_last: u32,
    decay: f32,
}

/// The run of this workgroup; an empty one if the launch overshot.
#[derive(CubeType)]
struct Run {
    start: usize,
    len: usize,
    /// Where a tile's offsets start in the table of places.
    offsets: usize,
}

#[cube]
fn position(run: &Run, places: &[u32], at: usize, #[comptime] form: Form) -> usize {
    let mut offset = at;
    if comptime!(form.is_tiled) {
        offset = places[run.offsets + at] as usize;
    }
    run.start + offset
}

#[cube]
fn magnitude(value: f32) -> u32 {
    u32::reinterpret(value) & MAGNITUDE
}

/// Whether a value is above `threshold`, or equal to it at a position below `ties_end`.
#[cube]
fn is_kept(value: f32, at: usize, threshold: u32, ties_end: usize) -> bool {
    magnitude(value) > threshold || (magnitude(value) == threshold && at < ties_end)
}

/// How many values of the run would be kept. Every thread must call it, and gets the total.
#[cube]
fn count_kept(
    values: &[f32],
    places: &[u32],
    run: &Run,
    threshold: u32,
    ties_end: usize,
    #[comptime] form: Form,
) -> u32 {
    let mut own = 0u32;
    for at in range_stepped(UNIT_POS as usize, run.len, comptime!(form.threads)) {
        own += select(
            is_kept(values[position(run, places, at, form)], at, threshold, ties_end),
            1u32,
            0u32,
        );
    }
    let mut counts = Shared::<[u32]>::new_slice(comptime!(form.threads));
    counts[UNIT_POS as usize] = own;
    sync_cube();
    let mut total = 0u32;
    for thread in 0..comptime!(form.threads) {
        total += counts[thread];
    }
    sync_cube();
    total
}

/// Drops the lowest bits of the mantissa, rounding to even.
#[cube]
fn shorten(value: f32, #[comptime] bits: u32, #[comptime] largest: u32) -> f32 {
    let sum =
        magnitude(value) + comptime!((1u32 << (bits - 1)) - 1) + ((magnitude(value) >> bits) & 1);
    f32::reinterpret(
        ((sum >> bits) << bits).min(largest) | (u32::reinterpret(value) & 0x8000_0000u32),
    )
}

/// The nearest value of `format`, or its largest, in a run whose largest magnitude has these bits.
#[cube]
fn round_to_mini_float(value: f32, largest: u32, #[comptime] format: MiniFloat) -> f32 {
    let top = (largest >> EXPONENT).max(LOWEST_TOP);
    let exponent = (magnitude(value) >> EXPONENT).max(top - comptime!(format.exponent_span));
    let step = exponent - comptime!(format.mantissa_bits);
    // A GPU's division need not be exact, but its product with a power of two is.
    let steps = (value.abs() * f32::reinterpret((254u32 - step) << EXPONENT)).round();
    let rounded = magnitude(steps * f32::reinterpret(step << EXPONENT));
    let limit = (top << EXPONENT) | comptime!(format.largest_mantissa);
    f32::reinterpret(rounded.min(limit) | (u32::reinterpret(value) & 0x8000_0000u32))
}

/// The sum of what the threads of the workgroup have. Every thread must call it.
#[cube]
fn sum_over_threads(own: f32, #[comptime] threads: usize) -> f32 {
    let mut sums = Shared::<[f32]>::new_slice(threads);
    sums[UNIT_POS as usize] = own;
    sync_cube();
    let mut total = 0.0f32;
    for thread in 0..threads {
        total += sums[thread];
    }
    total
}

/// `least` and `greatest` are those of the run's kept values, and `mean` is their mean magnitude.
#[cube]
fn round(value: f32, least: f32, greatest: f32, mean: f32, #[comptime] rounding: Rounding) -> f32 {
    let mut result = value;
    if comptime!(rounding == Rounding::F16) {
        let tiny = (value * F16_STEPS_IN_ONE).round() * comptime!(1.0 / F16_STEPS_IN_ONE);
        result = select(
            magnitude(value) < SMALLEST_NORMAL_F16,
            tiny,
            shorten(value, 13u32, LARGEST_F16),
        );
    } else if comptime!(rounding == Rounding::Bf16) {
        result = shorten(value, 16u32, LARGEST_BF16);
    } else if comptime!(rounding == Rounding::Sign) {
        result = select(value < 0.0f32, -mean, mean);
    } else if comptime!(matches!(rounding, Rounding::Mini(_))) {
        let format =
            comptime!(if let Rounding::Mini(format) = rounding { format } else { MiniFloat::E4M3 });
        result = round_to_mini_float(value, magnitude(least).max(magnitude(greatest)), format);
    } else if comptime!(rounding != Rounding::Exact) {
        let gaps = comptime!(((1u32 << rounding.bits()) - 1) as f32);
        let step = (greatest - least) / f32::new(gaps);
        result = least + ((value - least) / max(step, 1.2e-38f32)).round() * step;
    }
    result
}

#[cube(launch_unchecked)]
fn compress_kernel(
    values: &mut [f32],
    residual: &mut [f32],
    chosen: &[u32],
    places: &[u32],
    job: &Job,
    #[comptime] form: Form,
) {
    let threads = comptime!(form.threads);
    let unit = UNIT_POS as usize;
    let index = CUBE_POS % job.runs;
    let mut first = index * job.run_len;
    let len = select(CUBE_POS / job.runs < job.rows, job.run_len.min(job.width - first), 0usize);
    if comptime!(form.is_tiled) {
        first = places[index] as usize;
    }
    let row = chosen[(CUBE_POS / job.runs).min(job.rows - 1)] as usize;
    let run = Run { start: row * job.stride + first, len, offsets: job.runs };

    if comptime!(form.has_feedback) {
        for at in range_stepped(unit, len, threads) {
            values[run.start + at] += job.decay * residual[run.start + at];
        }
    }

    // The threshold, and then the end of the ties, are found bit by bit through counting.
    let mut threshold = 0u32;
    let mut ties_end = len;
    let kept = select(index + 1 == job.runs, job.kept_in_last, job.kept);
    if comptime!(form.selects) {
        for step in 0..31u32 {
            let candidate = threshold | (0x4000_0000u32 >> step);
            if count_kept(&*values, places, &run, candidate, len, form) >= kept {
                threshold = candidate;
            }
        }
        ties_end = 0usize;
        for step in 0..18u32 {
            let candidate = ties_end + (0x2_0000u32 >> step) as usize;
            if count_kept(&*values, places, &run, threshold, candidate, form) <= kept {
                ties_end = candidate;
            }
        }
    }

    let mut least = f32::new(3.4e38f32);
    let mut greatest = f32::new(-3.4e38f32);
    if comptime!(matches!(form.rounding, Rounding::Levels { .. } | Rounding::Mini(_))) {
        for at in range_stepped(unit, len, threads) {
            let value = values[position(&run, places, at, form)];
            if is_kept(value, at, threshold, ties_end) {
                least = min(least, value);
                greatest = max(greatest, value);
            }
        }
        let mut extremes = Shared::<[f32]>::new_slice(comptime!(2 * threads));
        extremes[unit] = least;
        extremes[threads + unit] = greatest;
        sync_cube();
        for thread in 0..threads {
            least = min(least, extremes[thread]);
            greatest = max(greatest, extremes[threads + thread]);
        }
    }

    let mut mean = 0.0f32;
    if comptime!(form.rounding == Rounding::Sign) {
        for at in range_stepped(unit, len, threads) {
            let value = values[position(&run, places, at, form)];
            mean += select(is_kept(value, at, threshold, ties_end), value.abs(), 0.0f32);
        }
        mean = sum_over_threads(mean, threads) / f32::cast_from(kept);
    }

    for at in range_stepped(unit, len, threads) {
        let place = position(&run, places, at, form);
        let value = values[place];
        let rounded = round(value, least, greatest, mean, comptime!(form.rounding));
        let sent = select(is_kept(value, at, threshold, ties_end), rounded, 0.0f32);
        values[place] = sent;
        if comptime!(form.has_feedback) {
            residual[place] = value - sent;
        }
    }
}
