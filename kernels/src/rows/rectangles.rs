//! Reading and writing parts of a buffer, as tensors or on the host.

use std::ops::Range;

use burn::tensor::{DType, Tensor};

use super::pieces::streamed_columns;
use super::segment::{Move, Segment, cut};
use super::values::Values;
use super::{Rows, Storage};
use crate::cpu::{ALIGNMENT, vectorised};
use crate::hardware::is_cpu;
use crate::launch::{Buffer, on_host};
use crate::matrices::{Grid, Matrices};
use crate::{Error, Result};

/// Floats that cross to or from the host at a time.
const TRANSFER: usize = 1 << 20;

impl Rows {
    /// The same values on the device of `like`, cut into the same segments.
    pub fn beside(&self, like: &Self) -> Result<Self> {
        if !like.has_values() {
            return like.zeros_shaped(self.rows, self.width);
        }
        self.require_values("move")?;
        let lies_alike = match (self.waiting(), like.waiting()) {
            (Some(own), Some(other)) => own.is(other),
            (None, None) => self.segment_width == like.segment_width,
            _ => false,
        };
        if lies_alike && self.device == like.device {
            return Ok(self.clone());
        }
        let mut moved = like.zeros_shaped(self.rows, self.width)?;
        for (rows, columns) in self.transfers(0..self.rows) {
            let values = self.read_rectangle(rows.clone(), columns.clone())?;
            moved.write_rectangle(rows, columns, values)?;
        }
        Ok(moved)
    }

    /// A copy of some columns of every row.
    pub fn columns(&self, columns: Range<usize>) -> Result<Self> {
        let mut part = self.zeros_shaped(self.rows, columns.len())?;
        for piece in part.pieces() {
            let values =
                self.view(0..self.rows, columns.start + piece.start..columns.start + piece.end)?;
            part.assign(0, piece.start, values)?;
        }
        Ok(part)
    }

    /// Overwrites the columns from `column` on with `part`.
    pub fn set_columns(&mut self, column: usize, part: &Self) -> Result<()> {
        if self.has_values() {
            part.require_values("set columns")?;
        }
        for piece in part.pieces() {
            self.assign(0, column + piece.start, part.view(0..part.rows, piece.clone())?)?;
        }
        Ok(())
    }

    /// A rectangle of the buffer. It shares the buffer's memory where it can, and a write to the
    /// buffer while the view lives costs a copy.
    pub fn view(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Tensor<2>> {
        self.require_values("view")?;
        self.check_inside("view", &rows, &columns)?;
        if self.waiting().is_some() {
            let shape = [rows.len(), columns.len()];
            let mut copy = Segment::scratch(shape[0], columns, shape[1], &self.device);
            self.values.copy_to(&mut copy, Move { from: rows.start, to: 0, rows: rows.len() })?;
            return Ok(copy.buffer.take().reshape(shape));
        }
        let mut parts: Vec<_> = (self.segments().iter())
            .filter_map(|segment| {
                let (inside, _) = segment.overlap(&columns)?;
                let matrix = segment.buffer.tensor().reshape([self.rows, segment.stride]);
                Some(matrix.slice([rows.clone(), inside]))
            })
            .collect();
        Ok(if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, 1) })
    }

    /// For each of `rows`, the matrix of this shape that starts at `column`. Nothing is copied
    /// if it lies within one segment.
    pub(crate) fn matrices(
        &self,
        rows: Range<usize>,
        column: usize,
        shape: [usize; 2],
    ) -> Matrices {
        let columns = column..column + shape[0] * shape[1];
        if let Some(segment) = self.segments().iter().find(|segment| segment.holds(&columns)) {
            return Matrices::new(segment.buffer.clone(), segment.grid(rows, column, shape));
        }
        let dense = Grid::dense(rows.len(), shape[0], shape[1]);
        let joined = self.view(rows, columns).expect("a weight lies inside the rows");
        Matrices::new(Buffer::flat(joined), dense)
    }

    /// Overwrites the rectangle that starts at `row` and `column` with `values`.
    pub fn assign(&mut self, row: usize, column: usize, values: Tensor<2>) -> Result<()> {
        let [height, width] = values.dims();
        let rows = row..row + height;
        let columns = column..column + width;
        self.check_inside("assign", &rows, &columns)?;
        let values = values.without_autodiff().cast(DType::F32).to_device(&self.device);
        if let Values::Waiting(slots) = &mut self.values {
            let source = Segment { buffer: Buffer::flat(values), columns, stride: width };
            return slots.copy_from(&source, Move { from: 0, to: row, rows: height });
        }
        let all_rows = self.rows;
        for segment in self.segments_mut() {
            let Some((inside, part)) = segment.overlap(&columns) else { continue };
            let part = if part.len() == width {
                values.clone()
            } else {
                values.clone().slice([0..height, part])
            };
            let matrix = segment.buffer.take().reshape([all_rows, segment.stride]);
            let matrix = matrix.slice_assign([rows.clone(), inside], part);
            segment.buffer = Buffer::new(matrix.flatten(0, 1));
        }
        Ok(())
    }

    /// Replaces the values by `change` of them. It is given `[rows, columns]` and returns the same
    /// shape; a buffer that is too large for the device comes in several runs of columns.
    pub fn map(&mut self, mut change: impl FnMut(Tensor<2>) -> Tensor<2>) -> Result<()> {
        // Passing over `change` would be wrong, because it may count bytes as it goes.
        self.require_values("map")?;
        for columns in self.pieces() {
            let changed = change(self.view(0..self.rows, columns.clone())?);
            let expected = [self.rows, columns.len()];
            let got = changed.dims();
            if got != expected {
                return Err(Error::mismatch("map", format!("{expected:?}"), format!("{got:?}")));
            }
            self.assign(0, columns.start, changed)?;
        }
        Ok(())
    }

    /// Copies `values`, row after row, from the host.
    pub fn write(&mut self, values: &[f32]) -> Result<()> {
        if values.len() != self.rows.saturating_mul(self.width) {
            let expected = format!("{} rows of {} values", self.rows, self.width);
            return Err(Error::mismatch("write", expected, values.len()));
        }
        for (rows, columns) in self.transfers(0..self.rows) {
            let run = |row: usize| &values[row * self.width..][columns.clone()];
            let part = Vec::from_iter(rows.clone().map(run)).concat();
            self.write_rectangle(rows, columns, part)?;
        }
        Ok(())
    }

    /// Copies some rows to the host, row after row, and waits for the device to do so.
    pub fn read(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        self.require_values("read")?;
        let mut values = vec![0.0; rows.len() * self.width];
        for (part, columns) in self.transfers(rows.clone()) {
            let read = self.read_rectangle(part.clone(), columns.clone())?;
            for (row, read) in part.zip(read.chunks_exact(columns.len())) {
                values[(row - rows.start) * self.width..][columns.clone()].copy_from_slice(read);
            }
        }
        Ok(values)
    }

    /// Shows `visit` each row of a rectangle on the host. What lies there already is not copied.
    pub fn with_rectangle<T>(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        visit: impl FnOnce(&[&[f32]]) -> T,
    ) -> Result<T> {
        self.check_inside("read", &rows, &columns)?;
        let Some(segment) = self.segment_on_host(&columns) else {
            let values = self.read_rectangle(rows, columns.clone())?;
            return Ok(visit(&Vec::from_iter(values.chunks(columns.len().max(1)))));
        };
        let segment = &self.segments()[segment];
        let grid = segment.grid(rows, columns.start, [1, columns.len()]);
        let mut result = None;
        on_host([], [&segment.buffer], |[], [all]| {
            result =
                Some(visit(&Vec::from_iter((0..grid.nodes).map(|row| &all[grid.row(row, 0)]))));
        });
        Ok(result.expect("the work has run"))
    }

    /// Which segment has these columns, if one has them all and lies on the CPU.
    fn segment_on_host(&self, columns: &Range<usize>) -> Option<usize> {
        let Values::OnDevice(segments) = &self.values else { return None };
        segments.iter().position(|it| it.holds(columns)).filter(|_| is_cpu(&self.device))
    }

    /// The first row that has a value which is not finite.
    pub fn first_row_not_finite(&self) -> Result<Option<usize>> {
        let is_finite =
            |run: &[f32]| vectorised!({ run.iter().fold(true, |all, it| all & it.is_finite()) });
        for rows in cut(0..self.rows, TRANSFER / self.width.max(1)) {
            for columns in cut(0..self.width, TRANSFER) {
                let found = self.with_rectangle(rows.clone(), columns, |runs| {
                    runs.iter().position(|run| !is_finite(run))
                })?;
                if let Some(row) = found {
                    return Ok(Some(rows.start + row));
                }
            }
        }
        Ok(None)
    }

    /// Copies all rows to the host.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        self.read(0..self.rows)
    }

    /// The runs of columns that the device can hold of all rows at once.
    fn pieces(&self) -> Vec<Range<usize>> {
        if self.waiting().is_some() {
            return streamed_columns(&[self], ALIGNMENT);
        }
        self.segments().iter().map(|segment| segment.columns.clone()).collect()
    }

    /// Rectangles that cover `rows`, each within one piece and of moderate size.
    fn transfers(&self, rows: Range<usize>) -> Vec<(Range<usize>, Range<usize>)> {
        let of_piece = |columns: Range<usize>| {
            cut(rows.clone(), TRANSFER / columns.len()).map(move |rows| (rows, columns.clone()))
        };
        self.pieces().into_iter().flat_map(of_piece).collect()
    }
}
