//! Matrix products for the fused layers.
//!
//! One node's matrices are small, so what counts is a low cost per call and writing into memory
//! that the caller owns. In `f32`, each element is summed in the order of the inner index, whatever the
//! instruction set or the number of threads.

mod arithmetic;
#[cfg(target_arch = "x86_64")]
mod avx512_bf16;
mod blocks;
pub(crate) mod one_row;
mod share;
#[cfg(test)]
mod tests;
mod tile;

use rayon::prelude::*;

use self::share::{RoundedShare, Share};
use super::copy::transpose;
use super::lookahead::Region;
use super::{Floats, instructions};

/// A strided view of a matrix.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    data: &'a [f32],
    shape: [usize; 2],
    /// One of them is 1.
    strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    #[inline]
    pub(crate) fn new(data: &'a [f32], rows: usize, columns: usize) -> Self {
        Self::strided(data, rows, columns, columns)
    }

    /// A matrix whose rows start `stride` floats apart.
    #[inline]
    pub(crate) fn strided(data: &'a [f32], rows: usize, columns: usize, stride: usize) -> Self {
        assert!(rows > 0 && columns > 0 && (rows - 1) * stride + columns <= data.len());
        Self { data, shape: [rows, columns], strides: [stride, 1] }
    }

    #[inline]
    pub(crate) fn transpose(self) -> Self {
        let [rows, columns] = self.shape;
        Self { shape: [columns, rows], strides: [self.strides[1], self.strides[0]], ..self }
    }

    /// At most `count` rows.
    #[inline]
    pub(crate) fn rows(self, start: usize, count: usize) -> Self {
        assert!(start < self.shape[0] && count > 0);
        let shape = [count.min(self.shape[0] - start), self.shape[1]];
        Self { data: &self.data[start * self.strides[0]..], shape, ..self }
    }

    /// At most `count` columns.
    #[inline]
    pub(crate) fn columns(self, start: usize, count: usize) -> Self {
        self.transpose().rows(start, count).transpose()
    }

    /// Whether the values of a row lie side by side.
    #[inline]
    fn is_row_major(self) -> bool {
        self.strides[1] == 1
    }

    /// Where it lies.
    #[inline]
    fn region(self) -> Region {
        let stored = if self.is_row_major() { self } else { self.transpose() };
        Region::rows(stored.data, 0, stored.shape, stored.strides[0])
    }

    /// Of a row-major matrix.
    #[inline(always)]
    fn row(self, row: usize) -> &'a [f32] {
        &self.data[row * self.strides[0]..][..self.shape[1]]
    }
}

/// What a product makes of its factors' values. Sums always have `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Factors {
    Exact,
    /// They are rounded to `bf16`, which some processors multiply twice as fast.
    Bf16,
}

/// What a product is added to.
#[derive(Clone, Copy)]
pub(crate) enum Onto<'a> {
    Zeros,
    /// What its place holds already.
    Itself,
    /// The same values for each row, as those of a bias.
    Row(&'a [f32]),
}

impl Onto<'_> {
    pub(crate) fn itself_if(add: bool) -> Self {
        if add { Self::Itself } else { Self::Zeros }
    }

    /// The same for the columns after these.
    #[inline(always)]
    fn skipping(self, columns: usize) -> Self {
        if let Self::Row(row) = self { Self::Row(&row[columns..]) } else { self }
    }
}

/// The half of a matrix that matters to a product, with the diagonal. The other half may be skipped.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Triangle {
    /// What lies left of the result's diagonal is not needed, and may or may not be written.
    UpperResult,
    /// The left factor is zero left of its diagonal.
    UpperLeft,
    /// The left factor is zero right of its diagonal.
    LowerLeft,
}

/// `out = onto + left * right`
pub(crate) struct Product<'a> {
    pub(crate) out: &'a mut [f32],
    /// From one row of `out` to the next.
    pub(crate) stride: usize,
    pub(crate) left: Matrix<'a>,
    pub(crate) right: Matrix<'a>,
    pub(crate) onto: Onto<'a>,
    pub(crate) triangle: Option<Triangle>,
}

/// Writes `left * right` to `out`, whose rows start `stride` floats apart.
pub(crate) fn matmul(out: &mut [f32], stride: usize, left: Matrix, right: Matrix) {
    let onto = Onto::Zeros;
    Factors::Exact.multiply(Product { out, stride, left, right, onto, triangle: None });
}

/// Writes `matrixᵀ * matrix` to `out`. Only half of it is multiplied, and the rest is its mirror image.
pub(crate) fn gram(out: &mut [f32], matrix: Matrix) {
    let side = matrix.shape[1];
    Factors::Exact.multiply(Product {
        out,
        stride: side,
        left: matrix.transpose(),
        right: matrix,
        onto: Onto::Zeros,
        triangle: Some(Triangle::UpperResult),
    });
    let mut mirror = Floats::scratch(side * side);
    transpose(&mut mirror, side, out, side, [side, side]);
    for (row, (out, mirror)) in out.chunks_mut(side).zip(mirror.chunks(side)).enumerate() {
        out[..row].copy_from_slice(&mirror[..row]);
    }
}

impl Factors {
    /// Gives each thread a part of the result, if it is large enough.
    pub(crate) fn multiply(self, product: Product) {
        let mut whole = Share::whole(product);
        match whole.parts() {
            Some(parts) => parts.into_par_iter().for_each(|mut part| self.run(&mut part)),
            None => self.run(&mut whole),
        }
    }

    /// Itself if the processor has instructions for it, and otherwise exact factors.
    pub(crate) fn if_faster(self) -> Self {
        #[cfg(target_arch = "x86_64")]
        if avx512_bf16::Pairs::detect().is_some() {
            return self;
        }
        Self::Exact
    }

    fn run(self, share: &mut Share) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Bf16
            && let Some(pairs) = avx512_bf16::Pairs::detect()
        {
            return pairs.run(share);
        }
        match self {
            Self::Exact => instructions::best().dispatch(share),
            Self::Bf16 => instructions::best().dispatch(RoundedShare(share)),
        }
    }
}
