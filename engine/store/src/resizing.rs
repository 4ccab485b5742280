//! What may change when a run goes on with another number of nodes.

use std::collections::BTreeMap;

/// Besides those of the cluster, the parts of an identity that describe the nodes or follow from their number.
const OF_NODES: [&str; 10] = [
    "nodes",
    "steps",
    "data.batch_size",
    "data.batch_by_speed",
    "data.micro_batches",
    "data.sources",
    "strategy.quorum",
    "strategy.island_size",
    "strategy.grouping.size",
    "checksum of the data's shard sizes",
];

/// Whether this part of an identity may change together with `nodes`.
pub(crate) fn follows_nodes(name: &str) -> bool {
    OF_NODES.contains(&name) || name.starts_with("cluster.")
}

/// Whether both identities have a number of nodes, and not the same.
pub(crate) fn has_other_nodes(
    earlier: &BTreeMap<String, String>,
    current: &BTreeMap<String, String>,
) -> bool {
    earlier.get("nodes").zip(current.get("nodes")).is_some_and(|(was, now)| was != now)
}
