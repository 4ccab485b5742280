//! Chooses how a run's nodes share the memory, before anything large is allocated.

use std::path::Path;
use std::sync::Arc;

use burn::tensor::Device;
use manynode_base::{Result, cache_folder, listener, require};
use manynode_cluster::has_failures;
use manynode_comm::World;
use manynode_kernels::{Precision, Waiting, device};

use super::grouping::Grouping;
use crate::model::precision::Precisions;
use crate::planning::{exchange_needs_gradients, steps_with_exact_mean};
use crate::trainer::Settings;
use crate::{
    Arrangement, Footprint, ModelSize, Optimizer, Order, Overflow, Placement, Strategy,
    strategy_memory,
};

/// On the CPU, a node with more state than this does not stay in the cache, and a fleet with less does.
const CACHE_BYTES: u64 = 8 << 20;
/// Each group has a copy of every node's status, so their number must not grow with the nodes.
const MOST_CACHED_GROUPS: usize = 64;

/// What decides a run's memory.
#[derive(Clone)]
pub struct Sizing<'a> {
    pub(super) model: &'a ModelSize,
    /// Their `nodes` are those that hold weights.
    pub(super) settings: Settings,
    strategy: &'a dyn Strategy,
    optimizer: &'a Arc<dyn Optimizer>,
    device: &'a Device,
    pub(super) has_special_optimizers: bool,
    /// Whether all nodes read one data set.
    pub(super) shares_data: bool,
    /// The size of the validation set.
    pub validation_examples: usize,
}

/// What has been chosen.
pub(super) struct Fit {
    pub(super) footprint: Footprint,
    pub(super) grouping: Grouping,
    pub(super) arrangement: Arrangement,
    /// What nodes that wait may take of the host's memory, should they need more than was reckoned.
    spare_on_host: u64,
}

impl Fit {
    /// Opens the room for the nodes that wait, if any do.
    pub(super) fn waiting(&self) -> Result<Option<Waiting>> {
        let Some(Overflow { host_bytes, file_bytes, folder, .. }) = &self.arrangement.overflow
        else {
            return Ok(None);
        };
        let waiting =
            Waiting::new(self.spare_on_host, folder.clone(), self.footprint.stream_bytes());
        waiting.require_room(host_bytes + file_bytes)?;
        listener::note(format!("the nodes do not fit in memory together: {}", self.arrangement));
        Ok(Some(waiting))
    }
}

impl<'a> Sizing<'a> {
    /// For a run with one optimizer and one data set.
    pub fn new(
        model: &'a ModelSize,
        settings: &Settings,
        strategy: &'a dyn Strategy,
        optimizer: &'a Arc<dyn Optimizer>,
        device: &'a Device,
    ) -> Self {
        Self {
            model,
            settings: Settings { nodes: settings.held_nodes(strategy), ..settings.clone() },
            strategy,
            optimizer,
            device,
            has_special_optimizers: false,
            shares_data: true,
            validation_examples: 0,
        }
    }

    /// How the run would be arranged on this machine now, or why it would be refused.
    pub fn arrangement(&self) -> Result<Arrangement> {
        Ok(self.fit()?.arrangement)
    }

    pub(super) fn fit(&self) -> Result<Fit> {
        if let Some(folder) = &self.settings.spill_folder {
            let is_folder = folder.ancestors().find(|it| it.exists()).is_none_or(Path::is_dir);
            require(is_folder, "spill_folder", "a folder", folder.display())?;
        }
        let fit = self.choose(self.footprint_here()?);
        // Ranks would have to search in step.
        if World::of_process().is_alone() { fit.map_err(|it| self.explain(it)) } else { fit }
    }

    /// With this process's share of the machine.
    pub(super) fn footprint_here(&self) -> Result<Footprint> {
        self.footprint().among_ranks(World::of_process(), self.device)
    }

    /// All nodes are on the device if they fit there, even at the price of smaller passes.
    pub(super) fn choose(&self, footprint: Footprint) -> Result<Fit> {
        let mut fit = self.fit_with(footprint).map(|together| self.with_cached_groups(together));
        if fit.is_err() {
            let Settings { memory, .. } = self.settings;
            let ways = footprint.in_groups(self.order(), self.may_skip(), memory, self.device);
            for way in ways {
                fit = fit.or_else(|_| self.fit_with(way));
            }
        }
        fit
    }

    /// All nodes together, with the strategy's state.
    pub fn footprint(&self) -> Footprint {
        let Self { model, settings, strategy, optimizer, .. } = self;
        let layout = &model.layout;
        let mut footprint = Footprint::new(
            settings.nodes,
            layout.width(),
            Some(layout),
            *optimizer,
            settings.optimizer_state,
            World::of_process(),
        )
        .with_frozen_values(model.frozen_values, model.frozen_halves);
        if !footprint.is_small() {
            let memory = strategy_memory(*strategy, settings.nodes, layout, Arc::clone(optimizer));
            footprint = footprint.with_strategy(memory);
        }
        footprint.reserve = settings.reserve;
        if self.has_special_optimizers {
            // A part's weights and gradients are copied out, by way of a third copy.
            footprint.scratch_values = footprint.scratch_values.max(3 * layout.width());
        }
        // Only the stacked form at full precision works on the rows without copies.
        let is_in_place = model.has_stacked_form && self.stored_precision() == Precision::F32;
        footprint.pass_rows = if is_in_place { 0 } else { 3 };
        let values =
            model.activations.unwrap_or(0).saturating_add(model.pass_memory.chunked_logits);
        let example_bytes = values.saturating_mul(size_of::<f32>()) as u64;
        footprint.validation_bytes = example_bytes.saturating_mul(self.validation_examples as u64);
        footprint
    }

    fn fit_with(&self, footprint: Footprint) -> Result<Fit> {
        let Self { model, settings, device, shares_data, .. } = self;
        let precision = self.stored_precision();
        let grouping = Grouping::new(model, precision, *shares_data, settings, &footprint, device)?;
        let folder = settings.spill_folder.clone().or_else(cache_folder);
        let folder = folder.unwrap_or_else(std::env::temp_dir);
        let spare = |_| footprint.spare_on_host(grouping.pass_bytes, settings.memory, device);
        let spare_on_host = footprint.groups.map_or(0, spare);
        let arrangement = Arrangement {
            order: footprint.groups.map_or(Order::Together, |groups| groups.order),
            group_nodes: footprint.working_nodes(),
            device_bytes: footprint.bytes_with(grouping.pass_bytes, device),
            overflow: footprint.overflow(spare_on_host, &folder)?,
        };
        Ok(Fit { footprint, grouping, arrangement, spare_on_host })
    }

    /// The order that moves the least, for nodes that must wait.
    fn order(&self) -> Order {
        let cluster = &self.settings.cluster;
        let is_alone = World::of_process().is_alone();
        if let Some(module) = self.strategy.communication() {
            // Ranks must agree on a skipped step before any takes it.
            let needs_all_gradients =
                (!is_alone && self.may_skip()) || exchange_needs_gradients(self.strategy, module);
            return if needs_all_gradients { Order::Steps } else { Order::Rounds };
        }
        let is_healthy =
            !has_failures(cluster) && !cluster.closes_rounds() && cluster.faulty_nodes().is_empty();
        // Running statistics are each node's own until they are averaged.
        let are_identical = is_healthy && is_alone && self.model.buffer_values == 0;
        if are_identical && steps_with_exact_mean(self.strategy) {
            Order::OneReplica
        } else {
            Order::Steps
        }
    }

    /// On the CPU, nodes that all fit in memory still take their rounds in groups, each in a core's cache.
    fn with_cached_groups(&self, mut fit: Fit) -> Fit {
        let Fit { footprint, grouping, arrangement, .. } = &mut fit;
        let nodes = footprint.nodes;
        let node_bytes = footprint.bytes_per_node();
        let passes = nodes.div_ceil(grouping.group_size);
        let group_nodes = grouping.group_size * passes.div_ceil(MOST_CACHED_GROUPS);
        let copies = node_bytes * nodes.min(group_nodes * rayon::current_num_threads()) as u64;
        let is_faster = device::is_cpu(self.device)
            && passes > 1
            && node_bytes <= CACHE_BYTES
            && node_bytes * nodes as u64 > CACHE_BYTES;
        // A user's optimizer may look across its rows.
        let is_same = self.strategy.communication().is_some()
            && self.optimizer.skips_idle_rows()
            && self.settings.optimizer_state == Placement::Device
            && !self.may_skip()
            && World::of_process().is_alone();
        let has_room = || {
            let bytes = grouping.pass_bytes + copies;
            footprint.require_room(bytes, self.settings.memory, self.device).is_ok()
        };
        if is_faster && is_same && has_room() {
            arrangement.order = Order::Rounds;
            arrangement.group_nodes = group_nodes;
        }
        fit
    }

    fn may_skip(&self) -> bool {
        self.settings.policy().may_skip()
    }

    fn stored_precision(&self) -> Precision {
        Precisions::of(self.settings.precision, self.model.has_stacked_form, self.device).stored
    }
}
