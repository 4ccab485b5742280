//! Whether a model's tensors fit in a device's buffers.

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Device, Tensor};
use manynode_base::{Error, Result, format_bytes};
use manynode_cluster::Layers;
use manynode_kernels::layers::Heads;
use manynode_kernels::{Precision, device};

/// What a model knows about the memory of a pass. All sizes count the values of one example.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PassMemory {
    /// The size of the largest activation, which must fit in one buffer of the device.
    pub largest: usize,
    /// What to call that activation in an error.
    pub largest_name: &'static str,
    /// The logits that [`linear_cross_entropy`](manynode_kernels::layers::linear_cross_entropy) goes through in chunks.
    pub chunked_logits: usize,
    /// What [`Model::activations`](crate::Model::activations) shrinks to when the run recomputes,
    /// if the model uses [`Pass::recomputable`](crate::Pass::recomputable).
    pub recomputed_activations: Option<usize>,
    /// The size of the largest [`Weight::join`](manynode_kernels::layers::Weight::join), whatever the examples.
    pub largest_joined_weight: usize,
    attention: Option<Attention>,
    pub(crate) layers: Option<Layers>,
}

#[derive(Clone, Copy, Debug)]
struct Attention {
    layers: usize,
    heads: Heads,
    head_width: usize,
    length: usize,
}

impl PassMemory {
    /// For a model whose largest activation has this name and size.
    pub fn new(largest_name: &'static str, largest: usize) -> Self {
        Self { largest, largest_name, ..Self::default() }
    }

    /// Also counts the scores of these layers of attention, on a device where they must be stored.
    #[must_use]
    pub fn with_attention(
        self,
        layers: usize,
        heads: Heads,
        head_width: usize,
        length: usize,
    ) -> Self {
        Self { attention: Some(Attention { layers, heads, head_width, length }), ..self }
    }

    /// Lets `cluster.stages` cut the model between `count` equal layers, each of which hands so many values
    /// to the next.
    #[must_use]
    pub fn with_layers(self, count: usize, values_between: usize) -> Self {
        Self { layers: Some(Layers { count, values_between }), ..self }
    }

    /// Takes stored scores for the largest activation if they are, and returns the values that they
    /// add to a pass: each layer keeps about three such tensors.
    pub(crate) fn count_stored_scores(&mut self, precision: Precision, device: &Device) -> usize {
        let Some(Attention { layers, heads, head_width, length }) = self.attention else {
            return 0;
        };
        // Evaluation is in `f32`, whose tiles are the larger.
        let attention = crate::layers::Attention::new(heads);
        let stored =
            |at: Precision| attention.stored_scores(length, head_width, at.dtype(), device);
        if stored(Precision::F32) > self.largest {
            self.largest = stored(Precision::F32);
            self.largest_name = "the matrix of attention scores";
        }
        stored(precision).saturating_mul(3 * layers)
    }
}

/// Refuses a model with a tensor that no buffer of `device` can hold.
pub fn require_bindable(model: &impl Module, device: &Device) -> Result<()> {
    let mut largest = LargestTensor::default();
    model.visit(&mut largest);
    let bytes = largest.values * size_of::<f32>();
    let limit = device::binding_limit(device);
    if bytes <= limit {
        return Ok(());
    }
    let [bytes, limit] = [bytes, limit].map(|it| format_bytes(it as u64));
    let problem = format!(
        "has the tensor `{}` of {bytes}, and the largest buffer of this device is {limit}; use a smaller `model.width` or vocabulary, or another `device`",
        largest.name
    );
    Err(Error::setting("model", problem))
}

#[derive(Default)]
struct LargestTensor {
    path: Vec<String>,
    name: String,
    values: usize,
}

impl ModuleVisitor for LargestTensor {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let values = param.lazy_shape().num_elements();
        if values > self.values {
            self.name = self.path.join(".");
            self.values = values;
        }
    }
}
