//! What the engine asks of a model, and how it binds one to rows.

mod binding;
mod blueprint;
mod foreign;
mod layout;
mod pass;
mod pass_memory;
pub(crate) mod precision;
mod roles;
mod size;
mod statistics;

use burn::module::Module;
use burn::tensor::{Int, Tensor};

pub use binding::Binding;
pub(crate) use blueprint::Blueprint;
pub use blueprint::cast;
pub use foreign::{Foreign, ForeignPass};
pub use layout::{Layout, Span};
pub use pass::Pass;
pub use pass_memory::{PassMemory, require_bindable};
pub(crate) use roles::hidden_matrices;
pub use size::ModelSize;
pub(crate) use size::transformer_shapes;
pub(crate) use statistics::Statistics;

use manynode_base::settings::Description;

/// A Burn module with a loss.
pub trait Model: Module + Sync + 'static {
    /// What its data set yields.
    type Batch: Send;

    /// The mean loss over `batch`.
    ///
    /// # Shapes
    /// - result: `[pass.nodes()]`, which is `[1]` unless the model offers the stacked form
    fn loss(&self, batch: Self::Batch, pass: &Pass) -> Tensor<1>;

    /// The loss over a validation batch, and for a classifier its correct answers.
    fn score(&self, batch: Self::Batch, pass: &Pass) -> Score {
        Score::new(self.loss(batch, pass))
    }

    /// Offers the *stacked form*, in which one pass computes many nodes, by giving about how many
    /// values a pass holds for each example.
    ///
    /// [`loss`](Self::loss) must then take every trainable parameter from [`Pass::weight`]. Its
    /// batch holds equally many examples of each of [`Pass::nodes`] nodes, node after node.
    fn stacked_activations(&self) -> Option<usize> {
        None
    }

    /// Whether all its running statistics are those of [`Pass::batch_norm_and_pool`], which keeps each node's
    /// apart. A model with others computes one node at a time.
    fn stacks_statistics(&self) -> bool {
        false
    }

    /// About how many values a pass holds for each example, from which its memory is planned.
    fn activations(&self) -> Option<usize> {
        self.stacked_activations()
    }

    /// More about the memory of a pass, so that one that cannot fit is refused before it starts.
    fn pass_memory(&self) -> PassMemory {
        PassMemory::default()
    }

    /// The settings that its weights do not show, such as a rate of dropout. A folder tells its run
    /// from another by them.
    fn describe(&self) -> Description {
        Description::unknown()
    }

    /// For a language model, the tokens that it predicts in each example.
    fn tokens_per_example(&self) -> Option<usize> {
        None
    }

    /// The floating-point operations of one example, forward and backward. With them, a cluster's
    /// [accelerators](manynode_cluster::Cluster::accelerators) give the time of a step.
    fn flops_per_example(&self) -> Option<f64> {
        None
    }

    /// What computes it, if Burn does not. The Python package's models are such, and have no stacked form.
    fn foreign(&self) -> Option<&dyn Foreign<Self::Batch>> {
        None
    }
}

/// How a model did on one validation batch.
#[derive(Clone, Debug)]
pub struct Score {
    pub(crate) loss: Tensor<1>,
    pub(crate) accuracy: Option<(Tensor<1, Int>, usize)>,
    /// For each row, whether it was right.
    pub(crate) marks: Option<Tensor<1, Int>>,
    pub(crate) expert_load: Option<(Tensor<2>, usize)>,
}

impl Score {
    /// A mean loss, of shape `[1]`.
    pub fn new(loss: Tensor<1>) -> Self {
        Self { loss, accuracy: None, marks: None, expert_load: None }
    }

    /// Also counts the rows whose largest logit is at the target.
    ///
    /// # Shapes
    /// - `logits`: `[rows, classes]`
    /// - `targets`: `[rows]`
    #[must_use]
    pub fn with_accuracy(self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Self {
        let [rows] = targets.dims();
        let guesses = logits.argmax(1).reshape([rows]).cast(targets.dtype());
        let marks = guesses.equal(targets).int();
        Self { marks: Some(marks.clone()), ..self.with_hits(marks.sum_dim(0), rows) }
    }

    /// Also notes how a mixture of experts spread this many `tokens`: for each layer, every expert's share of the choices.
    ///
    /// # Shapes
    /// - `load`: `[layers, experts]`
    #[must_use]
    pub fn with_expert_load(self, load: Tensor<2>, tokens: usize) -> Self {
        Self { expert_load: Some((load, tokens)), ..self }
    }

    /// Also notes that `hits`, of shape `[1]`, of `guesses` guesses were right.
    #[must_use]
    pub fn with_hits(self, hits: Tensor<1, Int>, guesses: usize) -> Self {
        Self { accuracy: Some((hits, guesses)), marks: None, ..self }
    }
}
