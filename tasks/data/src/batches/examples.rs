use burn::tensor::{DType, Int, Tensor};
use manynode_train::{Score, layers};

/// A batch of a [`Table`](crate::Table).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Examples {
    /// `[rows, features]`
    pub inputs: Tensor<2>,
    /// What to predict.
    pub targets: Targets,
}

/// What a batch should predict.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Targets {
    /// `[rows]`
    Classes(Tensor<1, Int>),
    /// `[rows, outputs]`
    Values(Tensor<2>),
}

impl Targets {
    /// Each node's mean loss over its share of the rows: cross-entropy for classes, and the squared
    /// error for values.
    pub fn loss(self, outputs: Tensor<2>, nodes: usize) -> Tensor<1> {
        match self {
            Self::Classes(classes) => layers::cross_entropy(outputs, classes, nodes),
            Self::Values(values) => {
                let errors = (outputs.cast(DType::F32) - values).reshape([nodes as i64, -1]);
                (errors.clone() * errors).mean_dim(1).reshape([nodes])
            }
        }
    }

    /// The loss, and for classes the correct answers.
    pub fn score(self, outputs: Tensor<2>) -> Score {
        let score = Score::new(self.clone().loss(outputs.clone(), 1));
        match self {
            Self::Classes(classes) => score.with_accuracy(outputs, classes),
            Self::Values(_) => score,
        }
    }
}
