use burn::tensor::Tensor;
use manynode_train::layers;

/// The function between two layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `max(0, x)`
    Relu,
    /// The hyperbolic tangent.
    Tanh,
    /// The exact GELU.
    Gelu,
    /// GELU's approximation by `tanh`, which GPT-2 was trained with.
    GeluTanh,
}

manynode_base::choices!(Activation {
    "relu" => Relu,
    "tanh" => Tanh,
    "gelu" => Gelu,
    "gelu-tanh" => GeluTanh,
});

impl Activation {
    pub(crate) fn apply<const D: usize>(self, input: Tensor<D>) -> Tensor<D> {
        match self {
            Self::Relu => layers::relu(input),
            Self::Tanh => layers::tanh(input),
            Self::Gelu => layers::gelu(input),
            Self::GeluTanh => layers::gelu_tanh(input),
        }
    }
}
