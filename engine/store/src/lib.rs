//! What manynode keeps on disk: weights and checkpoints.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod checkpoint;
mod history;
pub mod weights;

pub use checkpoint::{Cadence, Checkpoints, LENGTH_KEYS, Resumed, Snapshot, Stored};
pub use history::History;
