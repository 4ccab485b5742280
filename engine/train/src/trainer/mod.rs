//! The description of a training run, as a program builds it.

mod batches;
mod settings;
mod shards;
mod timed;

use std::sync::Arc;

use burn::tensor::Device;

pub use self::settings::{Length, Settings};
pub(crate) use self::shards::Dealing;
pub use self::timed::{RealModel, TimedSteps};
use manynode_base::settings::Description;

use crate::{Dataset, Model, Optimizer, OptimizerDefaults, Partition, Strategy, count_clients};

pub(crate) type SharedData<Batch> = Arc<dyn Dataset<Batch = Batch>>;

/// Describes a run: a model, its data, a strategy, and how long to train.
///
/// Unless told otherwise it takes 600 steps on 4 nodes with batches of 32, under AdamW at 1e-3, on
/// the device that holds the model.
#[must_use]
pub struct Trainer<M: Model> {
    pub(crate) model: M,
    pub(crate) source: Source<M::Batch>,
    pub(crate) validation: Option<SharedData<M::Batch>>,
    pub(crate) strategy: Arc<dyn Strategy>,
    pub(crate) optimizer: Arc<dyn Optimizer>,
    pub(crate) special_optimizers: Vec<(String, Arc<dyn Optimizer>)>,
    pub(crate) device: Option<Device>,
    pub(crate) settings: Settings,
}

pub(crate) enum Source<Batch> {
    Shared(SharedData<Batch>),
    PerNode(Box<dyn Fn(usize) -> SharedData<Batch> + Send>),
}

impl<M: Model> Trainer<M> {
    /// Trains `model` under `strategy`, with each node on its own shard of `data`.
    pub fn new(
        model: M,
        data: impl Dataset<Batch = M::Batch> + 'static,
        strategy: impl Strategy + 'static,
    ) -> Self {
        let clients = count_clients(&data);
        let trainer = Self::with_source(model, Source::Shared(Arc::new(data)), Arc::new(strategy));
        match clients {
            Some(clients) => trainer.nodes(clients).partition(Partition::Clients),
            None => trainer,
        }
    }

    /// Trains `model` under `strategy`, with each node on all of the data set that `factory` makes
    /// for its number.
    pub fn with_node_data<D: Dataset<Batch = M::Batch> + 'static>(
        model: M,
        factory: impl Fn(usize) -> D + Send + 'static,
        strategy: impl Strategy + 'static,
    ) -> Self {
        let source = Source::PerNode(Box::new(move |node| Arc::new(factory(node))));
        Self::with_source(model, source, Arc::new(strategy))
    }

    fn with_source(model: M, source: Source<M::Batch>, strategy: Arc<dyn Strategy>) -> Self {
        Self {
            model,
            source,
            validation: None,
            strategy,
            optimizer: OptimizerDefaults::default().optimizer(),
            special_optimizers: Vec::new(),
            device: None,
            settings: Settings::default(),
        }
    }

    /// Replaces every setting that a file can give.
    #[doc(hidden)]
    pub fn with_settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Evaluates on all of `data`.
    pub fn validation(mut self, data: impl Dataset<Batch = M::Batch> + 'static) -> Self {
        self.validation = Some(Arc::new(data));
        self
    }

    /// Sets the optimizer that each node steps with.
    pub fn optimizer(mut self, optimizer: impl Optimizer + 'static) -> Self {
        self.optimizer = Arc::new(optimizer);
        self
    }

    /// Gives the submodule at this path, such as `critic` or `blocks.0`, an optimizer of its own.
    pub fn optimizer_for(mut self, module: &str, optimizer: impl Optimizer + 'static) -> Self {
        self.special_optimizers.push((module.to_owned(), Arc::new(optimizer)));
        self
    }

    /// Trains on this device, and moves the model there.
    pub fn device(mut self, device: &Device) -> Self {
        self.device = Some(device.clone());
        self
    }

    /// Every setting that changes the result, but for the number of steps.
    pub(crate) fn describe(&self) -> Description {
        let modules: Vec<_> =
            self.special_optimizers.iter().map(|(module, _)| module.clone()).collect();
        let mut description = self
            .settings
            .describe()
            .part("model", self.model.describe())
            .part("strategy", self.strategy.describe())
            .part("optimizer", self.optimizer.describe())
            .with("optimizer_for", &modules);
        for (module, optimizer) in &self.special_optimizers {
            description =
                description.part(&format!("optimizer_for.{module}"), optimizer.describe());
        }
        description
    }
}
