//! The memory of a run whose nodes come to the device in groups.

use std::path::Path;

use burn::tensor::Device;
use manynode_base::{Error, Result, format_bytes};
use manynode_kernels::{Waiting, device};

use super::{Footprint, Overflow, floats, sum};
use crate::{Order, Placement};

/// On the CPU, a group has nodes enough for all cores, unless they would take more than this.
const CPU_GROUP_BYTES: u64 = 1 << 28;
/// A group's state takes at most this part of the device, which leaves the rest to the passes.
const DEVICE_PARTS: u64 = 8;
/// The most that an exchange among waiting nodes brings to the device at a time.
const STREAM_BYTES: u64 = 1 << 28;
/// The rows that an evaluation makes of all nodes' at one time, such as their mean.
const SINGLE_ROWS: usize = 2;

/// How nodes come to the device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Groups {
    pub(crate) order: Order,
    pub(crate) nodes: usize,
    /// Whether the next group is on the device already.
    overlap: bool,
    /// Whether each node's state from before a round is kept, for taking the round again.
    keeps_backup: bool,
}

impl Footprint {
    /// The ways to bring the nodes to `device` in this order, from the fastest to the smallest.
    pub(crate) fn in_groups(
        &self,
        order: Order,
        may_skip: bool,
        limit: Option<u64>,
        device: &Device,
    ) -> Vec<Self> {
        // Elsewhere, the optimizer's state is no row of the node.
        if self.nodes == 1 || self.placement != Placement::Device {
            return Vec::new();
        }
        let is_cpu = device::is_cpu(device);
        let room = limit.unwrap_or_else(|| self.share_of(device));
        let bytes = (room / DEVICE_PARTS).min(if is_cpu { CPU_GROUP_BYTES } else { u64::MAX });
        let fitting = (bytes / self.bytes_per_node().max(1)).clamp(1, self.nodes as u64) as usize;
        let has_one_group = order == Order::OneReplica;
        let most = if has_one_group { 1 } else { fitting };
        let can_overlap = !is_cpu && !has_one_group;
        let keeps_backup = may_skip && order == Order::Rounds;
        let mut ways = vec![(most, can_overlap), (1, can_overlap), (1, false)];
        ways.dedup();
        let footprint = |(nodes, overlap)| Self {
            groups: Some(Groups { order, nodes, overlap, keeps_backup }),
            ..*self
        };
        ways.into_iter().map(footprint).collect()
    }

    /// Refuses a run before its model is built, if the machine has no room for it however its nodes are
    /// arranged. One that only exceeds `limit` is left to the full check, which knows what would fit.
    pub fn require_least_room(&self, limit: Option<u64>, device: &Device) -> Result<()> {
        let require = |limit| {
            let together = self.require_room(0, limit, device);
            match self.in_groups(Order::Rounds, false, limit, device).last() {
                Some(smallest) if together.is_err() => smallest.require_room(0, limit, device),
                _ => together,
            }
        };
        require(None).or_else(|_| require(limit))
    }

    /// What an exchange among waiting nodes brings to the device at a time.
    pub(crate) fn stream_bytes(&self) -> u64 {
        floats(1, self.params).min(STREAM_BYTES)
    }

    /// The rows that `groups` put on the device.
    pub(super) fn group_bytes(&self, groups: Groups) -> u64 {
        let model = self.model_bytes();
        let gradients = floats(1, self.params);
        let besides = match groups.order {
            Order::OneReplica => sum([gradients, floats(1, self.scratch_values)]),
            _ => floats(1, self.scratch_values),
        };
        // A group that computes only gradients has no moments with it.
        let travelling = if groups.order == Order::Steps { gradients } else { model };
        let next = if groups.overlap { travelling } else { 0 };
        sum([model, gradients, besides, next]).saturating_mul(groups.nodes as u64)
    }

    /// Where the nodes wait, if they may take `spare` bytes of the host. Fails if the disk is too small too.
    pub(crate) fn overflow(&self, spare: u64, folder: &Path) -> Result<Option<Overflow>> {
        let Some(groups) = self.groups else { return Ok(None) };
        let node_bytes = self.waiting_bytes(groups);
        let rows = if groups.order == Order::OneReplica { 1 } else { self.nodes };
        let passing = floats(1, self.strategy.temporaries).max(floats(SINGLE_ROWS, self.params));
        let copies = 1 + usize::from(self.strategy.has_ending);
        let shared = sum([floats(copies, self.strategy.shared), passing]);
        // A group that comes back is there twice for a moment.
        let bytes = sum([node_bytes.saturating_mul((rows + groups.nodes) as u64), shared]);
        let host_bytes = bytes.min(spare);
        // The host takes only whole rows.
        let file_bytes =
            if bytes > spare { sum([bytes - spare, floats(1, self.params)]) } else { 0 };
        // A tenth of the disk is left to checkpoints and other programs.
        let disk = || Waiting::room_in(folder) / 10 * 9 / self.ranks_on_machine as u64;
        if let Some(disk) = (file_bytes > 0).then(disk).filter(|&disk| file_bytes > disk) {
            let [bytes, host_bytes, disk] = [bytes, host_bytes, disk].map(format_bytes);
            let problem = format!(
                "is too little: the run needs {bytes} for the {} nodes that wait, and has {host_bytes} on the host and {disk} in {}; `spill_folder` can name a larger disk",
                self.nodes,
                folder.display(),
            );
            return Err(Error::setting("memory", problem));
        }
        let overlaps_copies = groups.overlap;
        Ok(Some(Overflow { host_bytes, file_bytes, folder: folder.into(), overlaps_copies }))
    }

    /// A node's weights and optimizer state.
    fn model_bytes(&self) -> u64 {
        sum([floats(1, self.params), self.optimizer_bytes(), floats(1, self.strategy.moments)])
    }

    /// What waits of each node, at the most.
    fn waiting_bytes(&self, groups: Groups) -> u64 {
        let model = self.model_bytes();
        let of_strategy = floats(1, self.strategy.per_node.saturating_sub(self.strategy.moments));
        let besides = match groups.order {
            Order::Steps => sum([floats(1, self.params), floats(1, self.scratch_values)]),
            _ if groups.keeps_backup => model,
            _ => 0,
        };
        // The last checkpoint is of the state before the ending, and keeps what that overwrites.
        let before_ending = if self.strategy.has_ending { sum([model, of_strategy]) } else { 0 };
        sum([model, of_strategy, besides, before_ending])
    }

    /// What the run leaves of the host's memory. A fifth of what is free stays so, for the system's cache.
    pub(crate) fn spare_on_host(
        &self,
        activations: u64,
        limit: Option<u64>,
        device: &Device,
    ) -> u64 {
        let free = self.share_of_host() / 5 * 4;
        let is_cpu = device::is_cpu(device);
        let taken = if is_cpu {
            sum([self.bytes(), self.on_all_threads(self.with_copies(activations))])
        } else {
            self.host_bytes()
        };
        let room = limit.filter(|_| is_cpu).map_or(free, |limit| limit.min(free));
        room.saturating_sub(sum([taken, self.reserve.bytes]))
    }
}
