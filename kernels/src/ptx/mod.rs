//! The instructions of NVIDIA's cards that CubeCL does not offer, as inline PTX.
//!
//! CubeCL's fragments reach only a part of these cards' rate. The rest takes copies that bring
//! matrices into shared memory in the background, and products that leave their sums in known registers.
//! Matrices lie there as *panels* of 64 rows of 128 bytes, and a *warpgroup* of four warps takes 64 rows.
//!
//! | | Copies | Products |
//! | --- | --- | --- |
//! | From Ampere on | Each thread's own, with `cp.async` | `mma.sync`, from registers that `ldmatrix` fills |
//! | Hopper | By a copy engine (TMA) | `wgmma`, in the background and straight from the panels |
//!
//! Addresses in shared memory are plain numbers of bytes here. Never give `gpu_asm!` a mutable
//! variable: it would pass the variable's address.

mod copy_engine;
pub(crate) mod mma;
mod panels;
mod ring;
mod sums;
mod thread_copies;
mod wgmma;

use burn::tensor::{DType, Device};
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;

pub(crate) use self::copy_engine::{
    Map, Outbox, SQUARES_IN_SLOT, Writing, prefetch_map, put_square,
};
pub(crate) use self::panels::{
    Bind, Copies, Factor, Place, SLOT_BYTES, factor_place, put_floats, slot_floats,
};
pub(crate) use self::ring::{Barrier, Ring};
pub(crate) use self::sums::{Halves, Sums, halves, own_column, own_row, row_of};
pub(crate) use self::thread_copies::{Region, commit_copies, wait_for_copies};
pub(crate) use self::wgmma::{finish_products, start_products, wait_for_products};
use crate::hardware;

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

/// The first cards that have a set of instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Generation {
    Ampere,
    Hopper,
}

impl Generation {
    /// Whether its kernels can multiply this type on `device`.
    pub(crate) fn multiplies(self, device: &Device, dtype: DType) -> bool {
        let capability = hardware::cuda_capability(device);
        let is_there = match self {
            Self::Ampere => capability >= Some(80),
            // Later generations have dropped `wgmma` again.
            Self::Hopper => capability == Some(90),
        };
        cfg!(feature = "cuda") && is_there && matches!(dtype, DType::F16 | DType::BF16)
    }

    pub(crate) fn is_hopper(self) -> bool {
        self == Self::Hopper
    }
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

#[cube]
pub(crate) fn sync_warp() {
    gpu_asm!("bar.warp.sync -1;");
}
