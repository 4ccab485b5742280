//! What an experiment would cost under several strategies.

mod cases;
mod memory;
mod model;
mod narrow;
mod obstacle;
mod real;
mod settings;
mod stand_in;
mod step_time;

use manynode_base::Result;
use manynode_cluster::{
    MAX_NODES, all_reduce_of, longest_computing, quickest_all_reduce, stage_count,
};
use manynode_train::{AllReduce, Cluster, Estimate, ModelSize};
use serde::Serialize;

pub use self::cases::{PlanCase, Swept};
pub use self::memory::NodeMemory;
pub(crate) use self::model::as_stored;
pub use self::model::{USUAL_CONTEXT, Workload, configured_size, stand_in_size};
pub use self::narrow::narrowed;
use self::obstacle::Obstacle;
pub use self::stand_in::settings_of_plan;
pub use self::step_time::{AssumedDevice, STEP_TIME};
use crate::job::LastJob;
use crate::{Config, Experiment, Request, strategy_names};

/// The costs of an experiment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plans {
    /// One for each strategy that can be planned, the quickest first and those with a `problem` last. There
    /// is at least one.
    pub rows: Vec<Planned>,
    /// If no strategies were named, each that refuses these settings, with why.
    pub refusals: Vec<(&'static str, String)>,
    /// Every setting, under the first strategy that was asked for.
    pub settings: toml::Table,
}

/// What one strategy would cost.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Planned {
    /// Its `strategy.kind`.
    pub strategy: &'static str,
    /// The values that it has of the keys that are swept.
    #[serde(skip)]
    pub swept: Vec<Swept>,
    /// The number of nodes.
    pub nodes: usize,
    /// The examples that each takes in a step, or one value if all take the same.
    pub batch_sizes: Vec<usize>,
    /// The machines of each node.
    pub stages: usize,
    /// If those are several, the share of a step in which they compute.
    pub stage_utilisation: Option<f64>,
    /// The steps of each node, with those that make up for lost work.
    pub steps: u64,
    /// The model's trainable parameters.
    pub params: usize,
    /// For a language model, the tokens of all nodes whose work reaches the model.
    pub tokens: Option<f64>,
    /// The tokens in an example, if it is a language model or its step is timed as one.
    pub context: Option<usize>,
    /// The card on which a step is timed, if the settings give neither a step time nor an accelerator.
    pub assumed_accelerator: Option<&'static str>,
    /// The algorithm that its all-reduces are charged by: the one that was set, or else the quickest.
    pub all_reduce: AllReduce,
    /// Why it cannot run as planned.
    pub problem: Option<String>,
    /// The node that is the cause of that.
    pub problem_node: Option<usize>,
    /// The simulated time until the cluster holds the final model.
    pub hours: f64,
    /// The same in days.
    pub days: f64,
    /// That of the accelerators and of the traffic between sites, if `[price]` has a price for either.
    pub cost: Option<f64>,
    /// What a node needs with activations, if the model says how many it has.
    #[serde(flatten)]
    pub memory: Option<NodeMemory>,
    /// The bytes, time and memory.
    #[serde(flatten)]
    pub estimate: Estimate,
}

impl Experiment {
    /// Predicts bytes, memory, time and cost without training, as `manynode plan` does.
    ///
    /// With no `strategies`, it costs the one that was [`set`](Self::set), or else all that can run on
    /// the cluster. With `params`, the model is a transformer of that size in place of the configured one.
    pub fn plan(&self, strategies: &[String], params: Option<usize>) -> Result<Plans> {
        let Request { source, registry, .. } = &self.0;
        let names = source.strategies(strategies, &strategy_names(registry));
        let case = |strategy| PlanCase { strategy, swept: Vec::new() };
        self.0.plan(&Vec::from_iter(names.into_iter().map(case)), !strategies.is_empty(), params)
    }
}

fn cost(size: &ModelSize, jobs: &mut LastJob, config: &Config) -> Result<Planned> {
    let Workload { quota, examples_per_step, shard_sizes } =
        Workload::of(config, size.tokens_per_example, jobs)?;
    let trainer = &config.trainer;
    let cluster = with_quickest_all_reduce(config.cluster_for(size)?, size, config)?;
    let all_reduce = all_reduce_of(&cluster);
    let stages = stage_count(&cluster);
    let stage_seconds = longest_computing(&cluster) / stages as f64;
    let estimate_on =
        |cluster| config.plan(size, quota, cluster, shard_sizes.clone()).estimate(&config.strategy);
    let mut estimate = estimate_on(cluster)?;
    let memory = NodeMemory::new(size, config, estimate.memory_per_node_bytes)?;
    // A pipeline's step depends on the micro-batches, which depend on the memory that the strategy leaves.
    if let Some(NodeMemory { micro_batches, .. }) = memory
        && stages > 1
        && micro_batches != config.micro_batches()
    {
        estimate =
            estimate_on(config.cluster_in_parts(size, micro_batches)?.all_reduce(all_reduce))?;
    }
    let examples = estimate.counted_steps * examples_per_step;
    let hours = estimate.total_seconds() / 3600.0;
    let obstacle = Obstacle::find(config, memory, &estimate);
    Ok(Planned {
        strategy: config.strategy_name,
        swept: Vec::new(),
        nodes: trainer.nodes,
        batch_sizes: trainer.batches().to_vec(),
        stages,
        stage_utilisation: (stages > 1).then(|| stage_seconds / estimate.step_seconds),
        steps: estimate.steps,
        params: size.layout.width(),
        tokens: size.tokens_per_example.map(|tokens| (tokens as f64 * examples).round()),
        context: size.tokens_per_example,
        assumed_accelerator: trainer.assumed_card(trainer.step_flops(size.flops_per_example)),
        all_reduce,
        problem_node: obstacle.as_ref().map(|it| it.node),
        problem: obstacle.map(|it| it.reason),
        hours,
        days: hours / 24.0,
        cost: config.prices.of(&trainer.cluster, config.held_nodes(), &estimate),
        memory,
        estimate,
    })
}

/// An algorithm that the settings name is kept.
fn with_quickest_all_reduce(
    cluster: Cluster,
    size: &ModelSize,
    config: &Config,
) -> Result<Cluster> {
    let nodes = config.held_nodes();
    // The plan itself refuses more nodes than that.
    if config.chosen.contains("cluster.all_reduce") || nodes > MAX_NODES {
        return Ok(cluster);
    }
    cluster.check(nodes)?;
    let quickest = quickest_all_reduce(&cluster, nodes, size.layout.width());
    Ok(cluster.all_reduce(quickest))
}
