//! What it takes to form the mean of nodes that differ.

use super::{Cluster, Collective};

/// The cost of one uncompressed all-reduce, which leaves the mean model on the nodes. A run is not held
/// up by it, but no loss of that model can be had for less.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Collection {
    /// How long it takes.
    pub seconds: f64,
    /// Sent by all nodes together.
    pub bytes: u64,
    /// Those of them that leave a site.
    pub cross_site_bytes: u64,
}

impl Cluster {
    /// The collection of this many values among `nodes`.
    pub fn collection(&self, nodes: &[usize], values: usize) -> Collection {
        if values == 0 || nodes.len() < 2 {
            return Collection::default();
        }
        let payload = (values * size_of::<f32>()) as u64;
        let cost = self.cost(Collective::AllReduce, nodes, payload);
        Collection {
            seconds: cost.seconds,
            bytes: cost.bytes,
            cross_site_bytes: cost.cross_site_bytes,
        }
    }
}
