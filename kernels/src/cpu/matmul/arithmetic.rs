//! The ways in which a product can multiply.
//!
//! A tile works on *words* of 32 bits. A word holds one value, or two of `bf16` that follow each other
//! along the inner index.

use pulp::Simd;

use super::Matrix;
use crate::cpu::prefetch_run;

/// While a row is rounded, the one this far below is asked for.
const ROWS_AHEAD: usize = 4;

pub(super) type Vector<A> = <<A as Arithmetic>::Simd as Simd>::f32s;

pub(super) trait Arithmetic: Copy {
    type Simd: Simd;
    /// The values in a word.
    const VALUES: usize;
    /// Whether a tile is four vectors wide, and not two. Its sums take three quarters of the registers.
    const IS_WIDE: bool = Self::Simd::REGISTER_COUNT >= 32;
    /// Whether a value is its own word.
    const IS_EXACT: bool = false;

    fn simd(self) -> Self::Simd;

    /// `sum` plus the products of the values in each pair of words.
    #[inline(always)]
    fn multiply_add(
        self,
        left: Vector<Self>,
        right: Vector<Self>,
        sum: Vector<Self>,
    ) -> Vector<Self> {
        self.simd().mul_add_f32s(left, right, sum)
    }

    /// The words of `factor`, whose rows run along the inner index, in the order in which it lies.
    fn words<'a>(self, factor: Matrix<'a>, space: &'a mut [f32]) -> Matrix<'a>;
}

#[derive(Clone, Copy)]
pub(super) struct Exact<S>(pub(super) S);

impl<S: Simd> Arithmetic for Exact<S> {
    type Simd = S;
    const VALUES: usize = 1;
    const IS_EXACT: bool = true;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn words<'a>(self, factor: Matrix<'a>, _: &'a mut [f32]) -> Matrix<'a> {
        factor
    }
}

/// `bf16` on a processor that has no instructions for it.
#[derive(Clone, Copy)]
pub(super) struct Rounded<S>(pub(super) S);

impl<S: Simd> Arithmetic for Rounded<S> {
    type Simd = S;
    const VALUES: usize = 1;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn words<'a>(self, factor: Matrix<'a>, space: &'a mut [f32]) -> Matrix<'a> {
        let stored = if factor.is_row_major() { factor } else { factor.transpose() };
        let [rows, columns] = stored.shape;
        for (row, words) in space.chunks_exact_mut(columns).take(rows).enumerate() {
            let later = stored.row(row).as_ptr().wrapping_add(ROWS_AHEAD * stored.strides[0]);
            prefetch_run(later, columns);
            for (word, &value) in words.iter_mut().zip(stored.row(row)) {
                *word = round_to_bf16(value);
            }
        }
        let words = Matrix::new(space, rows, columns);
        if factor.is_row_major() { words } else { words.transpose() }
    }
}

/// To the nearest, and to the even one of two.
#[inline(always)]
pub(super) fn round_to_bf16(value: f32) -> f32 {
    let bits = value.to_bits();
    let rounded = f32::from_bits(bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000);
    if value.is_nan() { value } else { rounded }
}
