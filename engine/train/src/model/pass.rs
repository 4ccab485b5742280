use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use burn::module::Param;
use burn::nn::{BatchNorm, Embedding, LayerNorm, Linear};
use burn::tensor::{Int, Tensor};
use manynode_base::Key;
use manynode_kernels::Precision;
use manynode_kernels::layers::{self, Attention, Heads, Moments, Parameters, Residual, Weight};

use crate::Layout;
use crate::model::Statistics;
use crate::model::precision::Precisions;

/// One forward pass: whose weights it uses, and where its randomness comes from.
///
/// A model may ignore it and use its parameters and Burn's layers as usual. Going through it brings
/// the fused layers, dropout that lets nodes run in parallel, and the stacked form.
#[derive(Debug, Default)]
pub struct Pass {
    layout: Arc<Layout>,
    /// The rows that hold the layout's tensors. Without them, the module's own parameters count.
    parameters: Option<Parameters>,
    statistics: Statistics,
    /// One for each node; none outside training.
    keys: Vec<Key>,
    precisions: Precisions,
    recomputes: bool,
    progress: Progress,
}

/// What the model has done with a pass so far.
#[derive(Clone, Debug, Default)]
struct Progress {
    /// For each span, whether it has asked for it.
    asked: Arc<[AtomicBool]>,
    dropouts: Cell<u64>,
}

impl Pass {
    /// A pass over the module's own parameters, without dropout.
    pub fn inference() -> Self {
        Self::default()
    }

    /// The same for a module whose tensors have this precision.
    pub fn inference_at(precision: Precision) -> Self {
        Self { precisions: Precisions::both(precision), ..Self::default() }
    }

    pub(crate) fn training(
        layout: Arc<Layout>,
        parameters: Option<Parameters>,
        statistics: Statistics,
        keys: Vec<Key>,
        precisions: Precisions,
        recomputes: bool,
    ) -> Self {
        let asked = layout.spans().iter().map(|_| AtomicBool::new(false)).collect();
        let progress = Progress { asked, dropouts: Cell::new(0) };
        Self { layout, parameters, statistics, keys, precisions, recomputes, progress }
    }

    /// The number of nodes that it computes.
    pub fn nodes(&self) -> usize {
        self.keys.len().max(1)
    }

    /// Whether gradients will be taken.
    pub fn is_training(&self) -> bool {
        !self.keys.is_empty()
    }

    /// Converts an input to the type that the pass computes in, which the module's parameters have.
    pub fn cast<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.precisions.stored.cast(input)
    }

    /// The values of `param` on each node of this pass.
    pub fn weight<const D: usize>(&self, param: &Param<Tensor<D>>) -> Weight {
        let weight = match (&self.parameters, self.layout.index_of(param.id)) {
            (Some(parameters), Some(at)) => {
                self.progress.asked[at].store(true, Ordering::Relaxed);
                let span = &self.layout.spans()[at];
                parameters.weight(span.columns.start, &span.dims)
            }
            _ if self.nodes() == 1 => param.into(),
            _ => Weight::shared(param.val(), self.nodes()),
        };
        // A module that is used for inference may have been given any type.
        let Precisions { products, stored } = self.precisions;
        if self.is_training() { weight.at(products).stored_at(stored) } else { weight }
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

    /// Applies Burn's `BatchNorm` through [`layers::batch_norm_and_pool`]. In training, it updates each node's
    /// running statistics.
    pub fn batch_norm_and_pool(&self, layer: &BatchNorm, images: Tensor<4>) -> Tensor<4> {
        let BatchNorm { running_mean, running_var, momentum, epsilon, .. } = layer;
        let learns =
            (self.is_training() || images.device().is_autodiff()) && layer.training.is_enabled();
        let running = |state| self.statistics.read(state);
        let fixed = (!learns)
            .then(|| Moments { mean: running(running_mean), variance: running(running_var) });
        let [gain, bias] = [&layer.gamma, &layer.beta].map(|param| self.weight(param));
        let (pooled, moments) = layers::batch_norm_and_pool(images, gain, bias, *epsilon, fixed);
        if learns {
            self.statistics.update(running_mean, moments.mean, *momentum);
            self.statistics.update(running_var, moments.variance, *momentum);
        }
        pooled
    }

    /// Applies Burn's `Embedding` through [`layers::embedding`].
    pub fn embedding(&self, layer: &Embedding, indices: Tensor<2, Int>) -> Tensor<3> {
        layers::embedding(self.weight(&layer.weight), indices)
    }

    /// [`layers::grouped_causal_attention`], at the precision of this pass.
    pub fn causal_attention(&self, qkv: Tensor<3>, heads: Heads) -> Tensor<3> {
        self.attend(Attention::new(heads), qkv)
    }

    /// Applies any [`Attention`] at the precision of this pass.
    pub fn attend(&self, attention: Attention, qkv: Tensor<3>) -> Tensor<3> {
        attention.at(self.precisions.products).apply(qkv)
    }

    /// Dropout whose mask follows from the run's seed, the node and the step. Outside training it
    /// does nothing.
    pub fn dropout<const D: usize>(&self, input: Tensor<D>, probability: f64) -> Tensor<D> {
        if !self.is_training() || probability == 0.0 {
            return input;
        }
        layers::dropout(input, probability, &self.next_dropout_keys())
    }

    /// Adds the [`dropout`](Self::dropout) of `values` to a residual stream.
    pub fn add_dropped(&self, stream: &mut Residual, values: Tensor<3>, probability: f64) {
        if !self.is_training() || probability == 0.0 {
            return stream.add(values);
        }
        stream.add_dropped(values, probability, &self.next_dropout_keys());
    }

    /// `block(stream, pass)`. If the run [recomputes](crate::Trainer::recompute), only the stream is
    /// kept for the backward pass, which runs the block again.
    ///
    /// The block must take its weights and its randomness from the pass that it is given, and use
    /// no running statistics, and no tensor with a gradient but the stream.
    pub fn recomputable(
        &self,
        stream: Residual,
        block: impl Fn(Residual, &Self) -> Residual + Send + 'static,
    ) -> Residual {
        let Some(parameters) = self.parameters.as_ref().filter(|_| self.recomputes) else {
            return block(stream, self);
        };
        let start = self.with_parameters(None);
        let dropouts_after = Arc::new(AtomicU64::new(0));
        let counted = dropouts_after.clone();
        let output = parameters.recomputed(stream.into_tensor(), move |input, parameters| {
            let pass = start.with_parameters(Some(parameters));
            let output = block(Residual::new(input), &pass).into_tensor();
            counted.store(pass.progress.dropouts.get(), Ordering::Relaxed);
            output
        });
        self.progress.dropouts.set(dropouts_after.load(Ordering::Relaxed));
        Residual::new(output)
    }

    /// The name of a trainable tensor that the model has not asked for.
    pub(crate) fn unused_weight(&self) -> Option<&str> {
        let at = self.progress.asked.iter().position(|asked| !asked.load(Ordering::Relaxed))?;
        Some(&self.layout.spans()[at].name)
    }

    fn next_dropout_keys(&self) -> Vec<Key> {
        let call = self.progress.dropouts.replace(self.progress.dropouts.get() + 1);
        self.keys.iter().map(|key| key.at(call)).collect()
    }

    /// This pass as it is now, for a block that is run twice.
    fn with_parameters(&self, parameters: Option<Parameters>) -> Self {
        Self {
            layout: self.layout.clone(),
            parameters,
            statistics: self.statistics.clone(),
            keys: self.keys.clone(),
            precisions: self.precisions,
            recomputes: false,
            progress: self.progress.clone(),
        }
    }
}
