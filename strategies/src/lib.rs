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

use manynode_engine::{Exchange, Fleet, Result, require};

fn check_sync_every(steps: u64) -> Result<()> {
    require(steps > 0, "strategy.sync_every", "1 or more", steps)
}

/// Weights nodes by their examples. An even split that leaves a remainder still counts as even.
fn weighted_by_shard(exchange: Exchange, fleet: &Fleet) -> Exchange {
    let sizes = fleet.shard_sizes();
    let smallest = sizes.iter().min().map_or(0, |&size| size);
    match sizes.iter().all(|size| size - smallest <= 1) {
        true => exchange,
        false => exchange.weighted(sizes.iter().map(|&size| size as f64).collect()),
    }
}
