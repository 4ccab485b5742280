use burn::tensor::Device;

use crate::model::Blueprint;
use crate::trainer::Settings;
use crate::{Footprint, Model, Result, device};

/// On the CPU, nodes are stacked while one pass still fits a core's own cache.
const CPU_GROUP_BYTES: u64 = 1 << 20;
/// The CPU is planned for as if it ran this many passes at once.
pub(crate) const CPU_PASSES: usize = 8;
/// The least that makes a pass's fixed cost small, and the most that is of use.
const CPU_GROUP_NODES: [usize; 2] = [8, 64];

/// How a step is cut into passes.
///
/// The form and the group size follow from the device and the sizes alone, never from timing or the
/// number of threads, so that a run repeats.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grouping {
    /// Whether passes take the model's stacked form, or bind a replica to one node.
    pub(super) is_stacked: bool,
    /// The nodes in one pass.
    pub(super) group_size: usize,
    pub(super) micro_batches: usize,
    pub(super) micro_batch_size: usize,
}

impl Grouping {
    /// Fails if the run does not fit in memory.
    pub(super) fn new<M: Model>(
        blueprint: &Blueprint<M>,
        shares_data: bool,
        settings: &Settings,
        footprint: &Footprint,
        device: &Device,
    ) -> Result<Self> {
        let Settings { batch_size, memory, .. } = *settings;
        let nodes = settings.nodes.div_ceil(crate::world::count());
        let can_stack = blueprint.buffers.width() == 0 && !blueprint.is_reparameterised;
        let is_stacked = can_stack && blueprint.module().stacked_activations().is_some();
        let activations = blueprint.module().activations().unwrap_or(0) as u64;
        let (group_bytes, most_nodes, passes_at_once) = match device::is_cpu(device) {
            true => (
                CPU_GROUP_BYTES,
                (nodes / CPU_PASSES).clamp(CPU_GROUP_NODES[0], CPU_GROUP_NODES[1]).min(nodes),
                CPU_PASSES,
            ),
            false => (device::binding_limit(device) as u64, nodes, 1),
        };
        let with_parts = |micro_batches: usize| {
            let micro_batch_size = batch_size / micro_batches;
            let activation_bytes = activations.saturating_mul(4 * micro_batch_size as u64);
            let node_bytes = activation_bytes.saturating_add(8 * blueprint.params.width() as u64);
            let fitting = if is_stacked && shares_data { group_bytes / node_bytes } else { 1 };
            let group_size = (fitting as usize).clamp(1, most_nodes);
            let at_once = nodes.min(group_size * passes_at_once) as u64;
            footprint.require_room(activation_bytes.saturating_mul(at_once), memory, device)?;
            Ok(Self { is_stacked, group_size, micro_batches, micro_batch_size })
        };
        if let Some(parts) = settings.micro_batches {
            return with_parts(parts);
        }
        let mut divisors = (1..batch_size).filter(|&parts| batch_size.is_multiple_of(parts));
        divisors.find_map(|parts| with_parts(parts).ok()).map_or_else(|| with_parts(batch_size), Ok)
    }
}
