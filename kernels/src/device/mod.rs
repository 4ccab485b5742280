//! Devices: which there are, and what each can do.

#[cfg(feature = "cuda")]
mod cuda;
mod discovery;
mod display;
mod peak;

pub use self::discovery::{DeviceInfo, release_memory};
pub use self::display::silence_display_probe;
pub use self::peak::peak_operations;
pub use crate::cpu::pool::release_host_memory;
pub use crate::hardware::{
    binding_limit, card_name, gpu_memory, is_cpu, is_software, reserved_memory, synchronise,
};
