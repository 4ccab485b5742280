//! Products of one warp (`mma.sync`), in *squares* of 16 x 16 values that it holds in registers.

use cubecl::prelude::*;

use super::panels::piece_address;
use super::sums::{STEP, registers};
use super::{Factor, Halves, PANEL, PANEL_BYTES, Sums, WARP, WARP_ROWS, lane};

/// The side of a square.
pub(crate) const SQUARE: usize = STEP;

/// The square of a factor that starts at these indices.
///
/// `ldmatrix` loads it as four quarters, and every eight lanes name the rows of one. A left factor
/// wants the outer index to change first among them, and a right one the inner index.
#[cube]
pub(crate) fn square(
    factor: &Factor,
    #[comptime] outer: usize,
    #[comptime] inner: usize,
    #[comptime] is_left: bool,
) -> Halves {
    let top = comptime!(if factor.rows_are_outer { outer } else { inner });
    let column = comptime!(if factor.rows_are_outer { inner } else { outer });
    let rows_change_first = comptime!(is_left == factor.rows_are_outer);
    let first = lane() / 8 % 2;
    let second = lane() / 16;
    let row = lane() % 8 + 8 * if rows_change_first { first } else { second };
    let piece = comptime!(column % PANEL / 8) + if rows_change_first { second } else { first };
    // As a part of the instruction, this takes no register for each square.
    let offset = comptime!(column / PANEL * PANEL_BYTES + top * factor.row_bytes);
    let turn = comptime!(if factor.rows_are_outer { "" } else { ".trans" });
    let values: Halves;
    gpu_asm!(
        "ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {values}, [{address}+{offset}];",
        values = out(_) values, address = in(_) piece_address(factor.address, row, piece, factor.row_bytes),
        options(readonly),
    );
    values
}

/// Adds `left · right` to square number `number` of the sums.
#[cube]
pub(crate) fn add_product(sums: &Sums, #[comptime] number: usize, left: Halves, right: Halves) {
    let half_type = comptime!(sums.half_type);
    let first = comptime!(registers(sums.name, 8 * number..8 * number + 4));
    let second = comptime!(registers(sums.name, 8 * number + 4..8 * number + 8));
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.{half_type}.{half_type}.f32",
        "{first}, {{{left_0}, {left_1}, {left_2}, {left_3}}}, {{{right_0}, {right_1}}}, {first};",
        "mma.sync.aligned.m16n8k16.row.col.f32.{half_type}.{half_type}.f32",
        "{second}, {{{left_0}, {left_1}, {left_2}, {left_3}}}, {{{right_2}, {right_3}}}, {second};",
        left_0 = in(_) left.extract(0usize), left_1 = in(_) left.extract(1usize),
        left_2 = in(_) left.extract(2usize), left_3 = in(_) left.extract(3usize),
        right_0 = in(_) right.extract(0usize), right_1 = in(_) right.extract(1usize),
        right_2 = in(_) right.extract(2usize), right_3 = in(_) right.extract(3usize),
        options(nomem),
    );
}

/// Adds this warp's part of a warpgroup's product. The rows of `left` must be outer.
#[cube]
pub(super) fn multiply(sums: &Sums, left: &Factor, right: &Factor, #[comptime] inner: usize) {
    let warp_bytes = comptime!(WARP_ROWS * left.row_bytes);
    let own_rows = Factor::new(left.address + UNIT_POS as usize / WARP * warp_bytes, true);
    #[unroll]
    for step in 0..comptime!(inner / STEP) {
        add_step(sums, square(&own_rows, 0usize, comptime!(step * STEP), true), right, step);
    }
}

#[cube]
pub(super) fn multiply_held(sums: &Sums, left: &Array<Halves>, right: &Factor) {
    #[unroll]
    for step in 0..comptime!(PANEL / STEP) {
        add_step(sums, left[step], right, step);
    }
}

#[cube]
fn add_step(sums: &Sums, left: Halves, right: &Factor, #[comptime] step: usize) {
    #[unroll]
    for number in 0..comptime!(sums.columns / SQUARE) {
        let outer = comptime!(number * SQUARE);
        add_product(sums, number, left, square(right, outer, comptime!(step * STEP), false));
    }
}
