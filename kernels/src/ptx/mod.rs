//! The instructions of NVIDIA's Hopper cards (H100, H200) that CubeCL does not offer, as inline PTX.
//!
//! CubeCL's fragments reach only a part of these cards' rate. The rest takes two things: a copy
//! engine that brings matrices into shared memory by itself, and `wgmma`, with which a *warpgroup* of
//! four warps multiplies straight from there. Both work on *panels* of 64 rows of 128 bytes.
//!
//! Addresses in shared memory are plain numbers of bytes here. Never give `gpu_asm!` a mutable
//! variable: it would pass the variable's address.

mod copy_engine;
mod ring;
mod sums;

use burn::tensor::{DType, Device};
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;

pub(crate) use self::copy_engine::{
    Map, Outbox, Place, Writing, load_panel, load_run, map, prefetch_map,
};
pub(crate) use self::ring::{Barrier, Ring};
pub(crate) use self::sums::{
    Factor, Sums, finish_products, halves, own_column, own_row, row_of, start_products,
    wait_for_products,
};
use crate::device;

pub(crate) const WARP: usize = 32;
pub(crate) const WARPGROUP: usize = 4 * WARP;
/// The rows of a panel, and the half-precision values in each.
pub(crate) const PANEL: usize = 64;
pub(crate) const ROW_BYTES: usize = 128;
pub(crate) const PANEL_BYTES: usize = PANEL * ROW_BYTES;
/// The rows of a product that each warp of a warpgroup holds.
pub(crate) const WARP_ROWS: usize = 16;
/// Panels start at multiples of this many bytes, since their layout repeats every eight rows.
pub(crate) const PANEL_ALIGNMENT: usize = 8 * ROW_BYTES;

/// Whether the kernels that are built from this module can multiply this type on `device`.
pub(crate) fn multiplies(device: &Device, dtype: DType) -> bool {
    // Later generations have dropped `wgmma` again.
    let is_hopper =
        device::properties(device).is_some_and(|it| it.identity.fingerprint == "ptx_sm90");
    cfg!(feature = "cuda") && is_hopper && matches!(dtype, DType::F16 | DType::BF16)
}

/// What PTX calls a float type.
pub(crate) fn type_name(dtype: ElemType) -> &'static str {
    match dtype {
        ElemType::Float(FloatKind::F16) => "f16",
        ElemType::Float(FloatKind::BF16) => "bf16",
        _ => "f32",
    }
}

/// The address of this many bytes of shared memory, at the start of a panel.
#[cube]
pub(crate) fn shared_memory(#[comptime] bytes: usize) -> usize {
    let memory = Shared::<[u32]>::new_aligned_slice(comptime!(bytes / 4), PANEL_ALIGNMENT);
    let pointer = memory.as_slice().as_ptr();
    let address: usize;
    gpu_asm!(
        "{{ .reg .u64 wide; cvta.to.shared.u64 wide, {pointer}; cvt.u32.u64 {address}, wide; }}",
        address = out(_) address, pointer = in(_) pointer,
    );
    address
}

/// This thread's warp. Taking it from the first lane tells the compiler that all lanes agree.
#[cube]
pub(crate) fn warp() -> usize {
    let own = UNIT_POS as usize / WARP;
    let common: usize;
    gpu_asm!(
        "shfl.sync.idx.b32 {common}, {own}, 0, 31, -1;",
        common = out(_) common, own = in(_) own, options(nomem),
    );
    common
}

/// This thread's place in its warp.
#[cube]
pub(crate) fn lane() -> usize {
    UNIT_POS as usize % WARP
}
