//! One matrix for each node, wherever in a buffer they lie.

mod transfer;

use std::ops::Range;

use burn::tensor::{DType, Device};
use cubecl::prelude::*;

use crate::launch::Buffer;

/// The shape and place of each node's row-major matrix. All distances count values.
#[derive(Clone, Copy, Debug, CubeLaunch, CubeType)]
pub(crate) struct Grid {
    pub(crate) nodes: usize,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) start: usize,
    /// Zero if all nodes share one matrix.
    pub(crate) node_stride: usize,
    /// Zero if one row stands for all.
    pub(crate) row_stride: usize,
}

#[cube]
impl Grid {
    /// Where a row starts.
    pub(crate) fn row_start(&self, node: usize, row: usize) -> usize {
        self.start + node * self.node_stride + row * self.row_stride
    }
}

impl Grid {
    /// Matrices that fill their buffer.
    pub(crate) fn dense(nodes: usize, rows: usize, columns: usize) -> Self {
        Self { nodes, rows, columns, start: 0, node_stride: rows * columns, row_stride: columns }
    }

    /// The number of values in all matrices.
    pub(crate) fn len(self) -> usize {
        self.nodes * self.rows * self.columns
    }

    /// The places of a row's values.
    pub(crate) fn row(self, node: usize, row: usize) -> Range<usize> {
        let start = self.row_start(node, row);
        start..start + self.columns
    }

    /// Some rows of each matrix.
    pub(crate) fn narrow(self, rows: Range<usize>) -> Self {
        Self { start: self.row_start(0, rows.start), rows: rows.len(), ..self }
    }

    /// Some columns of each matrix.
    pub(crate) fn columns(self, columns: Range<usize>) -> Self {
        Self { start: self.start + columns.start, columns: columns.len(), ..self }
    }

    /// The matrices that the buffer holds: one, if all nodes share it.
    pub(crate) fn stored(self) -> Self {
        if self.node_stride > 0 {
            return self;
        }
        Self { nodes: 1, node_stride: self.rows * self.row_stride, ..self }
    }

    /// The sizes that decide whether its rows can be read as vectors.
    pub(crate) fn sizes(self) -> [usize; 4] {
        [self.start, self.node_stride, self.row_stride, self.columns]
    }

    pub(crate) fn arg(self) -> GridLaunch {
        let Self { nodes, rows, columns, start, node_stride, row_stride } = self;
        GridLaunch::new(nodes, rows, columns, start, node_stride, row_stride)
    }
}

/// Matrices to read.
#[derive(Clone, Debug)]
pub(crate) struct Matrices {
    pub(crate) buffer: Buffer,
    pub(crate) grid: Grid,
}

impl Matrices {
    pub(crate) fn new(buffer: Buffer, grid: Grid) -> Self {
        Self { buffer, grid }
    }

    /// Dense matrices with arbitrary values.
    pub(crate) fn scratch(grid: Grid, dtype: DType, device: &Device) -> Self {
        let dense = Grid::dense(grid.nodes, grid.rows, grid.columns);
        Self::new(Buffer::scratch_of(dense.len(), dtype, device), dense)
    }

    /// Some rows of each.
    pub(crate) fn narrow(&self, rows: Range<usize>) -> Self {
        Self::new(self.buffer.clone(), self.grid.narrow(rows))
    }

    /// Each node's only row, `rows` times.
    pub(crate) fn repeated(&self, rows: usize) -> Self {
        Self::new(self.buffer.clone(), Grid { rows, row_stride: 0, ..self.grid })
    }

    /// The same values in `dtype`. They are copied only if they have another type.
    pub(crate) fn cast(self, dtype: DType) -> Self {
        let shape = [self.grid.rows, self.grid.columns];
        self.padded(shape, dtype)
    }

    /// As [`cast`](Self::cast), with zeros added up to this shape.
    pub(crate) fn padded(self, shape: [usize; 2], dtype: DType) -> Self {
        let is_unchanged =
            shape == [self.grid.rows, self.grid.columns] && dtype == self.buffer.dtype();
        if is_unchanged { self } else { self.dense_copy(shape, dtype) }
    }

    /// A copy at the start of a buffer of its own, with zeros added up to this shape.
    pub(crate) fn dense_copy(&self, [rows, columns]: [usize; 2], dtype: DType) -> Self {
        let is_shared = self.grid.node_stride == 0;
        let stored = Grid::dense(self.grid.stored().nodes, rows, columns);
        let mut copy = Self::scratch(stored, dtype, &self.buffer.device());
        copy.target().copy(self);
        if is_shared {
            copy.grid = Grid { nodes: self.grid.nodes, node_stride: 0, ..stored };
        }
        copy
    }

    /// Lends them out to be overwritten.
    pub(crate) fn target(&mut self) -> Target<'_> {
        Target { buffer: &mut self.buffer, grid: self.grid, add: false }
    }
}

/// Matrices to write.
pub(crate) struct Target<'a> {
    pub(crate) buffer: &'a mut Buffer,
    pub(crate) grid: Grid,
    /// Whether to add to their values, which are otherwise arbitrary.
    pub(crate) add: bool,
}

impl Target<'_> {
    /// The same matrices, to be added to if `add` is set.
    pub(crate) fn adding(self, add: bool) -> Self {
        Self { add, ..self }
    }

    /// Some rows of each.
    pub(crate) fn narrow(self, rows: Range<usize>) -> Self {
        Self { grid: self.grid.narrow(rows), ..self }
    }
}
