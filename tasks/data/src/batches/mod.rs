//! What the built-in models take.

mod examples;
mod target_scale;

use burn::tensor::{Int, Tensor};
use manynode_train::layers;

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
    /// If several conversations share a sequence, each token's place within its own. A token must not attend
    /// past the place 0 before it.
    pub positions: Option<Tensor<2, Int>>,
    /// If some targets are [`IGNORED`](Self::IGNORED), the number of the others in each sequence.
    pub counted: Option<Vec<usize>>,
    /// If sequences may end with padding, the tokens that each has before that.
    pub lengths: Option<Vec<usize>>,
}

impl Sequences {
    /// A target that the loss is not on.
    pub const IGNORED: i32 = layers::IGNORED;
}
