//! Cuts a product into blocks that suit the caches.
//!
//! A block of the right factor stays in the second cache, in panels as wide as a tile. A tile's rows of
//! the left factor stay in the first, while they meet each panel in turn. The result is thus written
//! along its rows.

use pulp::Simd;

use super::arithmetic::Arithmetic;
use super::tile::{self, Origin, Panels, Tiles};
use super::{Matrix, Onto, Share};
use crate::cpu::copy::transpose;
use crate::cpu::line::{LINE, Lines, for_lines};
use crate::cpu::{Floats, lookahead, prefetch_run};

/// The words in a block of the right factor: 256 KiB.
const BLOCK: usize = 1 << 16;
/// The words of the inner index in a block.
const USUAL_DEPTH: usize = 256;
/// The same for a block with few columns.
const MOST_DEPTH: usize = 512;
/// The rows of the left factor that are rounded at once: three cache lines of a transposed one.
const STRIP: usize = 8 * tile::ROWS;
/// The rows of the right factor that are packed at once, so that both sides of the copy are runs of cache lines.
const PACKED_AT_ONCE: usize = 8;
/// A factor with rows no further apart than this is as good as packed.
const DENSE_STRIDE: usize = 64;
/// So is one that spans no more words than half of the first cache has.
const SMALL_SPAN: usize = 1 << 12;
/// Packing the right factor does not pay for this few rows.
const FEW_ROWS: usize = 3 * tile::ROWS;

/// Memory that is fetched only if it is needed.
#[derive(Default)]
struct Space(Option<Floats>);

impl Space {
    #[inline(always)]
    fn of(&mut self, len: usize) -> &mut [f32] {
        if len == 0 { &mut [] } else { self.0.get_or_insert_with(|| Floats::scratch(len)) }
    }
}

impl Share<'_> {
    #[inline(always)]
    pub(super) fn in_blocks<A: Arithmetic>(&mut self, arithmetic: A) {
        let Self { out, stride, left, right, onto, triangle, first_row, first_column } = *self;
        let [rows, inner] = left.shape;
        let columns = right.shape[1];
        let [depth, block_columns] = block_shape::<A>(inner.div_ceil(A::VALUES), columns);
        let strip_rows = if A::IS_EXACT { rows } else { STRIP };

        let mut right_words = Space::default();
        let mut packed_right = Space::default();
        let mut left_words = Space::default();
        let mut packed_left = Space::default();
        let converted = |len| if A::IS_EXACT { 0 } else { len };
        for first in starts(inner, depth * A::VALUES) {
            let left = left.columns(first, depth * A::VALUES);
            let right = right.rows(first, depth * A::VALUES);
            for column in starts(columns, block_columns) {
                let onto = if first > 0 { Onto::Itself } else { onto.skipping(column) };
                let block = right.columns(column, block_columns);
                let space = right_words.of(converted(BLOCK));
                let right = panels(arithmetic, block, rows, space, &mut packed_right);
                for top in starts(rows, strip_rows) {
                    let space = left_words.of(converted(STRIP * MOST_DEPTH));
                    let words = arithmetic.words(left.rows(top, strip_rows), space);
                    if top + strip_rows < rows {
                        lookahead::expect_if_idle(left.rows(top + strip_rows, strip_rows).region());
                    }
                    let is_scattered = words.strides[1] > DENSE_STRIDE;
                    let packed_len = if is_scattered { MOST_DEPTH * tile::ROWS } else { 0 };
                    let tiles = Tiles {
                        out: &out[top * stride + column..],
                        stride,
                        left: words,
                        packed_left: packed_left.of(packed_len),
                        right,
                        onto,
                        triangle,
                        origin: Origin {
                            row: first_row + top,
                            inner: first,
                            column: first_column + column,
                        },
                    };
                    tiles.multiply(arithmetic);
                }
            }
        }
    }
}

/// As `(0..len).step_by(step)`, whose division a small product would notice.
#[inline(always)]
fn starts(len: usize, step: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(0), move |start| Some(start + step).filter(|&next| next < len))
}

/// The rows and columns of the blocks into which a right factor of this shape is cut.
#[inline(always)]
fn block_shape<A: Arithmetic>(depth: usize, columns: usize) -> [usize; 2] {
    let width = tile::columns::<A>();
    let padded = columns.next_multiple_of(width);
    if depth <= MOST_DEPTH && depth * padded <= BLOCK {
        return [depth, padded];
    }
    let depth = even_share(depth, (BLOCK / padded).clamp(USUAL_DEPTH, MOST_DEPTH), 1);
    [depth, even_share(columns, BLOCK / depth / width * width, width)]
}

/// The length of the fewest equal parts of at most `most`, rounded up to a `multiple`.
#[inline(always)]
fn even_share(len: usize, most: usize, multiple: usize) -> usize {
    len.div_ceil(len.div_ceil(most)).next_multiple_of(multiple)
}

/// The words of a part of the right factor.
#[inline(always)]
fn words_of_right<'a, A: Arithmetic>(
    arithmetic: A,
    part: Matrix<'a>,
    space: &'a mut [f32],
) -> Matrix<'a> {
    arithmetic.words(part.transpose(), space).transpose()
}

/// Packs a block of the right factor, unless it serves as it lies for this many rows of the left. Values that
/// are not their own words pass through `words`, few enough at a time to stay in the first cache.
#[inline(always)]
fn panels<'a, A: Arithmetic>(
    arithmetic: A,
    block: Matrix<'a>,
    left_rows: usize,
    words: &'a mut [f32],
    space: &'a mut Space,
) -> Panels<'a> {
    let [inner, columns] = block.shape;
    let depth = inner.div_ceil(A::VALUES);
    let lanes = A::Simd::F32_LANES;
    let width = tile::columns::<A>();
    let ends_narrow = (1..lanes).contains(&(columns % width));
    let row_stride = if A::IS_EXACT { block.strides[0] } else { columns };
    let is_near =
        left_rows <= FEW_ROWS || row_stride <= DENSE_STRIDE || depth * row_stride <= SMALL_SPAN;
    if block.is_row_major() && is_near && !ends_narrow {
        let Matrix { data, strides: [stride, _], .. } = words_of_right(arithmetic, block, words);
        return Panels { words: data, columns, stride, panel_stride: width };
    }
    let stride = width.min(columns.next_multiple_of(lanes));
    // Without a line between them, panels would compete for one set of the cache.
    let panel_stride = depth * stride + LINE;
    let space = space.of(BLOCK + BLOCK / width * LINE);
    let packed = &mut space[..columns.div_ceil(width) * panel_stride];
    if block.is_row_major() {
        for top in starts(depth, PACKED_AT_ONCE) {
            let values = block.rows(top * A::VALUES, PACKED_AT_ONCE * A::VALUES);
            let rows = words_of_right(arithmetic, values, words);
            for column in starts(columns, width) {
                let panel = &mut packed[column / width * panel_stride + top * stride..];
                pack_rows(arithmetic, panel, stride, rows.columns(column, width));
            }
        }
    } else {
        // What lies past the last column is multiplied and thrown away, and must only not be slow.
        if ends_narrow {
            packed[columns / width * panel_stride..].fill(0.0);
        }
        for column in starts(columns, width) {
            let stored =
                words_of_right(arithmetic, block.columns(column, width), words).transpose();
            let panel = &mut packed[column / width * panel_stride..];
            transpose(panel, stride, stored.data, stored.strides[0], stored.shape);
        }
    }
    Panels { words: packed, columns, stride, panel_stride }
}

/// Copies some rows of a panel, and asks for those that come next.
#[inline(always)]
fn pack_rows<A: Arithmetic>(arithmetic: A, panel: &mut [f32], stride: usize, rows: Matrix) {
    let width = tile::columns::<A>();
    for row in 0..rows.shape[0] {
        let words = rows.row(row);
        let out = &mut panel[row * stride..][..stride];
        prefetch_run(words.as_ptr().wrapping_add(PACKED_AT_ONCE * rows.strides[0]), width);
        for_lines!(at in words.len().min(width) => {
            let line = Lines(arithmetic.simd()).read(&words[at]);
            line.write(&mut out[at.start..stride.min(at.start + LINE)]);
        });
    }
}
