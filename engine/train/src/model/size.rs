//! What a plan needs to know of a model, none of which takes its weights.

use manynode_cluster::Layers;

use super::{Blueprint, Layout, Model, PassMemory};

/// The tensors of a model, and what a pass through it takes.
#[derive(Clone, Debug, Default)]
pub struct ModelSize {
    /// Of the tensors that are trained.
    pub layout: Layout,
    /// The values of those that are not.
    pub frozen_values: usize,
    /// Those of them that are stored in two bytes.
    pub frozen_halves: usize,
    /// The values of running statistics.
    pub buffer_values: usize,
    /// As [`Model::activations`].
    pub activations: Option<usize>,
    /// The same if the run recomputes, where that changes them.
    pub recomputed_activations: Option<usize>,
    /// As [`Model::flops_per_example`].
    pub flops_per_example: Option<f64>,
    /// As [`Model::tokens_per_example`].
    pub tokens_per_example: Option<usize>,
    /// How it can be cut into stages.
    pub layers: Option<Layers>,
    /// As [`Model::pass_memory`].
    pub pass_memory: PassMemory,
    /// Whether it has [`Model::stacked_activations`].
    pub has_stacked_form: bool,
    /// As [`Model::stacks_statistics`].
    pub stacks_statistics: bool,
    /// Whether some parameter is computed from others.
    pub is_reparameterised: bool,
}

impl ModelSize {
    pub(crate) fn of<M: Model>(blueprint: &Blueprint<M>) -> Self {
        let model = blueprint.module();
        Self {
            layout: Layout::clone(&blueprint.params),
            frozen_values: blueprint.frozen_values,
            frozen_halves: blueprint.frozen_halves,
            buffer_values: blueprint.buffers.width(),
            activations: model.activations(),
            recomputed_activations: model.pass_memory().recomputed_activations,
            flops_per_example: model.flops_per_example(),
            tokens_per_example: model.tokens_per_example(),
            layers: model.pass_memory().layers,
            pass_memory: model.pass_memory(),
            has_stacked_form: model.stacked_activations().is_some(),
            stacks_statistics: model.stacks_statistics(),
            is_reparameterised: blueprint.is_reparameterised,
        }
    }

    /// A GPT of `params` parameters that is 128 times as wide as deep. Its passes are known only with
    /// the tokens in an example.
    pub fn of_transformer(params: usize, context: Option<usize>) -> Self {
        let layout = Layout::of_shapes(&transformer_shapes(params));
        let params = params as f64;
        // A block has 12 width² parameters.
        let width = (params * 128.0 / 12.0).cbrt();
        let layers = width / 128.0;
        let for_example = |per_token: f64| context.map(|tokens| tokens as f64 * per_token);
        let values = |per_token| for_example(per_token).map(|values| values as usize);
        let of_attention = for_example(12.0 * layers * width).unwrap_or(0.0);
        Self {
            layout,
            activations: values((layers + 1.0) * 16.0 * width),
            recomputed_activations: values((layers + 32.0) * width),
            flops_per_example: for_example(6.0 * params + of_attention),
            tokens_per_example: context,
            layers: values(width)
                .map(|values_between| Layers { count: layers.ceil() as usize, values_between }),
            ..Self::default()
        }
    }
}

pub(crate) fn transformer_shapes(params: usize) -> Vec<Vec<usize>> {
    let side = ((params as f64 * 128.0 / 12.0).cbrt() as usize).max(1).next_multiple_of(64);
    let rest = params % (side * side);
    let mut shapes = vec![vec![side, side]; params / (side * side)];
    shapes.extend([
        vec![rest / side / 64 * 64, side],
        vec![rest % (64 * side) / 64, 64],
        vec![rest % 64],
    ]);
    shapes
}
