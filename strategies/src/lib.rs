//! Training strategies, one to a file, written against the engine's public API alone.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod ddp;
mod diloco;
mod fedavg;
mod sparta;

pub use ddp::Ddp;
pub use diloco::Diloco;
pub use fedavg::{FedAvg, Grouping, Islands};
pub use sparta::{Selection, Selector, Sparta};

fn check_sync_every(steps: u64) -> manynode_engine::Result<()> {
    manynode_engine::require(steps > 0, "strategy.sync_every", "1 or more", steps)
}
