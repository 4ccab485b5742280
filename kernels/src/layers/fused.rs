//! Joins a hand-written forward and backward pass on the CPU to Burn's autodiff.

use std::fmt;

use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::{Autodiff, Flex, TensorMetadata, flex::FlexTensor};
use burn::tensor::{DType, GradientCheckpointingStrategy, Shape, Tensor};

use super::Weight;
use crate::Block;
use crate::cpu::Floats;
use crate::device::is_cpu;

/// A layer with at most one input and two weights. It saves in itself what its gradients need.
pub(super) trait Layer: Send + Sync + 'static {
    /// Whether the gradients need the input, which is otherwise released at once.
    const KEEPS_INPUT: bool;

    fn forward(&mut self, operands: &Operands) -> Floats;

    fn input_gradient(&self, _operands: &Operands, _upstream: &[f32]) -> Floats {
        unreachable!("the layer has no input")
    }

    fn weight_gradient(&self, _operands: &Operands, _upstream: &[f32], _target: Target) {
        unreachable!("the layer has no weights")
    }
}

/// Where one node's gradient of one weight goes.
pub(super) struct Target<'a> {
    pub(super) weight: usize,
    pub(super) node: usize,
    pub(super) values: &'a mut [f32],
    /// Whether to add to the values, which are otherwise arbitrary.
    pub(super) add: bool,
}

impl Target<'_> {
    /// The values, ready to be added to.
    pub(super) fn accumulator(&mut self) -> &mut [f32] {
        if !std::mem::replace(&mut self.add, true) {
            self.values.fill(0.0);
        }
        self.values
    }
}

pub(super) struct Operands {
    input: Option<FlexTensor>,
    weights: Vec<FlexTensor>,
}

impl Operands {
    pub(super) fn input(&self) -> &[f32] {
        self.input.as_ref().and_then(FlexTensor::as_slice).expect("the layer keeps its input")
    }

    /// One node's values of a weight, if the layer was given that weight.
    pub(super) fn weight(&self, index: usize, node: usize) -> Option<&[f32]> {
        let tensor = self.weights.get(index)?;
        let layout = tensor.layout();
        let start = layout.start_offset() + node * layout.strides()[0] as usize;
        Some(&tensor.storage()[start..start + layout.shape()[1]])
    }
}

/// Whether the fused form can take this tensor.
pub(super) fn is_fusable<const D: usize>(tensor: &Tensor<D>) -> bool {
    let strategy = tensor.gradient_checkpointing_strategy();
    is_cpu(&tensor.device())
        && tensor.dtype() == DType::F32
        && strategy != Some(GradientCheckpointingStrategy::Balanced)
}

/// Runs `layer`, and records it for the backward pass if any operand is tracked.
pub(super) fn apply<L: Layer, const IN: usize, const OUT: usize>(
    mut layer: L,
    input: Option<Tensor<IN>>,
    weights: Vec<Weight>,
    shape: [usize; OUT],
) -> Tensor<OUT> {
    let is_autodiff = input.as_ref().is_some_and(Tensor::is_autodiff)
        || weights.iter().any(|weight| weight.values.is_autodiff());
    let input_shape = input.as_ref().map(Tensor::shape);
    let mut operands = Operands {
        input: input.as_ref().map(|input| contiguous(primitive(input))),
        weights: weights
            .iter()
            .map(|weight| with_contiguous_rows(primitive(&weight.values)))
            .collect(),
    };
    let output = layer.forward(&operands).into_tensor(shape);
    if !is_autodiff {
        return Tensor::from_primitive::<Flex>(output);
    }
    if !L::KEEPS_INPUT {
        operands.input = None;
    }

    let mut parents: Vec<_> = input.into_iter().map(tracked).collect();
    let mut sinks = Vec::new();
    for weight in weights {
        parents.push(tracked(weight.values));
        sinks.push(weight.sink);
    }
    // Burn fixes the number of parents at compile time, so a missing one repeats the first.
    let nodes = [0, 1, 2].map(|at| parents.get(at).unwrap_or(&parents[0]).node());
    let step = Step { layer, operands, input_shape, sinks };
    let output = match step.prepare::<NoCheckpointing>(nodes).compute_bound().stateful() {
        OpsKind::Tracked(prepared) => prepared.finish((), output),
        OpsKind::UnTracked(prepared) => prepared.finish(output),
    };
    Tensor::from_primitive::<Autodiff<Flex>>(output)
}

fn primitive<const D: usize>(tensor: &Tensor<D>) -> FlexTensor {
    assert!(is_fusable(tensor), "a layer's operands must share their device and type");
    tensor.clone().without_autodiff().try_into_primitive::<Flex>().expect("on the CPU")
}

fn tracked<const D: usize>(
    tensor: Tensor<D>,
) -> burn::backend::tensor::FloatTensor<Autodiff<Flex>> {
    tensor.autodiff().try_into_primitive::<Autodiff<Flex>>().expect("on the CPU")
}

fn contiguous(tensor: FlexTensor) -> FlexTensor {
    if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() }
}

fn with_contiguous_rows(tensor: FlexTensor) -> FlexTensor {
    let fits = matches!(tensor.layout().strides(), &[row, 1] if row >= 0);
    if fits { tensor } else { tensor.to_contiguous() }
}

struct Step<L> {
    layer: L,
    operands: Operands,
    input_shape: Option<Shape>,
    sinks: Vec<Option<(Block, usize)>>,
}

impl<L> fmt::Debug for Step<L> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(std::any::type_name::<L>())
    }
}

impl<L: Layer> Backward<Flex, 3> for Step<L> {
    type State = ();

    fn backward(self, ops: Ops<(), 3>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let Self { layer, operands, input_shape, sinks } = &self;
        let upstream = contiguous(gradients.consume::<Flex>(&ops.node));
        let upstream = upstream.as_slice().expect("a contiguous f32 gradient");
        let mut parents = ops.parents.into_iter();

        if let Some(shape) = input_shape
            && let Some(parent) = parents.next().flatten()
        {
            let gradient = layer.input_gradient(operands, upstream).into_tensor(shape.clone());
            gradients.register::<Flex>(parent.id, gradient);
        }
        for (weight, (sink, parent)) in sinks.iter().zip(parents).enumerate() {
            let Some(parent) = parent else { continue };
            let [nodes, len] = operands.weights[weight].shape().dims();
            let write = |node, values: &mut [f32], add| {
                layer.weight_gradient(operands, upstream, Target { weight, node, values, add });
            };
            if sink.as_ref().is_some_and(|(block, at)| block.write_on_host(*at..at + len, write)) {
                continue;
            }
            let mut gradient = Floats::scratch(nodes * len);
            for (node, values) in gradient.chunks_exact_mut(len).enumerate() {
                write(node, values, false);
            }
            gradients.register::<Flex>(parent.id, gradient.into_tensor([nodes, len]));
        }
    }
}
