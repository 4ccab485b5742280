//! What all kernels for tensor cores need done first: matrices that are read 16 bytes at a time,
//! and long sums cut into pieces.

use burn::tensor::{DType, Device};

use super::{Factor, Method, Product};
use crate::Precision;
use crate::fragments::Cores;
use crate::matrices::{Grid, Matrices, Target};
use crate::ops::column_sums::column_sums;

/// Rows start and end at multiples of this, so that half-precision values load 16 bytes at a time.
pub(crate) const ALIGNED: usize = 8;
const MOST_PIECES: usize = 16;
/// Sums are cut only until a card is busy, which takes about this many bytes of tiles.
const MOST_BYTES_OF_PIECES: u64 = 16 << 20;

/// About the most bytes that a node's product takes on `device` beside its result of `result_bytes`.
pub fn product_scratch(result_bytes: u64, precision: Precision, device: &Device) -> u64 {
    let pieces = if Cores::find(device, precision).is_some() { MOST_PIECES as u64 } else { 0 };
    result_bytes.saturating_mul(pieces).min(MOST_BYTES_OF_PIECES)
}

pub(super) fn is_aligned(grid: Grid) -> bool {
    grid.sizes().into_iter().all(|size| size.is_multiple_of(ALIGNED))
}

fn aligned(matrices: &Matrices) -> Matrices {
    let Grid { rows, columns, .. } = matrices.grid;
    if is_aligned(matrices.grid) {
        return matrices.clone();
    }
    matrices.dense_copy([rows, columns.next_multiple_of(ALIGNED)], matrices.buffer.dtype())
}

impl Product<'_> {
    /// Shows `work` the same product, in which copies stand in for factors that are not aligned.
    pub(super) fn with_aligned_factors(self, work: impl FnOnce(Product)) {
        let left = aligned(self.left.matrices);
        let right = aligned(self.right.matrices);
        let bias = self.bias.map(aligned);
        work(Product {
            left: Factor { matrices: &left, ..self.left },
            right: Factor { matrices: &right, ..self.right },
            bias: bias.as_ref(),
            ..self
        });
    }

    /// A copy stands in for a result that is not aligned.
    pub(super) fn write_aligned(self, mut target: Target, method: Method) {
        if is_aligned(target.grid) {
            return self.write_in_pieces(target, method);
        }
        let Grid { nodes, rows, columns, .. } = target.grid;
        let padded = Grid::dense(nodes, rows, columns.next_multiple_of(ALIGNED));
        let mut whole = Matrices::scratch(padded, DType::F32, &target.buffer.device());
        self.write_in_pieces(whole.target(), method);
        target.copy(&whole);
    }

    /// A weight's gradient has few tiles and long sums, and keeps a card busy only in several pieces.
    /// Their number follows from one node's shape, so that its sums are the same in every group.
    fn write_in_pieces(self, target: Target, method: Method) {
        let Grid { nodes, rows, columns, row_stride, .. } = target.grid;
        let device = target.buffer.device();
        let of_node = Grid::dense(1, rows, columns);
        let inner = self.left.placed().columns();
        let can_be_cut = self.bias.is_none() && self.groups.is_none() && row_stride == columns;
        let most = if can_be_cut { MOST_PIECES } else { 1 };
        let count = match method {
            Method::Hopper => super::hopper::pieces(of_node, inner, most, &device),
            Method::Fragments(cores) => {
                super::fragments::tile(cores, of_node).pieces(of_node, inner, most)
            }
            Method::Mma => super::mma::TILE.pieces(of_node, inner, most),
            Method::Plain => 1,
        };
        if count == 1 {
            return self.launch(target, method);
        }
        let grid = Grid::dense(nodes * count, rows, columns);
        let mut pieces = Matrices::scratch(grid, DType::F32, &device);
        self.launch(pieces.target(), method);
        // With each matrix as one long row, the result is the sum of the pieces' columns.
        let len = rows * columns;
        let pieces = Matrices::new(pieces.buffer, Grid::dense(nodes, count, len));
        let grid = Grid { rows: 1, columns: len, row_stride: len, ..target.grid };
        column_sums(Target { grid, ..target }, &pieces);
    }
}
