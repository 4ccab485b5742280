//! The part of a product that one thread works out.

use std::cell::Cell;

use pulp::{Simd, WithSimd};

use super::arithmetic::{Exact, Rounded};
use super::{Matrix, Onto, Product, Triangle, tile};

/// Multiplications below which a product is not worth sharing between threads.
const TASK: usize = 1 << 22;
/// Parts that lie above each other all pack the right factor, which takes about as long as this many rows do.
const LEAST_ROWS: usize = 192;
/// Parts that lie side by side all read the left factor. With this many columns, one thread would do so as often.
const USUAL_COLUMNS: usize = 256;
/// Those of the widest tile.
const LEAST_COLUMNS: usize = 64;

/// As a [`Product`], which starts at this row and column of a whole one.
pub(super) struct Share<'a> {
    /// Between its rows lie those of the parts beside it, which it never touches.
    pub(super) out: &'a [Cell<f32>],
    pub(super) stride: usize,
    pub(super) left: Matrix<'a>,
    pub(super) right: Matrix<'a>,
    pub(super) onto: Onto<'a>,
    pub(super) triangle: Option<Triangle>,
    pub(super) first_row: usize,
    pub(super) first_column: usize,
}

// SAFETY: a whole has its result to itself, and lends each value of it to one part.
unsafe impl Send for Share<'_> {}

impl<'a> Share<'a> {
    #[inline]
    pub(super) fn whole(product: Product<'a>) -> Self {
        let Product { out, stride, left, right, onto, triangle } = product;
        assert!(
            left.shape[1] == right.shape[0] && (left.shape[0] == 1 || right.shape[1] <= stride)
        );
        let out = Cell::from_mut(out).as_slice_of_cells();
        Self { out, stride, left, right, onto, triangle, first_row: 0, first_column: 0 }
    }

    /// About one for each thread, unless it is too small to be cut.
    #[inline]
    pub(super) fn parts(&mut self) -> Option<Vec<Share<'_>>> {
        let [rows, inner] = self.left.shape;
        let columns = self.right.shape[1];
        let worthwhile = rows * inner * columns / TASK;
        if worthwhile < 2 {
            return None;
        }
        let tasks = worthwhile.min(rayon::current_num_threads());
        let down =
            (tasks / (columns / USUAL_COLUMNS).clamp(1, tasks)).min(rows / LEAST_ROWS).max(1);
        let across = (tasks / down).min(columns / LEAST_COLUMNS).max(1);
        (down * across > 1).then(|| self.cut(down, across))
    }

    pub(super) fn cut(&mut self, down: usize, across: usize) -> Vec<Share<'_>> {
        let (rows, columns) = (self.left.shape[0], self.right.shape[1]);
        let height = rows.div_ceil(down).next_multiple_of(tile::ROWS);
        let width = columns.div_ceil(across).next_multiple_of(LEAST_COLUMNS);
        let part = |row: usize, column: usize| Share {
            out: &self.out[row * self.stride + column..],
            left: self.left.rows(row, height),
            right: self.right.columns(column, width),
            onto: self.onto.skipping(column),
            first_row: self.first_row + row,
            first_column: self.first_column + column,
            ..*self
        };
        let band = |row| (0..columns).step_by(width).map(move |column| part(row, column));
        (0..rows).step_by(height).flat_map(band).collect()
    }
}

impl WithSimd for &mut Share<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        self.in_blocks(Exact(simd));
    }
}

pub(super) struct RoundedShare<'a, 'b>(pub(super) &'a mut Share<'b>);

impl WithSimd for RoundedShare<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        self.0.in_blocks(Rounded(simd));
    }
}
