//! The tensors that follow from an architecture, first as a list and then with values.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{DType, Device, Tensor, TensorData};
use manynode_base::Key;
use manynode_train::Span;
use manynode_train::weights::Weights;

use super::architecture::Placed;
use super::{Architecture, Form, Layer, Role};
use crate::init;

/// Every tensor of a decoder, without values.
#[derive(Debug, Default)]
pub(super) struct TensorList {
    pub(super) matrices: Vec<Entry<2>>,
    /// The matrices of all experts of a layer.
    pub(super) stacks: Vec<Entry<3>>,
    pub(super) vectors: Vec<Entry<1>>,
    /// The layers before and after the blocks.
    pub(super) ends: Vec<Indices>,
    pub(super) blocks: Vec<Vec<Indices>>,
}

/// One tensor.
#[derive(Debug)]
pub(super) struct Entry<const D: usize> {
    name: Name,
    dims: [usize; D],
    start: Start,
    pub(super) is_trained: bool,
}

/// Where a tensor would be in a derived module.
#[derive(Debug)]
struct Name {
    module: String,
    /// Burn's name for the type of that module, by which the engine knows the tensor's layout.
    container: &'static str,
    field: String,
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
    /// A vector in a norm, a stack for experts, and otherwise a matrix.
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
        let Layer { inputs, outputs, deviation, .. } = **layer;
        let (container, module, [weight, bias]) = match layer.form {
            Form::Table => ("Struct:Embedding", &**path, ["weight", "bias"]),
            Form::Projection => ("Struct:Projection", &**path, ["weight", "bias"]),
            Form::Linear => ("Struct:Linear", &**path, ["weight", "bias"]),
            Form::RmsNorm | Form::OffsetRmsNorm => ("Struct:RmsNorm", &**path, ["weight", "bias"]),
            Form::LayerNorm => ("Struct:LayerNorm", &**path, ["gamma", "beta"]),
            Form::Experts(_) => {
                let (module, field) = path.rsplit_once('.').unwrap_or(("", path));
                ("Struct:Experts", module, [field, "bias"])
            }
        };
        let name = |field: &str| Name { module: module.into(), container, field: field.into() };
        let vector = |field, value| Entry {
            name: name(field),
            dims: [outputs],
            start: Start::Constant(value),
            is_trained,
        };
        let key = block.map_or(key, |index| key.at(index as u64)).with(layer.purpose);
        let start = Start::Normal { deviation, key };
        let matrix = |dims| Entry { name: name(weight), dims, start, is_trained };
        let weight = match layer.form {
            Form::RmsNorm | Form::LayerNorm => push(&mut self.vectors, vector(weight, 1.0)),
            Form::OffsetRmsNorm => push(&mut self.vectors, vector(weight, 0.0)),
            Form::Projection => push(&mut self.matrices, matrix([outputs, inputs])),
            Form::Table | Form::Linear => push(&mut self.matrices, matrix([inputs, outputs])),
            Form::Experts(count) => push(
                &mut self.stacks,
                Entry { name: name(weight), dims: [count, outputs, inputs], start, is_trained },
            ),
        };
        let bias = layer.has_bias.then(|| push(&mut self.vectors, vector(bias, 0.0)));
        Indices { role: layer.role, form: layer.form, weight, bias, adapter: None }
    }

    /// An adapter that adds nothing yet.
    fn add_adapter(&mut self, placed: &Placed, rank: usize, key: Key) -> usize {
        let Placed { layer, path, .. } = placed;
        let separator = if layer.form == Form::Linear { '_' } else { '.' };
        let factor = |field: &str, dims, start| {
            let module = format!("{path}{separator}lora");
            let name = Name { module, container: "Struct:Adapter", field: field.into() };
            Entry { name, dims, start, is_trained: true }
        };
        let a = factor("a", [rank, layer.inputs], Start::Uniform { inputs: layer.inputs, key });
        let b = factor("b", [layer.outputs, rank], Start::Constant(0.0));
        self.matrices.extend([a, b]);
        self.matrices.len() - 2
    }

    /// The values in all tensors.
    pub(super) fn params(&self) -> usize {
        let matrices = self.matrices.iter().map(Entry::len);
        let lens = matrices.chain(self.stacks.iter().map(Entry::len));
        lens.chain(self.vectors.iter().map(Entry::len)).fold(0, usize::saturating_add)
    }

    /// Those that lie in a node's row.
    pub(super) fn trained(&self) -> impl Iterator<Item = Span> {
        let matrices = self.matrices.iter().filter_map(Entry::span);
        let spans = matrices.chain(self.stacks.iter().filter_map(Entry::span));
        spans.chain(self.vectors.iter().filter_map(Entry::span))
    }
}

fn push<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}

impl<const D: usize> Entry<D> {
    pub(super) fn name(&self) -> String {
        format!("{}.{}", self.name.module, self.name.field)
    }

    fn len(&self) -> usize {
        self.dims.into_iter().fold(1, usize::saturating_mul)
    }

    /// `None` if it is frozen.
    fn span(&self) -> Option<Span> {
        self.is_trained.then(|| match (self.name.container, self.dims.as_slice()) {
            ("Struct:Embedding", &[entries, width]) => Span::embedding(self.name(), entries, width),
            ("Struct:Linear", &[inputs, outputs]) => Span::linear(self.name(), inputs, outputs),
            (_, dims) => Span::new(self.name(), dims),
        })
    }

    /// With its initial values, unless `source` is about to replace them.
    pub(super) fn init(&self, source: Option<Source>, device: &Device) -> Param<Tensor<D>> {
        let param = match (source.and_then(|it| it.dtype_of(self)), self.start) {
            (Some(dtype), _) => {
                Param::from_tensor(Tensor::<D>::zeros([1; D], (device, dtype)).expand(self.dims))
            }
            (_, Start::Constant(value)) => init::param(self.dims, device, |_| value),
            (_, Start::Normal { deviation, key }) => {
                init::normal(self.dims, deviation, key, device)
            }
            (_, Start::Uniform { inputs, key }) => init::uniform(self.dims, inputs, key, device),
        };
        if self.is_trained { param } else { param.no_grad() }
    }

    /// Shows `param` to a visitor as a derived module would, under this name.
    pub(super) fn visit(&self, param: &Param<Tensor<D>>, visitor: &mut impl ModuleVisitor) {
        let Name { module, container, field } = &self.name;
        visitor.enter_module(module, "Struct:Decoder");
        visitor.enter_module(field, container);
        param.visit(visitor);
        visitor.exit_module(field, container);
        visitor.exit_module(module, "Struct:Decoder");
    }

    /// The same for a mapper.
    pub(super) fn map(
        &self,
        param: Param<Tensor<D>>,
        mapper: &mut impl ModuleMapper,
    ) -> Param<Tensor<D>> {
        let Name { module, container, field } = &self.name;
        mapper.enter_module(module, "Struct:Decoder");
        mapper.enter_module(field, container);
        let param = Module::map(param, mapper);
        mapper.exit_module(field, container);
        mapper.exit_module(module, "Struct:Decoder");
        param
    }
}

/// The file that a model is about to take its tensors from.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub(super) weights: &'a Weights,
    pub(super) halves: Halves,
}

/// The tensors that stay in `bf16` if the file has them so.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Halves {
    None,
    /// All frozen ones but vectors.
    Frozen,
    /// All matrices, for a model that is not trained. The CPU reads half as much of them for each token.
    Matrices,
}

impl Source<'_> {
    /// The type that the tensor will have. `None` for an adapter, which a file need not have.
    fn dtype_of<const D: usize>(self, entry: &Entry<D>) -> Option<DType> {
        let stored = self.weights.tensors.get(&entry.name()).map(TensorData::dtype);
        let may_stay = match self.halves {
            Halves::None => false,
            Halves::Frozen => D > 1 && !entry.is_trained,
            Halves::Matrices => D == 2,
        };
        let stays = may_stay && stored == Some(DType::BF16);
        (entry.name.container != "Struct:Adapter").then_some(if stays {
            DType::BF16
        } else {
            DType::F32
        })
    }
}
