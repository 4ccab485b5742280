//! What the GPT and the Llama have in common: the way from their last features to a loss.

use burn::module::Module;
use burn::tensor::{Int, Tensor};
use manynode_base::{Result, require};
use manynode_data::Sequences;
use manynode_train::layers::{self, Heads, KeyValueCache, Predictions, Weight};
use manynode_train::{Layout, ModelSize, Pass, PassMemory, Span};

use super::lora::{Adapter, LinearLayer};

/// A transformer that predicts each next token.
pub(super) trait Decoder: Module {
    fn sizes(&self) -> Sizes;

    /// What the output layer is given, as `[sequences, length, width]`.
    fn features(&self, tokens: Tensor<2, Int>, pass: &Pass) -> Tensor<3>;

    /// The same in inference, for tokens that follow those in `caches`, which has one for each block.
    fn features_after(&self, tokens: Tensor<2, Int>, caches: &mut [KeyValueCache]) -> Tensor<3>;

    /// `[vocab, width]`
    fn output_weight(&self, pass: &Pass) -> Weight;

    /// The place for an adapter beside each linear layer, block after block.
    fn adapters(&mut self) -> Vec<&mut Option<Adapter>>;

    fn logits(&self, features: Tensor<3>, pass: &Pass) -> Tensor<3> {
        layers::linear_transposed(features, self.output_weight(pass))
    }

    fn predict(&self, batch: Sequences, pass: &Pass) -> Predictions {
        let features = self.features(batch.inputs, pass).flatten(0, 1);
        layers::linear_cross_entropy(
            features,
            self.output_weight(pass),
            batch.targets.flatten(0, 1),
        )
    }
}

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub(super) vocab: usize,
    pub(super) context: usize,
    /// The most tokens that it looks back on when it writes.
    pub(super) window: usize,
    pub(super) layers: usize,
    pub(super) width: usize,
    pub(super) heads: Heads,
    pub(super) head_width: usize,
    /// The values of each token that a block keeps for the backward pass.
    pub(super) kept_in_block: usize,
    /// The values of each token in a block's largest activation.
    pub(super) widest: usize,
    /// The weights that each token is multiplied by, without adapters: all but a table that is only looked up.
    pub(super) multiplied: f64,
    /// The values of the adapters. A model that has any is frozen.
    pub(super) in_adapters: usize,
}

impl Sizes {
    /// For each example, when every block keeps `kept` values of each token. The gradients on their
    /// way through a block, and the layers at both ends, take about as much as one whole block.
    pub(super) fn activations(self, kept: usize) -> usize {
        self.context.saturating_mul(self.layers * kept + self.kept_in_block)
    }

    /// For each example, as torchtitan counts them. A frozen weight needs no gradient, which spares one of
    /// its three products.
    pub(super) fn flops(self) -> f64 {
        let per_weight = if self.in_adapters == 0 { 6.0 } else { 4.0 };
        let of_weights = per_weight * self.multiplied + 6.0 * self.in_adapters as f64;
        let of_attention = 12.0 * self.layers as f64 * self.width as f64 * self.context as f64;
        self.context as f64 * (of_weights + of_attention)
    }

    /// The size of a model with `params` parameters, whose tensors are `before`, those of each block, and
    /// `after`. If it has adapters, a block must give only those.
    pub(super) fn model_size(
        self,
        params: usize,
        before: Vec<Span>,
        block: impl Fn(usize) -> Vec<Span>,
        after: Vec<Span>,
    ) -> Result<ModelSize> {
        require(self.layers <= 1 << 14, "model.layers", "at most 16384 in a plan", self.layers)?;
        require(params <= 1 << 50, "model", "of at most 1e15 parameters", params)?;
        let blocks = (0..self.layers).flat_map(block);
        let layout = match self.in_adapters {
            0 => Layout::of_spans(before.into_iter().chain(blocks).chain(after)),
            _ => Layout::of_spans(blocks),
        };
        Ok(ModelSize {
            frozen_values: params - layout.width(),
            layout,
            buffer_values: 0,
            activations: Some(self.activations(self.kept_in_block)),
            recomputed_activations: self.pass_memory().recomputed_activations,
            flops_per_example: Some(self.flops()),
            tokens_per_example: Some(self.context),
        })
    }

    pub(super) fn pass_memory(self) -> PassMemory {
        let mut memory = PassMemory::new("the widest layer of a block", self.context * self.widest);
        memory.chunked_logits = self.context * self.vocab;
        memory.recomputed_activations =
            Some(self.activations(self.width).saturating_add(self.context * self.kept_in_block));
        if self.in_adapters == 0 {
            memory.largest_joined_weight = self.widest * self.width;
        }
        memory.with_attention(self.layers, self.heads, self.head_width, self.context)
    }
}

/// The weights of `blocks` blocks with these layers, and of the output layer.
pub(super) fn multiplied_weights(
    layers: &[LinearLayer],
    blocks: usize,
    output_layer: usize,
) -> f64 {
    let in_block: usize = layers.iter().map(|layer| layer.inputs * layer.outputs).sum();
    blocks as f64 * in_block as f64 + output_layer as f64
}

/// Implements `Model` for a [`Decoder`]. The orphan rule forbids one `impl` for all of them.
macro_rules! impl_model {
    ($decoder:ty, $kind:literal) => {
        impl manynode_train::Model for $decoder {
            type Batch = manynode_data::Sequences;

            fn loss(&self, batch: Self::Batch, pass: &Pass) -> Tensor<1> {
                self.predict(batch, pass).losses()
            }

            fn score(&self, batch: Self::Batch, pass: &Pass) -> manynode_train::Score {
                let guesses = batch.targets.shape().num_elements();
                let predictions = self.predict(batch, pass);
                let hits = predictions.hits();
                manynode_train::Score::new(predictions.losses()).with_hits(hits, guesses)
            }

            fn stacked_activations(&self) -> Option<usize> {
                let sizes = self.sizes();
                Some(sizes.activations(sizes.kept_in_block))
            }

            fn describe(&self) -> manynode_base::settings::Description {
                self.config.describe_settings($kind)
            }

            fn pass_memory(&self) -> manynode_train::PassMemory {
                self.sizes().pass_memory()
            }

            fn tokens_per_example(&self) -> Option<usize> {
                Some(self.sizes().context)
            }

            fn flops_per_example(&self) -> Option<f64> {
                Some(self.sizes().flops())
            }
        }
    };
}
pub(super) use impl_model;
