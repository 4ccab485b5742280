//! Hopper's products, which run in the background. Earlier cards have nothing to start or to wait for.

use cubecl::prelude::*;

use super::sums::{STEP, registers};
use super::{Factor, Generation, Halves, PANEL, PANEL_ALIGNMENT, PANEL_BYTES, ROW_BYTES, Sums};

/// The upper half of an operand's descriptor: the distance from eight rows to the next eight, in
/// pieces of 16 bytes, and the layout that the copy engine writes.
const LAYOUT: usize = (PANEL_ALIGNMENT / 16) | (1 << 30);

/// The lower half of the descriptor for one step, in pieces of 16 bytes: its address, and the
/// distance between panels.
#[cube]
fn descriptor(factor: &Factor, #[comptime] step: usize) -> usize {
    let inner = comptime!(step * STEP);
    let offset = comptime!(if factor.rows_are_outer {
        inner / PANEL * PANEL_BYTES + inner % PANEL * 2
    } else {
        inner * ROW_BYTES
    });
    factor.address / 16 + comptime!(offset / 16 + ((PANEL_BYTES / 16) << 16))
}

/// The instruction and its first operand.
fn wgmma(name: &str, columns: usize, half_type: &str) -> String {
    let sums = registers(name, 0..columns / 2);
    format!("wgmma.mma_async.sync.aligned.m64n{columns}k{STEP}.f32.{half_type}.{half_type} {sums}")
}

#[cube]
pub(super) fn multiply(
    sums: &Sums,
    left: &Factor,
    right: &Factor,
    add: bool,
    #[comptime] inner: usize,
) {
    let instruction = comptime!(wgmma(sums.name, sums.columns, sums.half_type));
    let turn_left = comptime!(u8::from(!left.rows_are_outer));
    let turn_right = comptime!(u8::from(!right.rows_are_outer));
    #[unroll]
    for step in 0..comptime!(inner / STEP) {
        gpu_asm!(
            "{{ .reg .b64 left, right; .reg .pred adds; setp.ne.u32 adds, {add}, 0;",
            "mov.b64 left, {{{left}, {LAYOUT}}}; mov.b64 right, {{{right}, {LAYOUT}}};",
            "{instruction}, left, right, adds, 1, 1, {turn_left}, {turn_right}; }}",
            left = in(_) descriptor(left, step), right = in(_) descriptor(right, step),
            add = in(_) adds_in_step(add, step),
        );
    }
}

#[cube]
pub(super) fn multiply_held(sums: &Sums, left: &Array<Halves>, right: &Factor, add: bool) {
    let instruction = comptime!(wgmma(sums.name, sums.columns, sums.half_type));
    let turn_right = comptime!(u8::from(!right.rows_are_outer));
    #[unroll]
    for step in 0..comptime!(PANEL / STEP) {
        gpu_asm!(
            "{{ .reg .b64 right; .reg .pred adds; setp.ne.u32 adds, {add}, 0;",
            "mov.b64 right, {{{right}, {LAYOUT}}};",
            "{instruction}, {left}, right, adds, 1, 1, {turn_right}; }}",
            left = in(_) left[step], right = in(_) descriptor(right, step),
            add = in(_) adds_in_step(add, step),
        );
    }
}

/// Only a product's first step may replace the sums.
#[cube]
fn adds_in_step(add: bool, #[comptime] step: usize) -> u32 {
    if comptime!(step == 0) { u32::cast_from(add) } else { 1u32.runtime() }
}

/// Comes before a batch of products, after the last change to the registers that they use.
#[cube]
pub(crate) fn start_products(#[comptime] generation: Generation) {
    if comptime!(generation.is_hopper()) {
        gpu_asm!("wgmma.fence.sync.aligned;");
    }
}

/// Closes a batch of products.
#[cube]
pub(crate) fn finish_products(#[comptime] generation: Generation) {
    if comptime!(generation.is_hopper()) {
        gpu_asm!("wgmma.commit_group.sync.aligned;");
    }
}

/// Waits until at most the last `running` batches are not done.
#[cube]
pub(crate) fn wait_for_products(#[comptime] running: usize, #[comptime] generation: Generation) {
    if comptime!(generation.is_hopper()) {
        gpu_asm!("wgmma.wait_group.sync.aligned {running};");
    }
}
