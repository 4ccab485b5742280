//! Built-in environments and games.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

pub mod environments;
pub mod games;
mod normaliser;

pub use normaliser::{Normaliser, add_to_tally, empty_tally, merge_tallies};
