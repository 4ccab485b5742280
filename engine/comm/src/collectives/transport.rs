use std::fmt::Debug;
use std::ops::Range;

use manynode_base::Result;
use manynode_kernels::{self as kernels, Codec, Mask, OuterSgd, Reduction, Rows};

use crate::world::background::Job;

/// Who gets what in a reduce-scatter: runs of columns, each with the node that it goes to.
pub type Shares = Vec<(usize, Range<usize>)>;

/// Moves the values of a collective. Reductions name nodes; buffers hold this process's rows.
///
/// `packing` says that contributions are compressed, and in which form they can travel.
pub(super) trait Transport: Debug + Send + Sync {
    fn all_reduce(
        &self,
        rows: &mut Rows,
        reduction: &Reduction,
        packing: Option<Codec>,
    ) -> Result<()>;

    /// Gives each node at least its share of the result of the reduction's one group.
    fn reduce_scatter(
        &self,
        rows: &mut Rows,
        reduction: &Reduction,
        _shares: &Shares,
        packing: Option<Codec>,
    ) -> Result<()> {
        self.all_reduce(rows, reduction, packing)
    }

    /// Returns how many positions the mask selects.
    fn masked_reduce(&self, rows: &mut Rows, reduction: &Reduction, mask: &Mask) -> Result<usize>;

    /// The result of the reduction's one group, in every process.
    fn reduce(&self, rows: &Rows, reduction: &Reduction, packing: Option<Codec>) -> Result<Rows>;

    /// Starts [`reduce`](Self::reduce) on another thread, or returns `None` if there is nothing to wait for.
    fn start_reduce(&self, _: &Rows, _: &Reduction, _: Option<Codec>) -> Result<Option<Job>> {
        Ok(None)
    }

    /// Given a group for every node, the result of each local node's.
    fn reduce_for_each(
        &self,
        rows: &Rows,
        reduction: &Reduction,
        packing: Option<Codec>,
    ) -> Result<Rows>;

    fn outer_step(&self, buffers: [&mut Rows; 3], mean: &Reduction, sgd: OuterSgd) -> Result<()>;

    /// The rows of all nodes.
    fn all_gather(&self, rows: &Rows) -> Result<Rows>;
}

/// All nodes are rows on one device, where the kernels do everything.
#[derive(Debug)]
pub(super) struct OneDevice;

impl Transport for OneDevice {
    fn all_reduce(&self, rows: &mut Rows, reduction: &Reduction, _: Option<Codec>) -> Result<()> {
        Ok(kernels::all_reduce(rows, reduction)?)
    }

    fn masked_reduce(&self, rows: &mut Rows, reduction: &Reduction, mask: &Mask) -> Result<usize> {
        Ok(kernels::masked_reduce(rows, reduction, mask)?)
    }

    fn reduce(&self, rows: &Rows, reduction: &Reduction, _: Option<Codec>) -> Result<Rows> {
        Ok(kernels::reduce(rows, reduction)?)
    }

    fn reduce_for_each(
        &self,
        rows: &Rows,
        reduction: &Reduction,
        _: Option<Codec>,
    ) -> Result<Rows> {
        Ok(kernels::reduce(rows, reduction)?)
    }

    fn outer_step(
        &self,
        [rows, shared, velocity]: [&mut Rows; 3],
        mean: &Reduction,
        sgd: OuterSgd,
    ) -> Result<()> {
        Ok(kernels::outer_step(rows, shared, velocity, mean, sgd)?)
    }

    fn all_gather(&self, rows: &Rows) -> Result<Rows> {
        Ok(rows.clone())
    }
}
