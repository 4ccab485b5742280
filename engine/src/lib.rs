//! The core of manynode: a fleet of model replicas as rows of device buffers, the collectives that
//! join them, the clock that charges for it, and the training loop.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod checkpoint;
mod cluster;
mod collectives;
mod compression;
mod data;
mod error;
mod fleet;
mod memory;
mod metrics;
mod model;
mod muon;
mod optimizer;
mod precision;
mod roster;
mod run;
mod schedule;
mod state;
mod strategy;
mod trainer;
pub mod weights;

pub use checkpoint::{Checkpoints, Resumed};
pub use cluster::{AllReduce, Cluster, Failure, NodeTime, PerNode};
pub use collectives::{Collectives, Exchange};
pub use compression::Compression;
pub use data::{Dataset, Partition};
pub use error::{Error, Result, require};
pub use fleet::Fleet;
pub use manynode_kernels::{Key, Mask, Permutation, Rows, Tiling, device, layers};
pub use memory::{Footprint, format_bytes};
pub use metrics::{Evaluation, Observer, Record};
pub use model::{Layout, Model, Pass, Score, Span};
pub use muon::Muon;
pub use optimizer::{Adagrad, Adam, Decay, Optimizer, RmsProp, Sgd, Update};
pub use precision::Precision;
pub use run::{Outcome, Run};
pub use schedule::Schedule;
pub use state::{Scope, State};
pub use strategy::{Asynchronous, Chain, Communication, Strategy};
pub use trainer::Trainer;
