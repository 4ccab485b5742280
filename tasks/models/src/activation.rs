use manynode_train::layers::Function;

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
    pub(crate) fn function(self) -> Function {
        match self {
            Self::Relu => Function::Relu,
            Self::Tanh => Function::Tanh,
            Self::Gelu => Function::Gelu,
            Self::GeluTanh => Function::GeluTanh,
        }
    }
}
