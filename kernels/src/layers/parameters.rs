use std::sync::Arc;

use burn::tensor::Tensor;

use super::tape::{Operand, Tape};
use super::weight::{Source, Weight};
use crate::launch::Buffer;
use crate::{Block, Rows};

/// The rows of some nodes during one pass. Layers read weights where they lie in these rows, and
/// write their gradients straight into the block.
#[derive(Clone, Debug)]
pub struct Parameters {
    pub(super) values: Arc<Rows>,
    pub(super) gradients: Block,
    /// The one leaf of Burn's graph that stands for all weights. Without it nothing is recorded.
    pub(super) anchor: Option<Tensor<1>>,
}

impl Parameters {
    /// The rows of `values` that `gradients` covers, for one backward pass.
    pub fn new(values: &Rows, gradients: &Block) -> Self {
        let values = Arc::new(values.clone());
        Self { values, gradients: gradients.clone(), anchor: None }.anchored()
    }

    /// The tensor of shape `dims` that starts at `column`.
    pub fn weight(&self, column: usize, dims: &[usize]) -> Weight {
        let source = Source::Rows { parameters: self.clone(), column };
        Weight::new(source, self.gradients.rows().len(), dims)
    }

    /// `compute(input)`, keeping only `input` for the backward pass, which computes the rest again.
    /// Both times `compute` must take every weight from the parameters that it is given.
    pub fn recomputed<const D: usize>(
        &self,
        input: Tensor<D>,
        compute: impl Fn(Tensor<D>, Self) -> Tensor<D> + Send + 'static,
    ) -> Tensor<D> {
        let mut tape = Tape::default();
        if let Some(anchor) = &self.anchor {
            tape.watch(anchor);
        }
        let shape = input.dims();
        let Operand { values: mut input, gradient: slot } = tape.input(input);
        let unrecorded = Self { anchor: None, ..self.clone() };
        let output = compute(input.tensor().reshape(shape), unrecorded.clone());
        let output_shape = output.dims();

        tape.finish(Buffer::flat(output), output_shape, move |upstream, gradients| {
            // Burn keeps a graph locked while it runs it backwards, so this is a new graph, with
            // leaves of its own.
            let leaf = input.take().reshape(shape).autodiff().require_grad();
            let output = compute(leaf.clone(), unrecorded.anchored());
            let mut inner = with_gradient(output, upstream).backward();
            gradients.of_input(slot, || {
                let gradient = leaf.grad_remove(&mut inner);
                Buffer::flat(gradient.unwrap_or_else(|| leaf.without_autodiff().zeros_like()))
            });
        })
    }

    fn anchored(self) -> Self {
        let anchor = Buffer::unused(self.values.device()).take().autodiff().require_grad();
        Self { anchor: Some(anchor), ..self }
    }
}

/// A stand-in for a loss, whose backward pass gives `output` this gradient.
fn with_gradient<const D: usize>(output: Tensor<D>, gradient: Buffer) -> Tensor<1> {
    let mut tape = Tape::default();
    let slot = tape.watch(&output);
    let loss = Buffer::scratch(1, &gradient.device());
    tape.finish(loss, [1], move |_, gradients| gradients.of_input(slot, || gradient))
}
