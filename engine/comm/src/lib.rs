//! How values cross between nodes: collectives, compression, and the processes that share a run.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod aggregation;
mod collectives;
mod compression;
mod state;
pub mod world;

pub use aggregation::Aggregation;
pub use collectives::{Collectives, Exchange, Faulty, Measured, Network, Outline, Shares, packing};
pub use compression::{Compression, Route};
pub use state::{Scope, State, StateKind};
pub use world::World;
