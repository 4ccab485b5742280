//! Copies between a buffer and shared memory, by Hopper's copy engine (TMA).
//!
//! The engine reads zeros past the edges of a matrix and writes nothing there, so kernels need not
//! check bounds. One thread begins each copy.

use cubecl::ir::ElemType;
use cubecl::prelude::*;
#[cfg(feature = "cuda")]
use cubecl_cpp::cuda::ptx::tensor_map_address;

use super::panels::piece_address;
use super::*;
use crate::matrices::Grid;

/// Describes matrices to the copy engine. It knows their type, so the one named here means nothing.
pub(crate) type Map = TensorMap<u32, Tiled>;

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

impl Bind for Map {
    fn bind(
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
}

#[cube]
impl Copies for Map {
    fn load_panel(map: &Self, place: &Place, address: usize, filled: &Barrier) {
        filled.expect_bytes(PANEL_BYTES);
        gpu_asm!(
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes",
            "[{address}], [{map}, {{{column}, {head}, {row}, {matrix}}}], [{filled}];",
            address = in(_) address, map = in(_) tensor_map_address(map), filled = in(_) filled.address,
            column = in(_) place.column, head = in(_) place.head,
            row = in(_) place.row, matrix = in(_) place.matrix,
        );
    }

    fn load_run(
        values: &[f32],
        start: usize,
        address: usize,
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

    fn store(
        map: &mut Self,
        place: &Place,
        values: &Array<f32>,
        spare: usize,
        #[comptime] columns: usize,
        #[comptime] dtype: ElemType,
    ) {
        let warp = warp();
        let row = place.row + warp * WARP_ROWS;
        let own = Place { matrix: place.matrix, row, head: place.head, column: place.column };
        let mut outbox = Outbox::new(spare, warp, comptime!(columns / PANEL));
        outbox.send(values, &*map, &own, columns, comptime!(Writing { dtype, add: false }));
        outbox.wait_until_sent();
    }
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
        #[unroll]
        for panel in 0..comptime!(columns / slot_columns) {
            self.wait_for_slots(1usize);
            let slot = self.slot(0usize);
            let first = comptime!(panel * slot_columns / 2);
            if comptime!(writing.dtype.size() == 4) {
                put_floats(slot, values, first);
            } else {
                let half_type = comptime!(type_name(writing.dtype));
                #[unroll]
                for square in 0..SQUARES_IN_SLOT {
                    let own = halves(values, comptime!(first + 8 * square), half_type);
                    put_square(slot, square, own);
                }
            }
            self.send_slot(map, place, comptime!(panel * slot_columns), writing);
        }
    }

    /// Waits until the next `count` slots may be filled.
    pub(crate) fn wait_for_slots(&self, #[comptime] count: usize) {
        let others = comptime!(self.slots - count);
        if lane() == 0 {
            gpu_asm!("cp.async.bulk.wait_group.read {others};");
        }
        sync_warp();
    }

    /// The address of the slot that is sent after `before` others.
    pub(crate) fn slot(&self, #[comptime] before: usize) -> usize {
        self.start + (self.sent + before) % self.slots * SLOT_BYTES
    }

    /// Writes the next slot, `offset` columns after `place`.
    pub(crate) fn send_slot(
        &mut self,
        map: &Map,
        place: &Place,
        #[comptime] offset: usize,
        #[comptime] writing: Writing,
    ) {
        let instruction = comptime!(writing.instruction());
        let slot = self.slot(0usize);
        gpu_asm!("fence.proxy.async.shared::cta; bar.warp.sync -1;");
        if lane() == 0 {
            gpu_asm!(
                "{instruction} [{map}, {{{column}, {head}, {row}, {matrix}}}], [{slot}];",
                "cp.async.bulk.commit_group;",
                map = in(_) tensor_map_address(map), slot = in(_) slot,
                column = in(_) place.column + offset,
                head = in(_) place.head, row = in(_) place.row, matrix = in(_) place.matrix,
            );
        }
        self.sent += 1;
    }

    /// A warp must not end before the copy engine has read its slots.
    pub(crate) fn wait_until_sent(&self) {
        if lane() == 0 {
            gpu_asm!("cp.async.bulk.wait_group.read 0;");
        }
    }
}

/// Of 16 x 16 values in a half type.
pub(crate) const SQUARES_IN_SLOT: usize = 4;

/// The warp stores one of a slot's squares at once, and each lane says where one piece goes.
#[cube]
pub(crate) fn put_square(slot: usize, #[comptime] square: usize, pairs: Halves) {
    let piece = comptime!(2 * square) + lane() / WARP_ROWS;
    gpu_asm!(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{}, {}, {}, {}}};",
        in(_) piece_address(slot, lane() % WARP_ROWS, piece, ROW_BYTES),
        in(_) pairs.extract(0usize), in(_) pairs.extract(1usize),
        in(_) pairs.extract(2usize), in(_) pairs.extract(3usize),
    );
}
