//! What the built-in models take.

mod examples;
mod target_scale;

use burn::tensor::{Int, Tensor};

pub use self::examples::{Examples, Targets};
pub use self::target_scale::TargetScale;

/// A batch of [`Windows`](crate::Windows).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sequences {
    /// `[sequences, context]`
    pub inputs: Tensor<2, Int>,
    /// The same, one token further on.
    pub targets: Tensor<2, Int>,
}
