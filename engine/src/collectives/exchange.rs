use manynode_kernels::Reduction;

use crate::{Error, Mask, Result};

/// Who takes part in a collective, how their rows are combined, and what it costs them.
#[derive(Clone, Debug, Default)]
pub struct Exchange {
    groups: Option<Vec<Vec<usize>>>,
    combine: Combine,
    pub(super) mask: Option<Mask>,
    payload: Option<u64>,
    pub(super) background: Option<String>,
}

#[derive(Clone, Debug, Default)]
enum Combine {
    #[default]
    Mean,
    Sum,
    Weighted(Vec<f64>),
}

impl Exchange {
    /// All nodes, with a plain mean of whole rows, at four bytes a value.
    pub fn everyone() -> Self {
        Self::default()
    }

    /// Only these nodes.
    pub fn among(nodes: impl IntoIterator<Item = usize>) -> Self {
        Self::within(vec![nodes.into_iter().collect()])
    }

    /// Disjoint groups of nodes, each running the collective on its own at the same time.
    pub fn within(groups: Vec<Vec<usize>>) -> Self {
        Self { groups: Some(groups), ..Self::default() }
    }

    /// Takes the sum, not the mean.
    #[must_use]
    pub fn sum(self) -> Self {
        Self { combine: Combine::Sum, ..self }
    }

    /// Takes a mean in which node `i` of the cluster counts `weights[i]` times.
    #[must_use]
    pub fn weighted(self, weights: Vec<f64>) -> Self {
        Self { combine: Combine::Weighted(weights), ..self }
    }

    /// Limits an all-reduce to some positions. All nodes know the mask, so only values are charged.
    #[must_use]
    pub fn masked(self, mask: Mask) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Charges this many bytes for a member's contribution: the size of its compressed form, with
    /// any indices and scales.
    #[must_use]
    pub fn payload_bytes(self, bytes: usize) -> Self {
        Self { payload: Some(bytes as u64), ..self }
    }

    /// Lets the members compute on while it runs. They may use its result only after
    /// [`wait`](crate::Collectives::wait) for this name.
    #[must_use]
    pub fn in_background(self, name: &str) -> Self {
        Self { background: Some(name.to_owned()), ..self }
    }

    /// The same members and nothing else.
    pub(crate) fn plain_mean(&self) -> Self {
        Self { groups: self.groups.clone(), ..Self::default() }
    }

    pub(super) fn groups(&self, nodes: usize) -> Vec<Vec<usize>> {
        self.groups.clone().unwrap_or_else(|| vec![(0..nodes).collect()])
    }

    /// The members, for an `operation` that takes one group and no mask.
    pub(super) fn members(&self, operation: &str, nodes: usize) -> Result<Vec<usize>> {
        match <[_; 1]>::try_from(self.groups(nodes)) {
            Ok([members]) if self.mask.is_none() => Ok(members),
            _ => Err(Error::Contract(format!("{operation} takes one group of nodes and no mask"))),
        }
    }

    pub(super) fn reduction(&self, groups: &[Vec<usize>]) -> Reduction {
        match &self.combine {
            Combine::Mean => Reduction::mean(groups),
            Combine::Sum => Reduction::sum(groups),
            Combine::Weighted(weights) => Reduction::weighted_mean(groups, weights),
        }
    }

    /// The bytes that a member contributes when `values` values travel.
    pub(super) fn payload(&self, values: usize) -> u64 {
        self.payload.unwrap_or((values * size_of::<f32>()) as u64)
    }
}
