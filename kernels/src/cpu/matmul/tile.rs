//! The parts of a product that are summed in registers.
//!
//! A tile of a small product is done in a hundred cycles. So all bounds are checked once for many
//! tiles, which then work on pointers.

use std::cell::Cell;

use pulp::Simd;

use super::arithmetic::{Arithmetic, Vector};
use super::{Matrix, Onto, Triangle};
use crate::cpu::line::{load_part, store_part};
use crate::cpu::{lookahead, prefetch_at, prefetch_run};

/// The most rows of a tile.
pub(super) const ROWS: usize = 6;

/// The memory delivers a line in the time that a tile takes for this many inner indices.
const DEPTH_PER_LINE: usize = 2;
/// A core can wait for about this many lines at once.
const MOST_LINES: usize = 20;

/// The most columns of a tile.
pub(super) const fn columns<A: Arithmetic>() -> usize {
    A::Simd::F32_LANES * if A::IS_WIDE { 4 } else { 2 }
}

/// The rows of the next tile, if `rest` rows are left. The sums of fewer than four would wait for each other.
#[inline(always)]
fn height(rest: usize) -> usize {
    if matches!(rest, 7 | 8) { 4 } else { rest.min(ROWS) }
}

/// A block of the right factor, in panels as wide as a tile. A row of a panel has room for at least one vector.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    pub(super) words: &'a [f32],
    pub(super) columns: usize,
    /// From one row to the next.
    pub(super) stride: usize,
    /// From one panel to the next.
    pub(super) panel_stride: usize,
}

/// The product of some rows and some panels.
pub(super) struct Tiles<'a> {
    pub(super) out: &'a [Cell<f32>],
    pub(super) stride: usize,
    pub(super) left: Matrix<'a>,
    /// Room for a tile's rows of a transposed `left`, each inner index of which lies in another cache line. It is
    /// empty if they serve as they lie.
    pub(super) packed_left: &'a mut [f32],
    pub(super) right: Panels<'a>,
    pub(super) onto: Onto<'a>,
    pub(super) triangle: Option<Triangle>,
    pub(super) origin: Origin,
}

/// Where some tiles start in the whole product.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub(super) row: usize,
    pub(super) inner: usize,
    pub(super) column: usize,
}

impl Tiles<'_> {
    #[inline(always)]
    pub(super) fn multiply<A: Arithmetic>(self, arithmetic: A) {
        let Self { out, stride, left, packed_left, right, onto, triangle, origin } = self;
        let [all_rows, depth] = left.shape;
        let lanes = A::Simd::F32_LANES;
        let width = columns::<A>();
        let last_panel = (right.columns - 1) / width;
        let last_row = last_panel * right.panel_stride + (depth - 1) * right.stride;
        assert!(last_row + (right.columns - last_panel * width).max(lanes) <= right.words.len());
        assert!(last_panel == 0 || right.panel_stride >= width);
        assert!((all_rows - 1) * stride + right.columns <= out.len());
        let out = out.as_ptr().cast::<f32>().cast_mut();
        let (initial, initial_stride) = match onto {
            Onto::Zeros => (None, 0),
            Onto::Itself => (Some(out.cast_const()), stride),
            Onto::Row(row) => (Some(row[..right.columns].as_ptr()), 0),
        };
        let can_pack = left.strides[0] == 1 && packed_left.len() >= ROWS * depth;
        let mut row = 0;
        while row < all_rows {
            let rows = height(all_rows - row);
            let top = origin.row + row;
            let inner_at = |index: usize| index.saturating_sub(origin.inner);
            let mut inner = 0..depth;
            let mut skipped = 0;
            match triangle {
                None => {}
                Some(Triangle::UpperResult) => skipped = top.saturating_sub(origin.column),
                Some(Triangle::UpperLeft) => inner.start = inner.end.min(inner_at(top) / A::VALUES),
                Some(Triangle::LowerLeft) => {
                    inner.end = inner.end.min(inner_at(top + rows).div_ceil(A::VALUES));
                }
            }
            let mut band = Band {
                out: out.wrapping_add(row * stride),
                stride,
                initial: initial.map(|it| it.wrapping_add(row * initial_stride)),
                initial_stride,
                left: left
                    .data
                    .as_ptr()
                    .wrapping_add(row * left.strides[0] + inner.start * left.strides[1]),
                left_strides: left.strides,
                packed: (can_pack && rows == ROWS).then_some(packed_left.as_mut_ptr()),
                rows,
                depth: inner.len(),
                right: right.words.as_ptr().wrapping_add(inner.start * right.stride),
                right_stride: right.stride,
                panel_stride: right.panel_stride,
                columns: right.columns,
            };
            // A narrow tile reads a whole vector, which only a padded panel has room for.
            let first_column = skipped.min(right.columns.saturating_sub(lanes)) / lanes * lanes;
            // SAFETY: a `Matrix` has checked its shape against its data, and the rest was checked above.
            unsafe {
                match rows {
                    1 | 2 => band.multiply::<A, 2>(arithmetic, first_column),
                    3 | 4 => band.multiply::<A, 4>(arithmetic, first_column),
                    _ => band.multiply::<A, ROWS>(arithmetic, first_column),
                }
            }
            row += rows;
        }
    }
}

/// Tiles that lie side by side. Its methods are unsafe because they trust that its matrices lie in memory.
struct Band {
    out: *mut f32,
    stride: usize,
    /// What the sums start from, unless that is zero.
    initial: Option<*const f32>,
    initial_stride: usize,
    left: *const f32,
    left_strides: [usize; 2],
    /// Where the first whole tile copies the words of the left factor for the others.
    packed: Option<*mut f32>,
    rows: usize,
    depth: usize,
    right: *const f32,
    right_stride: usize,
    panel_stride: usize,
    columns: usize,
}

impl Band {
    /// From `column` on, which is where a vector starts.
    #[inline(always)]
    unsafe fn multiply<A: Arithmetic, const HEIGHT: usize>(
        &mut self,
        arithmetic: A,
        mut column: usize,
    ) {
        let width = columns::<A>();
        let end = self.columns;
        // SAFETY: each tile ends within its panel and within the columns.
        unsafe {
            while column < end {
                while column.is_multiple_of(width) && column + width <= end {
                    if HEIGHT == ROWS
                        && let Some(packed) = self.packed.take()
                    {
                        self.whole_tile::<A, HEIGHT>(arithmetic, column, Some(packed));
                        self.left = packed;
                        self.left_strides = [1, ROWS];
                    } else {
                        self.whole_tile::<A, HEIGHT>(arithmetic, column, None);
                    }
                    column += width;
                }
                let len = (width - column % width).min(end - column);
                match len.div_ceil(A::Simd::F32_LANES) {
                    0 => {}
                    1 => self.tile::<A, HEIGHT, 1>(arithmetic, column, len, None),
                    3 if A::IS_WIDE => self.tile::<A, HEIGHT, 3>(arithmetic, column, len, None),
                    4 if A::IS_WIDE => self.tile::<A, HEIGHT, 4>(arithmetic, column, len, None),
                    _ => self.tile::<A, HEIGHT, 2>(arithmetic, column, len, None),
                }
                column += len;
            }
        }
    }

    #[inline(always)]
    unsafe fn whole_tile<A: Arithmetic, const HEIGHT: usize>(
        &self,
        arithmetic: A,
        column: usize,
        packed: Option<*mut f32>,
    ) {
        let width = columns::<A>();
        // SAFETY: passed on from the caller.
        unsafe {
            if A::IS_WIDE {
                self.tile::<A, HEIGHT, 4>(arithmetic, column, width, packed);
            } else {
                self.tile::<A, HEIGHT, 2>(arithmetic, column, width, packed);
            }
        }
    }

    /// Takes `len` columns, which must end in the last of its vectors.
    ///
    /// A tile that would hang over an edge repeats the last row, and moves its last vector back. Some of its
    /// values then get the same result twice.
    #[inline(always)]
    unsafe fn tile<A: Arithmetic, const HEIGHT: usize, const VECTORS: usize>(
        &self,
        arithmetic: A,
        column: usize,
        len: usize,
        packed: Option<*mut f32>,
    ) {
        let simd = arithmetic.simd();
        let lanes = A::Simd::F32_LANES;
        let width = columns::<A>();
        let is_narrow = VECTORS == 1 && len < lanes;
        let row_at = |at: usize| if at + 1 < HEIGHT { at } else { self.rows - 1 };
        let place =
            |vector| if vector + 1 < VECTORS { vector * lanes } else { len.saturating_sub(lanes) };
        lookahead::fetch((self.depth / DEPTH_PER_LINE).min(MOST_LINES));
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; HEIGHT];
        // SAFETY: rows and places lie within the tile, and any bits are a vector. A narrow tile starts its
        // panel, whose last row was checked to have room for a whole vector.
        unsafe {
            if let Some(initial) = self.initial {
                for (at, sums) in sums.iter_mut().enumerate() {
                    let initial = initial.add(row_at(at) * self.initial_stride + column);
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        *sum = if is_narrow {
                            load_part(simd, std::slice::from_raw_parts(initial, len))
                        } else {
                            initial.add(place(vector)).cast::<Vector<A>>().read_unaligned()
                        };
                    }
                }
            }
            for at in 0..HEIGHT {
                // The next tile is the one to the right.
                let next = self.out.wrapping_add(row_at(at) * self.stride + column + width);
                prefetch_run(next, VECTORS * lanes);
            }
            let panel = column / width * self.panel_stride + column % width;
            let mut right = self.right.wrapping_add(panel);
            let mut left = self.left;
            for index in 0..self.depth {
                if let Some(packed) = packed {
                    packed.add(index * HEIGHT).copy_from_nonoverlapping(left, HEIGHT);
                    // For the tiles below.
                    prefetch_at(left.wrapping_add(3 * HEIGHT));
                }
                let mut vectors = [simd.splat_f32s(0.0); VECTORS];
                for (vector, words) in vectors.iter_mut().enumerate() {
                    *words = right.add(place(vector)).cast::<Vector<A>>().read_unaligned();
                }
                for (at, sums) in sums.iter_mut().enumerate() {
                    let word = simd.splat_f32s(*left.add(row_at(at) * self.left_strides[0]));
                    for (sum, &words) in sums.iter_mut().zip(&vectors) {
                        *sum = arithmetic.multiply_add(word, words, *sum);
                    }
                }
                right = right.wrapping_add(self.right_stride);
                left = left.wrapping_add(self.left_strides[1]);
            }
            for (at, sums) in sums.iter().enumerate() {
                let out = self.out.add(row_at(at) * self.stride + column);
                for (vector, &sum) in sums.iter().enumerate() {
                    if is_narrow {
                        store_part(simd, std::slice::from_raw_parts_mut(out, len), sum);
                    } else {
                        out.add(place(vector)).cast::<Vector<A>>().write_unaligned(sum);
                    }
                }
            }
        }
    }
}
