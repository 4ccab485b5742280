//! The decoder as a Burn module. It cannot be derived, since each family names its own tensors.

use std::sync::Arc;

use burn::module::{
    Content, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor, Param,
};
use burn::tensor::{Device, Tensor};

use super::Decoder;

/// The tensors of a [`TensorList`](super::tensors::TensorList), in its order.
#[derive(Module, Debug)]
pub(super) struct Values {
    pub(super) matrices: Vec<Param<Tensor<2>>>,
    pub(super) stacks: Vec<Param<Tensor<3>>>,
    pub(super) vectors: Vec<Param<Tensor<1>>>,
}

impl Decoder {
    fn with_values(self, change: impl FnOnce(Values) -> Values) -> Self {
        Self { values: Arc::new(change(Arc::unwrap_or_clone(self.values))), design: self.design }
    }
}

impl Module for Decoder {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let list = &self.design.tensors;
        list.matrices
            .iter()
            .zip(&self.values.matrices)
            .for_each(|(it, param)| it.visit(param, visitor));
        list.stacks
            .iter()
            .zip(&self.values.stacks)
            .for_each(|(it, param)| it.visit(param, visitor));
        list.vectors
            .iter()
            .zip(&self.values.vectors)
            .for_each(|(it, param)| it.visit(param, visitor));
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let design = self.design.clone();
        self.with_values(|values| {
            let matrices = design.tensors.matrices.iter().zip(values.matrices);
            let stacks = design.tensors.stacks.iter().zip(values.stacks);
            let vectors = design.tensors.vectors.iter().zip(values.vectors);
            Values {
                matrices: matrices.map(|(entry, param)| entry.map(param, mapper)).collect(),
                stacks: stacks.map(|(entry, param)| entry.map(param, mapper)).collect(),
                vectors: vectors.map(|(entry, param)| entry.map(param, mapper)).collect(),
            }
        })
    }

    fn collect_devices(&self, devices: Vec<Device>) -> Vec<Device> {
        self.values.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.with_values(|values| values.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.with_values(|values| values.to_device(device))
    }

    fn train(self) -> Self {
        self.with_values(Module::train)
    }

    fn valid(&self) -> Self {
        Self { design: self.design.clone(), values: Arc::new(Values::valid(&self.values)) }
    }

    fn materialize(self) -> Self {
        self.with_values(Module::materialize)
    }
}

impl ModuleDisplayDefault for Decoder {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_formatted(&format!("{:?}", self.design.family)).optional()
    }
}

impl ModuleDisplay for Decoder {}
