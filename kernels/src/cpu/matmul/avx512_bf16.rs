//! Products in `bf16` by the instruction that multiplies two pairs of values in each lane.

use std::arch::x86_64::*;
use std::mem::transmute;

use pulp::x86::V4;
use pulp::{Arch, f32x16};

use super::arithmetic::Arithmetic;
use super::{Matrix, Share};
use crate::cpu::instructions;

const LANES: usize = 16;

/// It exists only on a processor that has AVX-512 with `bf16`.
#[derive(Clone, Copy)]
pub(super) struct Pairs(V4);

impl Pairs {
    pub(super) fn detect() -> Option<Self> {
        let Arch::V4(simd) = instructions::best() else { return None };
        is_x86_feature_detected!("avx512bf16").then_some(Self(simd))
    }

    pub(super) fn run(self, share: &mut Share) {
        #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16")]
        #[target_feature(enable = "avx2,fma,bmi1,bmi2,lzcnt,popcnt")]
        fn compiled(pairs: Pairs, share: &mut Share) {
            share.in_blocks(pairs);
        }

        // SAFETY: `self` shows that the processor has these instructions.
        unsafe { compiled(self, share) }
    }

    /// The sixteen values from `start` on, with zeros past the end.
    #[inline(always)]
    fn load(self, values: &[f32], start: usize) -> __m512 {
        let count = values.len().saturating_sub(start).min(LANES);
        // SAFETY: `self` shows that the instruction exists, and it touches only the lanes of the mask.
        unsafe { _mm512_maskz_loadu_ps(mask(count), values.as_ptr().wrapping_add(start)) }
    }

    /// All of `first` and then all of `second`, in `bf16`.
    #[inline(always)]
    fn round(self, first: __m512, second: __m512) -> __m512i {
        // SAFETY: `self` shows that the instruction exists, and both types are plain bits of one size.
        unsafe { transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(second, first)) }
    }

    /// The values of `first` and `second` in turn, in `bf16`.
    #[inline(always)]
    fn interleave(self, first: __m512, second: __m512) -> __m512i {
        const ORDER: [u16; 2 * LANES] = {
            let mut order = [0; 2 * LANES];
            let mut at = 0;
            while at < order.len() {
                order[at] = (at / 2 + at % 2 * LANES) as u16;
                at += 1;
            }
            order
        };
        // SAFETY: `self` shows that the instruction exists.
        unsafe { _mm512_permutexvar_epi16(bytemuck::cast(ORDER), self.round(first, second)) }
    }

    #[inline(always)]
    fn store(self, out: &mut [f32], words: __m512i) {
        // SAFETY: as for `load`.
        unsafe {
            _mm512_mask_storeu_epi32(out.as_mut_ptr().cast(), mask(out.len().min(LANES)), words)
        }
    }
}

#[inline(always)]
fn mask(lanes: usize) -> __mmask16 {
    ((1u32 << lanes) - 1) as __mmask16
}

impl Arithmetic for Pairs {
    type Simd = V4;
    const VALUES: usize = 2;

    #[inline(always)]
    fn simd(self) -> V4 {
        self.0
    }

    #[inline(always)]
    fn multiply_add(self, left: f32x16, right: f32x16, sum: f32x16) -> f32x16 {
        // SAFETY: `self` shows that the instruction exists, and all these types are plain bits of one size.
        unsafe {
            let left = transmute::<f32x16, __m512bh>(left);
            let right = transmute::<f32x16, __m512bh>(right);
            bytemuck::cast(_mm512_dpbf16_ps(bytemuck::cast(sum), left, right))
        }
    }

    #[inline(always)]
    fn words<'a>(self, factor: Matrix<'a>, space: &'a mut [f32]) -> Matrix<'a> {
        let [rows, inner] = factor.shape;
        let pairs = inner.div_ceil(2);
        if factor.is_row_major() {
            for (row, words) in space.chunks_exact_mut(pairs).take(rows).enumerate() {
                let values = factor.row(row);
                for (at, words) in (0..).step_by(2 * LANES).zip(words.chunks_mut(LANES)) {
                    self.store(
                        words,
                        self.round(self.load(values, at), self.load(values, at + LANES)),
                    );
                }
            }
            return Matrix::new(space, rows, pairs);
        }
        let stored = factor.transpose();
        for (pair, words) in space.chunks_exact_mut(rows).take(pairs).enumerate() {
            let first = stored.row(2 * pair);
            let second = if 2 * pair + 1 < inner { stored.row(2 * pair + 1) } else { &[] };
            for (at, words) in (0..).step_by(LANES).zip(words.chunks_mut(LANES)) {
                self.store(words, self.interleave(self.load(first, at), self.load(second, at)));
            }
        }
        Matrix::new(space, pairs, rows).transpose()
    }
}
