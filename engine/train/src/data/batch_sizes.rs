//! The examples that each node takes in a step.

use std::fmt;
use std::sync::Arc;

use manynode_base::settings::Setting;
use manynode_base::{Result, require};
use toml::Value;

const LARGEST: usize = 1 << 24;

/// One size of batch for all nodes, or one for each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BatchSizes(Vec<usize>);

impl BatchSizes {
    /// That of this node.
    pub fn of(&self, node: usize) -> usize {
        self.0.get(node).or(self.0.first()).copied().unwrap_or(0)
    }

    /// That of the node which takes most.
    pub fn largest(&self) -> usize {
        self.0.iter().copied().max().unwrap_or(0)
    }

    /// The examples of so many nodes together.
    pub fn total(&self, nodes: usize) -> usize {
        match self.unequal() {
            Some(sizes) => sizes.iter().fold(0, |total, &size| total.saturating_add(size)),
            None => nodes.saturating_mul(self.largest()),
        }
    }

    /// One for each node, or one for all if they are the same.
    pub fn to_vec(&self) -> Vec<usize> {
        self.unequal().map_or_else(|| vec![self.largest()], <[_]>::to_vec)
    }

    /// Each node's, unless all are the same.
    pub fn unequal(&self) -> Option<&[usize]> {
        self.0.iter().any(|&size| size != self.0[0]).then_some(&self.0)
    }

    /// How many times each node counts in a mean, unless all count alike.
    pub(crate) fn weights(&self) -> Option<Arc<[f64]>> {
        Some(self.unequal()?.iter().map(|&size| size as f64).collect())
    }

    /// What nodes of these relative speeds compute while the fastest computes the largest batch, and at
    /// least one example. They are rounded down, so that the fastest never waits.
    pub(crate) fn by_speed(&self, speeds: &[f64]) -> Self {
        // A third of 30 must be 10, however the speeds were rounded.
        let largest = self.largest() as f64 * (1.0 + 1e-12);
        Self(speeds.iter().map(|speed| ((largest * speed) as usize).max(1)).collect())
    }

    pub(crate) fn is_listed(&self) -> bool {
        self.0.len() > 1
    }

    pub(crate) fn check(&self, nodes: usize) -> Result<()> {
        let key = "data.batch_size";
        let count = self.0.len();
        let lengths = format!("one value, or one for each of {nodes} nodes");
        require(count == 1 || count == nodes, key, lengths, format!("{count} values"))?;
        let check =
            |size| require((1..=LARGEST).contains(size), key, format!("from 1 to {LARGEST}"), size);
        self.0.iter().try_for_each(check)
    }
}

impl From<usize> for BatchSizes {
    fn from(size: usize) -> Self {
        Self(vec![size])
    }
}

impl From<Vec<usize>> for BatchSizes {
    fn from(sizes: Vec<usize>) -> Self {
        Self(sizes)
    }
}

impl fmt::Display for BatchSizes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.unequal() {
            Some(sizes) => write!(f, "{sizes:?}"),
            None => write!(f, "{}", self.largest()),
        }
    }
}

impl Setting for BatchSizes {
    fn expected() -> String {
        format!("{}, or a list with one for each node", usize::expected())
    }

    fn from_toml(value: &Value) -> Option<Self> {
        Vec::from_toml(value).map(Self)
    }

    fn to_toml(&self) -> Value {
        if let [only] = self.0[..] { only.to_toml() } else { self.0.to_toml() }
    }
}
