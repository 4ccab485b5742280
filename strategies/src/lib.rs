//! Training strategies, one to a file, written against the engine's public API.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod async_diloco;
mod ddp;
mod decoupled_diloco;
mod demo;
mod des_loc;
mod diloco;
mod fedadam;
mod fedavg;
mod gossip;
mod mt_dao;
mod muloco;
mod noloco;
mod overlapped_diloco;
mod parameter_server;
mod parts;
mod power_sgd;
mod sparse_loco;
mod sparta;
mod streaming_diloco;

use std::sync::Arc;

use manynode_base::settings::{Section, Settings};
use manynode_train::{InnerOptimizer, Muon, Strategy};

pub use async_diloco::AsyncDiloco;
pub use ddp::Ddp;
pub use decoupled_diloco::DecoupledDiloco;
pub use demo::Demo;
pub use des_loc::DesLoc;
pub use diloco::Diloco;
pub use fedadam::FedAdam;
pub use fedavg::{FedAvg, Grouping, Islands};
pub use gossip::{Gossip, Topology};
pub use mt_dao::MtDao;
pub use muloco::muloco;
pub use noloco::Noloco;
pub use overlapped_diloco::OverlappedDiloco;
pub use parameter_server::{Consistency, ServerSgd};
pub use parts::fragments::Split;
pub use parts::{Compressor, DeltaCompression, Participation, SharedWeights};
pub use power_sgd::PowerSgd;
pub use sparse_loco::sparse_loco;
pub use sparta::{Selection, Selector, Sparta};
pub use streaming_diloco::StreamingDiloco;

/// A value of `strategy.kind`.
pub struct Kind {
    /// That value.
    pub name: &'static str,
    /// Reads the other keys of `[strategy]`.
    pub read: Read,
    /// The Muon that it needs for the matrices, whatever `optimizer.kind` is.
    pub muon: Option<fn() -> Muon>,
}

type Read = fn(&mut Section, &InnerOptimizer) -> Arc<dyn Strategy>;

/// The built-in strategies.
pub const KINDS: &[Kind] = &[
    kind("ddp", read::<Ddp>),
    kind("fedavg", read::<FedAvg>),
    kind("diloco", read::<Diloco>),
    kind("sparta", |it, _| Arc::new(Sparta::read(it))),
    kind("sparta-diloco", |it, _| Arc::new(sparta::read_with_diloco(it))),
    kind("demo", |it, inner| Arc::new(demo::read(it, inner))),
    kind("streaming-diloco", read::<StreamingDiloco>),
    kind("sparse-loco", |it, _| Arc::new(sparse_loco::read(it))),
    Kind { muon: Some(muloco::muon), ..kind("muloco", |it, _| Arc::new(muloco::read(it))) },
    kind("power-sgd", read::<PowerSgd>),
    kind("gossip", read::<Gossip>),
    kind("noloco", read::<Noloco>),
    kind("fedadam", read::<FedAdam>),
    kind("async-diloco", read::<AsyncDiloco>),
    kind("parameter-server", read::<ServerSgd>),
    kind("des-loc", read::<DesLoc>),
    kind("mt-dao", read::<MtDao>),
    kind("decoupled-diloco", read::<DecoupledDiloco>),
    kind("eager-diloco", read::<OverlappedDiloco>),
    kind("delayed-diloco", |it, _| Arc::new(OverlappedDiloco::delayed(20).read_settings(it))),
];

const fn kind(name: &'static str, read: Read) -> Kind {
    Kind { name, read, muon: None }
}

fn read<S>(section: &mut Section, _: &InnerOptimizer) -> Arc<dyn Strategy>
where
    S: Strategy + Settings + Default + 'static,
{
    Arc::new(S::default().read_settings(section))
}
