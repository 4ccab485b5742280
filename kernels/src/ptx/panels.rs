//! How matrices lie in shared memory, and how they get there and back.
//!
//! Rows are cut into *pieces* of 16 bytes. Piece `p` of row `r` of a panel lies at place `p ^ (r % 8)`
//! of its row, which spreads a column over all banks.

use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::{Barrier, ROW_BYTES, WARP_ROWS, lane};
use crate::launch::Lanes;
use crate::matrices::Grid;

pub(super) const PIECE_BYTES: usize = 16;
/// What a warp writes at once: its rows of one panel.
pub(crate) const SLOT_BYTES: usize = WARP_ROWS * ROW_BYTES;

/// Rows of half the usual length are taken two at a time.
#[cube]
pub(super) fn piece_address(
    start: usize,
    row: usize,
    piece: usize,
    #[comptime] row_bytes: usize,
) -> usize {
    let turn = row / comptime!(ROW_BYTES / row_bytes) % comptime!(row_bytes / PIECE_BYTES);
    start + row * row_bytes + (piece ^ turn) * PIECE_BYTES
}

/// Panels that follow each other in shared memory, as a factor.
#[derive(CubeType)]
pub(crate) struct Factor {
    pub(super) address: usize,
    /// Whether the rows of a panel are rows of the left factor or columns of the right one. Otherwise
    /// they are values of the inner dimension, of which there is then at most one panel's worth.
    #[cube(comptime)]
    pub(super) rows_are_outer: bool,
    #[cube(comptime)]
    pub(super) row_bytes: usize,
}

#[cube]
impl Factor {
    pub(crate) fn new(address: usize, #[comptime] rows_are_outer: bool) -> Factor {
        Factor::with_rows_of(address, rows_are_outer, ROW_BYTES)
    }

    /// Only `mma.sync` takes shorter rows.
    pub(crate) fn with_rows_of(
        address: usize,
        #[comptime] rows_are_outer: bool,
        #[comptime] row_bytes: usize,
    ) -> Factor {
        Factor { address, rows_are_outer, row_bytes }
    }
}

/// Where a copy starts in a buffer.
#[derive(Clone, Copy, CubeType)]
pub(crate) struct Place {
    pub(crate) matrix: usize,
    pub(crate) row: usize,
    pub(crate) head: usize,
    pub(crate) column: usize,
}

/// `outer` is a row of the left factor, or a column of the right one.
#[cube]
pub(crate) fn factor_place(
    matrix: usize,
    outer: usize,
    inner: usize,
    #[comptime] rows_are_outer: bool,
) -> Place {
    let row = if rows_are_outer { outer } else { inner };
    let column = if rows_are_outer { inner } else { outer };
    Place { matrix, row, head: 0usize, column }
}

/// Makes a kernel's argument of a buffer.
pub(crate) trait Bind: LaunchArg {
    /// The matrices of `grid`, for copies of `rows` rows at a time. Each row is cut into `heads`
    /// equal parts. Every row and head must start at a multiple of 16 bytes.
    fn bind(
        buffer: &BufferArg,
        dtype: ElemType,
        grid: Grid,
        heads: usize,
        rows: usize,
    ) -> Self::RuntimeArg;
}

/// Matrices in a buffer, as a warpgroup copies them. Past their edges it reads zeros, and writes nothing.
///
/// Loads are for those threads that [`Ring::fills_here`](super::Ring::fills_here) names.
#[cube]
pub(crate) trait Copies: Bind + Send + Sync + Sized {
    /// Begins to copy a panel to `address`.
    fn load_panel(matrices: &Self, place: &Place, address: usize, filled: &Barrier);

    /// Begins to copy `len` values from `start` on to `address`, as they are.
    fn load_run(
        values: &[f32],
        start: usize,
        address: usize,
        filled: &Barrier,
        #[comptime] len: usize,
    );

    /// Writes a product, of which each thread has `values`, in a half type. It may use as much shared
    /// memory as that takes, from the address `spare` on.
    fn store(
        matrices: &mut Self,
        place: &Place,
        values: &Array<f32>,
        spare: usize,
        #[comptime] columns: usize,
        #[comptime] dtype: ElemType,
    );
}

/// Fills a slot with this thread's 16 values from `first` on.
#[cube]
pub(crate) fn put_floats(slot: usize, values: &Array<f32>, #[comptime] first: usize) {
    #[unroll]
    for pair in 0..8usize {
        let row = lane() / 4 + comptime!(pair % 2 * 8);
        let piece = comptime!(pair / 2 * 2) + lane() % 4 / 2;
        gpu_asm!(
            "st.shared.v2.f32 [{}], {{{}, {}}};",
            in(_) piece_address(slot, row, piece, ROW_BYTES) + lane() % 2 * 8,
            in(_) values[comptime!(first + 2 * pair)],
            in(_) values[comptime!(first + 2 * pair + 1)],
        );
    }
}

/// The four values in a piece of a slot that [`put_floats`] has filled.
#[cube]
pub(crate) fn slot_floats(slot: usize, row: usize, piece: usize) -> Lanes {
    let values: Lanes;
    gpu_asm!(
        "ld.shared.v4.f32 {values}, [{address}];",
        values = out(_) values, address = in(_) piece_address(slot, row, piece, ROW_BYTES),
        options(readonly),
    );
    values
}
