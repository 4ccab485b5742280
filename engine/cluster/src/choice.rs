//! Which all-reduce suits a cluster.

use crate::{AllReduce, Cluster, collection_cost};

/// Another algorithm is worth a change only if it saves this share of an exchange, and these seconds.
/// Smaller differences are within the error of the formulas.
const LEAST_SHARE_SAVED: f64 = 0.1;
const LEAST_SECONDS_SAVED: f64 = 1.0;

/// The algorithm that its all-reduces are charged by.
pub fn all_reduce_of(cluster: &Cluster) -> AllReduce {
    cluster.all_reduce
}

/// The algorithm that averages this many values of `nodes` nodes soonest: the cluster's own, unless another
/// is clearly quicker. The cluster must have passed its [`check`](Cluster::check).
pub fn quickest_all_reduce(cluster: &Cluster, nodes: usize, values: usize) -> AllReduce {
    let all = Vec::from_iter(0..nodes);
    let seconds = |algorithm: AllReduce| {
        collection_cost(&cluster.clone().all_reduce(algorithm), &all, values).seconds
    };
    let own = seconds(cluster.all_reduce);
    let to_beat = own - (LEAST_SHARE_SAVED * own).max(LEAST_SECONDS_SAVED);
    // Without sites, two levels cost what the ring does, and so never come first.
    [AllReduce::Ring, AllReduce::TwoLevel, AllReduce::Tree, AllReduce::Butterfly]
        .into_iter()
        .map(|algorithm| (algorithm, seconds(algorithm)))
        .filter(|&(_, seconds)| seconds <= to_beat)
        .min_by(|(_, a), (_, b)| a.total_cmp(b))
        .map_or(cluster.all_reduce, |(algorithm, _)| algorithm)
}
