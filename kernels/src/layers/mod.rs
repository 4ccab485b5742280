//! Layers that are fused on the CPU and take the weights of many nodes at once.
//!
//! Each works in any Burn model, with or without autodiff. Given a [`Weight`] of several nodes, it
//! splits the rows of its input evenly among them, in order. On the CPU in `f32` it runs a fused,
//! vectorised forward and backward pass; elsewhere it is composed of Burn's operations, whose
//! number does not depend on the number of nodes.
//!
//! Like Burn's own operations, these panic when shapes do not fit.

mod activations;
mod attention;
mod cross_entropy;
mod dropout;
mod embedding;
mod fused;
mod layer_norm;
mod linear;
mod weight;

pub use activations::{gelu, tanh};
pub use attention::causal_attention;
pub use cross_entropy::cross_entropy;
pub use dropout::dropout;
pub use embedding::embedding;
pub use layer_norm::layer_norm;
pub use linear::{linear, linear_transposed};
pub use weight::Weight;
