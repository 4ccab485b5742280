//! The core of manynode: a fleet of model replicas as rows of device buffers, the collectives that
//! join them, the clock that charges for it, and the training loop.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod aggregation;
mod arrivals;
mod checkpoint;
mod cluster;
mod collectives;
mod compression;
mod data;
mod fleet;
mod history;
mod locking;
mod memory;
mod metrics;
mod model;
mod muon;
mod observer;
mod optimizer;
mod pieces;
mod planning;
mod precision;
mod roster;
mod run;
mod schedule;
pub mod server;
mod spread;
mod state;
mod strategy;
mod syncer;
mod tile_compression;
mod trainer;
pub mod weights;
mod work;
pub mod world;

pub use aggregation::Aggregation;
pub use checkpoint::{Cadence, Checkpoints, Resumed, Snapshot, Stored};
pub use cluster::{
    Activity, AllGather, AllReduce, Cluster, Collection, Corruption, Failure, Ledger, NodeHardware,
    NodeTime, Overheads, PerNode, Retimed, Timeline,
};
pub use collectives::{Collectives, Exchange, Measured, Network};
pub use compression::{Compression, Route};
pub use data::{Cohort, Dataset, Partition, count_clients};
pub use fleet::{Fleet, Placement};
pub use history::History;
pub use manynode_kernels::{
    Mask, Permutation, Precision, Rows, Tiling, control, device, layers, perturb, recombine,
};
pub use memory::Footprint;
pub use metrics::{Evaluation, Record};
pub use model::{
    Binding, Layout, Model, ModelSize, Pass, PassMemory, Score, Span, cast, require_bindable,
};
pub use muon::{Muon, MuonMatrices, MuonPolynomial, MuonScale};
pub use observer::{Observer, Probe};
pub use optimizer::{
    Adagrad, Adam, Decay, InnerOptimizer, Moment, Optimizer, OptimizerDefaults, OuterOptimizer,
    RmsProp, Sgd, Timescale, Update,
};
pub use pieces::{Columns, row_blocks};
pub use planning::{Estimate, Pace, Plan};
pub use run::{Costs, Outcome, Run, RunInternals, UNKNOWN_CHECKSUM};
pub use schedule::Schedule;
pub use spread::Spread;
pub use state::{Scope, State};
pub use strategy::{Asynchronous, Chain, Communication, Strategy};
pub use syncer::Syncer;
pub use tile_compression::TileCompression;
pub use trainer::{Length, Settings as TrainerSettings, Trainer};
pub use work::Quota;

/// Defines a builder method for each named field.
#[macro_export]
macro_rules! setters {
    ($($(#[$doc:meta])+ $field:ident: $type:ty,)+) => {$(
        $(#[$doc])+
        #[must_use]
        pub fn $field(self, $field: $type) -> Self {
            Self { $field: $field.into(), ..self }
        }
    )+};
}
