use burn::tensor::{DType, Tensor};
use manynode_base::Key;

use super::norm::{Branch, Norm};
use crate::ops::dropout::{KEYS_PER_LAUNCH, Masks};

/// The residual stream of a transformer, which is kept in `f32`.
///
/// What is added to it waits until the next norm, whose kernel then does the dropout, the addition
/// and the norm in one pass over memory.
#[derive(Clone, Debug)]
#[must_use]
pub struct Residual {
    stream: Tensor<3>,
    waiting: Option<Branch<3>>,
}

impl Residual {
    /// A stream that starts as these `[sequences, length, width]` values.
    pub fn new(stream: Tensor<3>) -> Self {
        let stream = if stream.dtype() == DType::F32 { stream } else { stream.cast(DType::F32) };
        Self { stream, waiting: None }
    }

    /// Adds values of the stream's shape.
    pub fn add(&mut self, values: Tensor<3>) {
        self.add_dropped(values, 0.0, &[]);
    }

    /// Adds the [`dropout`](super::dropout) of `values`.
    pub fn add_dropped(&mut self, values: Tensor<3>, probability: f64, keys: &[Key]) {
        assert_eq!(values.dims(), self.stream.dims(), "residual: the shape of what is added");
        if keys.len() > KEYS_PER_LAUNCH {
            return self.add(super::dropout(values, probability, keys));
        }
        if self.waiting.is_some() {
            *self = Self::new(self.clone().into_tensor());
        }
        let masks = Masks::new(probability, keys, values.shape().num_elements());
        self.waiting = Some(Branch { values, masks });
    }

    /// The norm of the stream, in the precision of the norm's gain.
    pub fn normed(&mut self, norm: &Norm) -> Tensor<3> {
        let [stream, normed] = norm.of_sum(self.stream.clone(), self.waiting.take(), norm.dtype());
        self.stream = stream;
        normed
    }

    /// The stream, with all that was added.
    pub fn into_tensor(self) -> Tensor<3> {
        let Some(Branch { values, masks }) = self.waiting else { return self.stream };
        let values = Self::new(values).stream;
        self.stream
            + if let Some(masks) = masks { super::dropout::masked(values, masks) } else { values }
    }
}
