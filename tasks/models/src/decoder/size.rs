//! What a decoder takes, in memory and in operations, without building it.

use manynode_base::{Key, Result, require};
use manynode_train::{Layers, Layout, ModelSize, PassMemory};

use super::tensors::TensorList;
use super::{Architecture, Block, Family, Form, Layer, Role};

/// What one example takes.
#[derive(Debug)]
pub(super) struct Sizes {
    /// The values that a pass holds.
    pub(super) activations: usize,
    pub(super) pass_memory: PassMemory,
    layers: Layers,
    /// Forward and backward, as torchtitan counts them.
    pub(super) flops: f64,
}

impl Sizes {
    pub(super) fn of(architecture: &Architecture) -> Self {
        let Architecture { context, heads, head_width, ref blocks, ref lora, .. } = *architecture;
        let Layer { inputs: vocab, outputs: width, .. } = *architecture.tokens();
        let widths: Vec<_> = blocks.iter().map(|block| Widths::of(block, width)).collect();
        let widest =
            widths.iter().map(|it| it.qkv.max(it.widened).max(it.routed)).max().unwrap_or(0);

        // The gradients on their way through a block, and the layers at both ends, take about as much
        // as one whole block.
        let kept = widths.iter().map(|it| it.kept);
        let largest_block = kept.clone().max().unwrap_or(0);
        let activations = context.saturating_mul(kept.sum::<usize>() + largest_block);
        let recomputed = context.saturating_mul(blocks.len() * width + 2 * largest_block);

        let layers = Layers { count: blocks.len(), values_between: context * width };
        let mut memory = PassMemory::new("the widest layer of a block", context * widest);
        memory.chunked_logits = context * vocab;
        memory.recomputed_activations = Some(recomputed);
        memory.largest_joined_weight = if lora.is_none() { widest * width } else { 0 };
        let pass_memory = memory
            .with_attention(blocks.len(), heads, head_width, context)
            .with_layers(layers.count, layers.values_between);

        // A frozen weight needs no gradient, which spares one of its three products.
        let per_weight = if lora.is_none() { 6.0 } else { 4.0 };
        let of_layer = |layer: &Layer| {
            let rank = lora.as_ref().and_then(|lora| lora.rank_beside(layer)).unwrap_or(0);
            per_weight * layer.inputs as f64 * layer.outputs as f64
                + 6.0 * rank as f64 * (layer.inputs + layer.outputs) as f64
        };
        let of_block = |block: &Block| {
            let active = block.routing.map_or(1, |routing| routing.active) as f64;
            let of_layers = block.layers.iter().map(|layer| match layer.form {
                Form::Projection | Form::Linear => of_layer(layer),
                Form::Experts(_) => active * of_layer(layer),
                _ => 0.0,
            });
            let attended: usize = block.with_role(Role::AttentionOutput).map(|it| it.inputs).sum();
            let seen = block.window.map_or(context, |window| window.min(context));
            of_layers.sum::<f64>() + 12.0 * attended as f64 * seen as f64
        };
        let of_blocks: f64 = blocks.iter().map(of_block).sum();
        let of_head = per_weight * (vocab * width) as f64;
        Self { activations, pass_memory, layers, flops: context as f64 * (of_blocks + of_head) }
    }
}

/// The values of one token in a block.
struct Widths {
    qkv: usize,
    /// After the first product of the MLP, or of all its active experts.
    widened: usize,
    /// The copies that go to those experts.
    routed: usize,
    /// All that the backward pass needs.
    kept: usize,
}

impl Widths {
    fn of(block: &Block, width: usize) -> Self {
        let inputs = |role| block.with_role(role).map(|it| it.inputs).sum::<usize>();
        let outputs = |role| block.with_role(role).map(|it| it.outputs).sum::<usize>();
        let active = block.routing.map_or(1, |routing| routing.active);
        let qkv = outputs(Role::AttentionInput);
        let widened = active * outputs(Role::MlpInput);
        let routed = block.routing.map_or(0, |_| active * width);
        let further =
            [Role::QueryNorm, Role::AttentionOutputNorm, Role::MlpOutputNorm, Role::Router];
        let [of_heads, of_attention, of_mlp, of_router] = further.map(outputs);
        let in_attention = 2 * width
            + qkv
            + inputs(Role::AttentionOutput)
            + of_attention
            + if of_heads > 0 { qkv } else { 0 };
        let in_mlp = 2 * width
            + widened
            + active * inputs(Role::MlpOutput)
            + of_mlp
            + of_router
            + 2 * routed;
        Self { qkv, widened, routed, kept: in_attention + in_mlp }
    }
}

/// The parameters of a family's model for `vocab` different tokens, with its adapters.
pub fn params(family: &dyn Family, vocab: usize) -> Result<usize> {
    let architecture = family.architecture(vocab)?;
    architecture.check()?;
    Ok(TensorList::new(&architecture, Key::new(0)).params())
}

/// The tensors of that model, and what a pass through it takes.
pub fn model_size(family: &dyn Family, vocab: usize) -> Result<ModelSize> {
    let params = params(family, vocab)?;
    require(params <= 1 << 50, "model", "of at most 1e15 parameters", params)?;
    let architecture = family.architecture(vocab)?;
    let layout = Layout::of_spans(TensorList::new(&architecture, Key::new(0)).trained());
    let sizes = Sizes::of(&architecture);
    Ok(ModelSize {
        frozen_values: params - layout.width(),
        frozen_halves: 0,
        layout,
        buffer_values: 0,
        activations: Some(sizes.activations),
        recomputed_activations: sizes.pass_memory.recomputed_activations,
        flops_per_example: Some(sizes.flops),
        tokens_per_example: Some(architecture.context),
        layers: Some(sizes.layers),
        pass_memory: sizes.pass_memory,
        has_stacked_form: true,
        stacks_statistics: false,
        is_reparameterised: false,
    })
}
