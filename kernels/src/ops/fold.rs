//! The sum, the greatest or the least of each row's values.

use cubecl::prelude::*;
use rayon::prelude::*;

use super::arithmetic::{Operand, Operation, apply, apply_to_run, compute};
use crate::cpu::{TASK, vectorised};
use crate::launch::{Buffer, Gpu, Kernel, dispatch, launch, thread};
use crate::rows::Segment;
use crate::{Error, Result, Rows, Storage};

/// The most values that one pass makes into one. Few, so that a sum rounds little.
const RUN: usize = 64;
/// The results that the CPU keeps at hand.
const STRIP: usize = 256;

/// How [`fold`] makes one value of many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fold {
    /// Adds them up.
    Sum,
    /// Takes the greatest.
    Maximum,
    /// Takes the least.
    Minimum,
}

/// One value for each row, as `[rows, 1]`. It does not wait for the device.
pub fn fold(rows: &Rows, how: Fold) -> Result<Rows> {
    if rows.width() == 0 {
        return Err(Error::mismatch("fold", "rows with values", "a width of 0"));
    }
    let mut total = rows.zeros_shaped(rows.rows(), 1)?;
    if rows.waiting().is_some() {
        // Pieces of columns would change the order of the sums, so the device gets a row at a time.
        for row in 0..rows.rows() {
            total.store(row, &fold(&rows.fetch(row..row + 1)?, how)?)?;
        }
        return Ok(total);
    }
    let operation = match how {
        Fold::Sum => Operation::Add,
        Fold::Maximum => Operation::Maximum,
        Fold::Minimum => Operation::Minimum,
    };
    let [first, others @ ..] = rows.segments() else { return Ok(total) };
    fold_segment(first, operation, &mut total);
    for segment in others {
        let mut part = total.zeros_like(rows.rows())?;
        fold_segment(segment, operation, &mut part);
        apply(&mut total, operation, Operand::Rows(&part))?;
    }
    Ok(total)
}

/// Shortens the rows pass by pass, until `result` has one value for each.
fn fold_segment(segment: &Segment, operation: Operation, result: &mut Rows) {
    let rows = result.rows();
    let mut values = segment.buffer.clone();
    let mut width = segment.columns.len();
    let mut stride = segment.stride;
    while width > RUN {
        let parts = width.div_ceil(RUN);
        let mut folded = Buffer::scratch(rows * parts, result.device());
        let sizes = Sizes { rows, width, stride, parts, result_stride: parts };
        launch(Pass { operation, sizes }, [&mut folded], [&values]);
        values = folded;
        width = parts;
        stride = parts;
    }
    let result = &mut result.segments_mut()[0];
    let sizes = Sizes { rows, width, stride, parts: 1, result_stride: result.stride };
    launch(Pass { operation, sizes }, [&mut result.buffer], [&values]);
}

/// Result `i` of a row takes its columns `i`, `i + parts`, `i + 2·parts` and so on.
struct Pass {
    operation: Operation,
    sizes: Sizes,
}

#[derive(Clone, Copy, CubeLaunch, CubeType)]
struct Sizes {
    rows: usize,
    width: usize,
    stride: usize,
    parts: usize,
    result_stride: usize,
}

impl Kernel<1, 1> for Pass {
    fn cpu(&self, [results]: [&mut [f32]; 1], [data]: [&[f32]; 1]) {
        let Sizes { width, stride, parts, result_stride, .. } = self.sizes;
        let rows = results.par_chunks_mut(result_stride).zip(data.par_chunks(stride));
        rows.with_min_len(TASK / stride).for_each(|(results, row)| {
            results[..parts].par_chunks_mut(STRIP).enumerate().for_each(|(strip, results)| {
                let values = &row[strip * STRIP..width];
                results.copy_from_slice(&values[..results.len()]);
                vectorised!({
                    for run in values.chunks(parts).skip(1) {
                        apply_to_run(self.operation, results, run);
                    }
                });
            });
        });
    }

    fn gpu(&self, gpu: &Gpu, [results]: [BufferArg; 1], [data]: [BufferArg; 1]) {
        let Sizes { rows, width, stride, parts, result_stride } = self.sizes;
        let sizes = SizesLaunch::new(rows, width, stride, parts, result_stride);
        let threads = gpu.threads(rows * parts);
        // SAFETY: the kernel stays below `rows`, `width` and `parts`, for which both buffers have room.
        unsafe { dispatch!(gpu, threads, fold_kernel(results, data, sizes, self.operation)) }
    }
}

#[cube(launch_unchecked)]
fn fold_kernel(results: &mut [f32], data: &[f32], sizes: &Sizes, #[comptime] operation: Operation) {
    let row = thread() / sizes.parts;
    let part = thread() % sizes.parts;
    if row < sizes.rows {
        let start = row * sizes.stride;
        let mut result = data[start + part];
        for column in range_stepped(part + sizes.parts, sizes.width, sizes.parts) {
            result = compute(result, data[start + column], operation);
        }
        results[row * sizes.result_stride + part] = result;
    }
}
