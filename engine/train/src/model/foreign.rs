//! Models that another framework computes, with a backward pass of its own.

use burn::tensor::Tensor;
use manynode_base::{Key, Result};
use manynode_kernels::{Block, Precision, Rows};

use super::{Layout, Score};

/// What a run calls in place of [`Model::loss`](super::Model::loss), Burn's backward pass and
/// [`Model::score`](super::Model::score). The module then only names the tensors and holds their values.
pub trait Foreign<Batch> {
    /// The mean loss of one node over `batch`. Adds its gradient to the node's row, and updates the statistics.
    fn train(&self, batch: Batch, pass: ForeignPass) -> Result<f32>;

    /// How the module's own values do on a validation batch.
    fn evaluate(&self, batch: Batch) -> Result<Score>;
}

/// One node's pass through a [`Foreign`] model.
pub struct ForeignPass<'a> {
    /// Where the tensors lie in `weights` and `gradients`.
    pub layout: &'a Layout,
    /// Those of several nodes.
    pub weights: &'a Rows,
    /// The node's row of gradients, which has the same number as that of its weights.
    pub gradients: &'a Block,
    /// What the gradient is multiplied by: this batch's share of the step, and the loss scale of `f16`.
    pub scale: f32,
    /// Names the `statistics`.
    pub statistics_layout: &'a Layout,
    /// The node's running statistics, as one `[1, values]` for each span.
    pub statistics: &'a mut [Tensor<2>],
    /// Where its randomness comes from.
    pub key: Key,
    /// That of its products.
    pub precision: Precision,
    /// The nodes of the run. On the CPU, their passes may be asked for at the same time.
    pub nodes: usize,
}
