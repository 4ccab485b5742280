//! Fused layers that take the weights of many nodes at once.
//!
//! Each works in any Burn model, with or without autodiff. Given a [`Weight`] of several nodes, it
//! splits the rows of its input evenly among them, in order. Each has its own forward and backward
//! kernels on the CPU and on a GPU, and the number of launches does not depend on the number of
//! nodes. Sums are taken in `f32` and in a fixed order, whatever the type of the tensors.
//!
//! Like Burn's own operations, these panic when shapes do not fit.

mod activations;
mod attention;
mod batch_norm;
mod convolution;
mod cross_entropy;
mod dropout;
mod embedding;
mod experts;
mod linear;
mod norm;
mod parameters;
mod residual;
mod rotary;
mod swiglu;
mod tape;
mod weight;

pub use activations::{gelu, gelu_tanh, relu, tanh};
pub use attention::{Attention, Heads, KeyValueCache, Packing, grouped_causal_attention};
pub use batch_norm::{Moments, batch_norm_and_pool};
pub use convolution::convolution;
pub use cross_entropy::{
    IGNORED, Predictions, cross_entropy, linear_cross_entropy, linear_cross_entropy_within,
    logits_held,
};
pub use dropout::dropout;
pub use embedding::{add_positions, embedding};
pub use experts::{Balance, Experts};
pub use linear::{Linear, SideBySide, linear, linear_transposed, two_layers};
pub use norm::{Norm, layer_norm, norm_heads, rms_norm};
pub use parameters::Parameters;
pub use residual::Residual;
pub use rotary::Rotary;
pub use swiglu::{geglu, swiglu};
pub use weight::Weight;

pub use crate::ops::activation::Function;
pub use crate::ops::product::product_scratch;
