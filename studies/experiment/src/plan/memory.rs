//! Whether a node's accelerators hold the model and its activations.

use std::collections::BTreeMap;

use manynode_base::Result;
use manynode_cluster::{Stage, longest_whole_step, node_hardware, stage_count};
use manynode_train::ModelSize;
use serde::Serialize;

use crate::Config;

/// The driver, the library for collectives and the gaps between buffers take the rest.
const USABLE_SHARE: f64 = 0.9;

/// The memory of the node that is tightest, or of its fullest stage. The accelerators there are taken to share
/// all of it equally. Where batches differ, it is of a node that does not fit, or else of the largest batch.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct NodeMemory {
    /// The parts that each batch is cut into: as many as were set, or else the fewest that fit, or in a
    /// pipeline the quickest that fit.
    pub micro_batches: usize,
    /// The activations of one such part, or of those that the stage keeps.
    pub activation_bytes: u64,
    /// Those with the weights, gradients and state.
    pub memory_with_activations_bytes: u64,
    /// Whether that fits, if the accelerators or `memory` are given.
    pub fits: Option<bool>,
    #[serde(skip)]
    pub(super) room: Option<Room>,
}

/// What one node can hold, or each of its stages.
#[derive(Clone, Copy, Debug)]
pub(super) struct Room {
    pub(super) node: usize,
    pub(super) bytes: f64,
    accelerators: usize,
}

impl Room {
    /// That of the one of `nodes` which has least, if the accelerators or `memory` are given.
    fn tightest(config: &Config, nodes: &[usize]) -> Option<Self> {
        let trainer = &config.trainer;
        let limit = trainer.memory.map(|bytes| bytes as f64);
        let of_node = |node| {
            let hardware = node_hardware(&trainer.cluster, node)?;
            let bytes = hardware.memory * USABLE_SHARE;
            Some(Self { node, bytes, accelerators: hardware.accelerators })
        };
        match nodes.iter().copied().filter_map(of_node).min_by(|a, b| a.bytes.total_cmp(&b.bytes)) {
            Some(room) => {
                Some(Self { bytes: room.bytes.min(limit.unwrap_or(f64::INFINITY)), ..room })
            }
            None => limit.map(|bytes| Self { node: nodes[0], bytes, accelerators: 1 }),
        }
    }
}

impl NodeMemory {
    /// `None` if the model does not say how many activations it has.
    pub(super) fn new(size: &ModelSize, config: &Config, state_bytes: u64) -> Result<Option<Self>> {
        let batches = config.trainer.batches();
        let mut nodes_by_batch = BTreeMap::<_, Vec<_>>::new();
        for node in 0..config.held_nodes() {
            nodes_by_batch.entry(batches.of(node)).or_default().push(node);
        }
        let mut memory = None;
        for (batch, nodes) in nodes_by_batch {
            let room = Room::tightest(config, &nodes);
            memory = Self::of_batch(batch, room, size, config, state_bytes)?;
            if memory.is_some_and(|it| it.fits == Some(false)) {
                break;
            }
        }
        Ok(memory)
    }

    fn of_batch(
        batch: usize,
        room: Option<Room>,
        size: &ModelSize,
        config: &Config,
        state_bytes: u64,
    ) -> Result<Option<Self>> {
        let trainer = &config.trainer;
        let recomputed = size.recomputed_activations.filter(|_| trainer.recompute);
        let Some(values) = recomputed.or(size.activations) else { return Ok(None) };
        let example_bytes = (values as u64).saturating_mul(trainer.precision.dtype().size() as u64);

        let stages = match size.layers {
            Some(layers) => layers.stages(stage_count(&trainer.cluster)).collect(),
            None => vec![Stage { share: 1.0, most_in_flight: 1 }],
        };
        let in_parts = |micro_batches: usize| {
            let examples = batch.div_ceil(micro_batches);
            let of_stage = |stage: &Stage| {
                let share_of = |bytes: u64| (bytes as f64 * stage.share) as u64;
                let kept = examples * stage.most_in_flight.min(micro_batches);
                let activation_bytes = share_of(example_bytes.saturating_mul(kept as u64));
                let total = share_of(state_bytes).saturating_add(activation_bytes);
                Self {
                    micro_batches,
                    activation_bytes,
                    memory_with_activations_bytes: total,
                    fits: room.map(|room| total as f64 <= room.bytes),
                    room,
                }
            };
            stages.iter().map(of_stage).max_by_key(|it| it.memory_with_activations_bytes)
        };
        if let Some(parts) =
            trainer.micro_batches.filter(|_| config.chosen.contains("data.micro_batches"))
        {
            // A smaller batch has fewer parts.
            return Ok(in_parts(batch.div_ceil(trainer.batch_size.largest() / parts)));
        }
        // Each accelerator needs an example to work on.
        let accelerators = room.map_or(1, |room| room.accelerators);
        // The parts of the largest batch are equal, and a smaller one may end with a short part.
        let is_largest = batch == trainer.batch_size.largest();
        let is_allowed = |&parts: &usize| {
            !is_largest
                || parts == 1
                || (batch.is_multiple_of(parts) && batch / parts >= accelerators)
        };
        let mut choices =
            (1..=batch.div_ceil(accelerators)).filter(is_allowed).filter_map(in_parts);
        let mut fitting = choices.clone().filter(|it| it.fits != Some(false));
        let best = if stages.len() > 1 { quickest(fitting, size, config)? } else { fitting.next() };
        Ok(best.or_else(|| choices.next_back()))
    }
}

/// More micro-batches leave smaller bubbles in a pipeline, but each pays the latency.
fn quickest(
    choices: impl Iterator<Item = NodeMemory>,
    size: &ModelSize,
    config: &Config,
) -> Result<Option<NodeMemory>> {
    let mut best = None;
    let mut least_seconds = f64::INFINITY;
    for choice in choices {
        let seconds = longest_whole_step(&config.cluster_in_parts(size, choice.micro_batches)?);
        if seconds < least_seconds {
            best = Some(choice);
            least_seconds = seconds;
        }
    }
    Ok(best)
}
