use burn::module::Module;
use burn::tensor::Device;
use manynode_base::Result;
use manynode_kernels::{Precision, Rows};

use super::Blueprint;
use super::precision::Precisions;
use crate::Layout;

/// Turns a module's trainable parameters into a row, and any row into a module for inference.
pub struct Binding<M> {
    blueprint: Blueprint<M>,
    buffers: Rows,
}

impl<M: Module> Binding<M> {
    /// Moves the module to `device`.
    pub fn new(module: M, device: &Device) -> Result<Self> {
        let blueprint = Blueprint::new(module, Precisions::both(Precision::F32), device);
        Ok(Self { buffers: blueprint.rows(&blueprint.buffers, 1, device)?, blueprint })
    }

    /// Where its tensors lie in a row.
    pub fn layout(&self) -> &Layout {
        &self.blueprint.params
    }

    /// The module's own parameters.
    pub fn row(&self) -> Result<Rows> {
        self.blueprint.rows(self.layout(), 1, self.buffers.device())
    }

    /// The module with the parameters in `values`.
    pub fn module(&self, values: &[f32]) -> Result<M> {
        self.blueprint
            .for_inference(&Rows::from_values(1, values, self.buffers.device())?, &self.buffers)
    }
}
