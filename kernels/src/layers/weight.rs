use burn::module::Param;
use burn::tensor::{DType, Shape, Tensor};

use super::Parameters;
use super::tape::{Operand, Tape};
use crate::Precision;
use crate::matrices::Matrices;

/// One parameter tensor of one or more nodes, and the type that layers compute with it in.
///
/// A tensor or a parameter converts into the weight of a single node.
#[derive(Clone, Debug)]
pub struct Weight {
    pub(super) source: Source,
    nodes: usize,
    dims: Vec<usize>,
    pub(super) dtype: DType,
    /// That of its products. Their factors may be stored in a wider `dtype`.
    pub(super) precision: Precision,
}

#[derive(Clone, Debug)]
pub(super) enum Source {
    /// `[nodes, values]`, or `[1, values]` if all nodes share it.
    Tensor(Tensor<2>),
    /// In the nodes' rows, from this column on.
    Rows { parameters: Parameters, column: usize },
}

impl Weight {
    pub(super) fn new(source: Source, nodes: usize, dims: &[usize]) -> Self {
        let dtype = match &source {
            Source::Tensor(values) => values.dtype(),
            Source::Rows { .. } => DType::F32,
        };
        Self { source, nodes, dims: dims.to_vec(), dtype, precision: Precision::F32 }
    }

    /// The weight whose row `i` of `values` holds node `i`'s tensor of shape `dims`.
    pub fn stack(values: Tensor<2>, dims: &[usize]) -> Self {
        let [nodes, len] = values.dims();
        assert_eq!(len, dims.iter().product::<usize>(), "values for shape {dims:?}");
        Self::new(Source::Tensor(values), nodes, dims)
    }

    /// One frozen tensor, which all of `nodes` nodes use.
    pub fn shared<const D: usize>(tensor: Tensor<D>, nodes: usize) -> Self {
        Self { nodes, ..tensor.without_autodiff().into() }
    }

    /// These weights one after another along their first dimension, so that one product does the
    /// work of several. Parameters that follow each other in a module are joined without a copy.
    pub fn join(parts: &[Self]) -> Self {
        let first = &parts[0];
        let is_like_first = |it: &Self| it.nodes == first.nodes && it.dims[1..] == first.dims[1..];
        assert!(parts.iter().all(is_like_first), "join: the weights differ in shape or nodes");
        let mut joined = first.clone();
        joined.dims[0] = parts.iter().map(|part| part.dims[0]).sum();
        if !parts.windows(2).all(|pair| pair[0].is_followed_by(&pair[1])) {
            let values = parts.iter().map(|part| part.values(DType::F32)).collect();
            joined.source = Source::Tensor(Tensor::cat(values, 1));
        }
        joined
    }

    /// The same values, for layers that compute at this precision.
    ///
    /// The embedding of a transformer takes [`Precision::F32`], so that the residual stream starts in it.
    #[must_use]
    pub fn at(self, precision: Precision) -> Self {
        let dtype = match &self.source {
            Source::Tensor(values) => precision.dtype_on(&values.device()),
            Source::Rows { parameters, .. } => precision.dtype_on(parameters.values.device()),
        };
        Self { dtype, precision, ..self }
    }

    /// The same, with layers that keep their results at the precision `stored`. A product then
    /// rounds `f32` to `bf16` as it reads it.
    #[must_use]
    pub fn stored_at(self, stored: Precision) -> Self {
        let precision = self.precision;
        self.at(stored).with_products_at(precision)
    }

    pub(super) fn with_products_at(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The number of nodes whose values it holds.
    pub fn nodes(&self) -> usize {
        self.nodes
    }

    /// The values as `[nodes, ..shape]`, for use with Burn's own operations.
    pub fn stacked<const D: usize>(&self) -> Tensor<D> {
        let dims = [&[self.nodes], self.dims.as_slice()].concat();
        self.values(self.dtype).reshape(Shape::from(dims))
    }

    /// The first `count` along its first dimension.
    pub(super) fn leading(mut self, count: usize) -> Self {
        let is_whole = std::mem::replace(&mut self.dims[0], count) == count;
        if let Source::Tensor(values) = &self.source
            && !is_whole
        {
            self.source = Source::Tensor(values.clone().narrow(1, 0, self.len()));
        }
        self
    }

    /// The shape of one node's tensor, which `operation` needs to have `D` dimensions.
    pub(super) fn shape<const D: usize>(&self, operation: &str) -> [usize; D] {
        let dims = self.dims.as_slice();
        dims.try_into()
            .unwrap_or_else(|_| panic!("{operation}: expected {D} dimensions, got {dims:?}"))
    }

    /// How many of `rows` rows belong to each node.
    pub(super) fn rows_per_node(&self, operation: &str, rows: usize) -> usize {
        let nodes = self.nodes;
        assert!(
            rows > 0 && rows.is_multiple_of(nodes),
            "{operation}: {rows} rows for {nodes} nodes"
        );
        rows / nodes
    }

    fn len(&self) -> usize {
        self.dims.iter().product()
    }

    fn is_followed_by(&self, next: &Self) -> bool {
        match (&self.source, &next.source) {
            (Source::Rows { column, .. }, Source::Rows { column: next, .. }) => {
                column + self.len() == *next
            }
            _ => false,
        }
    }

    /// `[nodes, values]`, as a part of Burn's graph.
    fn values(&self, dtype: DType) -> Tensor<2> {
        let shape = [self.nodes, self.len()];
        if let Source::Tensor(values) = &self.source {
            let values =
                if values.dims() == shape { values.clone() } else { values.clone().expand(shape) };
            return if values.dtype() == dtype { values } else { values.cast(dtype) };
        }
        let mut tape = Tape::default();
        let Operand { values, gradient: sink } = tape.weight(self, [1, self.len()]);
        let Matrices { buffer, grid } = values.dense_copy([1, self.len()], dtype);
        tape.finish(buffer, shape, move |upstream, gradients| {
            gradients.of_weight(sink, |mut target| target.copy(&Matrices::new(upstream, grid)));
        })
    }
}

impl<const D: usize> From<Tensor<D>> for Weight {
    fn from(tensor: Tensor<D>) -> Self {
        let dims = tensor.dims();
        Self::stack(tensor.reshape([1, dims.iter().product()]), &dims)
    }
}

impl<const D: usize> From<&Param<Tensor<D>>> for Weight {
    fn from(param: &Param<Tensor<D>>) -> Self {
        param.val().into()
    }
}
