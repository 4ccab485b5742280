//! The running averages that optimizers keep.

/// A buffer of an optimizer, with a row for each node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Moment {
    /// The momentum of SGD.
    Velocity,
    /// Adam's mean of the gradients.
    First,
    /// The mean, or under Adagrad the sum, of the squared gradients.
    Second,
}

impl Moment {
    /// Its name in an optimizer's state, and so in a checkpoint.
    pub fn name(self) -> &'static str {
        match self {
            Self::Velocity => "velocity",
            Self::First => "mean",
            Self::Second => "square",
        }
    }
}
