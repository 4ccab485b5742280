//! The pieces in which a buffer passes between a device, the MPI ranks and the file.

use std::ops::Range;

use manynode_base::Result;
use manynode_kernels::{Rows, Storage, cut};

/// The most values in a block.
const BLOCK: usize = 1 << 20;

/// Some whole rows, or a part of one row. Either way, its values follow each other in a file.
pub(super) struct Block {
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
}

/// The blocks of a buffer of this shape, in order.
pub(super) fn blocks(height: usize, width: usize) -> impl Iterator<Item = Block> {
    cut(0..height, BLOCK / width.max(1)).flat_map(move |rows| {
        cut(0..width, BLOCK).map(move |columns| Block { rows: rows.clone(), columns })
    })
}

impl Block {
    pub(super) fn len(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    pub(super) fn read(&self, buffer: &Rows) -> Result<Vec<f32>> {
        Ok(buffer.read_rectangle(self.rows.clone(), self.columns.clone())?)
    }

    /// Rows that wait are stored once if they turn out to be equal, as they were when they were saved.
    pub(super) fn write(&self, buffer: &mut Rows, values: Vec<f32>) -> Result<()> {
        buffer.write_rectangle(self.rows.clone(), self.columns.clone(), values)?;
        if self.columns.end == buffer.width() {
            buffer.share_equal(self.rows.clone())?;
        }
        Ok(())
    }
}
