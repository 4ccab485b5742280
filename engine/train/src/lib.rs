//! A fleet of model replicas as rows of device buffers, its optimizers and strategies, and the training loop.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod data;
mod fleet;
mod locking;
mod memory;
mod metrics;
mod model;
mod observer;
mod optimizer;
pub mod panics;
mod pieces;
mod planning;
mod roster;
mod run;
mod schedule;
mod spread;
mod step;
mod strategy;
mod tile_compression;
mod trainer;
mod work;
pub mod workflow;

pub use data::{BatchSizes, Cohort, DataSource, Dataset, Partition, count_clients};
pub use fleet::{Fleet, Order, Placement, Timescale};
pub use locking::with_lock;
pub use memory::{Arrangement, Footprint, Overflow, StrategyMemory};
pub use metrics::{Evaluation, Record};
pub use model::{
    Binding, Foreign, ForeignPass, Layout, Model, ModelSize, Pass, PassMemory, Score, Span, cast,
    require_bindable,
};
pub use observer::{Observer, Probe};
pub use optimizer::{
    Adagrad, Adam, Decay, InnerOptimizer, Moment, Muon, MuonMatrices, MuonPolynomial, MuonScale,
    Optimizer, OptimizerDefaults, OuterOptimizer, RmsProp, Sgd, Update,
};
pub use pieces::{Columns, row_blocks};
pub use planning::{Estimate, Pace, Plan, strategy_memory};
pub use run::{Outcome, Run, Sizing, TrainingRun, internals};
pub use schedule::Schedule;
pub use spread::Spread;
pub use strategy::{Asynchronous, Chain, Communication, Strategy, Syncer};
pub use tile_compression::TileCompression;
pub use trainer::{Length, RealModel, Settings as TrainerSettings, TimedSteps, Trainer};
pub use work::Quota;

// What its own signatures name of the crates below, so that a strategy or a task needs only this one.
pub use manynode_cluster::{
    Activity, AllGather, AllReduce, Cluster, Collection, Corruption, Failure, Layers, Ledger,
    NodeTime, Overheads, PerNode, Retimed, Timeline,
};
pub use manynode_comm::{
    Aggregation, Collectives, Compression, Exchange, Measured, Network, Route, Scope, State,
    StateKind, World, world,
};
pub use manynode_kernels::{
    Mask, Permutation, Precision, Rows, Tiling, control, device, layers, perturb, recombine,
    transposed,
};
pub use manynode_store::{Cadence, Checkpoints, History, Resumed, Snapshot, Stored, weights};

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
