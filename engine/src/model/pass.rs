use std::cell::Cell;
use std::sync::Arc;

use burn::module::Param;
use burn::nn::{Embedding, LayerNorm, Linear};
use burn::tensor::{Int, Tensor};

use crate::layers::{self, Weight};
use crate::{Key, Layout, Precision};

/// One forward pass: whose weights it uses, and where its randomness comes from.
///
/// A model may ignore it and use its parameters and Burn's layers as usual. Going through it brings
/// the fused layers, dropout that lets nodes run in parallel, and the stacked form.
#[derive(Debug, Default)]
pub struct Pass {
    layout: Arc<Layout>,
    /// For each span, the nodes' values and whether the model has asked for them.
    weights: Vec<(Weight, Cell<bool>)>,
    /// One for each node; none outside training.
    keys: Vec<Key>,
    dropouts: Cell<u64>,
    precision: Precision,
}

impl Pass {
    /// A pass over the module's own parameters, without dropout.
    pub fn inference() -> Self {
        Self::default()
    }

    /// The same for a module whose tensors have this precision.
    #[doc(hidden)]
    pub fn inference_at(precision: Precision) -> Self {
        Self { precision, ..Self::default() }
    }

    pub(crate) fn training(
        layout: Arc<Layout>,
        weights: Vec<Weight>,
        keys: Vec<Key>,
        precision: Precision,
    ) -> Self {
        let weights = weights.into_iter().map(|weight| (weight, Cell::new(false))).collect();
        Self { layout, weights, keys, dropouts: Cell::new(0), precision }
    }

    /// The number of nodes that it computes.
    pub fn nodes(&self) -> usize {
        self.keys.len().max(1)
    }

    /// Whether gradients will be taken.
    pub fn is_training(&self) -> bool {
        !self.keys.is_empty()
    }

    /// Converts an input to the type that the pass computes in, which its parameters already have.
    pub fn cast<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.precision.cast(input)
    }

    /// The values of `param` on each node of this pass.
    pub fn weight<const D: usize>(&self, param: &Param<Tensor<D>>) -> Weight {
        if let Some((weight, asked)) =
            self.layout.index_of(param.id).and_then(|at| self.weights.get(at))
        {
            asked.set(true);
            return weight.clone();
        }
        let (dims, len) = (param.dims(), param.shape().num_elements());
        match self.nodes() {
            1 => param.into(),
            nodes => {
                Weight::of_nodes(param.val().reshape([1, len]).expand([nodes, len]), &dims, None)
            }
        }
    }

    /// Applies Burn's `Linear` through [`layers::linear`].
    pub fn linear<const D: usize>(&self, layer: &Linear, input: Tensor<D>) -> Tensor<D> {
        let bias = layer.bias.as_ref().map(|bias| self.weight(bias));
        layers::linear(input, self.weight(&layer.weight), bias)
    }

    /// Applies Burn's `LayerNorm` through [`layers::layer_norm`]. Burn keeps the layer's `eps` to
    /// itself, so it is given here.
    pub fn layer_norm<const D: usize>(
        &self,
        layer: &LayerNorm,
        input: Tensor<D>,
        eps: f64,
    ) -> Tensor<D> {
        let bias = layer.beta.as_ref().map(|bias| self.weight(bias));
        layers::layer_norm(input, self.weight(&layer.gamma), bias, eps)
    }

    /// Applies Burn's `Embedding` through [`layers::embedding`].
    pub fn embedding(&self, layer: &Embedding, indices: Tensor<2, Int>) -> Tensor<3> {
        layers::embedding(self.weight(&layer.weight), indices)
    }

    /// Dropout whose mask follows from the run's seed, the node and the step. Outside training it
    /// does nothing.
    pub fn dropout<const D: usize>(&self, input: Tensor<D>, probability: f64) -> Tensor<D> {
        if !self.is_training() || probability == 0.0 {
            return input;
        }
        let call = self.dropouts.replace(self.dropouts.get() + 1);
        let keys: Vec<_> = self.keys.iter().map(|key| key.at(call)).collect();
        layers::dropout(input, probability, &keys)
    }

    /// The name of a trainable tensor that the model has not asked for.
    pub(crate) fn unused_weight(&self) -> Option<&str> {
        let at = self.weights.iter().position(|(_, asked)| !asked.get())?;
        Some(&self.layout.spans()[at].name)
    }
}
