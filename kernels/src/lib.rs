//! Device operations on `[nodes, width]` buffers, and fused layers that run many nodes at once.
//!
//! Every operation has a CubeCL kernel and a vectorised, parallel CPU version, side by side in one
//! file. They work in place and sum in a fixed order. This crate is a part of `manynode`; only
//! what that crate re-exports is stable.

#![expect(unsafe_code, reason = "kernels launch unchecked and use raw pointers")]

mod block;
pub mod control;
mod cpu;
pub mod device;
mod family;
mod fragments;
mod hardware;
mod lanes;
mod launch;
pub mod layers;
mod matrices;
mod note;
mod ops;
mod precision;
mod ptx;
mod random;
mod rows;
#[cfg(feature = "stand-in")]
pub mod stand_in;
mod team;

pub use block::Block;
pub use family::KernelFamily;
pub use manynode_base::DeviceError as Error;
pub use ops::{
    arithmetic::{Operand, Operation, apply},
    compress::{Codec, Feedback, MiniFloat, Rounding, compress},
    fold::{Fold, fold},
    guard::{Fault, Guard, Policy, Status},
    mask::{Mask, masked_reduce},
    newton_schulz::newton_schulz,
    noise::{perturb, recombine},
    optimizer::{RowStep, Rule, Step, optimizer_step},
    outer::{OuterSgd, outer_step},
    quantise::{SENT_ZERO, quantise_to_bin_means},
    reduce::{all_reduce, reduce},
    reduction::{Group, Reduction},
    scale::scale,
    tiling::Tiling,
    transpose::transposed,
    trimmed_mean::trimmed_mean,
};
pub use precision::Precision;
pub use random::Permutation;
pub use rows::{
    CPU_PIECE, Porter, Rows, Storage, Stretch, Trip, Usage, Waiting, cut, piece_len, piece_len_of,
};

/// The result of a device operation.
pub type Result<T> = std::result::Result<T, Error>;
