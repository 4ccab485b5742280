//! Whether a run fits in memory, decided before anything large is allocated.

mod arrangement;
mod waiting;

use burn::tensor::Device;
use manynode_base::{Error, Result, format_bytes, host_memory};
use manynode_comm::World;
use manynode_kernels::{CPU_PIECE, device, piece_len};

pub use self::arrangement::{Arrangement, Overflow};
use self::waiting::Groups;
use crate::{Layout, Optimizer, Placement};

/// The CPU is planned for as if it ran this many passes at once.
pub(crate) const CPU_PASSES: usize = 8;
/// Values that one evaluation pass may hold, where the model says how many an example takes.
pub(crate) const PASS_VALUES: usize = 1 << 22;
/// The most temporaries at one time, each as large as a block of rows. Muon's iteration has the most.
const TEMPORARIES: u64 = 8;
/// An evaluation sums two rows in `f64`, and copies each row twice as it reads it. Saving takes less.
const EVALUATION_ROWS: usize = 6;
/// What the host keeps of a node beside its rows: its clock, timeline and shard, and the rows' padding.
const NODE_BYTES: u64 = 4096;

/// What the nodes of a run hold, apart from the passes of the moment.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// Those of this process.
    pub(crate) nodes: usize,
    params: usize,
    /// The values of the parameters that are not trained, which all nodes share.
    pub(crate) frozen_values: usize,
    /// Those of them that take half the room.
    pub(crate) frozen_halves: usize,
    /// The values of the largest tensor, which is the least that a block holds.
    largest_tensor: usize,
    placement: Placement,
    /// The values of a node's whole optimizer state.
    optimizer_values: usize,
    /// Those of them that it keeps on its device.
    kept_values: usize,
    /// The values that each node holds only during a step.
    pub(crate) scratch_values: usize,
    strategy: StrategyMemory,
    /// The copies of the weights that a pass on the CPU makes.
    pub(crate) pass_rows: usize,
    /// The activations of the whole validation set.
    pub(crate) validation_bytes: u64,
    pub(crate) reserve: Reserve,
    /// Those that share a GPU's memory.
    pub(crate) ranks_on_card: usize,
    /// Those that share the host's memory and disk.
    ranks_on_machine: usize,
    /// Set if the nodes are not all on the device.
    pub(crate) groups: Option<Groups>,
}

/// The values that a strategy holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct StrategyMemory {
    /// Each node's state, with the most that it copies during an exchange.
    pub(crate) per_node: usize,
    /// Those of them that it has added to the optimizer's state.
    pub(crate) moments: usize,
    /// The state that all nodes have alike.
    pub(crate) shared: usize,
    /// The most that an exchange makes beside those, such as a mean.
    pub(crate) temporaries: usize,
    /// Whether work can be under way after the last step, which then changes the nodes once more.
    pub(crate) has_ending: bool,
}

/// What the owner of a run takes beside it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reserve {
    /// Of the host's memory.
    pub(crate) bytes: u64,
    /// The settings that make those bytes and the passes smaller.
    pub(crate) advice: &'static str,
}

impl Default for Reserve {
    fn default() -> Self {
        Self { bytes: 0, advice: "use a smaller `data.batch_size` or more `data.micro_batches`" }
    }
}

impl Footprint {
    /// The footprint of this process's share of `nodes` nodes with `params` parameters each. Without their
    /// `layout`, on which Muon's state depends, it is the least that any model of that size has.
    pub fn new(
        nodes: usize,
        params: usize,
        layout: Option<&Layout>,
        optimizer: &dyn Optimizer,
        placement: Placement,
        world: World,
    ) -> Self {
        let needs = optimizer.needs(params, layout);
        let tensors = layout.map_or(&[][..], Layout::spans);
        let kept_values = match placement {
            Placement::Device => needs.state,
            Placement::Host => 0,
            Placement::Sharded => optimizer.needs(params.div_ceil(nodes.max(1)), None).state,
        };
        let nodes = nodes.div_ceil(world.count());
        Self {
            nodes,
            params,
            frozen_values: 0,
            frozen_halves: 0,
            largest_tensor: tensors.iter().map(|span| span.columns.len()).max().unwrap_or(0),
            placement,
            optimizer_values: needs.state,
            kept_values,
            scratch_values: needs.scratch,
            strategy: StrategyMemory::default(),
            pass_rows: 0,
            validation_bytes: 0,
            reserve: Reserve::default(),
            ranks_on_card: 1,
            ranks_on_machine: 1,
            groups: None,
        }
    }

    /// The same for a model that also has this many values which are not trained, and of which
    /// `frozen_halves` are stored in two bytes.
    #[must_use]
    pub fn with_frozen_values(self, frozen_values: usize, frozen_halves: usize) -> Self {
        Self { frozen_values, frozen_halves, ..self }
    }

    /// The same under a strategy that holds this much.
    #[must_use]
    pub fn with_strategy(self, strategy: StrategyMemory) -> Self {
        Self { strategy, ..self }
    }

    /// That of a model of the same proportions with fewer parameters.
    pub(crate) fn shrunk_to(self, params: usize) -> Self {
        let shrunk =
            |values: usize| (values as f64 * params as f64 / self.params as f64).ceil() as usize;
        let strategy = StrategyMemory {
            per_node: shrunk(self.strategy.per_node),
            moments: shrunk(self.strategy.moments),
            shared: shrunk(self.strategy.shared),
            temporaries: shrunk(self.strategy.temporaries),
            ..self.strategy
        };
        Self {
            params,
            frozen_values: shrunk(self.frozen_values),
            frozen_halves: shrunk(self.frozen_halves),
            largest_tensor: shrunk(self.largest_tensor),
            optimizer_values: shrunk(self.optimizer_values),
            kept_values: shrunk(self.kept_values),
            scratch_values: shrunk(self.scratch_values),
            strategy,
            ..self
        }
    }

    /// Whether the room for temporaries is enough for a strategy's state too, so that it need not be measured.
    pub(crate) fn is_small(&self) -> bool {
        self.nodes.saturating_mul(self.params) <= CPU_PIECE
    }

    /// The same beside the ranks of `world` that share its machine or its `device`. All must call it.
    pub(crate) fn among_ranks(self, world: World, device: &Device) -> Result<Self> {
        let ranks_on_card = world.most_ranks_on_a_card(device)?;
        Ok(Self { ranks_on_card, ranks_on_machine: world.most_ranks_on_a_machine()?, ..self })
    }

    /// The values of the model that are not trained. No checkpoint holds them.
    pub fn frozen_values(&self) -> usize {
        self.frozen_values
    }

    /// The bytes of optimizer state on one node's device.
    pub fn optimizer_bytes(&self) -> u64 {
        floats(1, self.kept_values)
    }

    /// The bytes that each node's device is spared by where that state is placed.
    pub fn saved_bytes(&self) -> u64 {
        floats(1, self.optimizer_values - self.kept_values)
    }

    /// The bytes of one node's weights, gradients and optimizer state.
    pub fn bytes_per_node(&self) -> u64 {
        floats(2, self.params).saturating_add(self.optimizer_bytes())
    }

    /// The same with the strategy's state and the frozen values, on a machine that shares nothing.
    pub(crate) fn bytes_of_lone_node(&self) -> u64 {
        let StrategyMemory { per_node, shared, .. } = self.strategy;
        sum([
            self.bytes_per_node(),
            floats(1, per_node),
            floats(1, shared),
            floats(1, self.frozen_floats()),
        ])
    }

    /// The bytes of all nodes that do not wait, on the CPU, with the strategy's state and the room to work in.
    pub fn bytes(&self) -> u64 {
        sum([self.device_bytes(), self.host_bytes()])
    }

    /// What counts against `memory` on `device`, with `activations` bytes for the passes.
    pub(crate) fn bytes_with(&self, activations: u64, device: &Device) -> u64 {
        if device::is_cpu(device) {
            sum([self.bytes(), self.with_copies(activations), self.reserve.bytes])
        } else {
            sum([self.gpu_bytes(device), activations])
        }
    }

    /// The nodes that are on the device and at work at one time.
    pub(crate) fn working_nodes(&self) -> usize {
        self.groups.map_or(self.nodes, |groups| groups.nodes)
    }

    /// Refuses a run that needs more than `limit`, or than the device has, with `activations` bytes
    /// for its passes. No `limit` lifts a cap that the system has put on the process.
    pub fn require_room(
        &self,
        activations: u64,
        limit: Option<u64>,
        device: &Device,
    ) -> Result<()> {
        if !device::is_cpu(device) {
            let share = || self.share_of(device);
            self.require(self.gpu_bytes(device), activations, limit.unwrap_or_else(share))?;
            let on_host = sum([self.host_bytes(), self.crossing_bytes()]);
            return self.require(on_host, self.reserve.bytes, self.share_of_host());
        }
        let training = self.with_copies(activations);
        if let Some(limit) = limit {
            self.require(self.bytes(), sum([training, self.reserve.bytes]), limit)?;
        }
        // Threads count only against the machine, so that a `limit` gives the same run on any.
        let room = if limit.is_some() { host_memory::below_caps() } else { self.share_of_host() };
        let passes = sum([self.on_all_threads(training), self.reserve.bytes]);
        self.require(self.bytes(), passes, room)
    }

    /// How many such runs fit on the CPU at once, with `activations` bytes for the passes of each.
    pub(crate) fn fitting_runs(&self, activations: u64, limit: Option<u64>) -> usize {
        if self.groups.is_some() {
            return 1;
        }
        let passes = self.on_all_threads(self.with_copies(activations));
        let needed = sum([self.bytes(), passes, self.reserve.bytes]);
        // Half stays free, so that a run which starts late is planned as it would be alone.
        let room = (host_memory::free() / 2).min(limit.unwrap_or(u64::MAX));
        usize::try_from(room / needed).unwrap_or(usize::MAX).max(1)
    }

    /// What this rank may take of the memory that the machine can still give.
    fn share_of_host(&self) -> u64 {
        host_memory::free() / self.ranks_on_machine as u64
    }

    /// The same of `device`, which for a GPU is most of its memory.
    fn share_of(&self, device: &Device) -> u64 {
        if device::is_cpu(device) || device::is_software(device) {
            return self.share_of_host();
        }
        // The driver and the gaps between buffers take the rest. The host's memory says nothing of a card's.
        let usable = device::gpu_memory(device).map_or(u64::MAX, |bytes| bytes / 10 * 9);
        usable / self.ranks_on_card as u64
    }

    /// Adds the weights that passes on the CPU copy.
    fn with_copies(&self, activations: u64) -> u64 {
        sum([
            activations,
            floats(self.pass_rows * self.working_nodes().min(CPU_PASSES), self.params),
        ])
    }

    fn require(&self, state: u64, passes: u64, room: u64) -> Result<()> {
        let needed = state.saturating_add(passes);
        if needed <= room {
            return Ok(());
        }
        let Self { nodes, params, .. } = *self;
        let advice =
            if state > room { "use fewer `nodes` or a smaller model" } else { self.reserve.advice };
        let held = match self.working_nodes() {
            working if working < nodes => format!("{working} of {nodes} nodes at a time"),
            _ => format!("{nodes} nodes"),
        };
        let [needed, room, state] = [needed, room, state].map(format_bytes);
        let problem = format!(
            "of {room} is too little: the run needs {needed}, of which {state} are the state of {held} with {params} parameters; {advice}"
        );
        Err(Error::setting("memory", problem))
    }

    fn gpu_bytes(&self, device: &Device) -> u64 {
        sum([self.device_bytes(), self.temporaries(piece_len(device))])
    }

    /// The rows of the nodes and the strategy, with the initial model, the mean one, and what is frozen.
    fn device_bytes(&self) -> u64 {
        let StrategyMemory { per_node, shared, .. } = self.strategy;
        let of_node =
            sum([self.bytes_per_node(), floats(1, self.scratch_values), floats(1, per_node)]);
        let rows = match self.groups {
            Some(groups) => sum([self.group_bytes(groups), self.stream_bytes()]),
            None => sum([of_node.saturating_mul(self.nodes as u64), floats(1, shared)]),
        };
        sum([rows, floats(2, self.params), floats(1, self.frozen_floats())])
    }

    /// What lies on the host whatever the device.
    fn host_bytes(&self) -> u64 {
        let blocks = self.temporaries(CPU_PIECE.max(self.largest_tensor));
        let working = blocks.max(floats(EVALUATION_ROWS, self.params));
        // The saved model is read from the device, and then copied into the bytes of its file.
        let saving = floats(2, self.frozen_floats());
        sum([
            floats(self.nodes, self.values_on_host()),
            working,
            saving,
            NODE_BYTES * self.nodes as u64,
        ])
    }

    /// The room that the frozen values take, in floats.
    fn frozen_floats(&self) -> usize {
        self.frozen_values.saturating_sub(self.frozen_halves / 2)
    }

    fn values_on_host(&self) -> usize {
        if self.placement == Placement::Host { self.optimizer_values } else { 0 }
    }

    fn temporaries(&self, block_values: usize) -> u64 {
        let block = floats(self.working_nodes(), self.params).min(floats(1, block_values));
        block.saturating_mul(TEMPORARIES)
    }

    /// The weights and gradients that come from a GPU for a step on the host, and one more copy on the way.
    fn crossing_bytes(&self) -> u64 {
        if self.placement == Placement::Host { floats(3 * self.nodes, self.params) } else { 0 }
    }

    /// `training` is planned for a fixed number of passes, but each thread runs one. A thread also
    /// keeps its buffers, so those of an evaluation come on top.
    fn on_all_threads(&self, training: u64) -> u64 {
        let threads = rayon::current_num_threads();
        let planned = self.working_nodes().clamp(1, CPU_PASSES);
        let pass = training / planned as u64;
        let more_passes = threads.min(self.working_nodes()).saturating_sub(planned);
        let scoring = pass.max(floats(1, PASS_VALUES)).saturating_mul(threads as u64);
        sum([training, pass.saturating_mul(more_passes as u64), scoring.min(self.validation_bytes)])
    }
}

/// The bytes of `rows` rows of `width` floats.
fn floats(rows: usize, width: usize) -> u64 {
    (rows as u64).saturating_mul(width as u64).saturating_mul(size_of::<f32>() as u64)
}

fn sum<const N: usize>(parts: [u64; N]) -> u64 {
    parts.into_iter().fold(0, u64::saturating_add)
}
