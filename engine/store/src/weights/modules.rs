//! Takes the tensors out of a module, and puts them into one.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use burn::backend::Flex;
use burn::backend::flex::FlexTensor;
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Gradients, Int, Tensor, TensorData};
use manynode_base::{Error, Result};
use manynode_kernels::transposed;

use super::Weights;
use crate::safetensors_file::for_burn;

impl Weights {
    /// The float and integer tensors of a module.
    pub fn of(module: &impl Module) -> Result<Self> {
        let mut exporter = Exporter::default();
        module.valid().visit(&mut exporter);
        let tensors = exporter.tensors.into_iter().map(|(name, data)| Ok((name, data?)));
        Ok(Self { tensors: tensors.collect::<Result<_>>()?, ..Self::default() })
    }

    /// The gradients that a backward pass has left for a module's parameters, named and laid out as
    /// [`of`](Self::of) gives those. A parameter that had none gets zeros.
    pub fn of_gradients(module: &impl Module, gradients: &Gradients) -> Result<Self> {
        struct Swap<'a>(&'a Gradients);

        impl ModuleMapper for Swap<'_> {
            fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
                let value = param.val();
                let gradient = value.is_require_grad().then(|| value.grad(self.0)).flatten();
                Param::initialized(
                    param.id,
                    gradient.unwrap_or_else(|| value.without_autodiff().zeros_like()),
                )
            }
        }

        Self::of(&module.clone().map(&mut Swap(gradients)))
    }

    /// Puts the tensors into `module`. If any is missing, extra or misshapen, it lists them all.
    pub fn load_into<M: Module>(mut self, module: M) -> Result<M> {
        if !has_field_like_wrapper(&module) {
            self.remove_wrappers();
        }
        let mut importer = Importer {
            tensors: self.tensors,
            has_inputs_first: self.has_inputs_first,
            tied: tied_tensors(&module),
            ..Importer::default()
        };
        let module = module.map(&mut importer);
        let mut problems = importer.problems;
        problems
            .extend(importer.tensors.keys().map(|name| format!("`{name}` is not in the model")));
        if problems.is_empty() {
            Ok(module)
        } else {
            Err(Error::input(
                self.origin,
                format!("does not fit the model:\n  {}", problems.join("\n  ")),
            ))
        }
    }
}

fn tied_tensors(module: &impl Module) -> HashSet<ParamId> {
    let mut seen = HashSet::new();
    burn::module::list_param_ids(module).into_iter().filter(|&id| !seen.insert(id)).collect()
}

/// Whether the names of its own tensors may start as DDP makes those of others start.
fn has_field_like_wrapper(module: &impl Module) -> bool {
    struct Search(bool);

    impl ModuleVisitor for Search {
        fn enter_module(&mut self, field: &str, _: &str) {
            self.0 |= field == "module";
        }
    }

    let mut search = Search(false);
    module.visit(&mut search);
    search.0
}

/// Counts the modules with parameters inside `model` by the name of their type.
pub fn layers_by_type(model: &impl Module) -> BTreeMap<String, usize> {
    #[derive(Default)]
    struct Census {
        path: Vec<String>,
        types: BTreeMap<Vec<String>, String>,
    }

    impl ModuleVisitor for Census {
        fn enter_module(&mut self, field: &str, container: &str) {
            if let Some(name) = container.strip_prefix("Struct:").filter(|_| !self.path.is_empty())
            {
                self.types.insert(self.path.clone(), name.into());
            }
            self.path.push(field.into());
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.path.pop();
        }
    }

    let mut census = Census::default();
    let mut counts = BTreeMap::new();
    model.visit(&mut census);
    census.types.into_values().for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}

/// Follows a walk through a module, and says what PyTorch would call the tensor at hand.
#[derive(Default)]
struct Names(Vec<(String, String)>);

impl Names {
    fn current(&self) -> String {
        let parts = self.0.iter().map(|(name, container)| match name.as_str() {
            "gamma" if container.ends_with("Norm") => "weight",
            "beta" if container.ends_with("Norm") => "bias",
            name => name,
        });
        parts.collect::<Vec<_>>().join(".")
    }

    /// Whether Burn has the tensor at hand as `[inputs, outputs]`, and PyTorch the other way round.
    fn is_linear(&self, rank: usize) -> bool {
        rank == 2 && self.0.last().is_some_and(|(_, container)| container == "Struct:Linear")
    }
}

/// Implements the two methods by which a walk reports where it is.
macro_rules! follow_names {
    () => {
        fn enter_module(&mut self, name: &str, container: &str) {
            self.names.0.push((name.to_owned(), container.to_owned()));
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.names.0.pop();
        }
    };
}

#[derive(Default)]
struct Exporter {
    names: Names,
    seen: HashSet<ParamId>,
    tensors: Vec<(String, Result<TensorData>)>,
}

impl Exporter {
    fn keep(&mut self, id: ParamId, data: std::result::Result<TensorData, impl std::fmt::Display>) {
        if self.seen.insert(id) {
            self.tensors.push((self.names.current(), data.map_err(Error::device)));
        }
    }
}

impl ModuleVisitor for Exporter {
    follow_names!();

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let tensor = if self.names.is_linear(D) { transposed(param.val()) } else { param.val() };
        self.keep(param.id, shared_data(&tensor).map_or_else(|| tensor.try_into_data(), Ok));
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.keep(param.id, param.val().try_into_data_as::<i64>());
    }
}

/// The values of a tensor that lies in one piece on the CPU. Burn would copy them, since the module has them too.
fn shared_data<const D: usize>(tensor: &Tensor<D>) -> Option<TensorData> {
    struct Owner(FlexTensor, Range<usize>);

    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0.bytes()[self.1.clone()]
        }
    }

    let flex =
        tensor.clone().try_into_primitive::<Flex>().ok().filter(FlexTensor::is_contiguous)?;
    let size = flex.dtype().size();
    let start = flex.layout().start_offset() * size;
    let place = start..start + flex.layout().num_elements() * size;
    let bytes = for_burn(bytes::Bytes::from_owner(Owner(flex, place)));
    Some(TensorData::from_bytes(bytes, tensor.shape(), tensor.dtype()))
}

#[derive(Default)]
struct Importer {
    names: Names,
    tensors: BTreeMap<String, TensorData>,
    has_inputs_first: bool,
    /// The tensors that it will meet again under another name.
    tied: HashSet<ParamId>,
    /// What each of those was given.
    loaded: HashMap<ParamId, TensorData>,
    problems: Vec<String>,
}

impl Importer {
    fn find(&mut self, id: ParamId, dims: &[usize], is_float: bool) -> Option<TensorData> {
        let name = self.names.current();
        let stored = self.tensors.remove(&name);
        let problem = match self.loaded.get(&id).cloned().or(stored) {
            None => "is missing".to_owned(),
            Some(data) if data.shape().as_slice() != dims => {
                format!("has the shape {:?}, and the model needs {dims:?}", data.shape().as_slice())
            }
            Some(data) if data.dtype().is_float() != is_float => {
                format!("has the type {:?}", data.dtype())
            }
            Some(data) if self.tied.contains(&id) => {
                return Some(self.loaded.entry(id).or_insert(data).clone());
            }
            Some(data) => return Some(data),
        };
        self.problems.push(format!("`{name}` {problem}"));
        None
    }
}

impl ModuleMapper for Importer {
    follow_names!();

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let is_swapped = self.names.is_linear(D) && !self.has_inputs_first;
        let mut dims = param.base().dims();
        if is_swapped {
            dims.reverse();
        }
        let Some(data) = self.find(param.id, &dims, true) else { return param };
        param.map(|old| {
            let new =
                Tensor::from_data(data.convert_dtype(old.dtype()), (&old.device(), old.dtype()));
            let new = if is_swapped { transposed(new) } else { new };
            let new = if old.device().is_autodiff() { new.autodiff() } else { new };
            new.set_require_grad(old.is_require_grad())
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        let Some(data) = self.find(param.id, &param.dims(), false) else { return param };
        param.map(|old| {
            Tensor::from_data(data.convert_dtype(old.dtype()), (&old.device(), old.dtype()))
        })
    }
}
