//! What a run would cost, found without training it.

mod asynchronous;
mod clients;
mod memory;
mod meter;
mod pace;
mod probes;
mod rehearsal;
mod repetition;
mod rounds;
mod spot;
mod stand_in;
mod stepwise;
mod synchronous;

use std::sync::Arc;

use burn::tensor::Device;
use manynode_kernels::Policy;
use serde::Serialize;

use self::clients::Shards;
pub use self::memory::strategy_memory;
use self::meter::Totals;
pub use self::pace::Pace;
pub(crate) use self::probes::{exchange_needs_gradients, steps_with_exact_mean};
use self::rehearsal::{LARGEST_BUFFER, too_large_for_values};
use manynode_base::{DeviceError, Error, Key, Result, require};
use manynode_cluster::{Cluster, Collection, Ledger, longest_whole_step};
use manynode_comm::{Network, World};
use manynode_kernels::Rows;

use crate::data::Population;
use crate::fleet::Inner;
use crate::strategy::Server;
use crate::{
    Adam, BatchSizes, Fleet, Footprint, Layout, ModelSize, Optimizer, Placement, Quota, Strategy,
};

/// A model and a cluster on paper. It predicts cost, not loss.
#[derive(Clone)]
#[must_use]
pub struct Plan {
    layout: Layout,
    nodes: usize,
    quota: Quota,
    cluster: Cluster,
    optimizer: Arc<dyn Optimizer>,
    placement: Placement,
    clips: bool,
    buffer_values: usize,
    frozen_values: usize,
    frozen_halves: usize,
    seed: u64,
    shards: Option<Shards>,
    /// Only how they differ matters.
    batches: BatchSizes,
    /// Under a cohort, whose size `nodes` then is.
    population: Option<Population>,
    /// Whether every step is played and noted, as in training.
    keeps_ledger: bool,
}

/// What a rehearsal has shown.
struct Findings {
    steps: u64,
    totals: Totals,
    collection: Collection,
    round_steps: Option<f64>,
    ledger: Option<Ledger>,
}

/// What a [`Plan`] costs under one strategy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// By all nodes together.
    pub bytes_sent: f64,
    /// The time that the run takes.
    pub sim_seconds: f64,
    /// The share of that time in which nodes compute.
    pub utilisation: Option<f64>,
    /// Weights, gradients, and the state of optimizer and strategy, in `f32`; no activations.
    pub memory_per_node_bytes: u64,
    /// Those of `bytes_sent` that leave a site. Without sites, each node is one.
    pub cross_site_bytes: f64,
    /// The time that the slowest node takes for a step, without jitter and stragglers.
    pub step_seconds: f64,
    /// The time of one exchange on average, were none of it overlapped with computing.
    pub sync_seconds: f64,
    /// What forming the final model adds to `sim_seconds`: one uncompressed all-reduce among the live nodes,
    /// or nothing if they or a server hold that model.
    pub collection_seconds: f64,
    /// What it adds to `bytes_sent`.
    pub collection_bytes: f64,
    /// What it adds to `cross_site_bytes`.
    pub collection_cross_site_bytes: f64,
    /// The steps of each node, with those that make up for lost work.
    #[serde(skip)]
    pub steps: u64,
    /// The work that reaches the model, in steps of all nodes.
    #[serde(skip)]
    pub counted_steps: f64,
    /// Under a [`Syncer`](crate::Syncer), the steps that pass between two merges of a fragment.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round_steps: Option<f64>,
    /// What such a round is meant to be, and whose link decides it.
    #[serde(skip)]
    pub pace: Option<Pace>,
}

impl Estimate {
    /// The time until the cluster holds the final model.
    pub fn total_seconds(&self) -> f64 {
        self.sim_seconds + self.collection_seconds
    }

    /// The bytes until then.
    pub fn total_bytes(&self) -> f64 {
        self.bytes_sent + self.collection_bytes
    }
}

impl Plan {
    /// `steps` steps on each of `nodes` nodes, for a model whose trainable tensors have these shapes.
    pub fn new(shapes: &[Vec<usize>], nodes: usize, steps: u64, cluster: Cluster) -> Self {
        let optimizer = Arc::new(Adam::decoupled(1e-3));
        Self {
            layout: Layout::of_shapes(shapes),
            nodes,
            quota: Quota::of_steps(steps),
            cluster,
            optimizer,
            placement: Placement::Device,
            clips: false,
            buffer_values: 0,
            frozen_values: 0,
            frozen_halves: 0,
            seed: 0,
            shards: None,
            batches: 1.into(),
            population: None,
            keeps_ledger: false,
        }
    }

    /// Sets its length, which may be an amount of work.
    pub fn quota(self, quota: Quota) -> Self {
        Self { quota, ..self }
    }

    /// Shapes that stand for a transformer of `params` parameters: square matrices, whose side is the
    /// width of one that is 128 times as wide as deep.
    pub fn transformer_shapes(params: usize) -> Vec<Vec<usize>> {
        crate::model::transformer_shapes(params)
    }

    /// Takes the tensors, with their names, from a [`Fleet::layout`]. Shapes alone say only that each
    /// matrix starts a layer, and do not tell an embedding from another matrix.
    pub fn layout(self, layout: &Layout) -> Self {
        Self { layout: layout.clone(), ..self }
    }

    /// Takes the tensors of a model: those that are trained, those that are frozen, and running statistics.
    pub fn model(self, size: &ModelSize) -> Self {
        Self {
            frozen_values: size.frozen_values,
            frozen_halves: size.frozen_halves,
            ..self.layout(&size.layout).buffers(size.buffer_values)
        }
    }

    /// Sets the optimizer, whose state counts towards memory; by default AdamW, on the device.
    pub fn optimizer(self, optimizer: impl Optimizer + 'static, placement: Placement) -> Self {
        Self { optimizer: Arc::new(optimizer), placement, ..self }
    }

    /// Sets whether gradients are clipped. With sharded optimizer state, their norm is then exchanged.
    pub fn clipping(self, clips: bool) -> Self {
        Self { clips, ..self }
    }

    /// Sets how many values of running statistics, such as BatchNorm's, the model has; by default none.
    pub fn buffers(self, values: usize) -> Self {
        Self { buffer_values: values, ..self }
    }

    /// Counts each node's work by its batch. The cluster must have the times of those batches.
    pub fn batch_sizes(self, sizes: Vec<usize>) -> Self {
        Self { batches: sizes.into(), ..self }
    }

    /// Sets the seed of jitter, stragglers and the strategy's random choices; by default 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Runs the strategy on rows [without values](Rows::has_values), against the clock that training
    /// uses.
    pub fn estimate(&self, strategy: &dyn Strategy) -> Result<Estimate> {
        if let Some(plan) = self.for_cohort(strategy)? {
            return plan.estimate(strategy);
        }
        self.check(strategy)?;
        let plan = Self { cluster: self.scheduled_cluster(strategy)?, ..self.clone() };
        let Findings { steps, totals, collection, round_steps, .. } = plan.rehearse(strategy)?;
        let Totals { bytes, seconds, computing, cross_site_bytes, .. } = totals;
        Ok(Estimate {
            bytes_sent: bytes,
            cross_site_bytes,
            step_seconds: longest_whole_step(&self.cluster),
            sync_seconds: plan.sync_seconds(strategy, totals)?,
            sim_seconds: seconds,
            utilisation: (seconds > 0.0).then(|| computing / seconds),
            memory_per_node_bytes: self.memory_per_node(strategy),
            collection_seconds: collection.seconds,
            collection_bytes: collection.bytes as f64,
            collection_cross_site_bytes: collection.cross_site_bytes as f64,
            steps,
            counted_steps: totals.counted_steps,
            round_steps,
            pace: strategy.syncer().map(|syncer| Pace::of(self, syncer)),
        })
    }

    /// The record of collectives that training would leave, if a step takes `step_flops`.
    pub fn ledger(&self, strategy: &dyn Strategy, step_flops: Option<f64>) -> Result<Ledger> {
        let plan = self.for_cohort(strategy)?.unwrap_or_else(|| self.clone());
        plan.check(strategy)?;
        let no_ledger = || Error::setting("strategy", "is asynchronous, and leaves no record");
        if strategy.is_asynchronous() {
            return Err(no_ledger());
        }
        let cluster = plan.scheduled_cluster(strategy)?;
        let findings = Self { keeps_ledger: true, cluster, ..plan }.rehearse(strategy)?;
        let allowed = "few enough for the bytes to be counted";
        require(findings.totals.bytes < 1e19, "--params", allowed, self.layout.width())?;
        let mut ledger = findings.ledger.ok_or_else(no_ledger)?;
        ledger.step_flops = step_flops;
        Ok(ledger)
    }

    /// The bytes of [`Estimate::memory_per_node_bytes`], without a rehearsal of the run.
    pub fn memory_per_node(&self, strategy: &dyn Strategy) -> u64 {
        let Self { nodes, layout, optimizer, placement, .. } = self;
        let footprint = Footprint::new(
            *nodes,
            layout.width(),
            Some(layout),
            optimizer,
            *placement,
            World::ALONE,
        )
        .with_strategy(strategy_memory(strategy, *nodes, layout, optimizer.clone()));
        footprint.with_frozen_values(self.frozen_values, self.frozen_halves).bytes_of_lone_node()
    }

    fn sync_seconds(&self, strategy: &dyn Strategy, mut totals: Totals) -> Result<f64> {
        if let Some(server) = Server::of(strategy) {
            let costs = (0..self.nodes).map(|it| asynchronous::round_cost(self, server, it));
            return Ok(costs.map(|cost| cost.seconds).fold(0.0, f64::max));
        }
        // A run that ends before its first exchange is played on to that.
        let later = self.quota.steps.saturating_add(1)..self.quota.steps.saturating_add(1 << 20);
        if totals.exchanges == 0.0
            && let Some(steps) = strategy.all_exchanged_by(later)
        {
            totals = self.clone().quota(Quota::of_steps(steps)).rehearse(strategy)?.totals;
        }
        Ok(totals.exchanging / totals.exchanges.max(1.0))
    }

    /// On rows without values. If the strategy asks for some, a small plan can afford to hold them.
    fn rehearse(&self, strategy: &dyn Strategy) -> Result<Findings> {
        let on = |gradients: Option<&Rows>| match Server::of(strategy) {
            Some(server) => asynchronous::rehearse(self, strategy, server, gradients),
            None => synchronous::rehearse(self, strategy, gradients),
        };
        match on(None) {
            Err(Error::Device(DeviceError::NoValues { .. })) => {}
            found => return found,
        }
        // Two runs, with different gradients, show whether the cost depends on them.
        let noise = self.noise()?;
        let with_zeros = on(Some(&noise.zeros_like(self.nodes)?))?;
        if with_zeros.totals != on(Some(&noise))?.totals {
            let problem = "has exchanges that depend on values, which a plan cannot know";
            return Err(Error::setting("strategy", problem));
        }
        Ok(with_zeros)
    }

    fn noise(&self) -> Result<Rows> {
        let values = (self.nodes as u64).saturating_mul(self.layout.width() as u64);
        if values > LARGEST_BUFFER {
            return Err(too_large_for_values());
        }
        let key = Key::new(0).with("rehearsal");
        let noise: Vec<_> = (0..values).map(|at| key.at(at).uniform() as f32 - 0.5).collect();
        Ok(Rows::from_values(self.nodes, &noise, &Device::flex())?)
    }

    fn check(&self, strategy: &dyn Strategy) -> Result<()> {
        let steps = self.quota.steps;
        require(
            (1..=1 << 50).contains(&self.layout.width()),
            "params",
            "from 1 to 1e15",
            self.layout.width(),
        )?;
        require(steps > 0, "steps", "1 or more", steps)?;
        self.batches.check(self.nodes)?;
        self.network()?;
        self.placement.check(strategy.steps_with_mean(), &self.cluster)
    }

    /// Among MPI ranks, each makes the whole plan.
    fn network(&self) -> Result<Network> {
        let mut network = Network::new(&self.cluster, self.nodes, self.seed, World::ALONE)?;
        network.node_weights = self.batches.weights();
        let ledger = &mut network.timing.ledger;
        if !self.keeps_ledger {
            ledger.give_up("it is a plan");
        }
        ledger.model_values = Some(self.layout.width() + self.buffer_values);
        ledger.is_of_cohort = self.population.as_ref().is_some_and(Population::is_drawn);
        Ok(network)
    }

    /// All its nodes, with these weights.
    fn fleet(&self, params: Rows, network: &Network) -> Result<Fleet> {
        let Self { nodes, seed, layout, .. } = self;
        let clip_norm = self.clips.then_some(1.0);
        let inner = Inner::new(self.optimizer.clone(), &[], self.placement, clip_norm, layout)?;
        let shard_sizes = vec![1; *nodes];
        let policy = Policy::default();
        let mut fleet =
            Fleet::new(params, layout.clone().into(), inner, shard_sizes, policy, network, *seed)?;
        fleet.buffers = fleet.params.zeros_shaped(*nodes, self.buffer_values)?;
        fleet.cohort = self.population.as_ref().and_then(|population| population.cohort);
        Ok(fleet)
    }
}
