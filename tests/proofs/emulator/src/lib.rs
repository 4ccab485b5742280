//! A CUDA driver whose one card is an interpreter of PTX, so that the real binary runs without a GPU.
//!
//! It is stricter than a card. It ends the process if warps race on shared memory, if a copy is read
//! before it was waited for, if an address is not aligned, or if `ldmatrix` or `cp.async` meets a
//! bank conflict. It does not know Hopper's own instructions.
//!
//! | Variable | Meaning |
//! | --- | --- |
//! | `EMULATED_CARD` | The card's compute capability, such as `89` |
//! | `EMULATED_DRIVER` | The version of CUDA that the driver offers, such as `12040` |
//! | `EMULATED_SKIP` | Instructions that start with this do nothing, as on a faulty card |
//! | `EMULATED_IDLE` | If it is set, kernels are loaded and never run |
//! | `EMULATED_PTX` | A folder that gets the text of each kernel |

#![expect(unsafe_code, reason = "the driver's interface is C's, and device addresses are pointers")]

mod arithmetic;
mod driver;
mod memory;
mod number;
mod opcode;
mod program;
mod workgroup;

const WARP: usize = 32;

/// What a kernel did wrong.
type Result<T> = std::result::Result<T, String>;
