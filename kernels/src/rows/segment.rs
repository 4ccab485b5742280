//! Some columns of every row, in one buffer on a device.

use std::ops::Range;

use crate::launch::Buffer;
use crate::matrices::Grid;

/// Some columns of every row. The padding after them is zero, and every kernel keeps it so.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub(crate) buffer: Buffer,
    pub(crate) columns: Range<usize>,
    pub(crate) stride: usize,
}

impl Segment {
    pub(crate) fn holds(&self, columns: &Range<usize>) -> bool {
        self.columns.start <= columns.start && columns.end <= self.columns.end
    }

    /// Where `rows` have the matrices of this shape that start at `column` of the whole buffer.
    pub(crate) fn grid(&self, rows: Range<usize>, column: usize, shape: [usize; 2]) -> Grid {
        Grid {
            start: rows.start * self.stride + column - self.columns.start,
            node_stride: self.stride,
            ..Grid::dense(rows.len(), shape[0], shape[1])
        }
    }

    /// The part of `columns` that lies here, counted from this segment's start and from theirs.
    pub(crate) fn overlap(&self, columns: &Range<usize>) -> Option<(Range<usize>, Range<usize>)> {
        let start = columns.start.max(self.columns.start);
        let end = columns.end.min(self.columns.end);
        let from = |origin: usize| start - origin..end - origin;
        (start < end).then(|| (from(self.columns.start), from(columns.start)))
    }
}
