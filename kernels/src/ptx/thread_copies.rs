//! Copies between a buffer and shared memory, for which each thread of a warpgroup moves some pieces.

use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::panels::{PIECE_BYTES, piece_address};
use super::*;
use crate::launch::again;
use crate::matrices::Grid;

/// The half-precision values in a piece.
const PIECE: usize = PIECE_BYTES / 2;

/// Matrices in half precision, whose rows are cut into heads.
#[derive(CubeLaunch, CubeType)]
pub(crate) struct Region {
    pairs: Box<[u32]>,
    grid: Grid,
    head_width: usize,
}

impl Bind for Region {
    fn bind(buffer: &BufferArg, _: ElemType, grid: Grid, heads: usize, _: usize) -> RegionLaunch {
        RegionLaunch::new(again(buffer), grid.arg(), grid.columns / heads)
    }
}

#[cube]
impl Region {
    /// Where the value at `place` lies, in values.
    fn start(&self, place: &Place) -> usize {
        self.grid.row_start(place.matrix, place.row) + place.head * self.head_width + place.column
    }

    /// Begins to copy `rows` rows of `row_bytes` to `address`.
    pub(crate) fn load(
        &self,
        place: &Place,
        address: usize,
        #[comptime] rows: usize,
        #[comptime] row_bytes: usize,
    ) {
        let pieces = comptime!(row_bytes / PIECE_BYTES);
        let piece = UNIT_POS as usize % pieces;
        let first_row = UNIT_POS as usize / pieces;
        let first_source = self.start(place) + first_row * self.grid.row_stride + piece * PIECE;
        let first_target = piece_address(address, first_row, piece, row_bytes);
        let has_column = place.column + piece * PIECE < self.head_width;
        let rows_left = select(has_column, self.grid.rows, 0usize);
        #[unroll]
        for round in 0..comptime!(rows * pieces / WARPGROUP) {
            let further = comptime!(round * WARPGROUP / pieces);
            let pair = (first_source + further * self.grid.row_stride) / 2;
            // What is not read is filled with zeros, and its address is never used.
            let read = select(place.row + first_row + further < rows_left, PIECE_BYTES, 0usize);
            gpu_asm!(
                "cp.async.cg.shared.global [{target}], [{source}], {PIECE_BYTES}, {read};",
                target = in(_) first_target + comptime!(further * row_bytes),
                source = in(_) self.pairs[pair..pair + 4].as_ptr(), read = in(_) read,
            );
        }
    }
}

#[cube]
impl Copies for Region {
    fn load_panel(region: &Self, place: &Place, address: usize, _filled: &Barrier) {
        region.load(place, address, PANEL, ROW_BYTES);
    }

    fn load_run(
        values: &[f32],
        start: usize,
        address: usize,
        _filled: &Barrier,
        #[comptime] len: usize,
    ) {
        let first = UNIT_POS as usize * 4;
        if first < len {
            gpu_asm!(
                "cp.async.cg.shared.global [{target}], [{source}], {PIECE_BYTES};",
                target = in(_) address + first * 4,
                source = in(_) values[start + first..start + first + 4].as_ptr(),
            );
        }
    }

    fn store(
        region: &mut Self,
        place: &Place,
        values: &Array<f32>,
        _spare: usize,
        #[comptime] columns: usize,
        #[comptime] dtype: ElemType,
    ) {
        #[unroll]
        for square in 0..comptime!(columns / 16) {
            let pairs = halves(values, comptime!(8 * square), comptime!(type_name(dtype)));
            #[unroll]
            for pair in 0..4usize {
                let at = comptime!(8 * square + 2 * pair);
                let row = place.row + own_row(comptime!(row_of(at)));
                let column = place.column + own_column(at);
                if row < region.grid.rows && column < region.head_width {
                    let own = Place { matrix: place.matrix, row, head: place.head, column };
                    let index = region.start(&own) / 2;
                    region.pairs[index] = pairs.extract(pair);
                }
            }
        }
    }
}

/// Closes a batch of this thread's copies, which may be empty.
#[cube]
pub(crate) fn commit_copies() {
    gpu_asm!("cp.async.commit_group;");
}

/// Waits until at most the last `running` batches of any thread are not done.
#[cube]
pub(crate) fn wait_for_copies(#[comptime] running: usize) {
    gpu_asm!("cp.async.wait_group {running};");
    sync_cube();
}
