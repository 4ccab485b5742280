//! What it takes to form the mean of nodes that differ.

use super::{Cluster, Collective, Cost};

/// The cost of one uncompressed all-reduce, which leaves the mean model on the nodes. A run is not held
/// up by it, but no loss of that model can be had for less.
pub type Collection = Cost;

/// The collection of this many values among `nodes`.
pub fn collection_cost(cluster: &Cluster, nodes: &[usize], values: usize) -> Collection {
    if values == 0 || nodes.len() < 2 {
        return Collection::default();
    }
    let payload = (values * size_of::<f32>()) as u64;
    cluster.cost(Collective::AllReduce, nodes, payload)
}
