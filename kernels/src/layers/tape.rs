//! Joins a layer's own forward and backward kernels to Burn's autodiff.
//!
//! A layer hands its operands to a [`Tape`], computes its output from their values, and finishes
//! the tape with a closure that turns the output's gradient into the operands' gradients.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients as GraphGradients;
use burn::backend::autodiff::ops::{Backward, NodeGuard, Ops, OpsKind};
use burn::backend::{Autodiff, Backend, Cube, DispatchKindConversion, DispatchTensor, Flex};
use burn::tensor::{DType, GradientCheckpointingStrategy, Shape, Tensor};

use super::weight::{Source, Weight};
use crate::Block;
use crate::hardware::is_cpu;
use crate::launch::Buffer;
use crate::matrices::{Grid, Matrices, Target};

/// The most operands that a layer can have. Burn fixes the number at compile time.
const OPERANDS: usize = 4;

#[derive(Default)]
pub(super) struct Tape {
    /// The operands that want a gradient, and their nodes in Burn's graph.
    parents: Vec<Parent>,
    nodes: Vec<NodeGuard>,
    /// The first node again, in place of operands that the layer does not have.
    fillers: Vec<NodeGuard>,
    /// Set once an operand is in autodiff.
    strategy: Option<GradientCheckpointingStrategy>,
}

struct Parent {
    shape: Shape,
    dtype: DType,
}

/// An operand's values, and where its gradient goes.
pub(super) struct Operand<Values, To> {
    pub(super) values: Values,
    pub(super) gradient: To,
}

/// An input's place among the parents, if it wants a gradient.
#[derive(Clone, Copy, Default)]
pub(super) struct Slot(Option<usize>);

/// Where a weight's gradient goes.
pub(super) struct Sink {
    grid: Grid,
    /// To autodiff, unless there is a block.
    slot: Slot,
    block: Option<BlockColumn>,
}

struct BlockColumn {
    block: Block,
    column: usize,
}

impl Slot {
    pub(super) fn is_wanted(self) -> bool {
        self.0.is_some()
    }
}

impl Sink {
    pub(super) fn is_wanted(&self) -> bool {
        self.slot.is_wanted()
    }

    /// If `next` has as many columns and lies right after this one in a block, takes it in as
    /// further rows. Otherwise it is given back.
    pub(super) fn absorb(&mut self, next: Self) -> Option<Self> {
        let (Some(own), Some(other)) = (&self.block, &next.block) else { return Some(next) };
        let Grid { nodes, rows, columns, .. } = self.grid;
        if other.column != own.column + rows * columns || next.grid.columns != columns {
            return Some(next);
        }
        self.grid = Grid::dense(nodes, rows + next.grid.rows, columns);
        None
    }
}

/// What a layer's backward pass leaves for its operands.
pub(super) struct Gradients {
    device: burn::tensor::Device,
    of_parents: [Option<Buffer>; OPERANDS],
}

impl Gradients {
    /// Calls `compute` if the input wants a gradient.
    pub(super) fn of_input(&mut self, slot: Slot, compute: impl FnOnce() -> Buffer) {
        if let Some(at) = slot.0 {
            self.of_parents[at] = Some(compute());
        }
    }

    /// Calls `write` if the weight wants a gradient, with the place for it.
    pub(super) fn of_weight(&mut self, sink: Sink, write: impl FnOnce(Target)) {
        let Some(at) = sink.slot.0 else { return };
        if let Some(BlockColumn { block, column }) = sink.block {
            return block.write(column, [sink.grid.rows, sink.grid.columns], write);
        }
        let mut gradient = Matrices::scratch(sink.grid, DType::F32, &self.device);
        write(gradient.target());
        self.of_parents[at] = Some(gradient.buffer);
    }
}

impl Tape {
    pub(super) fn input<const D: usize>(&mut self, tensor: Tensor<D>) -> Operand<Buffer, Slot> {
        Operand { gradient: self.watch(&tensor), values: Buffer::flat(tensor) }
    }

    /// Takes each node's values as a matrix of this shape.
    pub(super) fn weight(&mut self, weight: &Weight, shape: [usize; 2]) -> Operand<Matrices, Sink> {
        let grid = Grid::dense(weight.nodes(), shape[0], shape[1]);
        match &weight.source {
            Source::Tensor(tensor) => {
                let is_shared = tensor.dims()[0] < grid.nodes;
                let stored = if is_shared { Grid { node_stride: 0, ..grid } } else { grid };
                Operand {
                    values: Matrices::new(Buffer::flat(tensor.clone()), stored),
                    gradient: Sink { grid, slot: self.watch(tensor), block: None },
                }
            }
            Source::Rows { parameters, column } => {
                let slot = parameters.anchor.as_ref().map(|it| self.watch(it)).unwrap_or_default();
                let block = BlockColumn { block: parameters.gradients.clone(), column: *column };
                Operand {
                    values: parameters.values.matrices(block.block.rows(), *column, shape),
                    gradient: Sink { grid, slot, block: Some(block) },
                }
            }
        }
    }

    /// Makes the layer's backward pass run if that of `tensor` would.
    pub(super) fn watch<const D: usize>(&mut self, tensor: &Tensor<D>) -> Slot {
        let strategy = tensor.gradient_checkpointing_strategy();
        self.strategy = self.strategy.or(strategy);
        if strategy.is_none() || !tensor.is_tracked() {
            return Slot(None);
        }
        // The strategy only concerns operations that Burn may compute again, which these are not.
        let tensor = tensor
            .clone()
            .with_gradient_checkpointing_strategy(GradientCheckpointingStrategy::Disabled);
        self.parents.push(Parent { shape: tensor.shape(), dtype: tensor.dtype() });
        if is_cpu(&tensor.device()) {
            self.keep_node::<Flex, D>(tensor);
        } else {
            self.keep_node::<Cube, D>(tensor);
        }
        Slot(Some(self.parents.len() - 1))
    }

    /// Keeps the node but not the values, so that a layer can overwrite an input that it consumed.
    fn keep_node<B: Backend, const D: usize>(&mut self, tensor: Tensor<D>)
    where
        DispatchTensor: DispatchKindConversion<Autodiff<B>>,
    {
        let tensor = tensor.try_into_primitive::<Autodiff<B>>().expect("the device was looked at");
        self.nodes.push(tensor.node());
        if self.fillers.is_empty() {
            self.fillers.extend((1..OPERANDS).map(|_| tensor.node()));
        }
    }

    /// Whether there will be a backward pass.
    pub(super) fn is_recording(&self) -> bool {
        !self.parents.is_empty()
    }

    /// The layer's result. `backward` is given the result's gradient.
    pub(super) fn finish<const D: usize>(
        self,
        output: Buffer,
        shape: [usize; D],
        backward: impl FnOnce(Buffer, &mut Gradients) + Send + 'static,
    ) -> Tensor<D> {
        self.record(output, shape, Closure::OfUpstream(Box::new(backward)))
    }

    /// Two results of one shape. `backward` is given the gradient of each that was used.
    pub(super) fn finish_pair<const D: usize>(
        self,
        outputs: [Buffer; 2],
        shape: [usize; D],
        backward: impl FnOnce([Option<Buffer>; 2], &mut Gradients) + Send + 'static,
    ) -> [Tensor<D>; 2] {
        // A node of Burn's graph has one result. So each result gets a node that only stores its
        // gradient, and their common parent, which runs after both, takes the two from there.
        let upstreams = Arc::new(Mutex::new([None, None]));
        let stored = upstreams.clone();
        let join = move |gradients: &mut Gradients| {
            let both = std::mem::take(&mut *stored.lock().unwrap_or_else(PoisonError::into_inner));
            backward(both, gradients);
        };
        let joint = self.record(outputs[0].clone(), shape, Closure::Alone(Box::new(join)));
        let result = |at: usize, output: Buffer| {
            let upstreams = upstreams.clone();
            let mut tape = Self::default();
            tape.watch(&joint);
            tape.finish(output, shape, move |upstream, _| {
                upstreams.lock().unwrap_or_else(PoisonError::into_inner)[at] = Some(upstream);
            })
        };
        let [first, second] = outputs;
        [result(0, first), result(1, second)]
    }

    fn record<const D: usize>(
        self,
        mut output: Buffer,
        shape: [usize; D],
        closure: Closure,
    ) -> Tensor<D> {
        let output = output.take().reshape(shape);
        let Some(strategy) = self.strategy else { return output };
        let output = if !self.is_recording() {
            output.autodiff()
        } else if is_cpu(&output.device()) {
            self.add_node::<Flex, D>(output, closure)
        } else {
            self.add_node::<Cube, D>(output, closure)
        };
        output.with_gradient_checkpointing_strategy(strategy)
    }

    fn add_node<B: Backend, const D: usize>(self, output: Tensor<D>, closure: Closure) -> Tensor<D>
    where
        DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
    {
        let mut nodes = self.nodes.into_iter().chain(self.fillers);
        let nodes = std::array::from_fn(|_| nodes.next().expect("the fillers make up the number"));
        let step =
            Step { parents: self.parents, dtype: output.dtype(), device: output.device(), closure };
        let output = output.try_into_primitive::<B>().expect("the device was looked at");
        let prepared = Backward::<B, OPERANDS>::prepare::<NoCheckpointing>(step, nodes);
        let output = match prepared.compute_bound().stateful() {
            OpsKind::Tracked(prepared) => prepared.finish((), output),
            OpsKind::UnTracked(prepared) => prepared.finish(output),
        };
        Tensor::from_primitive::<Autodiff<B>>(output)
    }
}

type UpstreamClosure = Box<dyn FnOnce(Buffer, &mut Gradients) + Send>;

enum Closure {
    OfUpstream(UpstreamClosure),
    /// For a node whose own result gets no gradient.
    Alone(Box<dyn FnOnce(&mut Gradients) + Send>),
}

struct Step {
    parents: Vec<Parent>,
    /// Of the result.
    dtype: DType,
    device: burn::tensor::Device,
    closure: Closure,
}

impl fmt::Debug for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a fused layer")
    }
}

impl<B: Backend> Backward<B, OPERANDS> for Step
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = ();

    fn backward(self, ops: Ops<(), OPERANDS>, graph: &mut GraphGradients, _: &mut Checkpointer) {
        let mut gradients = Gradients { device: self.device, of_parents: Default::default() };
        match self.closure {
            Closure::OfUpstream(backward) => {
                let upstream = graph.consume::<B>(&ops.node);
                let len = burn::backend::TensorMetadata::shape(&upstream).num_elements();
                let flat = Tensor::from_primitive::<B>(B::float_reshape(upstream, [len].into()));
                backward(Buffer::new(flat).cast(self.dtype), &mut gradients);
            }
            Closure::Alone(backward) => backward(&mut gradients),
        }
        let parents = self.parents.into_iter().zip(ops.parents);
        for ((parent, node), gradient) in parents.zip(gradients.of_parents) {
            let (Some(node), Some(gradient)) = (node, gradient) else { continue };
            let gradient = gradient.cast(parent.dtype).take();
            let gradient = gradient.try_into_primitive::<B>().expect("on the operand's device");
            graph.register::<B>(node.id, B::float_reshape(gradient, parent.shape));
        }
    }
}
