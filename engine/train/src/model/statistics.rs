//! The running statistics of the nodes in a stacked pass.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::module::{Module, ModuleVisitor, Param, ParamId, RunningState};
use burn::tensor::{DType, Tensor};

use crate::Layout;

pub(super) type Running = RunningState<Tensor<1>>;

/// Without a layout, a module's own running statistics count.
#[derive(Clone, Debug, Default)]
pub(crate) struct Statistics {
    layout: Arc<Layout>,
    /// `[nodes, values]` for each span.
    values: Arc<Mutex<Vec<Tensor<2>>>>,
}

impl Statistics {
    pub(crate) fn new(layout: Arc<Layout>, values: Vec<Tensor<2>>) -> Self {
        Self { layout, values: Arc::new(Mutex::new(values)) }
    }

    /// As a pass has left them.
    pub(crate) fn into_values(self) -> Vec<Tensor<2>> {
        std::mem::take(&mut self.lock())
    }

    /// `[nodes, values]`, in `f32`.
    pub(super) fn read(&self, state: &Running) -> Tensor<2> {
        match self.place_of(state) {
            Some(at) => self.lock()[at].clone(),
            None => state.value_sync().without_autodiff().cast(DType::F32).unsqueeze(),
        }
    }

    /// Moves them this share of the way to `seen`.
    pub(super) fn update(&self, state: &Running, seen: Tensor<2>, momentum: f64) {
        let updated = self.read(state) * (1.0 - momentum) + seen * momentum;
        match self.place_of(state) {
            Some(at) => self.lock()[at] = updated,
            None => state.update(updated.squeeze_dim(0).cast(state.value().dtype()).autodiff()),
        }
    }

    fn place_of(&self, state: &Running) -> Option<usize> {
        /// Burn shows the identity only to a visitor.
        struct Identity(Option<ParamId>);

        impl ModuleVisitor for Identity {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0 = Some(param.id);
            }
        }

        let mut identity = Identity(None);
        state.visit(&mut identity);
        self.layout.index_of(identity.0?)
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Tensor<2>>> {
        self.values.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
