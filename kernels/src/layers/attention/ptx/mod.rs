//! Attention in half precision on a Hopper card.
//!
//! A workgroup is one warpgroup. It keeps one tile of 64 positions in shared memory, and the copy engine
//! brings the tiles that this one meets. Scores stay in registers from one product to the next. Several
//! workgroups share a multiprocessor, so one takes its softmax while another multiplies.
//!
//! Positions past the end of a sequence read as zeros, which need no mask: no real query sees such a
//! key, and such a query has no gradient. The logarithms of the sums have base two here.

mod backward;
mod forward;

use std::f32::consts::LOG2_E;

use burn::tensor::{DType, Device};
use cubecl::ir::ElemType;
use cubecl::prelude::*;

pub(super) use self::backward::backward;
pub(super) use self::forward::forward;
use super::{Sizes, SizesExpand};
use crate::matrices::Grid;
use crate::ptx::{self, *};

/// The sums of wider heads do not fit in a thread's registers.
const WIDEST_HEAD: usize = 2 * PANEL;
/// Each thread's scores in a tile.
const SCORES: usize = PANEL / 2;
const STAGES: usize = 2;

pub(super) fn takes(sizes: Sizes, dtype: DType, device: &Device) -> bool {
    // The copy engine wants each head to start at a multiple of 16 bytes.
    let fits = sizes.head_width.is_multiple_of(8) && sizes.head_width <= WIDEST_HEAD;
    fits && ptx::multiplies(device, dtype)
}

/// What the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Form {
    /// Of a head, with zeros added up to whole panels.
    width: usize,
    dtype: ElemType,
}

impl Form {
    fn new(sizes: Sizes, dtype: ElemType) -> Self {
        Self { width: sizes.head_width.next_multiple_of(PANEL), dtype }
    }

    fn tile_bytes(self) -> usize {
        self.width / PANEL * PANEL_BYTES
    }

    fn half_type(self) -> &'static str {
        type_name(self.dtype)
    }
}

impl Sizes {
    /// A buffer of queries, keys and values, for copies of this many rows.
    fn qkv_map(self, buffer: &BufferArg, form: Form, rows: usize) -> TensorMapArg<Tiled> {
        let grid = Grid::dense(self.sequences, self.length, self.columns());
        ptx::map(buffer, form.dtype, grid, self.heads + 2 * self.kv_heads, rows)
    }

    /// The same for a buffer of results.
    fn output_map(self, buffer: &BufferArg, form: Form, rows: usize) -> TensorMapArg<Tiled> {
        let grid = Grid::dense(self.sequences, self.length, self.width());
        ptx::map(buffer, form.dtype, grid, self.heads, rows)
    }
}

#[cube]
impl Sizes {
    /// What turns a product of a query and a key into an exponent of two.
    fn exponent_scale(&self) -> f32 {
        self.scale * LOG2_E
    }
}

#[cube]
fn tile_at(sequence: usize, head: usize, first_position: usize) -> Place {
    Place { matrix: sequence, row: first_position, head, column: 0usize }
}

#[cube]
fn load_tile(address: usize, map: &Map, tile: &Place, filled: &Barrier, #[comptime] form: Form) {
    #[unroll]
    for panel in 0..comptime!(form.width / PANEL) {
        let column = comptime!(panel * PANEL).runtime();
        let place = Place { matrix: tile.matrix, row: tile.row, head: tile.head, column };
        load_panel(address + comptime!(panel * PANEL_BYTES), map, &place, filled);
    }
}

/// Fills a turn's stage with the keys and then the values that `queries` meet in it, if there are any.
#[cube]
fn load_keys_and_values(
    ring: &Ring,
    qkv: &Map,
    queries: &Place,
    turn: usize,
    sizes: &Sizes,
    #[comptime] form: Form,
) {
    let first_key = turn * PANEL;
    if UNIT_POS == 0 && first_key <= queries.row {
        let key_head = sizes.heads + queries.head / sizes.group();
        let keys = tile_at(queries.matrix, key_head, first_key);
        let values = tile_at(queries.matrix, key_head + sizes.kv_heads, first_key);
        let filled = ring.filled(turn);
        load_tile(ring.stage(turn), qkv, &keys, &filled, form);
        load_tile(ring.stage(turn) + comptime!(form.tile_bytes()), qkv, &values, &filled, form);
        filled.arrive();
    }
}

/// Begins `sums = left · rightᵀ` for two tiles, as a batch of its own.
#[cube]
fn score(sums: &Sums, left: usize, right: usize, #[comptime] form: Form) {
    sums.multiply(&Factor::new(left, true), &Factor::new(right, true), false, form.width);
    finish_products();
}

/// Writes a tile of sums, through the shared memory at `address`, which nothing else may use any more.
#[cube]
fn store_tile(
    map: &Map,
    tile: &Place,
    values: &Array<f32>,
    address: usize,
    #[comptime] form: Form,
) {
    let warp = warp();
    let row = tile.row + warp * WARP_ROWS;
    let mut outbox = Outbox::new(address, warp, comptime!(form.width / PANEL));
    let writing = comptime!(Writing { dtype: form.dtype, add: false });
    outbox.send(values, map, &tile_at(tile.matrix, tile.head, row), form.width, writing);
    outbox.wait_until_sent();
}

/// The same value for both of a thread's rows.
#[cube]
fn for_both_rows(value: f32) -> Array<f32> {
    let mut both = Array::<f32>::new(2usize);
    both[0] = value;
    both[1] = value;
    both
}

/// The value of the thread whose lane differs from this one's in the bits of `distance`.
#[cube]
fn of_neighbour(value: f32, #[comptime] distance: usize) -> f32 {
    let other: f32;
    gpu_asm!(
        "shfl.sync.bfly.b32 {other}, {value}, {distance}, 31, -1;",
        other = out(_) other, value = in(_) value, options(nomem),
    );
    other
}

/// Over the four threads that share a row.
#[cube]
fn row_sum(value: f32) -> f32 {
    let of_two = value + of_neighbour(value, 1usize);
    of_two + of_neighbour(of_two, 2usize)
}

#[cube]
fn row_max(value: f32) -> f32 {
    let of_two = value.max(of_neighbour(value, 1usize));
    of_two.max(of_neighbour(of_two, 2usize))
}

/// In one instruction, to two units in the last place.
#[cube]
fn power_of_two(exponent: f32) -> f32 {
    let power: f32;
    gpu_asm!(
        "ex2.approx.ftz.f32 {power}, {exponent};",
        power = out(_) power, exponent = in(_) exponent, options(pure, nomem),
    );
    power
}

/// On the diagonal, takes out the scores of keys that come after their query.
#[cube]
fn mask(scores: &mut Array<f32>, #[comptime] rows_are_queries: bool) {
    #[unroll]
    for at in 0..SCORES {
        let row = own_row(comptime!(row_of(at)));
        let is_seen = if rows_are_queries { own_column(at) <= row } else { row <= own_column(at) };
        scores[at] = select(is_seen, scores[at], crate::lanes::LOWEST);
    }
}
