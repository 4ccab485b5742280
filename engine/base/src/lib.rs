//! What every part of manynode shares: errors, settings, units, random keys and durable files.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod cache;
mod device_error;
pub mod durable;
mod error;
pub mod host_memory;
mod key;
pub mod listener;
pub mod settings;
pub mod text;

pub use cache::cache_folder;
pub use device_error::DeviceError;
pub use error::{Error, Result, require};
pub use host_memory::format_bytes;
pub use key::Key;
