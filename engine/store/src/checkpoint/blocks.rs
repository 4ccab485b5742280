//! The pieces in which a buffer passes between a device, the MPI ranks and the file.

use std::ops::Range;

use burn::tensor::{DType, Tensor, TensorData};
use manynode_base::{Error, Result};
use manynode_kernels::Rows;

/// The most values in a block.
const BLOCK: usize = 1 << 20;

/// Some whole rows, or a part of one row. Either way, its values follow each other in a file.
pub(super) struct Block {
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
}

/// The blocks of a buffer of this shape, in order.
pub(super) fn blocks(height: usize, width: usize) -> impl Iterator<Item = Block> {
    let cut = |len: usize, longest: usize| {
        (0..len).step_by(longest).map(move |start| start..len.min(start + longest))
    };
    cut(height, (BLOCK / width.max(1)).max(1)).flat_map(move |rows| {
        cut(width, BLOCK).map(move |columns| Block { rows: rows.clone(), columns })
    })
}

impl Block {
    pub(super) fn len(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    pub(super) fn read(&self, buffer: &Rows) -> Result<Vec<f32>> {
        let view = buffer.view(self.rows.clone(), self.columns.clone())?;
        view.try_into_vec_as().map_err(Error::device)
    }

    pub(super) fn write(&self, buffer: &mut Rows, values: Vec<f32>) -> Result<()> {
        let data = TensorData::new(values, [self.rows.len(), self.columns.len()]);
        let values = Tensor::from_data(data, (buffer.device(), DType::F32));
        Ok(buffer.assign(self.rows.start, self.columns.start, values)?)
    }
}
