//! Attention in half precision on NVIDIA's cards from Ampere on.
//!
//! A workgroup is one warpgroup. It keeps one tile of 64 positions in shared memory, and copies
//! bring the tiles that this one meets. Scores stay in registers from one product to the next. Several
//! workgroups share a multiprocessor, so one takes its softmax while another multiplies.
//!
//! Positions past the end of a sequence read as zeros, which need no mask: no real query sees such a
//! key, and such a query has no gradient. The logarithms of the sums have base two here.

mod backward;
mod forward;
mod keys;

use std::f32::consts::LOG2_E;

use burn::tensor::{DType, Device};
use cubecl::ir::ElemType;
use cubecl::prelude::*;

pub(super) use self::backward::backward;
pub(super) use self::forward::forward;
use super::{Sizes, SizesExpand};
use crate::matrices::Grid;
use crate::ptx::*;

/// The sums of wider heads do not fit in a thread's registers.
const WIDEST_HEAD: usize = 2 * PANEL;
/// Each thread's scores in a tile.
const SCORES: usize = PANEL / 2;
const STAGES: usize = 2;

pub(super) fn takes(
    generation: Generation,
    head_width: usize,
    dtype: DType,
    device: &Device,
) -> bool {
    // Copies want each head to start at a multiple of 16 bytes.
    let fits = head_width.is_multiple_of(8) && head_width <= WIDEST_HEAD;
    fits && generation.multiplies(device, dtype)
}

/// What the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Form {
    /// Of a head, with zeros added up to whole panels.
    width: usize,
    dtype: ElemType,
    generation: Generation,
}

impl Form {
    fn new(sizes: Sizes, dtype: ElemType, generation: Generation) -> Self {
        Self { width: sizes.head_width.next_multiple_of(PANEL), dtype, generation }
    }

    fn tile_bytes(self) -> usize {
        self.width / PANEL * PANEL_BYTES
    }
}

/// With arbitrary values.
#[cube]
fn declare(
    #[comptime] name: &'static str,
    #[comptime] columns: usize,
    #[comptime] form: Form,
) -> Sums {
    Sums::declare(name, columns, comptime!(type_name(form.dtype)), form.generation)
}

impl Sizes {
    /// A buffer of queries, keys and values, for copies of this many rows.
    fn bind_qkv<C: Bind>(self, buffer: &BufferArg, form: Form, rows: usize) -> C::RuntimeArg {
        let grid = Grid::dense(self.sequences, self.length, self.columns());
        C::bind(buffer, form.dtype, grid, self.heads + 2 * self.kv_heads, rows)
    }

    /// The same for a buffer of results.
    fn bind_output<C: Bind>(self, buffer: &BufferArg, form: Form, rows: usize) -> C::RuntimeArg {
        let grid = Grid::dense(self.sequences, self.length, self.width());
        C::bind(buffer, form.dtype, grid, self.heads, rows)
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
fn load_tile<C: Copies>(
    address: usize,
    heads: &C,
    tile: &Place,
    filled: &Barrier,
    #[comptime] form: Form,
) {
    #[unroll]
    for panel in 0..comptime!(form.width / PANEL) {
        let column = comptime!(panel * PANEL).runtime();
        let place = Place { matrix: tile.matrix, row: tile.row, head: tile.head, column };
        C::load_panel(heads, &place, address + comptime!(panel * PANEL_BYTES), filled);
    }
}

/// A workgroup's shared memory: its own tiles, and then stages for the pairs of tiles that they meet.
#[derive(CubeType)]
struct Memory {
    own: usize,
    ring: Ring,
    #[cube(comptime)]
    form: Form,
}

#[cube]
impl Memory {
    /// Each stage has `spare_bytes` after its tiles.
    fn new(
        #[comptime] own_tiles: usize,
        #[comptime] spare_bytes: usize,
        #[comptime] form: Form,
    ) -> Memory {
        let own_bytes = comptime!(own_tiles * form.tile_bytes());
        let stage_bytes =
            comptime!((2 * form.tile_bytes() + spare_bytes).next_multiple_of(PANEL_ALIGNMENT));
        let own = shared_memory(comptime!(own_bytes + Ring::bytes(STAGES, stage_bytes)));
        let ring = Ring::new(own + own_bytes, STAGES, stage_bytes, 1usize, form.generation);
        Memory { own, ring, form }
    }

    /// Begins to load own tile number `at`, which arrives with the first stage. Returns its address.
    fn load_own<C: Copies>(&self, #[comptime] at: usize, heads: &C, place: &Place) -> usize {
        let address = self.own + comptime!(at * self.form.tile_bytes());
        if self.ring.fills_here() {
            load_tile::<C>(address, heads, place, &self.ring.filled(0usize), self.form);
        }
        address
    }
}

/// Begins `sums = left · rightᵀ` for two tiles, as a batch of its own.
#[cube]
fn score(sums: &Sums, left: usize, right: usize, #[comptime] form: Form) {
    sums.multiply(&Factor::new(left, true), &Factor::new(right, true), false, form.width);
    finish_products(form.generation);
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
