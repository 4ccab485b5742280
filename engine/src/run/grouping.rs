use burn::tensor::{DType, Device};

use crate::model::Blueprint;
use crate::trainer::Settings;
use crate::{Error, Footprint, Model, PassMemory, Result, device, format_bytes, layers, require};

/// On the CPU, nodes are stacked while one pass still fits a core's own cache.
const CPU_GROUP_BYTES: u64 = 1 << 20;
/// The CPU is planned for as if it ran this many passes at once.
pub(crate) const CPU_PASSES: usize = 8;
/// The least that makes a pass's fixed cost small, and the most that is of use.
const CPU_GROUP_NODES: [usize; 2] = [8, 64];
/// On a GPU, nodes are stacked until a pass holds this much. Its kernels then fill the device.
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
}

impl Grouping {
    /// Fails if the run does not fit in memory, or one of its activations in a buffer.
    pub(super) fn new<M: Model>(
        blueprint: &Blueprint<M>,
        shares_data: bool,
        settings: &Settings,
        footprint: &Footprint,
        device: &Device,
    ) -> Result<Self> {
        let can_stack = blueprint.buffers.width() == 0 && !blueprint.is_reparameterised;
        let is_stacked = can_stack && blueprint.module().stacked_activations().is_some();
        let needs = PassNeeds::new(blueprint, settings.recompute, device);
        let can_recompute = is_stacked && needs.memory.recomputed_activations.is_some();
        let allowed = "false for this model, which has no blocks to compute again";
        require(can_recompute || !settings.recompute, "recompute", allowed, true)?;

        let nodes = settings.nodes.div_ceil(crate::world::count());
        let is_cpu = device::is_cpu(device);
        let with_parts = |micro_batches: usize| {
            let micro_batch_size = settings.batch_size / micro_batches;
            let bindable = needs.bindable_nodes(micro_batch_size, device)?;
            let node_bytes = needs.bytes(micro_batch_size, 1).saturating_add(2 * needs.param_bytes);
            let useful = if is_cpu {
                let most = (nodes / CPU_PASSES).clamp(CPU_GROUP_NODES[0], CPU_GROUP_NODES[1]);
                most.min((CPU_GROUP_BYTES / node_bytes) as usize)
            } else {
                (GPU_GROUP_BYTES / node_bytes) as usize
            };
            let require_room = |group_size: usize| {
                let passes = if is_cpu { nodes.div_ceil(group_size).min(CPU_PASSES) } else { 1 };
                let bytes = needs.bytes(micro_batch_size, group_size).saturating_mul(passes as u64);
                footprint.require_room(bytes, settings.memory, device)
            };
            let mut group_size =
                if is_stacked && shares_data { useful.min(bindable).clamp(1, nodes) } else { 1 };
            // A node's results do not depend on its group, so a smaller one only costs launches.
            while !is_cpu && group_size > 1 && require_room(group_size).is_err() {
                group_size /= 2;
            }
            require_room(group_size)?;
            let recomputes = settings.recompute;
            Ok(Self { is_stacked, recomputes, group_size, micro_batches, micro_batch_size })
        };
        let batch_size = settings.batch_size;
        let grouping = match settings.micro_batches {
            Some(parts) => with_parts(parts),
            None => (1..batch_size)
                .filter(|&parts| batch_size.is_multiple_of(parts))
                .find_map(|parts| with_parts(parts).ok())
                .map_or_else(|| with_parts(batch_size), Ok),
        };
        grouping.map_err(|error| {
            let would_help = can_recompute && !settings.recompute;
            if would_help { suggest_recomputing(error) } else { error }
        })
    }
}

/// Adds to a refusal that blames the size of a batch.
fn suggest_recomputing(error: Error) -> Error {
    match error {
        Error::Setting { key, problem } if key == "memory" && problem.contains("micro_batches") => {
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
    /// What each node's weights take once more: rounded copies, and the output layer's gradient.
    copy_bytes: u64,
    logits_held: u64,
}

impl PassNeeds {
    fn new<M: Model>(blueprint: &Blueprint<M>, recomputes: bool, device: &Device) -> Self {
        let module = blueprint.module();
        let memory = module.pass_memory();
        let recomputed = memory.recomputed_activations.filter(|_| recomputes);
        let values = recomputed.or(module.activations()).unwrap_or(0) as u64;
        let param_bytes = FLOAT * blueprint.params.width() as u64;
        let largest_param = blueprint.params.spans().iter().map(|span| span.columns.len()).max();
        let largest_param_bytes = FLOAT * largest_param.unwrap_or(0) as u64;
        let is_half = blueprint.precision.dtype() != DType::F32;
        // Under half precision the residual stream, an eighth of a transformer's values, keeps `f32`.
        let example_bytes = if is_half && !recomputes {
            values.saturating_mul(5) / 2
        } else {
            values.saturating_mul(FLOAT)
        };
        let rounded_bytes = if is_half { param_bytes / 2 } else { 0 };
        // The gradient is summed over the chunks; a GPU may add each chunk's from a second buffer.
        let head_copies = if device::is_cpu(device) { 1 } else { 2 };
        let head_bytes =
            if memory.chunked_logits > 0 { head_copies * largest_param_bytes } else { 0 };
        Self {
            memory,
            example_bytes,
            param_bytes,
            largest_param_bytes,
            copy_bytes: rounded_bytes + head_bytes,
            logits_held: layers::logits_held(device) as u64,
        }
    }

    /// For a pass over `examples` examples on each of `nodes` nodes.
    fn bytes(&self, examples: usize, nodes: usize) -> u64 {
        let examples = (examples * nodes) as u64;
        let logits =
            examples.saturating_mul(self.memory.chunked_logits as u64).min(self.logits_held);
        let activations = self.example_bytes.saturating_mul(examples);
        activations.saturating_add(FLOAT * logits + self.copy_bytes * nodes as u64)
    }

    /// How many nodes' largest activation, and largest weight, fit in one buffer of the device.
    fn bindable_nodes(&self, examples: usize, device: &Device) -> Result<usize> {
        let limit = device::binding_limit(device) as u64;
        let of_example = FLOAT.saturating_mul(self.memory.largest as u64);
        let bytes = of_example.saturating_mul(examples as u64);
        if bytes <= limit {
            return Ok((limit / bytes.max(self.largest_param_bytes)) as usize);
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
