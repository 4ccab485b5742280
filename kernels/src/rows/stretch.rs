use std::ops::Range;

use burn::tensor::Tensor;

use super::Rows;
use crate::Result;

/// Some values in a flat buffer, for code that takes their address. A slice of a tensor would not do, since
/// a GPU copies one that does not start and end at a multiple of its alignment.
#[derive(Clone, Debug)]
pub struct Stretch {
    /// All of it. As with a view, a write to it while this lives costs a copy.
    pub buffer: Tensor<1>,
    /// The values that are meant.
    pub range: Range<usize>,
}

impl<const D: usize> From<Tensor<D>> for Stretch {
    fn from(tensor: Tensor<D>) -> Self {
        let len = tensor.shape().num_elements();
        Self { buffer: tensor.reshape([len]), range: 0..len }
    }
}

impl Stretch {
    /// These columns of a row. Nothing is copied if they lie on the device, within one segment.
    pub fn of(rows: &Rows, row: usize, columns: Range<usize>) -> Result<Self> {
        rows.require_values("stretch")?;
        rows.check_inside("stretch", &(row..row + 1), &columns)?;
        let matrices = rows.matrices(row..row + 1, columns.start, [1, columns.len()]);
        let start = matrices.grid.start;
        Ok(Self { buffer: matrices.buffer.tensor(), range: start..start + columns.len() })
    }
}
