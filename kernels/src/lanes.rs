//! Reading and writing four values at a time on a GPU, whatever their type and alignment.
//!
//! Kernels compute on [`Lanes`] of `f32`. They bind a buffer as vectors of `N` values, where `N` is
//! four if every row starts and ends at a multiple of four, and otherwise one.

use cubecl::prelude::*;

use crate::launch::{LANES, Lanes};

/// The `N` for a kernel whose offsets and row lengths are all sums of multiples of `sizes`.
pub(crate) fn vector_size(sizes: impl IntoIterator<Item = usize>) -> usize {
    if sizes.into_iter().all(|size| size.is_multiple_of(LANES)) { LANES } else { 1 }
}

/// Four values from `column` on, of the row that starts at `start`. Those past `columns` are zero.
#[cube]
pub(crate) fn load<E: Float, N: Size>(
    buffer: &[Vector<E, N>],
    start: usize,
    column: usize,
    columns: usize,
) -> Lanes {
    let size = buffer.vector_size();
    let mut values = Lanes::new(0.0f32);
    if comptime!(size == LANES) {
        // Without a branch around it, a load can start before the one before it has ended.
        let is_inside = column < columns;
        let read = buffer[select(is_inside, (start + column) / LANES, 0usize)];
        values = select(is_inside, Lanes::cast_from(read), values);
    } else {
        #[unroll]
        for lane in 0..LANES {
            if column + lane < columns {
                values.insert(lane, f32::cast_from(buffer[start + column + lane]));
            }
        }
    }
    values
}

/// Writes what [`load`] would read, and leaves the values past `columns` alone.
#[cube]
pub(crate) fn store<E: Float, N: Size>(
    buffer: &mut [Vector<E, N>],
    start: usize,
    column: usize,
    columns: usize,
    values: Lanes,
) {
    let size = buffer.vector_size();
    if comptime!(size == LANES) {
        if column < columns {
            buffer[(start + column) / LANES] = Vector::cast_from(values);
        }
    } else {
        #[unroll]
        for lane in 0..LANES {
            if column + lane < columns {
                buffer[start + column + lane] = Vector::cast_from(values.extract(lane));
            }
        }
    }
}

/// The values of columns `column..column + 4`, with `filler` for those that are not below `end`.
#[cube]
pub(crate) fn fill_from(values: Lanes, column: usize, end: usize, filler: f32) -> Lanes {
    let mut filled = values;
    #[unroll]
    for lane in 0..LANES {
        filled.insert(lane, select(column + lane < end, values.extract(lane), filler));
    }
    filled
}

/// As [`fill_from`], with `filler` for the columns below `start` too.
#[cube]
pub(crate) fn fill_outside(
    values: Lanes,
    column: usize,
    start: usize,
    end: usize,
    filler: f32,
) -> Lanes {
    let mut filled = values;
    #[unroll]
    for lane in 0..LANES {
        let is_inside = column + lane >= start && column + lane < end;
        filled.insert(lane, select(is_inside, values.extract(lane), filler));
    }
    filled
}

/// The largest of the four.
#[cube]
pub(crate) fn largest(values: Lanes) -> f32 {
    let first = values.extract(0usize).max(values.extract(1usize));
    first.max(values.extract(2usize).max(values.extract(3usize)))
}

/// `1 / (1 + e^-x)`. Only `e^-|x|` is taken, which cannot overflow.
#[cube]
pub(crate) fn sigmoid(x: Lanes) -> Lanes {
    let one = Lanes::new(1.0f32);
    let small = (-x.abs()).exp();
    select_many(x.less_than(&Lanes::new(0.0f32)), small, one) * reciprocal(one + small)
}

/// `1 / x` for a finite `x` of one or more. CUDA's division calls a function for rare cases, around which a
/// product would spill its sums.
#[cube]
pub(crate) fn reciprocal(x: Lanes) -> Lanes {
    let root = x.inverse_sqrt();
    let guess = root * root;
    guess + guess * (Lanes::new(1.0f32) - x * guess)
}

/// Stands for minus infinity, since shader compilers may assume that every float is finite.
pub(crate) const LOWEST: f32 = -1e30;
