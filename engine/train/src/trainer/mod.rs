//! The description of a training run, as a program builds it.

mod settings;

use std::sync::Arc;

use burn::tensor::Device;

pub use self::settings::{Length, Settings};
use manynode_base::Result;
use manynode_base::settings::Description;
use manynode_cluster::Cluster;
use manynode_kernels::Precision;

use crate::memory::Reserve;
use crate::{
    Dataset, Model, Optimizer, OptimizerDefaults, Outcome, Partition, Placement, Run, Schedule,
    Strategy, count_clients,
};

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

/// Defines a builder method for each named setting.
macro_rules! setters {
    ($($(#[$doc:meta])+ $field:ident: $type:ty,)+) => {$(
        $(#[$doc])+
        pub fn $field(mut self, $field: $type) -> Self {
            self.settings.$field = $field.into();
            self
        }
    )+};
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

    /// Trains for this many steps on each node.
    pub fn steps(mut self, steps: u64) -> Self {
        self.settings.length = Length::Steps(steps);
        self
    }

    /// Trains until the nodes together have drawn this many times the data, rounded up to a step. Work
    /// that a failure or a deadline throws away is made up for.
    pub fn epochs(mut self, epochs: f64) -> Self {
        self.settings.length = Length::Epochs(epochs);
        self
    }

    /// Trains a language model until the nodes together have seen this many tokens, counted as
    /// [`epochs`](Self::epochs) are.
    pub fn tokens(mut self, tokens: u64) -> Self {
        self.settings.length = Length::Tokens(tokens);
        self
    }

    /// Cuts each batch into as few equal parts as fit in memory, going by [`Model::activations`].
    pub fn auto_micro_batches(mut self) -> Self {
        self.settings.micro_batches = None;
        self
    }

    /// Counts `bytes` of the host's memory that the caller will take beside the run. `advice` names the
    /// caller's settings that make those and the batches smaller.
    #[doc(hidden)]
    pub fn reserve(mut self, bytes: u64, advice: &'static str) -> Self {
        self.settings.reserve = Reserve { bytes, advice };
        self
    }

    setters! {
        /// Sets the bytes that the run may use; by default, what the device has.
        memory: u64,
        /// Sets the type that passes compute in.
        precision: Precision,
        /// Sets whether the backward pass computes the activations of each block again, in place of
        /// keeping them. That takes about a third more time and far less memory, and needs a model
        /// that uses [`Pass::recomputable`](crate::Pass::recomputable), as the built-in transformers do.
        recompute: bool,
        /// Sets where the optimizer keeps its state.
        optimizer_state: Placement,
        /// Sets whether a step with a NaN or infinite loss or gradient is skipped on all nodes, or,
        /// by default, ends the run.
        skip_non_finite: bool,
        /// Sets the number of simulated nodes.
        nodes: usize,
        /// Sets the seed of every random choice, and of parameters that are still uninitialised.
        seed: u64,
        /// Sets the examples that each node takes in a step.
        batch_size: usize,
        /// Cuts each batch into this many equal parts, whose gradients are averaged.
        micro_batches: usize,
        /// Sets how a shared data set is dealt out to the nodes.
        partition: Partition,
        /// Sets whether each node reads its shard in a new order each epoch, or always in order.
        shuffle: bool,
        /// Scales a node's gradient down to this norm, taken over all its parameters.
        clip_norm: f64,
        /// Sets the schedule of the inner learning rate.
        schedule: Schedule,
        /// Sets the machines and network that simulated time follows from.
        cluster: Cluster,
        /// Records every this many steps (by default 10), besides evaluated steps and the last.
        log_every: u64,
        /// Evaluates every this many steps; with 0, the default, only at the end.
        eval_every: u64,
    }

    /// Checks the settings and sets up the nodes, without taking a step.
    pub fn start(self) -> Result<Run<M>> {
        self.settings.check_for(&*self.strategy)?;
        self.optimizer.check("optimizer")?;
        self.settings.optimizer_state.check(&*self.strategy, &self.settings.cluster)?;
        if self.strategy.asynchronous().is_some() {
            self.settings.cluster.require_honest("an asynchronous strategy")?;
            manynode_comm::world::require_alone(
                "strategy",
                "it is asynchronous, and its order of arrivals exists only in simulated time",
            )?;
        }
        Run::new(self)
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

    /// Trains to the end.
    pub fn train(self) -> Result<Outcome<M>> {
        self.start()?.train(&mut [])
    }
}
