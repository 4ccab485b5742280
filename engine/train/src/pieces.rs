//! Working on part of a buffer: some of its columns, or a few of its rows at a time.

use std::ops::Range;

use manynode_base::Result;
use manynode_kernels::{Rows, cut, piece_len_of};

use crate::Span;

/// Cuts the rows of `buffer` into blocks, so that tensors of `len` values for each row of a block stay
/// small whatever the number of nodes.
pub fn row_blocks(buffer: &Rows, len: usize) -> Vec<Range<usize>> {
    cut(0..buffer.rows(), piece_len_of(buffer) / len.max(1)).collect()
}

/// Some columns of a row, as runs in rising order.
#[derive(Clone, Debug, Default)]
pub struct Columns(Vec<Range<usize>>);

impl From<Range<usize>> for Columns {
    fn from(run: Range<usize>) -> Self {
        Self(vec![run])
    }
}

impl Columns {
    /// Those of some tensors, which come in the order of their layout.
    pub fn of<'a>(spans: impl IntoIterator<Item = &'a Span>) -> Self {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for span in spans {
            match runs.last_mut() {
                Some(run) if run.end == span.columns.start => run.end = span.columns.end,
                _ => runs.push(span.columns.clone()),
            }
        }
        Self(runs)
    }

    /// How many they are.
    pub fn width(&self) -> usize {
        self.count_below(usize::MAX)
    }

    /// How many of them lie before `column`.
    pub fn count_below(&self, column: usize) -> usize {
        self.0.iter().map(|run| run.end.min(column).saturating_sub(run.start)).sum()
    }

    /// A copy of these columns of every row, end to end.
    pub fn gather(&self, whole: &Rows) -> Result<Rows> {
        let mut part = whole.zeros_shaped(whole.rows(), self.width())?;
        let mut start = 0;
        for piece in self.pieces(whole) {
            part.assign(0, start, whole.view(0..whole.rows(), piece.clone())?)?;
            start += piece.len();
        }
        Ok(part)
    }

    /// Writes back what [`gather`](Self::gather) gave.
    pub fn scatter(&self, part: &Rows, whole: &mut Rows) -> Result<()> {
        let mut start = 0;
        for piece in self.pieces(whole) {
            whole.assign(0, piece.start, part.view(0..part.rows(), start..start + piece.len())?)?;
            start += piece.len();
        }
        Ok(())
    }

    fn pieces(&self, whole: &Rows) -> Vec<Range<usize>> {
        if !whole.has_values() {
            return Vec::new();
        }
        let longest = piece_len_of(whole) / whole.rows();
        self.0.iter().flat_map(|run| cut(run.clone(), longest)).collect()
    }
}
