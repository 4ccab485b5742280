//! A Python model's tensors as a Burn module, through which the engine lays them out, saves and loads them.

use std::sync::Arc;

use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Device, Tensor, TensorData};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[derive(Clone, Debug)]
pub(super) struct PythonModel {
    /// A `manynode._passes.Passes`, which computes it.
    pub(super) passes: Arc<Py<PyAny>>,
    pub(super) entries: Vec<Entry>,
    pub(super) tokens_per_example: Option<usize>,
    pub(super) flops_per_example: Option<f64>,
    /// Whether Python can compute on a CUDA device's memory.
    pub(super) takes_cuda: bool,
}

/// One of its tensors.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) name: Arc<str>,
    pub(super) role: Role,
    is_embedding: bool,
    param: AnyParam,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Trained,
    /// Python has its own copy on the device, so this one stays on the host, for the model's file.
    Frozen,
    /// Each node has its own, which a pass updates.
    Statistic,
}

/// A `manynode._passes.Declared`.
#[derive(FromPyObject)]
struct Declared<'py> {
    name: String,
    role: String,
    is_embedding: bool,
    values: Bound<'py, PyAny>,
}

/// Burn has a tensor's rank in its type.
macro_rules! any_param {
    ($($variant:ident $rank:literal),+) => {
        #[derive(Clone, Debug)]
        enum AnyParam {
            $($variant(Param<Tensor<$rank>>),)+
        }

        impl AnyParam {
            fn new(data: TensorData) -> Option<Self> {
                match data.shape().num_dims() {
                    $($rank => Some(Self::$variant(Param::from_data(data, &Device::flex()))),)+
                    _ => None,
                }
            }

            fn visit(&self, visitor: &mut impl ModuleVisitor) {
                match self {
                    $(Self::$variant(param) => visitor.visit_float(param),)+
                }
            }

            fn map(self, mapper: &mut impl ModuleMapper) -> Self {
                match self {
                    $(Self::$variant(param) => Self::$variant(mapper.map_float(param)),)+
                }
            }
        }
    };
}

any_param!(Rank1 1, Rank2 2, Rank3 3, Rank4 4, Rank5 5, Rank6 6);

/// What is done to a parameter of any rank.
enum Change<'a> {
    Freeze,
    Train,
    Valid,
    Move(&'a Device),
}

impl ModuleMapper for Change<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match self {
            Self::Freeze => param.set_require_grad(false),
            Self::Train => param.train(),
            Self::Valid => param.valid(),
            Self::Move(device) => param.fork(device),
        }
    }
}

impl PythonModel {
    pub(super) fn new(passes: Bound<PyAny>) -> PyResult<Self> {
        let declared: Vec<Declared> = passes.call_method0("declare")?.extract()?;
        Ok(Self {
            entries: declared.into_iter().map(Entry::new).collect::<PyResult<_>>()?,
            tokens_per_example: passes.getattr("tokens_per_example")?.extract()?,
            flops_per_example: passes.getattr("flops_per_example")?.extract()?,
            takes_cuda: passes.getattr("takes_cuda")?.extract()?,
            passes: Arc::new(passes.unbind()),
        })
    }

    fn changed(mut self, mut change: Change) -> Self {
        let apply = |entry: Entry| match (&change, entry.role) {
            (Change::Move(_), Role::Frozen) => entry,
            _ => Entry { param: entry.param.map(&mut change), ..entry },
        };
        self.entries = self.entries.into_iter().map(apply).collect();
        self
    }
}

impl Entry {
    fn new(Declared { name, role, is_embedding, values }: Declared) -> PyResult<Self> {
        let role = match role.as_str() {
            "trained" => Role::Trained,
            "frozen" => Role::Frozen,
            _ => Role::Statistic,
        };
        let buffer = PyBuffer::<f32>::get(&values)?;
        let data = TensorData::new(buffer.to_vec(values.py())?, buffer.shape().to_vec());
        let Some(mut param) = AnyParam::new(data) else {
            let rank = buffer.dimensions();
            let problem =
                format!("`{name}` has {rank} dimensions, and a tensor may have at most 6");
            return Err(PyValueError::new_err(problem));
        };
        if role != Role::Trained {
            param = param.map(&mut Change::Freeze);
        }
        Ok(Self { name: name.into(), role, is_embedding, param })
    }

    pub(super) fn values(&self) -> Tensor<1> {
        struct Flatten(Option<Tensor<1>>);

        impl ModuleVisitor for Flatten {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0 = Some(param.val().without_autodiff().reshape([-1]));
            }
        }

        let mut flatten = Flatten(None);
        self.param.visit(&mut flatten);
        flatten.0.expect("a parameter shows itself")
    }

    /// The parts of its name. Muon leaves alone what lies in an `Embedding`.
    fn path(&self) -> (Vec<String>, &'static str) {
        let container = if self.is_embedding { "Struct:Embedding" } else { "Python" };
        (self.name.split('.').map(String::from).collect(), container)
    }
}

impl Module for PythonModel {
    fn collect_devices(&self, mut devices: Devices) -> Devices {
        for device in self.entries.iter().map(|entry| entry.values().device()) {
            if !devices.contains(&device) {
                devices.push(device);
            }
        }
        devices
    }

    fn fork(self, device: &Device) -> Self {
        self.changed(Change::Move(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.fork(device)
    }

    fn train(self) -> Self {
        self.changed(Change::Train)
    }

    fn valid(&self) -> Self {
        self.clone().changed(Change::Valid)
    }

    fn materialize(self) -> Self {
        self
    }

    fn visit<Visitor: ModuleVisitor>(&self, visitor: &mut Visitor) {
        for entry in &self.entries {
            let (path, container) = entry.path();
            path.iter().for_each(|part| visitor.enter_module(part, container));
            entry.param.visit(visitor);
            path.iter().rev().for_each(|part| visitor.exit_module(part, container));
        }
    }

    fn map<Mapper: ModuleMapper>(mut self, mapper: &mut Mapper) -> Self {
        let map = |entry: Entry| {
            let (path, container) = entry.path();
            path.iter().for_each(|part| mapper.enter_module(part, container));
            let mut param = entry.param.map(mapper);
            path.iter().rev().for_each(|part| mapper.exit_module(part, container));
            // The engine knows running statistics by their refusing gradients, as Burn's do.
            if entry.role == Role::Statistic {
                param = param.map(&mut Change::Freeze);
            }
            Entry { param, ..entry }
        };
        self.entries = self.entries.into_iter().map(map).collect();
        self
    }
}
