//! The tensors that follow from an architecture, first as a list and then with values.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Device, Tensor};
use manynode_base::Key;
use manynode_train::Span;

use super::architecture::Placed;
use super::{Architecture, Form, Role};
use crate::init;

/// Every tensor of a decoder, without values.
#[derive(Debug, Default)]
pub(super) struct TensorList {
    pub(super) matrices: Vec<Entry<2>>,
    pub(super) vectors: Vec<Entry<1>>,
    /// The layers before and after the blocks.
    pub(super) ends: Vec<Indices>,
    pub(super) blocks: Vec<Vec<Indices>>,
}

/// One tensor.
#[derive(Debug)]
pub(super) struct Entry<const D: usize> {
    module: String,
    /// Burn's name for the type of that module, by which the engine knows the tensor's layout.
    container: &'static str,
    field: &'static str,
    dims: [usize; D],
    start: Start,
    pub(super) is_trained: bool,
}

/// A tensor's initial values.
#[derive(Clone, Copy, Debug)]
enum Start {
    Constant(f64),
    Normal { deviation: f64, key: Key },
    Uniform { inputs: usize, key: Key },
}

/// Where one layer's tensors are in the lists.
#[derive(Clone, Copy, Debug)]
pub(super) struct Indices {
    pub(super) role: Role,
    pub(super) form: Form,
    /// A vector in a norm, and otherwise a matrix.
    pub(super) weight: usize,
    pub(super) bias: Option<usize>,
    /// Of `A`, which `B` follows.
    pub(super) adapter: Option<usize>,
}

impl TensorList {
    /// The tensors' initial values follow from `key`.
    pub(super) fn new(architecture: &Architecture, key: Key) -> Self {
        let mut list =
            Self { blocks: vec![Vec::new(); architecture.blocks.len()], ..Self::default() };
        let lora = architecture.lora.as_ref();
        let mut linear_layers = 0;
        for placed in architecture.layers() {
            let mut indices = list.add_layer(&placed, key, lora.is_none());
            let Some(block) = placed.block else {
                list.ends.push(indices);
                continue;
            };
            if let Some(rank) = lora.and_then(|lora| lora.rank_beside(placed.layer)) {
                let key = key.with("lora").at(linear_layers);
                indices.adapter = Some(list.add_adapter(&placed, rank, key));
            }
            linear_layers += u64::from(placed.layer.is_linear());
            list.blocks[block].push(indices);
        }
        list
    }

    fn add_layer(&mut self, placed: &Placed, key: Key, is_trained: bool) -> Indices {
        let Placed { layer, block, path, .. } = placed;
        let (container, [weight, bias]) = match layer.form {
            Form::Table => ("Struct:Embedding", ["weight", "bias"]),
            Form::Projection => ("Struct:Projection", ["weight", "bias"]),
            Form::Linear => ("Struct:Linear", ["weight", "bias"]),
            Form::RmsNorm => ("Struct:RmsNorm", ["weight", "bias"]),
            Form::LayerNorm => ("Struct:LayerNorm", ["gamma", "beta"]),
        };
        let vector = |field, value| {
            let start = Start::Constant(value);
            Entry {
                module: path.clone(),
                container,
                field,
                dims: [layer.outputs],
                start,
                is_trained,
            }
        };
        let matrix = |dims| {
            let key = block.map_or(key, |index| key.at(index as u64)).with(layer.purpose);
            let start = Start::Normal { deviation: layer.deviation, key };
            Entry { module: path.clone(), container, field: weight, dims, start, is_trained }
        };
        let weight = match layer.form {
            Form::RmsNorm | Form::LayerNorm => push(&mut self.vectors, vector(weight, 1.0)),
            Form::Projection => push(&mut self.matrices, matrix([layer.outputs, layer.inputs])),
            Form::Table | Form::Linear => {
                push(&mut self.matrices, matrix([layer.inputs, layer.outputs]))
            }
        };
        let bias = layer.has_bias.then(|| push(&mut self.vectors, vector(bias, 0.0)));
        Indices { role: layer.role, form: layer.form, weight, bias, adapter: None }
    }

    /// An adapter that adds nothing yet.
    fn add_adapter(&mut self, placed: &Placed, rank: usize, key: Key) -> usize {
        let Placed { layer, path, .. } = placed;
        let separator = if layer.form == Form::Linear { '_' } else { '.' };
        let factor = |field, dims, start| {
            let module = format!("{path}{separator}lora");
            Entry { module, container: "Struct:Adapter", field, dims, start, is_trained: true }
        };
        let a = factor("a", [rank, layer.inputs], Start::Uniform { inputs: layer.inputs, key });
        let b = factor("b", [layer.outputs, rank], Start::Constant(0.0));
        self.matrices.extend([a, b]);
        self.matrices.len() - 2
    }

    /// The values in all tensors.
    pub(super) fn params(&self) -> usize {
        let matrices = self.matrices.iter().map(|it| it.dims[0].saturating_mul(it.dims[1]));
        matrices.chain(self.vectors.iter().map(|it| it.dims[0])).fold(0, usize::saturating_add)
    }

    /// Those that lie in a node's row.
    pub(super) fn trained(&self) -> impl Iterator<Item = Span> {
        let matrices = self.matrices.iter().filter(|it| it.is_trained).map(Entry::span);
        matrices.chain(self.vectors.iter().filter(|it| it.is_trained).map(Entry::span))
    }
}

fn push<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}

impl<const D: usize> Entry<D> {
    pub(super) fn name(&self) -> String {
        format!("{}.{}", self.module, self.field)
    }

    fn span(&self) -> Span {
        match (self.container, self.dims.as_slice()) {
            ("Struct:Embedding", &[entries, width]) => Span::embedding(self.name(), entries, width),
            ("Struct:Linear", &[inputs, outputs]) => Span::linear(self.name(), inputs, outputs),
            (_, dims) => Span::new(self.name(), dims),
        }
    }

    pub(super) fn init(&self, device: &Device) -> Param<Tensor<D>> {
        let param = match self.start {
            Start::Constant(value) => init::param(self.dims, device, |_| value),
            Start::Normal { deviation, key } => init::normal(self.dims, deviation, key, device),
            Start::Uniform { inputs, key } => init::uniform(self.dims, inputs, key, device),
        };
        if self.is_trained { param } else { param.no_grad() }
    }

    /// Shows `param` to a visitor as a derived module would, under this name.
    pub(super) fn visit(&self, param: &Param<Tensor<D>>, visitor: &mut impl ModuleVisitor) {
        visitor.enter_module(&self.module, "Struct:Decoder");
        visitor.enter_module(self.field, self.container);
        param.visit(visitor);
        visitor.exit_module(self.field, self.container);
        visitor.exit_module(&self.module, "Struct:Decoder");
    }

    /// The same for a mapper.
    pub(super) fn map(
        &self,
        param: Param<Tensor<D>>,
        mapper: &mut impl ModuleMapper,
    ) -> Param<Tensor<D>> {
        mapper.enter_module(&self.module, "Struct:Decoder");
        mapper.enter_module(self.field, self.container);
        let param = Module::map(param, mapper);
        mapper.exit_module(self.field, self.container);
        mapper.exit_module(&self.module, "Struct:Decoder");
        param
    }
}
