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
use crate::cpu::line::{LINE, Line, Lines, Span, for_lines, with_lines};
use crate::cpu::lookahead::Region;
use crate::cpu::matmul::{Matrix, Triangle};
use crate::cpu::transpose::transpose;

/// The most queries in a block, and the most keys in a tile.
const SIDE: usize = LARGEST_SIDE;

/// A value for each query of a block.
type OfQueries = [f32; SIDE];

/// Some queries of one head, in buffers that hold one sequence.
struct QueryBlock {
    sizes: Sizes,
    head: usize,
    queries: Range<usize>,
    /// Their number, rounded up to whole lines.
    columns: usize,
}

impl QueryBlock {
    /// Those of the heads that share this head of keys and values.
    fn all(sizes: Sizes, kv_head: usize) -> impl Iterator<Item = Self> {
        (kv_head * sizes.group()..(kv_head + 1) * sizes.group()).flat_map(move |head| {
            (0..sizes.length).step_by(SIDE).map(move |first| {
                let queries = first..sizes.length.min(first + SIDE);
                Self { sizes, head, columns: queries.len().next_multiple_of(LINE), queries }
            })
        })
    }

    fn tiles(&self) -> impl Iterator<Item = Tile> {
        let Range { start, end } = self.queries;
        (0..end).step_by(SIDE).map(move |first| Tile {
            keys: first..end.min(first + SIDE),
            queries: end - start,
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

    /// Its positions in `[length, head_width]`.
    fn in_head(&self) -> Range<usize> {
        self.queries.start * self.sizes.head_width..self.queries.end * self.sizes.head_width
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
    fn next(&self) -> NextBlock {
        let Sizes { length, heads, .. } = self.sizes;
        let is_last = self.queries.end == length;
        let head = self.head + usize::from(is_last);
        let first = if head == heads { length } else { self.queries.end % length };
        NextBlock { sizes: self.sizes, head: head % heads, first }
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
        gather_rows(used, values, Spaced { width, stride }, factor);
        padding.fill(0.0);
        transpose(&mut copy.columns, SIDE, rows, width, [self.columns, width]);
    }

    /// `[queries, head_width]`
    fn rows_of<'a>(&self, copy: &'a BothWays) -> Matrix<'a> {
        Matrix::new(&copy.rows, self.queries.len(), self.sizes.head_width)
    }

    /// `[head_width, columns]`
    fn columns_of<'a>(&self, copy: &'a BothWays) -> Matrix<'a> {
        Matrix::strided(&copy.columns, self.sizes.head_width, self.columns, SIDE)
    }
}

/// Says which memory a block needs.
struct NextBlock {
    sizes: Sizes,
    head: usize,
    /// Its first position.
    first: usize,
}

impl NextBlock {
    fn region(&self, values: &[f32], head_start: usize, stride: usize) -> Region {
        let shape = [SIDE.min(self.sizes.length), self.sizes.head_width];
        Region::rows(values, head_start + self.first * stride, shape, stride)
    }

    /// Its queries, and the keys and values at the same positions.
    fn in_qkv(&self, qkv: &[f32]) -> [Region; 3] {
        let Self { sizes, head, .. } = *self;
        let kv_head = head / sizes.group();
        [sizes.queries_start(0, head), sizes.keys_start(0, kv_head), sizes.values_start(0, kv_head)]
            .map(|start| self.region(qkv, start, sizes.columns()))
    }

    fn in_output(&self, output: &[f32]) -> Region {
        self.region(output, self.sizes.output_start(0, self.head), self.sizes.width())
    }
}

/// Some keys and the queries of a block. The rows of its scores start [`SIDE`] apart.
struct Tile {
    keys: Range<usize>,
    queries: usize,
    /// Whether its keys are at the positions of the queries, so that half of its scores are masked.
    is_on_diagonal: bool,
}

impl Tile {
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

    /// Gives `masked` to each query of that line, in the rows of the keys that lie ahead of it.
    #[inline(always)]
    fn mask<S: Simd>(&self, lines: Lines<S>, seen: &mut [OfQueries], at: Span, masked: Line<S>) {
        if self.is_on_diagonal {
            for (ahead, row) in seen[at.start..].iter_mut().enumerate() {
                let line = &mut row[at];
                masked.first(ahead, lines.read(line)).write(line);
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
        let [keys, values] = block.keys_and_values_starts();
        let spaced = Spaced::in_qkv(block.sizes);
        gather_rows(&mut self.keys[block.in_head()], &qkv[keys..], spaced, 1.0);
        gather_rows(&mut self.values[block.in_head()], &qkv[values..], spaced, 1.0);
    }
}

/// How the rows of one head lie among those of the others.
#[derive(Clone, Copy)]
struct Spaced {
    width: usize,
    stride: usize,
}

impl Spaced {
    fn in_qkv(sizes: Sizes) -> Self {
        Self { width: sizes.head_width, stride: sizes.columns() }
    }
}

/// Fills `dense` with rows of `values`, times `factor`.
fn gather_rows(dense: &mut [f32], values: &[f32], spaced: Spaced, factor: f32) {
    with_lines!(|lines| {
        for (row, out) in dense.chunks_exact_mut(spaced.width).enumerate() {
            let values = &values[row * spaced.stride..];
            scale_row(lines, out, values, factor);
        }
    });
}

/// Writes all rows of `dense` to `out`, each times its factor.
fn scatter_rows(out: &mut [f32], dense: &[f32], spaced: Spaced, factor: impl Fn(usize) -> f32) {
    with_lines!(|lines| {
        for (row, values) in dense.chunks_exact(spaced.width).enumerate() {
            let out = &mut out[row * spaced.stride..][..spaced.width];
            scale_row(lines, out, values, factor(row));
        }
    });
}

#[inline(always)]
fn scale_row<S: Simd>(lines: Lines<S>, out: &mut [f32], values: &[f32], factor: f32) {
    let values = &values[..out.len()];
    for_lines!(at in out.len() => {
        (lines.read(&values[at]) * lines.splat(factor)).write(&mut out[at]);
    });
}
