use std::hash::{Hash, Hasher};

use manynode_base::{Error, Result};
use manynode_kernels::{Codec, Mask, Reduction, Rounding, Rows, compress};

use super::Shares;
use crate::Aggregation;

/// Who takes part in a collective, how their rows are combined, and what it costs them.
#[derive(Clone, Debug, Default)]
pub struct Exchange {
    pub(super) groups: Option<Vec<Vec<usize>>>,
    pub(super) route: Route,
    combine: Combine,
    /// What takes the place of `combine`, unless it is the mean.
    pub(super) aggregation: Aggregation,
    /// The positions that travel, unless all do.
    pub(super) mask: Option<Mask>,
    payload: Option<u64>,
    /// The name under which it runs beside the steps.
    pub(super) background: Option<String>,
    /// Whether it carries gradients, which can leave during the backward pass.
    pub has_gradients: bool,
    /// What the values have been through, so that real ranks can send them in that form.
    pub(crate) codec: Option<Codec>,
    /// Whether the result of an all-reduce goes through that codec too.
    pub(crate) rounds_result: bool,
    /// Who gets which columns of a reduce-scatter, unless the members get equal runs.
    pub shares: Option<Shares>,
    /// Whether it carries running statistics, which faulty nodes leave as they are.
    pub(super) is_of_statistics: bool,
}

#[derive(Clone, Debug, Default)]
enum Combine {
    #[default]
    Mean,
    Sum,
    Weighted(Vec<f64>),
    OfSenders,
}

/// The way that a reduction's bytes take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Route {
    #[default]
    AllReduce,
    AllGather,
    Server,
}

impl Exchange {
    /// All live nodes, with a mean of whole rows, at four bytes a value. Nodes whose batches differ count
    /// in proportion to them.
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

    /// Takes, at each position, the mean of the members that are not zero there.
    #[must_use]
    pub fn mean_of_senders(self) -> Self {
        Self { combine: Combine::OfSenders, ..self }
    }

    /// Combines the members in this way, in [`all_reduce`](crate::Collectives::all_reduce) without a mask
    /// or in [`reduced`](crate::Collectives::reduced). The plain mean changes nothing.
    #[must_use]
    pub fn aggregated(self, aggregation: Aggregation) -> Self {
        if aggregation.is_mean() { self } else { Self { aggregation, ..self.by_all_gather() } }
    }

    /// Charges a reduction as an all-gather, as payloads that cannot be added up in transit need.
    #[must_use]
    pub fn by_all_gather(self) -> Self {
        Self {
            route: if self.route == Route::Server { Route::Server } else { Route::AllGather },
            ..self
        }
    }

    /// Charges a reduction as a push to a server and a pull from it. All live nodes get the result,
    /// members or not.
    #[must_use]
    pub fn through_server(self) -> Self {
        Self { route: Route::Server, ..self }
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
    /// [`wait`](crate::Collectives::wait) for this name. Only the clock overlaps the two; for MPI ranks to
    /// do so too, use [`start_reduced`](crate::Collectives::start_reduced).
    #[must_use]
    pub fn in_background(self, name: &str) -> Self {
        Self { background: Some(name.to_owned()), ..self }
    }

    /// The same members, and the same server if there is one, and nothing else, for running statistics.
    pub fn plain_mean(&self) -> Self {
        let route = if self.route == Route::Server { Route::Server } else { Route::AllReduce };
        Self { groups: self.groups.clone(), route, is_of_statistics: true, ..Self::default() }
    }

    pub(super) fn includes(&self, node: usize) -> bool {
        self.groups.as_ref().is_none_or(|groups| groups.iter().any(|group| group.contains(&node)))
    }

    /// Whether every live node gets the same result, at every position.
    pub fn reaches_all(&self) -> bool {
        self.mask.is_none() && (self.groups.is_none() || self.route == Route::Server)
    }

    /// Whether it goes by all-reduce, and not by all-gather or through a server.
    pub fn is_all_reduce(&self) -> bool {
        self.route == Route::AllReduce
    }

    /// Refuses a robust mean in an `operation` that adds up contributions on the way.
    pub(super) fn require_linear(&self, operation: &str) -> Result<()> {
        if self.aggregation.is_mean() {
            return Ok(());
        }
        Err(Error::Contract(format!("{operation} cannot take a robust mean")))
    }

    /// Gives a result, which lies in `rows` of `values`, the form in which it travels back.
    pub(super) fn round_result(&self, values: &mut Rows, rows: &[usize]) -> Result<()> {
        let is_rounded = self.rounds_result && self.is_all_reduce() && self.mask.is_none();
        match self.codec.filter(|_| is_rounded) {
            Some(codec) => Ok(compress(values, rows, codec, None)?),
            None => Ok(()),
        }
    }

    /// How contributions are packed between ranks, unless they are added up in transit.
    pub fn packing(&self) -> Option<Codec> {
        let sparse = Codec { run: 4096, density: 1.0, rounding: Rounding::Exact };
        self.codec
            .or((self.route == Route::AllGather || matches!(self.combine, Combine::OfSenders))
                .then_some(sparse))
    }

    /// A mean without weights of its own has those of the nodes, if there are any.
    pub(super) fn reduction(&self, groups: &[Vec<usize>], of_nodes: Option<&[f64]>) -> Reduction {
        match &self.combine {
            Combine::Mean => match of_nodes {
                Some(weights) => Reduction::weighted_mean(groups, weights),
                None => Reduction::mean(groups),
            },
            Combine::OfSenders => Reduction::sparse_mean(groups),
            Combine::Sum => Reduction::sum(groups),
            Combine::Weighted(weights) => Reduction::weighted_mean(groups, weights),
        }
    }

    /// Hashes what its cost follows from, without what may be drawn anew each time: which nodes its
    /// members are, and which positions its mask has.
    pub(super) fn hash_outline(&self, width: usize, hasher: &mut impl Hasher) {
        self.route.hash(hasher);
        self.payload(width).hash(hasher);
        self.background.is_some().hash(hasher);
        self.mask.as_ref().map(|mask| mask.mean_count(width).to_bits()).hash(hasher);
        self.groups.as_ref().map(Vec::len).hash(hasher);
        self.groups.iter().flatten().map(Vec::len).sum::<usize>().hash(hasher);
    }

    /// The bytes that a member contributes when `values` values travel.
    pub fn payload(&self, values: usize) -> u64 {
        self.payload.unwrap_or((values * size_of::<f32>()) as u64)
    }
}
