//! Training strategies, one to a file, written against the engine's public API alone.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod async_diloco;
mod common;
mod ddp;
mod demo;
mod diloco;
mod fedadam;
mod fedavg;
mod gossip;
mod muloco;
mod noloco;
mod parameter_server;
mod power_sgd;
mod sparse_loco;
mod sparta;
mod streaming_diloco;

pub use async_diloco::AsyncDiloco;
pub use ddp::Ddp;
pub use demo::Demo;
pub use diloco::Diloco;
pub use fedadam::FedAdam;
pub use fedavg::{FedAvg, Grouping, Islands};
pub use gossip::{Gossip, Topology};
pub use muloco::muloco;
pub use noloco::Noloco;
pub use parameter_server::{Consistency, ServerSgd};
pub use power_sgd::PowerSgd;
pub use sparse_loco::sparse_loco;
pub use sparta::{Selection, Selector, Sparta};
pub use streaming_diloco::{Split, StreamingDiloco};
