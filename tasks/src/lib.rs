//! Built-in models, data readers, environments and games.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

pub mod data;
pub mod environments;
pub mod games;
pub mod hub;
pub mod models;
mod normaliser;
mod progress;
mod target_scale;

pub use normaliser::Normaliser;
#[doc(hidden)]
pub use target_scale::TargetScale;
