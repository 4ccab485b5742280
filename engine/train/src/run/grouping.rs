use burn::tensor::{DType, Device};
use manynode_base::{Error, Result, format_bytes, require};
use manynode_kernels::{Precision, device, layers};

use crate::memory::CPU_PASSES;
use crate::trainer::Settings;
use crate::{Footprint, ModelSize, PassMemory};

/// On the CPU, nodes are stacked while one pass still fits a core's own cache, or twice that in a large fleet.
const CPU_GROUP_BYTES: u64 = 1 << 20;
/// The least that makes a pass's fixed cost small, and the most that is of use.
const CPU_GROUP_NODES: [usize; 2] = [8, 64];
/// On a GPU, nodes are stacked until a pass holds a quarter of its memory, and at least this
/// much. The faster a card is, the longer its kernels must be to hide the time of launching them.
const GPU_GROUP_BYTES: u64 = 1 << 30;
const FLOAT: u64 = size_of::<f32>() as u64;

/// How a step is cut into passes.
///
/// The form and the group size follow from the device and the sizes alone, never from timing or the
/// number of threads, so that a run repeats.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grouping {
    /// Whether passes take the model's stacked form, or bind a replica to one node.
    pub(super) is_stacked: bool,
    pub(super) recomputes: bool,
    /// The nodes in one pass.
    pub(super) group_size: usize,
    pub(super) micro_batches: usize,
    pub(super) micro_batch_size: usize,
    /// What the passes that run at one time hold.
    pub(super) pass_bytes: u64,
}

impl Grouping {
    /// Fails if the run does not fit in memory, or one of its activations in a buffer.
    pub(super) fn new(
        model: &ModelSize,
        stored: Precision,
        shares_data: bool,
        settings: &Settings,
        footprint: &Footprint,
        device: &Device,
    ) -> Result<Self> {
        let can_stack =
            (model.buffer_values == 0 || model.stacks_statistics) && !model.is_reparameterised;
        let is_stacked = can_stack && model.has_stacked_form;
        if !is_stacked {
            crate::model::precision::check_unstacked(settings.precision, device)?;
        }
        let needs = PassNeeds::new(model, stored, settings.recompute, device);
        let can_recompute = is_stacked && needs.memory.recomputed_activations.is_some();
        let allowed = "false for this model, which has no blocks to compute again";
        require(can_recompute || !settings.recompute, "recompute", allowed, true)?;

        let nodes = footprint.working_nodes();
        let is_cpu = device::is_cpu(device);
        let ranks = footprint.ranks_on_card;
        let with_parts = |micro_batches: usize| {
            let micro_batch_size = settings.batch_size.largest() / micro_batches;
            let bindable = needs.bindable_nodes(micro_batch_size, device)?;
            let node_bytes = needs.bytes(micro_batch_size, 1).saturating_add(2 * needs.param_bytes);
            let useful = if is_cpu {
                let most = (nodes / CPU_PASSES).clamp(CPU_GROUP_NODES[0], CPU_GROUP_NODES[1]);
                let fitting = (CPU_GROUP_BYTES / node_bytes) as usize;
                // With passes enough for all cores, fewer of them are worth more than the cache.
                let in_large_fleet = (2 * fitting).min(nodes / CPU_PASSES);
                fitting.max(in_large_fleet).min(most)
            } else {
                let share = |all: u64| all / 4 / ranks as u64;
                let bytes = device::gpu_memory(device).map_or(0, share).max(GPU_GROUP_BYTES);
                let most = (bytes / node_bytes).clamp(1, bindable.max(1) as u64) as usize;
                // Nearly equal groups, so that no small one is left over.
                nodes.div_ceil(nodes.div_ceil(most))
            };
            let pass_bytes = |group_size: usize| {
                let passes = if is_cpu { nodes.div_ceil(group_size).min(CPU_PASSES) } else { 1 };
                needs.bytes(micro_batch_size, group_size).saturating_mul(passes as u64)
            };
            let require_room = |group_size| {
                footprint.require_room(pass_bytes(group_size), settings.memory, device)
            };
            let mut group_size =
                if is_stacked && shares_data { useful.min(bindable).clamp(1, nodes) } else { 1 };
            // A node's results do not depend on its group, so a smaller one only costs launches.
            while !is_cpu && group_size > 1 && require_room(group_size).is_err() {
                group_size /= 2;
            }
            require_room(group_size)?;
            let recomputes = settings.recompute;
            Ok(Self {
                is_stacked,
                recomputes,
                group_size,
                micro_batches,
                micro_batch_size,
                pass_bytes: pass_bytes(group_size),
            })
        };
        let batch_size = settings.batch_size.largest();
        let grouping = match settings.micro_batches {
            Some(parts) => with_parts(parts),
            None => (1..batch_size)
                .filter(|&parts| batch_size.is_multiple_of(parts))
                .find_map(|parts| with_parts(parts).ok())
                .map_or_else(|| with_parts(batch_size), Ok),
        };
        grouping.map_err(|error| {
            let has_room_for_state = footprint.require_room(0, settings.memory, device).is_ok();
            let would_help = can_recompute && !settings.recompute && has_room_for_state;
            if would_help { suggest_recomputing(error) } else { error }
        })
    }
}

/// Adds to a refusal for want of memory.
fn suggest_recomputing(error: Error) -> Error {
    match error {
        Error::Setting { key, problem, .. } if key == "memory" => {
            Error::setting("memory", format!("{problem}, or set `recompute = true`"))
        }
        other => other,
    }
}

/// What a pass holds beside the rows.
struct PassNeeds {
    memory: PassMemory,
    /// The activations of one example.
    example_bytes: u64,
    param_bytes: u64,
    largest_param_bytes: u64,
    /// What each node's weights take once more: rounded copies, the output layer's gradient, and the
    /// pieces in which tensor cores sum a gradient.
    copy_bytes: u64,
    logits_held: u64,
}

impl PassNeeds {
    fn new(model: &ModelSize, stored: Precision, recomputes: bool, device: &Device) -> Self {
        let mut memory = model.pass_memory;
        let scores = memory.count_stored_scores(stored, device) as u64;
        let recomputed = memory.recomputed_activations.filter(|_| recomputes);
        let values = recomputed.or(model.activations).unwrap_or(0) as u64;
        let param_bytes = FLOAT * model.layout.width() as u64;
        let largest_param = model.layout.spans().iter().map(|span| span.columns.len()).max();
        let largest_param_bytes =
            FLOAT * largest_param.unwrap_or(0).max(memory.largest_joined_weight) as u64;
        let is_half = stored.dtype() != DType::F32;
        // Under half precision the residual stream, at most a quarter of a transformer's values, keeps `f32`.
        let full_values = if is_half && !recomputes { values / 4 } else { values };
        let half_values = values - full_values;
        let example_bytes = (full_values.saturating_add(scores).saturating_mul(FLOAT))
            .saturating_add(half_values.saturating_mul(FLOAT / 2));
        let rounded_bytes = if is_half { param_bytes / 2 } else { 0 };
        // The gradient is summed over the chunks; a GPU may add each chunk's from a second buffer.
        let head_copies = if device::is_cpu(device) { 1 } else { 2 };
        let head_bytes =
            if memory.chunked_logits > 0 { head_copies * largest_param_bytes } else { 0 };
        let piece_bytes = layers::product_scratch(largest_param_bytes, stored, device);
        Self {
            memory,
            example_bytes,
            param_bytes,
            largest_param_bytes,
            copy_bytes: rounded_bytes + head_bytes + piece_bytes,
            logits_held: layers::logits_held(device) as u64,
        }
    }

    /// For a pass over `examples` examples on each of `nodes` nodes.
    fn bytes(&self, examples: usize, nodes: usize) -> u64 {
        let activations = self.example_bytes.saturating_mul(examples as u64);
        let of_node = activations.saturating_add(FLOAT * self.logits(examples) + self.copy_bytes);
        of_node.saturating_mul(nodes as u64)
    }

    /// Those that a node holds at once.
    fn logits(&self, examples: usize) -> u64 {
        (examples as u64).saturating_mul(self.memory.chunked_logits as u64).min(self.logits_held)
    }

    /// Those that all nodes of a group may hold at once, with a largest buffer of `limit` bytes.
    fn most_logits(&self, limit: u64, device: &Device) -> u64 {
        let is_hardware_gpu = !device::is_cpu(device) && !device::is_software(device);
        // Half the buffer leaves room for padding, which would otherwise make a large group take
        // smaller chunks, and so sum in another order.
        if is_hardware_gpu { limit / FLOAT / 2 } else { self.logits_held }
    }

    /// How many nodes' largest activation, largest weight and logits fit in one buffer of the device.
    fn bindable_nodes(&self, examples: usize, device: &Device) -> Result<usize> {
        let limit = device::binding_limit(device) as u64;
        let of_example = FLOAT.saturating_mul(self.memory.largest as u64);
        let bytes = of_example.saturating_mul(examples as u64);
        if self.largest_param_bytes > limit {
            let [bytes, limit] = [self.largest_param_bytes, limit].map(format_bytes);
            let problem = format!(
                "multiplies by {bytes} of weights at once, and the largest buffer of this device is {limit}; use a smaller `model.width` or `model.mlp_width`"
            );
            return Err(Error::setting("model", problem));
        }
        if bytes <= limit {
            // A model that does not name its largest activation may have all its values in one.
            let largest = if bytes > 0 { bytes } else { self.bytes(examples, 1) };
            let by_logits = self.most_logits(limit, device) / self.logits(examples).max(1);
            return Ok((limit / largest.max(self.largest_param_bytes)).min(by_logits) as usize);
        }
        let name = self.memory.largest_name;
        let (key, advice) = if of_example > limit {
            (
                "model",
                "even one example is too much, so use a smaller `model.context` or a narrower model",
            )
        } else {
            ("data.micro_batches", "use more of them, or \"auto\", or a smaller `data.batch_size`")
        };
        let [bytes, limit] = [bytes, limit].map(format_bytes);
        let problem = format!(
            "does not fit the device: {name} takes {bytes} in a pass, and its largest buffer is {limit}; {advice}"
        );
        Err(Error::setting(key, problem))
    }
}
