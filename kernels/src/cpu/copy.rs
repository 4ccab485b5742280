//! Copies a matrix out from among other values, as it is or with its rows as columns.

use super::instructions;
use super::line::{for_lines, with_lines};

/// Sets `out[row * out_stride + column]` to `values[row * stride + column]` times the row's `factor`.
pub(crate) fn copy_rows(
    out: &mut [f32],
    out_stride: usize,
    values: &[f32],
    stride: usize,
    [rows, columns]: [usize; 2],
    factor: impl Fn(usize) -> f32,
) {
    with_lines!(|lines| {
        for row in 0..rows {
            let out = &mut out[row * out_stride..][..columns];
            let values = &values[row * stride..][..columns];
            let factor = lines.splat(factor(row));
            for_lines!(at in columns => {
                (lines.read(&values[at]) * factor).write(&mut out[at]);
            });
        }
    });
}

/// Sets `out[column * out_stride + row]` to `values[row * stride + column]`.
pub(crate) fn transpose(
    out: &mut [f32],
    out_stride: usize,
    values: &[f32],
    stride: usize,
    [rows, columns]: [usize; 2],
) {
    assert!(rows > 0 && columns > 0);
    assert!((rows - 1) * stride + columns <= values.len());
    assert!((columns - 1) * out_stride + rows <= out.len());
    let has_vectors = !matches!(instructions::best(), pulp::Arch::Scalar);
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    if has_vectors && rows >= SIDE && columns >= SIDE {
        // SAFETY: the processor has these vectors, and both matrices were checked above.
        return unsafe {
            in_squares(out.as_mut_ptr(), out_stride, values.as_ptr(), stride, [rows, columns])
        };
    }
    for row in 0..rows {
        for (column, &value) in values[row * stride..][..columns].iter().enumerate() {
            out[column * out_stride + row] = value;
        }
    }
}

#[cfg(target_arch = "x86_64")]
const SIDE: usize = 8;
#[cfg(target_arch = "aarch64")]
const SIDE: usize = 4;

/// The last square of each side is moved back to end at the edge.
///
/// # Safety
/// Both matrices must lie in memory, with sides of at least [`SIDE`], and an x86 processor must have AVX.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx"))]
unsafe fn in_squares(
    out: *mut f32,
    out_stride: usize,
    values: *const f32,
    stride: usize,
    [rows, columns]: [usize; 2],
) {
    for row in (0..rows).step_by(SIDE) {
        let row = row.min(rows - SIDE);
        for column in (0..columns).step_by(SIDE) {
            let column = column.min(columns - SIDE);
            // SAFETY: the square lies inside both matrices.
            unsafe {
                let from = values.add(row * stride + column);
                square(out.add(column * out_stride + row), out_stride, from, stride);
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn square(out: *mut f32, out_stride: usize, values: *const f32, stride: usize) {
    use std::arch::x86_64::*;

    // SAFETY: the caller vouches for AVX, and for eight rows of eight in each matrix.
    unsafe {
        for column in [0, 4] {
            // Each vector has four values of a row, and the same four of the row that is four below.
            let mut rows = [_mm256_setzero_ps(); 4];
            for (row, vector) in rows.iter_mut().enumerate() {
                let upper = values.add(row * stride + column);
                *vector = _mm256_loadu2_m128(upper.add(4 * stride), upper);
            }
            let left = [_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])];
            let right =
                [_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])];
            let columns = [
                _mm256_shuffle_ps::<0x44>(left[0], left[1]),
                _mm256_shuffle_ps::<0xee>(left[0], left[1]),
                _mm256_shuffle_ps::<0x44>(right[0], right[1]),
                _mm256_shuffle_ps::<0xee>(right[0], right[1]),
            ];
            for (at, vector) in columns.into_iter().enumerate() {
                _mm256_storeu_ps(out.add((column + at) * out_stride), vector);
            }
        }
    }
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
unsafe fn square(out: *mut f32, out_stride: usize, values: *const f32, stride: usize) {
    use std::arch::aarch64::*;

    // SAFETY: every such processor has NEON, and the caller vouches for four rows of four in each matrix.
    unsafe {
        let rows = [0, 1, 2, 3].map(|row| vld1q_f32(values.add(row * stride)));
        let left = [vzip1q_f32(rows[0], rows[2]), vzip1q_f32(rows[1], rows[3])];
        let right = [vzip2q_f32(rows[0], rows[2]), vzip2q_f32(rows[1], rows[3])];
        let columns = [
            vzip1q_f32(left[0], left[1]),
            vzip2q_f32(left[0], left[1]),
            vzip1q_f32(right[0], right[1]),
            vzip2q_f32(right[0], right[1]),
        ];
        for (at, vector) in columns.into_iter().enumerate() {
            vst1q_f32(out.add(at * out_stride), vector);
        }
    }
}
