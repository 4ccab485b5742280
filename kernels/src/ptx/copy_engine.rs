//! Copies between a buffer and shared memory, by the copy engine (TMA).
//!
//! The engine reads zeros past the edges of a matrix and writes nothing there, so kernels need not
//! check bounds. In shared memory, piece `p` of 16 bytes of row `r` lies at place `p ^ (r % 8)` of its
//! row, which spreads a column over all banks.

use cubecl::ir::ElemType;
use cubecl::prelude::*;
#[cfg(feature = "cuda")]
use cubecl_cpp::cuda::ptx::tensor_map_address;

use super::{Barrier, PANEL_BYTES, ROW_BYTES, WARP_ROWS, halves, lane, type_name};
use crate::matrices::Grid;

/// Describes matrices to the copy engine. It knows their type, so the one named here means nothing.
pub(crate) type Map = TensorMap<u32, Tiled>;

const PIECE_BYTES: usize = 16;
/// What a warp sends at once: its rows of one panel.
const SLOT_BYTES: usize = WARP_ROWS * ROW_BYTES;

/// The matrices of `grid`, for copies of `rows` rows at a time. Each row is cut into `heads` equal parts.
///
/// Every row and head must start at a multiple of 16 bytes.
pub(crate) fn map(
    buffer: &BufferArg,
    dtype: ElemType,
    grid: Grid,
    heads: usize,
    rows: usize,
) -> TensorMapArg<Tiled> {
    let stored = grid.stored();
    let head_width = grid.columns / heads;
    let shape = [stored.nodes, grid.rows, heads, head_width];
    let strides = [stored.node_stride, grid.row_stride, head_width, 1];
    let BufferArg::Handle { handle } = buffer else { unreachable!("no buffer is an alias") };
    let mut memory = handle.handle.clone();
    let offset = (grid.start * dtype.size()) as u64;
    memory.offset_start = Some(memory.offset_start.unwrap_or(0) + offset);
    // SAFETY: the shape and strides are those of a grid, which lies inside its buffer.
    let tensor =
        unsafe { TensorBinding::from_raw_parts_binding(memory, strides.into(), shape.into()) };
    let copied = TiledArgs { tile_size: [1, rows, 1, ROW_BYTES / dtype.size()].into() };
    TensorMapArg::new(copied, tensor.into_tensor_arg(), dtype)
        .with_swizzle(TensorMapSwizzle::B128)
        .with_prefetch(TensorMapPrefetch::B128)
}

#[cfg(not(feature = "cuda"))]
#[cube]
fn tensor_map_address(_map: &Map) -> u64 {
    intrinsic!(|_| unreachable!("only a build for CUDA finds a Hopper card"))
}

/// Brings a map into the copy engine's cache, so that its first copy need not wait for it.
#[cube]
pub(crate) fn prefetch_map(map: &Map) {
    if UNIT_POS == 0 {
        gpu_asm!("prefetch.tensormap [{}];", in(_) tensor_map_address(map));
    }
}

/// Where a copy starts in a [`Map`].
#[derive(Clone, Copy, CubeType)]
pub(crate) struct Place {
    pub(crate) matrix: usize,
    pub(crate) row: usize,
    pub(crate) head: usize,
    pub(crate) column: usize,
}

/// Begins to copy a panel to `address`. One thread calls it.
#[cube]
pub(crate) fn load_panel(address: usize, map: &Map, place: &Place, filled: &Barrier) {
    filled.expect_bytes(PANEL_BYTES);
    gpu_asm!(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes",
        "[{address}], [{map}, {{{column}, {head}, {row}, {matrix}}}], [{filled}];",
        address = in(_) address, map = in(_) tensor_map_address(map), filled = in(_) filled.address,
        column = in(_) place.column, head = in(_) place.head,
        row = in(_) place.row, matrix = in(_) place.matrix,
    );
}

/// Begins to copy `len` values from `start` on to `address`, as they are. One thread calls it.
#[cube]
pub(crate) fn load_run(
    address: usize,
    values: &[f32],
    start: usize,
    filled: &Barrier,
    #[comptime] len: usize,
) {
    let bytes = comptime!(len * size_of::<f32>());
    let source = values[start..start + len].as_ptr();
    filled.expect_bytes(bytes);
    gpu_asm!(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes",
        "[{address}], [{source}], {bytes}, [{filled}];",
        address = in(_) address, source = in(_) source, filled = in(_) filled.address,
    );
}

/// How results reach their buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Writing {
    pub(crate) dtype: ElemType,
    /// Whether they are added to what is there.
    pub(crate) add: bool,
}

impl Writing {
    fn instruction(self) -> &'static str {
        if self.add {
            "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group"
        } else {
            "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group"
        }
    }
}

/// A warp's own slots of shared memory, from which its results leave while it works on.
#[derive(CubeType)]
pub(crate) struct Outbox {
    start: usize,
    sent: usize,
    #[cube(comptime)]
    slots: usize,
}

impl Outbox {
    /// The shared memory of one warp's outbox.
    pub(crate) fn bytes(slots: usize) -> usize {
        slots * SLOT_BYTES
    }
}

#[cube]
impl Outbox {
    /// The outboxes of all warps lie side by side from `start` on.
    pub(crate) fn new(start: usize, warp: usize, #[comptime] slots: usize) -> Outbox {
        Outbox { start: start + warp * comptime!(slots * SLOT_BYTES), sent: 0usize, slots }
    }

    /// Writes this warp's rows of a product with `columns` columns, of which each thread has `values`.
    /// `map` must copy [`WARP_ROWS`] rows at a time.
    pub(crate) fn send(
        &mut self,
        values: &Array<f32>,
        map: &Map,
        place: &Place,
        #[comptime] columns: usize,
        #[comptime] writing: Writing,
    ) {
        let slot_columns = comptime!(ROW_BYTES / writing.dtype.size());
        let others = comptime!(self.slots - 1);
        let instruction = comptime!(writing.instruction());
        #[unroll]
        for panel in 0..comptime!(columns / slot_columns) {
            let slot = self.start + self.sent % self.slots * SLOT_BYTES;
            if lane() == 0 {
                gpu_asm!("cp.async.bulk.wait_group.read {others};");
            }
            gpu_asm!("bar.warp.sync -1;");
            let first = comptime!(panel * slot_columns / 2);
            if comptime!(writing.dtype.size() == 4) {
                put_floats(slot, values, first);
            } else {
                put_halves(slot, values, first, comptime!(type_name(writing.dtype)));
            }
            gpu_asm!("fence.proxy.async.shared::cta; bar.warp.sync -1;");
            if lane() == 0 {
                gpu_asm!(
                    "{instruction} [{map}, {{{column}, {head}, {row}, {matrix}}}], [{slot}];",
                    "cp.async.bulk.commit_group;",
                    map = in(_) tensor_map_address(map), slot = in(_) slot,
                    column = in(_) place.column + comptime!(panel * slot_columns),
                    head = in(_) place.head, row = in(_) place.row, matrix = in(_) place.matrix,
                );
            }
            self.sent += 1;
        }
    }

    /// A warp must not end before the copy engine has read its slots.
    pub(crate) fn wait_until_sent(&self) {
        if lane() == 0 {
            gpu_asm!("cp.async.bulk.wait_group.read 0;");
        }
    }
}

/// The address of a piece of a row.
#[cube]
fn piece_address(slot: usize, row: usize, piece: usize) -> usize {
    slot + row * ROW_BYTES + (piece ^ (row % 8)) * PIECE_BYTES
}

/// Fills a slot with this thread's 16 values from `first` on.
#[cube]
fn put_floats(slot: usize, values: &Array<f32>, #[comptime] first: usize) {
    #[unroll]
    for pair in 0..8usize {
        let row = lane() / 4 + comptime!(pair % 2 * 8);
        let piece = comptime!(pair / 2 * 2) + lane() % 4 / 2;
        gpu_asm!(
            "st.shared.v2.f32 [{}], {{{}, {}}};",
            in(_) piece_address(slot, row, piece) + lane() % 2 * 8,
            in(_) values[comptime!(first + 2 * pair)],
            in(_) values[comptime!(first + 2 * pair + 1)],
        );
    }
}

/// Fills a slot with this thread's 32 values from `first` on, rounded to a half type.
#[cube]
fn put_halves(
    slot: usize,
    values: &Array<f32>,
    #[comptime] first: usize,
    #[comptime] half_type: &'static str,
) {
    #[unroll]
    for square in 0..4usize {
        // The warp stores 16 x 16 values at once, and each lane says where one piece goes.
        let piece = comptime!(2 * square) + lane() / WARP_ROWS;
        let pairs = halves(values, comptime!(first + 8 * square), half_type);
        gpu_asm!(
            "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{}, {}, {}, {}}};",
            in(_) piece_address(slot, lane() % WARP_ROWS, piece),
            in(_) pairs.extract(0usize), in(_) pairs.extract(1usize),
            in(_) pairs.extract(2usize), in(_) pairs.extract(3usize),
        );
    }
}
