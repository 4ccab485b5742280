use burn::module::Param;
use burn::tensor::{Shape, Tensor};

use crate::Block;

/// One parameter tensor of one or more nodes.
///
/// A tensor or a parameter converts into the weight of a single node.
#[derive(Clone, Debug)]
pub struct Weight {
    /// `[nodes, values]`
    pub(super) values: Tensor<2>,
    pub(super) dims: Vec<usize>,
    /// Where a fused layer writes the gradient, and from which column, in place of handing it to
    /// autodiff.
    pub(super) sink: Option<(Block, usize)>,
}

impl Weight {
    /// As [`stack`](Self::stack), with a place for fused layers to write the gradient.
    #[doc(hidden)]
    pub fn of_nodes(values: Tensor<2>, dims: &[usize], sink: Option<(Block, usize)>) -> Self {
        assert_eq!(values.dims()[1], dims.iter().product::<usize>(), "values for shape {dims:?}");
        Self { values, dims: dims.to_vec(), sink }
    }

    /// The weight whose row `i` of `values` holds node `i`'s tensor of shape `dims`.
    pub fn stack(values: Tensor<2>, dims: &[usize]) -> Self {
        Self::of_nodes(values, dims, None)
    }

    /// The number of nodes whose values it holds.
    pub fn nodes(&self) -> usize {
        self.values.dims()[0]
    }

    /// The values as `[nodes, ..shape]`, for use with Burn's own operations.
    pub fn stacked<const D: usize>(&self) -> Tensor<D> {
        let dims = [&[self.nodes()], self.dims.as_slice()].concat();
        self.values.clone().reshape(Shape::from(dims))
    }

    /// The shape of one node's tensor, which `operation` needs to have `D` dimensions.
    pub(super) fn shape<const D: usize>(&self, operation: &str) -> [usize; D] {
        let dims = self.dims.as_slice();
        dims.try_into()
            .unwrap_or_else(|_| panic!("{operation}: expected {D} dimensions, got {dims:?}"))
    }

    /// How many of `rows` rows belong to each node.
    pub(super) fn rows_per_node(&self, operation: &str, rows: usize) -> usize {
        let nodes = self.nodes();
        assert!(
            rows > 0 && rows.is_multiple_of(nodes),
            "{operation}: {rows} rows for {nodes} nodes"
        );
        rows / nodes
    }
}

impl<const D: usize> From<Tensor<D>> for Weight {
    fn from(tensor: Tensor<D>) -> Self {
        let dims = tensor.dims();
        Self::of_nodes(tensor.reshape([1, dims.iter().product()]), &dims, None)
    }
}

impl<const D: usize> From<&Param<Tensor<D>>> for Weight {
    fn from(param: &Param<Tensor<D>>) -> Self {
        param.val().into()
    }
}
