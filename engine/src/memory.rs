//! Whether a run fits in memory, decided before anything large is allocated.

use burn::tensor::Device;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::{Error, Optimizer, Placement, Result, Rows, State, Strategy, Update, device, world};

/// What the nodes of a run hold, apart from the passes of the moment.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    nodes: usize,
    params: usize,
    optimizer_buffers: usize,
    /// The values of each of them that a node keeps on its device.
    optimizer_width: usize,
    /// Further rows that the strategy keeps.
    other_rows: usize,
}

impl Footprint {
    /// The footprint of this process's share of `nodes` nodes with `params` parameters each.
    pub fn new(
        nodes: usize,
        params: usize,
        optimizer: &dyn Optimizer,
        placement: Placement,
        strategy: &dyn Strategy,
    ) -> Self {
        let optimizer_width = match placement {
            Placement::Device => params,
            Placement::Host => 0,
            Placement::Sharded => params.div_ceil(nodes.max(1)),
        };
        let (nodes, optimizer_buffers) =
            (nodes.div_ceil(world::count()), buffers_of(optimizer).unwrap_or(2));
        Self {
            nodes,
            params,
            optimizer_buffers,
            optimizer_width,
            other_rows: strategy.state_rows(nodes),
        }
    }

    /// The bytes of optimizer state on one node's device.
    pub fn optimizer_bytes(&self) -> u64 {
        (self.optimizer_width as u64)
            .saturating_mul((self.optimizer_buffers * size_of::<f32>()) as u64)
    }

    /// The bytes that each node's device is spared by where that state is placed.
    pub fn saved_bytes(&self) -> u64 {
        Self { optimizer_width: self.params - self.optimizer_width, ..*self }.optimizer_bytes()
    }

    /// The bytes of one node's weights, gradients and optimizer state.
    pub fn bytes_per_node(&self) -> u64 {
        (self.params as u64)
            .saturating_mul(2 * size_of::<f32>() as u64)
            .saturating_add(self.optimizer_bytes())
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
        // The CPU's memory is the host's.
        let on_host = if self.optimizer_width == 0 && device::is_cpu(device) {
            self.saved_bytes()
        } else {
            0
        };
        let state = self.bytes().saturating_add(on_host.saturating_mul(self.nodes as u64));
        let (needed, room) =
            (state.saturating_add(activations), limit.unwrap_or_else(|| available(device)));
        if needed <= room {
            return Ok(());
        }
        let advice = match state > room {
            true => "use fewer `nodes` or a smaller model",
            false => "use a smaller `data.batch_size` or more `data.micro_batches`",
        };
        let [needed, room, state] = [needed, room, state].map(format_bytes);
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
