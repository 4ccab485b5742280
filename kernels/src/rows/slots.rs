//! The rows of a buffer that waits.

use std::ops::Range;
use std::sync::Arc;

use super::segment::{Move, Segment, cut};
use super::waiting::{Slot, Waiting};
use crate::Result;

/// Floats that pass from one slot to another at a time.
const RUN: usize = 1 << 16;

/// Rows share a slot, within a buffer and between buffers, until one of them is written.
#[derive(Clone, Debug)]
pub(super) struct Slots {
    pub(super) waiting: Waiting,
    width: usize,
    /// A row of zeros has none.
    pub(super) of_rows: Vec<Option<Arc<Slot>>>,
}

impl Slots {
    pub(super) fn zeros(rows: usize, width: usize, waiting: &Waiting) -> Self {
        Self { waiting: waiting.clone(), width, of_rows: vec![None; rows] }
    }

    pub(super) fn part(&self, rows: Range<usize>) -> Self {
        Self { of_rows: self.of_rows[rows].to_vec(), ..Self::zeros(0, self.width, &self.waiting) }
    }

    /// It is the same for the rows that are stored once.
    pub(super) fn address(&self, row: usize) -> usize {
        self.of_rows[row].as_ref().map_or(0, |slot| Arc::as_ptr(slot).addr())
    }

    pub(super) fn read(&self, row: usize, column: usize, into: &mut [f32]) -> Result<()> {
        match &self.of_rows[row] {
            Some(slot) => slot.read(column, into)?,
            None => into.fill(0.0),
        }
        Ok(())
    }

    pub(super) fn write(&mut self, row: usize, column: usize, values: &[f32]) -> Result<()> {
        if let Some(own) = self.of_rows[row].as_mut().and_then(Arc::get_mut) {
            return own.write(column, values);
        }
        let mut own = self.waiting.slot(self.width)?;
        if let Some(shared) = &self.of_rows[row] {
            for columns in cut(0..self.width, RUN) {
                let mut run = vec![0.0; columns.len()];
                shared.read(columns.start, &mut run)?;
                own.write(columns.start, &run)?;
            }
        }
        own.write(column, values)?;
        self.of_rows[row] = Some(Arc::new(own));
        Ok(())
    }

    /// Makes `row` the same as `source`, and stores them once.
    pub(super) fn share(&mut self, source: usize, row: usize) {
        self.of_rows[row] = self.of_rows[source].clone();
    }

    /// Whether two rows have the same bits.
    pub(super) fn are_equal(&self, rows: [usize; 2]) -> Result<bool> {
        if self.address(rows[0]) == self.address(rows[1]) {
            return Ok(true);
        }
        for columns in cut(0..self.width, RUN) {
            let [first, second] = rows.map(|row| {
                let mut bits = vec![0u32; columns.len()];
                self.read(row, columns.start, bytemuck::cast_slice_mut(&mut bits)).map(|()| bits)
            });
            if first? != second? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Copies the columns that `segment` has to it. Zeros are made there, and do not cross.
    pub(super) fn copy_to(&self, segment: &mut Segment, moved: Move) -> Result<()> {
        let mut first = moved.to;
        let rows = &self.of_rows[moved.sources()];
        for alike in rows.chunk_by(|one, next| one.is_some() == next.is_some()) {
            let targets = first..first + alike.len();
            first = targets.end;
            if alike[0].is_none() {
                segment.zero(targets);
                continue;
            }
            let source = |target: usize| moved.from + target - moved.to;
            segment.upload(targets, |row, column, into| self.read(source(row), column, into))?;
        }
        Ok(())
    }

    /// The way back.
    pub(super) fn copy_from(&mut self, segment: &Segment, moved: Move) -> Result<()> {
        let target = |source: usize| moved.to + source - moved.from;
        segment.download(moved.sources(), |row, column, run| self.write(target(row), column, run))
    }
}
