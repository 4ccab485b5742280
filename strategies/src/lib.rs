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
use manynode_train::{Communication, InnerOptimizer, Muon, Strategy};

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

/// Reads the keys of one `strategy.kind`. It may draw on the inner optimizer, or replace it.
type Read = fn(&mut Section, &mut InnerOptimizer) -> Arc<dyn Strategy>;

/// The built-in strategies, by their `strategy.kind`.
#[doc(hidden)]
pub const KINDS: &[(&str, Read)] = &[
    ("ddp", read::<Ddp>),
    ("fedavg", read::<FedAvg>),
    ("diloco", read::<Diloco>),
    ("sparta", |it, _| Arc::new(Sparta::read(it))),
    ("sparta-diloco", |it, _| Arc::new(Sparta::read(it).then(Diloco::default().read_settings(it)))),
    ("demo", |it, inner| Arc::new(Demo::new().weight_decay(inner.weight_decay).read_settings(it))),
    ("streaming-diloco", read::<StreamingDiloco>),
    ("sparse-loco", |it, _| Arc::new(sparse_loco::read(it))),
    (muloco::KIND, |it, inner| Arc::new(muloco::read(it, inner))),
    ("power-sgd", read::<PowerSgd>),
    ("gossip", read::<Gossip>),
    ("noloco", read::<Noloco>),
    ("fedadam", read::<FedAdam>),
    ("async-diloco", read::<AsyncDiloco>),
    ("parameter-server", read::<ServerSgd>),
    ("des-loc", read::<DesLoc>),
    ("mt-dao", read::<MtDao>),
    ("decoupled-diloco", read::<DecoupledDiloco>),
    ("eager-diloco", read::<OverlappedDiloco>),
    ("delayed-diloco", |it, _| Arc::new(OverlappedDiloco::delayed(20).read_settings(it))),
];

fn read<S>(section: &mut Section, _: &mut InnerOptimizer) -> Arc<dyn Strategy>
where
    S: Strategy + Settings + Default + 'static,
{
    Arc::new(S::default().read_settings(section))
}

/// The Muon that a kind of strategy needs inside, on which the keys of `[optimizer]` depend.
#[doc(hidden)]
pub fn needed_muon(kind: &str) -> Option<Muon> {
    kind.trim().eq_ignore_ascii_case(muloco::KIND).then(muloco::muon)
}
