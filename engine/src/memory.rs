//! Whether a run fits in memory, decided before anything large is allocated.

use burn::tensor::Device;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::{Error, Optimizer, Result, Rows, State, Update, device};

/// What the nodes of a run hold, apart from the passes of the moment.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    nodes: usize,
    params: usize,
    /// Copies of the parameters on each node: weights, gradients and the optimizer's buffers.
    copies: usize,
    /// Further rows that the strategy keeps.
    other_rows: usize,
}

impl Footprint {
    /// The footprint of `nodes` nodes with `params` parameters each.
    pub fn new(nodes: usize, params: usize, optimizer: &dyn Optimizer, other_rows: usize) -> Self {
        Self { nodes, params, copies: 2 + buffers_of(optimizer).unwrap_or(2), other_rows }
    }

    /// The bytes of one node's weights, gradients and optimizer state.
    pub fn bytes_per_node(&self) -> u64 {
        (self.params as u64).saturating_mul((self.copies * size_of::<f32>()) as u64)
    }

    /// The bytes of all nodes, with the strategy's state, the initial model and the mean one.
    pub fn bytes(&self) -> u64 {
        let shared =
            (self.params as u64).saturating_mul(((self.other_rows + 2) * size_of::<f32>()) as u64);
        self.bytes_per_node().saturating_mul(self.nodes as u64).saturating_add(shared)
    }

    /// Refuses a run that needs more than `limit`, or than the device has, with `activations` bytes
    /// for its passes.
    pub fn require_room(
        &self,
        activations: u64,
        limit: Option<u64>,
        device: &Device,
    ) -> Result<()> {
        let (needed, room) =
            (self.bytes().saturating_add(activations), limit.unwrap_or_else(|| available(device)));
        if needed <= room {
            return Ok(());
        }
        let advice = match self.bytes() > room {
            true => "use fewer `nodes` or a smaller model",
            false => "use a smaller `data.batch_size` or more `data.micro_batches`",
        };
        let [needed, room, state] = [needed, room, self.bytes()].map(format_bytes);
        let Self { nodes, params, .. } = self;
        let problem = format!(
            "of {room} is too little: the run needs {needed}, of which {state} are the state of {nodes} nodes with {params} parameters; {advice}"
        );
        Err(Error::setting("memory", problem))
    }
}

/// How many buffers an optimizer keeps, found by letting it take a step on a tiny row.
fn buffers_of(optimizer: &dyn Optimizer) -> Result<usize> {
    let (mut params, mut state) = (Rows::zeros(1, 4, &Device::flex())?, State::default());
    let gradients = params.clone();
    // A user's own optimizer may be tied to its model and device.
    crate::require(optimizer.is_fused(), "optimizer", "built in", "a user's own")?;
    optimizer.update(Update::new(&mut params, &gradients, state.scope(""), 0.0, 1))?;
    Ok(state.buffers.len())
}

/// What a GPU has, or else what the machine can still give.
fn available(device: &Device) -> u64 {
    device::gpu_memory(device).unwrap_or_else(|| {
        let system = System::new_with_specifics(
            RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()),
        );
        let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
        // Zero means that the system does not say.
        Some(system.available_memory())
            .filter(|&bytes| bytes > 0)
            .unwrap_or(u64::MAX)
            .min(container)
    })
}

/// A size in decimal units, to three digits: `1.25 MB`.
pub fn format_bytes(bytes: u64) -> String {
    let mut size = bytes as f64;
    for unit in ["B", "kB", "MB", "GB", "TB", "PB"] {
        if size < 999.5 {
            let decimals =
                if unit == "B" { 0 } else { usize::from(size < 9.995) + usize::from(size < 99.95) };
            return format!("{size:.decimals$} {unit}");
        }
        size /= 1000.0;
    }
    format!("{size:.2} EB")
}
