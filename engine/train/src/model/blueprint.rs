use std::collections::HashSet;
use std::sync::Arc;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Shape, Tensor};
use manynode_base::Result;
use manynode_kernels::device;
use manynode_kernels::{Precision, Rows};

use super::precision::Precisions;
use crate::{Layout, Span};

/// A module and the places of its tensors in the rows: makes a replica from a row, and back.
pub(crate) struct Blueprint<M> {
    /// As the user gave it, outside autodiff. It holds the frozen parameters, which all nodes share.
    original: M,
    /// The same in training mode and at the run's precision, with no gradients required, so that it
    /// starts no graph of its own.
    training: M,
    /// That in which its passes keep their values.
    pub(crate) precision: Precision,
    pub(crate) params: Arc<Layout>,
    pub(crate) buffers: Arc<Layout>,
    /// The values of the parameters that are not trained, and so are in no row.
    pub(crate) frozen_values: usize,
    /// Those of them that are stored in two bytes.
    pub(crate) frozen_halves: usize,
    /// Whether some parameter is computed from others, as under LoRA.
    pub(crate) is_reparameterised: bool,
}

impl<M: Module> Blueprint<M> {
    pub(crate) fn new(module: M, precisions: Precisions, device: &Device) -> Self {
        let precision = precisions.stored;
        // `valid` comes first: it gives running statistics cells of their own.
        let original = module.valid().to_device(device).valid();
        let as_given = Survey::of(&original.valid().train());
        // Only running statistics refuse to take gradients when all are told to.
        let unfrozen = Survey::of(&original.valid().train().set_require_grad(true));
        let frozen: HashSet<_> = as_given.without_gradients.iter().map(|it| it.0).collect();
        let mut trainable = as_given.with_gradients;
        trainable.retain(|(id, ..)| !frozen.contains(id));
        let buffers = Layout::new(unfrozen.without_gradients);
        let frozen_values =
            Layout::new(as_given.without_gradients).width().saturating_sub(buffers.width());
        // The CPU's products take `bf16` as it is, even where all else is stored in `f32`.
        let keeps_bf16 = precisions.products == Precision::Bf16 && device::is_cpu(device);
        Self {
            training: original.valid().no_grad().map(&mut Caster { precision, keeps_bf16 }).train(),
            precision,
            original,
            params: Arc::new(Layout::new(trainable)),
            buffers: Arc::new(buffers),
            frozen_values,
            frozen_halves: as_given.frozen_halves,
            is_reparameterised: as_given.is_reparameterised,
        }
    }

    /// The module in training mode, for a pass that takes its weights from elsewhere.
    pub(crate) fn module(&self) -> &M {
        &self.training
    }

    /// `nodes` rows of the module's initial values of `layout`'s tensors.
    pub(crate) fn rows(&self, layout: &Layout, nodes: usize, device: &Device) -> Result<Rows> {
        let mut rows = Rows::zeros(nodes, layout.width(), device)?;
        let mut first = rows.zeros_like(1)?;
        for (span, values) in layout.spans().iter().zip(extract(&self.original, layout)) {
            first.assign(0, span.columns.start, values)?;
        }
        rows.copy_from(&first)?;
        Ok(rows)
    }

    /// A replica in training mode. Both lists hold a `[1, values]` tensor for each span.
    pub(crate) fn for_training(&self, params: &[Tensor<2>], buffers: &[Tensor<2>]) -> M {
        let buffers: Vec<_> =
            buffers.iter().map(|it| self.precision.cast(it.clone()).autodiff()).collect();
        // `train` gives running statistics cells of their own; a clone alone would share them.
        self.training
            .clone()
            .train()
            .map(&mut Binder([(&self.params, params), (&self.buffers, &buffers)]))
    }

    /// A replica in inference mode, from the first row of each buffer.
    pub(crate) fn for_inference(&self, params: &Rows, buffers: &Rows) -> Result<M> {
        let params = self.params.views(params, 0..1)?;
        let buffers = self.buffers.views(buffers, 0..1)?;
        Ok(self
            .original
            .valid()
            .map(&mut Binder([(&self.params, &params), (&self.buffers, &buffers)])))
    }

    /// The running statistics of a replica after its forward pass.
    pub(crate) fn buffers_of(&self, replica: &M) -> Vec<Tensor<2>> {
        match self.buffers.width() {
            0 => Vec::new(),
            // `valid` folds in the update that the forward pass left pending.
            _ => extract(&replica.valid(), &self.buffers),
        }
    }
}

/// The module's tensor for each span, as `[1, values]`.
fn extract(module: &impl Module, layout: &Layout) -> Vec<Tensor<2>> {
    struct Extractor<'a>(&'a Layout, Vec<Option<Tensor<2>>>);

    impl ModuleVisitor for Extractor<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if let Some(at) = self.0.index_of(param.id) {
                self.1[at] = Some(param.val().reshape([1, param.shape().num_elements()]));
            }
        }
    }

    let mut extractor = Extractor(layout, vec![None; layout.spans().len()]);
    module.visit(&mut extractor);
    extractor.1.into_iter().flatten().collect()
}

/// The module with its float tensors at this precision.
pub fn cast<M: Module>(module: M, precision: Precision) -> M {
    module.map(&mut Caster { precision, keeps_bf16: false })
}

struct Caster {
    precision: Precision,
    keeps_bf16: bool,
}

impl ModuleMapper for Caster {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| match tensor.dtype() {
            DType::BF16 if self.keeps_bf16 => tensor,
            _ => self.precision.cast(tensor),
        })
    }
}

struct Binder<'a>([(&'a Layout, &'a [Tensor<2>]); 2]);

impl ModuleMapper for Binder<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let mut places = self.0.iter();
        match places.find_map(|(layout, values)| Some(&values[layout.index_of(param.id)?])) {
            Some(values) => param.map(|old| values.clone().reshape::<D, Shape>(old.shape())),
            None => param,
        }
    }
}

/// Lists a module's float tensors.
#[derive(Default)]
struct Survey {
    path: Vec<String>,
    with_gradients: Vec<(ParamId, Span)>,
    without_gradients: Vec<(ParamId, Span)>,
    frozen_halves: usize,
    is_in_linear: bool,
    is_in_embedding: bool,
    is_reparameterised: bool,
}

impl Survey {
    fn of(module: &impl Module) -> Self {
        let mut survey = Self::default();
        module.visit(&mut survey);
        survey
    }
}

impl ModuleVisitor for Survey {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.is_reparameterised |= container == "Reparameterization";
        self.is_in_linear = container == "Struct:Linear";
        self.is_in_embedding = container == "Struct:Embedding";
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !param.is_require_grad() && param.val().dtype().size() == 2 {
            self.frozen_halves += param.shape().num_elements();
        }
        let list = if param.is_require_grad() {
            &mut self.with_gradients
        } else {
            &mut self.without_gradients
        };
        let name = self.path.join(".");
        let dims = param.dims().to_vec();
        list.push((
            param.id,
            Span {
                name,
                dims,
                columns: 0..0,
                is_transposed: self.is_in_linear && D == 2,
                is_embedding: self.is_in_embedding,
            },
        ));
    }
}
