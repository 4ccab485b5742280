//! Whether a node's accelerators hold the model and its activations.

use manynode_cluster::node_hardware;
use manynode_train::ModelSize;
use serde::Serialize;

use crate::Config;

/// The driver, the library for collectives and the gaps between buffers take the rest.
const USABLE_SHARE: f64 = 0.9;

/// The memory of the node that is tightest. Its accelerators are taken to share all of it equally.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct NodeMemory {
    /// The parts that each batch is cut into: as many as were set, or else the fewest that fit.
    pub micro_batches: usize,
    /// The activations of one such part.
    pub activation_bytes: u64,
    /// Those with the weights, gradients and state.
    pub memory_with_activations_bytes: u64,
    /// Whether that fits, if the accelerators or `memory` are given.
    pub fits: Option<bool>,
}

/// What one node can hold.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub(super) node: usize,
    pub(super) bytes: f64,
    accelerators: usize,
}

impl Room {
    /// That of the node which has least, if the accelerators or `memory` are given.
    pub(super) fn tightest(config: &Config) -> Option<Self> {
        let trainer = &config.trainer;
        let limit = trainer.memory.map(|bytes| bytes as f64);
        let of_node = |node| {
            let hardware = node_hardware(&trainer.cluster, node)?;
            let bytes = hardware.memory * USABLE_SHARE;
            Some(Self { node, bytes, accelerators: hardware.accelerators })
        };
        match (0..config.held_nodes())
            .filter_map(of_node)
            .min_by(|a, b| a.bytes.total_cmp(&b.bytes))
        {
            Some(room) => {
                Some(Self { bytes: room.bytes.min(limit.unwrap_or(f64::INFINITY)), ..room })
            }
            None => limit.map(|bytes| Self { node: 0, bytes, accelerators: 1 }),
        }
    }
}

impl NodeMemory {
    /// `None` if the model does not say how many activations it has.
    pub(super) fn new(size: &ModelSize, config: &Config, state_bytes: u64) -> Option<Self> {
        let trainer = &config.trainer;
        let recomputed = size.recomputed_activations.filter(|_| trainer.recompute);
        let values = recomputed.or(size.activations)? as u64;
        let example_bytes = values.saturating_mul(trainer.precision.dtype().size() as u64);

        let room = Room::tightest(config);
        let in_parts = |micro_batches: usize| {
            let examples = trainer.batch_size / micro_batches;
            let activation_bytes = example_bytes.saturating_mul(examples as u64);
            let total = state_bytes.saturating_add(activation_bytes);
            Self {
                micro_batches,
                activation_bytes,
                memory_with_activations_bytes: total,
                fits: room.map(|room| total as f64 <= room.bytes),
            }
        };
        if let Some(parts) =
            trainer.micro_batches.filter(|_| config.chosen.contains("data.micro_batches"))
        {
            return Some(in_parts(parts));
        }
        // Each accelerator needs an example to work on.
        let accelerators = room.map_or(1, |room| room.accelerators);
        let most = (trainer.batch_size / accelerators).max(1);
        let mut choices =
            (1..=most).filter(|&parts| trainer.batch_size.is_multiple_of(parts)).map(in_parts);
        choices.clone().find(|it| it.fits != Some(false)).or_else(|| choices.next_back())
    }
}
