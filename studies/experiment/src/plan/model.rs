//! The model of a plan. A GPT or a Llama is never built, and needs no data.

use manynode_base::settings::Setting;
use manynode_base::settings::table::lookup;
use manynode_base::{Result, require};
use manynode_data::hub::{self, Part};
use manynode_models::decoder::model_size;
use manynode_models::hugging_face::Shape;
use manynode_train::{Cluster, Length, ModelSize, Partition, Plan, Precision, Quota};

use crate::job::{Job, LastJob};
use crate::{Config, Training};

/// Of the transformer that `--params` stands for, unless `model.context` is set.
pub const USUAL_CONTEXT: usize = 2048;

/// How much a run trains, which under federated clients depends on its strategy.
pub struct Workload {
    /// Its length.
    pub quota: Quota,
    /// Of all nodes together, on average.
    pub(super) examples_per_step: f64,
    /// Empty unless the rest follows from them.
    pub shard_sizes: Vec<usize>,
}

/// The size of the transformer that `--params` stands for. Its step is that of the usual context, unless it
/// has one.
pub fn stand_in_size(params: usize, context: Option<usize>) -> Result<ModelSize> {
    require((1..=1 << 50).contains(&params), "params", "from 1 to 1e15", params)?;
    let with_context = ModelSize::of_transformer(params, context.or(Some(USUAL_CONTEXT)));
    let ModelSize { flops_per_example, layers, .. } = with_context;
    Ok(ModelSize { flops_per_example, layers, ..ModelSize::of_transformer(params, context) })
}

impl Training {
    /// Its cluster, on which a step of a model of this size has its time.
    pub fn cluster_for(&self, size: &ModelSize) -> Result<Cluster> {
        self.cluster_in_parts(size, self.micro_batches())
    }

    /// The same with each batch cut into so many parts, which matters to a pipeline.
    pub(super) fn cluster_in_parts(&self, size: &ModelSize, parts: usize) -> Result<Cluster> {
        Ok(self.trainer.timed_steps(size, parts)?.cluster)
    }

    /// The parts of each batch, where memory is no reason for more.
    pub fn micro_batches(&self) -> usize {
        self.trainer.micro_batches.unwrap_or(1)
    }

    /// This run on paper.
    pub fn plan(
        &self,
        size: &ModelSize,
        quota: Quota,
        cluster: Cluster,
        shard_sizes: Vec<usize>,
    ) -> Plan {
        let trainer = &self.trainer;
        Plan::new(&[], trainer.nodes, quota.steps, cluster)
            .quota(quota)
            .model(size)
            .shards(shard_sizes, trainer.batch_size.largest())
            .batch_sizes(trainer.batches().to_vec())
            .seed(trainer.seed)
            .clipping(trainer.clip_norm.is_some())
            .optimizer(self.optimizer.clone(), trainer.optimizer_state)
    }
}

impl Workload {
    /// The run's data is loaded only if its length depends on that.
    pub fn of(
        config: &Config,
        tokens_per_example: Option<usize>,
        jobs: &mut LastJob,
    ) -> Result<Self> {
        let trainer = &config.trainer;
        trainer.check_for(&*config.strategy)?;
        let counts_epochs = matches!(trainer.length, Length::Epochs(_));
        let has_own_batches = trainer.partition == Partition::Clients
            || config.strategy.cohort().is_some_and(|it| it.has_epochs() || counts_epochs);
        let mut shard_sizes = Vec::new();
        let mut examples_per_step = trainer.batches().total(config.held_nodes()) as f64;
        if has_own_batches {
            shard_sizes = jobs.get(config, Job::load_on_cpu)?.data.train.shard_sizes(trainer)?;
            examples_per_step = trainer.examples_per_step(shard_sizes.clone(), &*config.strategy);
        }
        let examples =
            if counts_epochs { jobs.get(config, Job::load_on_cpu)?.data.train_examples } else { 0 };
        let quota = trainer.quota(examples_per_step, examples, tokens_per_example)?;
        Ok(Self { quota, examples_per_step, shard_sizes })
    }
}

/// The size of the model that the settings describe.
pub fn configured_size(config: &Config) -> Result<ModelSize> {
    if config.model.context().is_some() {
        // A published model keeps its vocabulary, whatever text is named beside it.
        let published = published_shape(config)?.and_then(|shape| vocab_in(&shape.settings()));
        let vocab = match published.or_else(|| vocab_in(&config.resolved)) {
            Some(vocab) => vocab,
            None => Job::load_on_cpu(config)?.data.schema.outputs,
        };
        if let Some(family) = config.model.family() {
            return as_stored(model_size(family, vocab)?, config);
        }
    }
    let (_, run) = Job::miniature(config)?;
    Ok(run.model_size)
}

/// The `size` of a model whose weights have not been read, with a frozen base as the run will hold it.
pub(crate) fn as_stored(mut size: ModelSize, config: &Config) -> Result<ModelSize> {
    if config.trainer.precision == Precision::Bf16
        && size.frozen_values > 0
        && published_shape(config)?.is_some_and(|shape| shape.is_bf16)
    {
        // The gains of norms are widened, but are too few to count.
        size.frozen_halves = size.frozen_values;
    }
    Ok(size)
}

fn published_shape(config: &Config) -> Result<Option<Shape>> {
    let Some(init) = &config.init else { return Ok(None) };
    Shape::of(&hub::locate(init, Part::Config)?)
}

pub(super) fn vocab_in(settings: &toml::Table) -> Option<usize> {
    lookup(settings, "data.vocab").and_then(usize::from_toml)
}
