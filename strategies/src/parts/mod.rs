//! What the built-in strategies share.

mod clients;
mod compressor;
pub(crate) mod fragments;
mod participation;
pub(crate) mod periods;
mod row_weights;
mod shared_weights;

use manynode_base::settings::SearchRange;
use manynode_base::{Error, Key, Result};
use manynode_train::{Exchange, Fleet, Permutation, Sgd};

pub(crate) use self::clients::{Clients, read_sync_every};
pub use self::compressor::Compressor;
pub(crate) use self::compressor::compress_gradients;
pub use self::participation::Participation;
pub(crate) use self::row_weights::RowWeights;
pub use self::shared_weights::{DeltaCompression, SharedWeights};

/// The outer optimizer of the DiLoCo paper, which has a momentum of 0.9.
pub(crate) fn nesterov(momentum: f64) -> Sgd {
    Sgd::new(0.7).momentum(momentum).nesterov(true)
}

/// The steps in a round that `tune` searches.
pub(crate) fn round_lengths() -> SearchRange {
    SearchRange::one_of([2_u64, 5, 10, 20, 50, 100]).sets_traffic()
}

/// Refuses a cluster with a deadline or quorum, for a strategy in which the nodes never all wait for
/// one result. `strategy` is its name in the error.
pub(crate) fn refuse_deadline(fleet: &Fleet, strategy: &str) -> Result<()> {
    let problem = format!(
        "and `cluster.quorum` close rounds in which all nodes wait for one mean, and {strategy} has none"
    );
    if fleet.closes_rounds() { Err(Error::setting("cluster.deadline", problem)) } else { Ok(()) }
}

/// Weights nodes by their examples. An even split that leaves a remainder still counts as even.
pub(crate) fn weighted_by_shard(exchange: Exchange, fleet: &Fleet) -> Exchange {
    let sizes = fleet.shard_sizes();
    let smallest = sizes.iter().min().map_or(0, |&size| size);
    let remainder = usize::from(!fleet.has_clients());
    if sizes.iter().all(|size| size - smallest <= remainder) {
        return exchange;
    }
    exchange.weighted(sizes.iter().map(|&size| size as f64).collect())
}

/// These nodes in an order that follows from `key`.
pub(crate) fn shuffled(nodes: &[usize], key: Key) -> Vec<usize> {
    let order = Permutation::new(key, nodes.len() as u32);
    (0..nodes.len() as u32).map(|place| nodes[order.get(place) as usize]).collect()
}

/// For each node of the cluster, its partner among the live ones, if it has one.
pub(crate) fn random_pairs(nodes: usize, live: &[usize], key: Key) -> Vec<Vec<usize>> {
    let mut partners = vec![Vec::new(); nodes];
    for &[first, second] in shuffled(live, key).as_chunks().0 {
        partners[first] = vec![second];
        partners[second] = vec![first];
    }
    partners
}
