//! Attention on the CPU: a block of queries at a time, against a tile of keys at a time.
//!
//! A tile of scores has a row for each key and a column for each query. So a softmax runs down the columns,
//! a line of queries at once, and no product needs a transposed copy of the keys or the values. Scores are
//! logarithms to the base of two, whose powers are the cheapest to take.

mod backward;
mod forward;

use std::ops::Range;

use pulp::Simd;

pub(super) use self::backward::{Recorded, backward};
pub(super) use self::forward::forward;
use super::{LARGEST_SIDE, Sizes};
use crate::cpu::Floats;
use crate::cpu::copy::{copy_rows, transpose};
use crate::cpu::line::{LINE, Line, Lines, Span};
use crate::cpu::lookahead::Region;
use crate::cpu::matmul::{Matrix, Triangle};

/// The most queries in a block, and the most keys in a tile.
const SIDE: usize = LARGEST_SIDE;

/// A value for each query of a block.
type OfQueries = [f32; SIDE];

/// Some queries of one head, in buffers that hold one sequence.
struct QueryBlock<'a> {
    sizes: Sizes,
    /// Of all the sequence's queries. It is empty if they see all earlier keys.
    first_keys: &'a [f32],
    head: usize,
    queries: Range<usize>,
    /// Their number, rounded up to whole lines.
    columns: usize,
}

impl<'a> QueryBlock<'a> {
    /// Those of the heads that share this head of keys and values.
    fn all(
        sizes: Sizes,
        limits: &'a [f32],
        sequence: usize,
        kv_head: usize,
    ) -> impl Iterator<Item = Self> {
        let start = sizes.first_keys_start(sequence) - sizes.statistics_len();
        let first_keys = if sizes.is_limited { &limits[start..] } else { &[] };
        (kv_head * sizes.group()..(kv_head + 1) * sizes.group()).flat_map(move |head| {
            (0..sizes.length).step_by(SIDE).map(move |first| {
                let queries = first..sizes.length.min(first + SIDE);
                Self {
                    sizes,
                    first_keys,
                    head,
                    columns: queries.len().next_multiple_of(LINE),
                    queries,
                }
            })
        })
    }

    /// Those with a key that one of its queries sees.
    fn tiles(&self) -> impl Iterator<Item = Tile<'a>> {
        let Range { start, end } = self.queries;
        let first_keys = self.first_keys.get(start..start + SIDE).unwrap_or_default();
        let first_key = first_keys.first().map_or(0, |&key| key as usize);
        (first_key / SIDE * SIDE..end).step_by(SIDE).map(move |first| Tile {
            keys: first.max(first_key)..end.min(first + SIDE),
            queries: end - start,
            first_keys,
            is_first: first <= first_key,
            is_on_diagonal: first == start,
        })
    }

    fn queries_start(&self) -> usize {
        self.sizes.queries_start(0, self.head) + self.queries.start * self.sizes.columns()
    }

    fn output_start(&self) -> usize {
        self.sizes.output_start(0, self.head) + self.queries.start * self.sizes.width()
    }

    /// Of those at its positions.
    fn keys_and_values_starts(&self) -> [usize; 2] {
        let kv_head = self.head / self.sizes.group();
        [self.sizes.keys_start(0, kv_head), self.sizes.values_start(0, kv_head)]
            .map(|start| start + self.queries.start * self.sizes.columns())
    }

    /// Whether no earlier head shares its keys and values.
    fn leads_group(&self) -> bool {
        self.head.is_multiple_of(self.sizes.group())
    }

    fn statistics(&self) -> Range<usize> {
        let start = self.sizes.statistics_start(0, self.head) + self.queries.start;
        start..start + self.queries.len()
    }

    /// The block that is worked on after it, which may lie in the next sequence.
    fn next(&self) -> Self {
        let Sizes { length, heads, .. } = self.sizes;
        let head = self.head + usize::from(self.queries.end == length);
        let first = if head == heads { length } else { self.queries.end % length };
        Self { head: head % heads, queries: first..first + SIDE.min(length), ..*self }
    }

    /// Where its queries lie, and the keys and values at the same positions.
    fn in_qkv(&self, qkv: &[f32]) -> [Region; 3] {
        let [keys, values] = self.keys_and_values_starts();
        [self.queries_start(), keys, values]
            .map(|start| Region::rows(qkv, start, self.shape(), self.sizes.columns()))
    }

    fn in_output(&self, output: &[f32]) -> Region {
        Region::rows(output, self.output_start(), self.shape(), self.sizes.width())
    }

    fn shape(&self) -> [usize; 2] {
        [self.queries.len(), self.sizes.head_width]
    }

    /// Copies its queries, times the factor that makes their products with keys the scores.
    fn gather_queries(&self, qkv: &[f32], copy: &mut BothWays) {
        let factor = self.sizes.scale * std::f32::consts::LOG2_E;
        self.gather(&qkv[self.queries_start()..], self.sizes.columns(), factor, copy);
    }

    /// Copies its rows of `values`, which start `stride` apart, times `factor`.
    fn gather(&self, values: &[f32], stride: usize, factor: f32, copy: &mut BothWays) {
        let width = self.sizes.head_width;
        let rows = &mut copy.rows[..self.columns * width];
        let (used, padding) = rows.split_at_mut(self.queries.len() * width);
        copy_rows(used, width, values, stride, self.shape(), |_| factor);
        padding.fill(0.0);
        transpose(&mut copy.columns, SIDE, rows, width, [self.columns, width]);
    }

    /// `[queries, head_width]`
    fn rows_of<'b>(&self, copy: &'b BothWays) -> Matrix<'b> {
        Matrix::new(&copy.rows, self.queries.len(), self.sizes.head_width)
    }

    /// `[head_width, columns]`
    fn columns_of<'b>(&self, copy: &'b BothWays) -> Matrix<'b> {
        Matrix::strided(&copy.columns, self.sizes.head_width, self.columns, SIDE)
    }
}

/// Some keys and the queries of a block. The rows of its scores start [`SIDE`] apart.
struct Tile<'a> {
    keys: Range<usize>,
    queries: usize,
    /// Of those queries, unless they see all earlier keys.
    first_keys: &'a [f32],
    /// Whether the block meets no tile before it.
    is_first: bool,
    /// Whether its keys are at the positions of the queries, so that half of its scores are masked.
    is_on_diagonal: bool,
}

impl Tile<'_> {
    /// `[keys, queries]`
    fn matrix<'a>(&self, scores: &'a [f32]) -> Matrix<'a> {
        Matrix::strided(scores, self.keys.len(), self.queries, SIDE)
    }

    /// Its rows of `[length, head_width]`.
    fn rows_of<'a>(&self, head: &'a [f32], head_width: usize) -> Matrix<'a> {
        Matrix::new(&head[self.keys.start * head_width..], self.keys.len(), head_width)
    }

    /// The lines of a row of scores.
    #[inline(always)]
    fn lines(&self) -> impl Iterator<Item = Span> {
        (0..self.queries.min(SIDE).div_ceil(LINE)).map(Span::whole)
    }

    fn if_masked(&self, triangle: Triangle) -> Option<Triangle> {
        self.is_on_diagonal.then_some(triangle)
    }

    /// The rows of `scores`, split after the last key that this line of queries sees.
    #[inline(always)]
    fn split_seen<'a>(
        &self,
        scores: &'a mut [f32],
        at: Span,
    ) -> (&'a mut [OfQueries], &'a mut [OfQueries]) {
        let keys = self.keys.len();
        let seen = if self.is_on_diagonal { keys.min(at.start + LINE) } else { keys };
        scores.as_chunks_mut().0[..keys].split_at_mut(seen)
    }

    /// Gives `masked` to each query of that line, in the rows of the keys that it does not see.
    #[inline(always)]
    fn mask<S: Simd>(&self, lines: Lines<S>, seen: &mut [OfQueries], at: Span, masked: Line<S>) {
        if self.is_on_diagonal {
            for (ahead, row) in seen[at.start..].iter_mut().enumerate() {
                let line = &mut row[at];
                masked.first(ahead, lines.read(line)).write(line);
            }
        }
        if !self.first_keys.is_empty() {
            let first_keys = &self.first_keys[at];
            for (key, row) in (self.keys.start..first_keys[LINE - 1] as usize).zip(seen) {
                let line = &mut row[at];
                let key = lines.splat(key as f32);
                key.if_below(lines.read(first_keys), masked, lines.read(line)).write(line);
            }
        }
    }
}

/// A block's values as rows and as columns.
struct BothWays {
    rows: Floats,
    columns: Floats,
}

impl BothWays {
    fn scratch(sizes: Sizes) -> Self {
        Self { rows: block_scratch(sizes), columns: block_scratch(sizes) }
    }
}

fn block_scratch(sizes: Sizes) -> Floats {
    Floats::scratch(SIDE * sizes.head_width)
}

/// One head of keys and of values, or their gradients, each as `[length, head_width]`. Where they lie
/// among the other heads, their rows would compete for a few sets of the cache.
struct KeysAndValues {
    keys: Floats,
    values: Floats,
}

impl KeysAndValues {
    fn scratch(sizes: Sizes) -> Self {
        let len = sizes.length * sizes.head_width;
        Self { keys: Floats::scratch(len), values: Floats::scratch(len) }
    }

    /// Copies those at the positions of a block.
    fn gather(&mut self, block: &QueryBlock, qkv: &[f32]) {
        let width = block.sizes.head_width;
        let copies = [&mut self.keys, &mut self.values];
        for (copy, start) in copies.into_iter().zip(block.keys_and_values_starts()) {
            let out = &mut copy[block.queries.start * width..];
            copy_rows(out, width, &qkv[start..], block.sizes.columns(), block.shape(), |_| 1.0);
        }
    }
}
