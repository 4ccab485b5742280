//! What evolution, RL and leagues share: they advance a round at a time, and log every round.

use std::time::Instant;

use manynode_base::Result;
use manynode_cluster::NodeTime;
use manynode_comm::Network;
use manynode_store::is_due;

use super::{Summary, Supervision, Workflow, snapshot_with_history};

/// The steps that this process has seen taken, and the real seconds that they took.
#[derive(Default)]
pub struct Pace {
    steps: u64,
    seconds: f64,
}

impl Pace {
    /// Counts the steps of a round that ends now.
    pub fn add(&mut self, steps: u64, started: Instant) {
        self.steps += steps;
        self.seconds += started.elapsed().as_secs_f64();
    }

    /// Zero if no step was timed.
    pub fn steps_per_second(&self) -> f64 {
        if self.seconds > 0.0 { self.steps as f64 / self.seconds } else { 0.0 }
    }
}

impl Supervision<'_, '_> {
    /// Calls `round` until `run` has ended or is told to stop, and saves a checkpoint there.
    pub fn take_rounds<W: Workflow>(
        self,
        run: &mut W,
        round: fn(&mut W) -> Result<()>,
    ) -> Result<()> {
        let mut is_stopping = false;
        while run.steps_taken() < run.steps_in_all() && !is_stopping {
            round(run)?;
            let taken = run.steps_taken();
            is_stopping = (self.watch)(taken, run.logged())?;
            let Some(checkpoints) = self.checkpoints else { continue };
            if is_stopping || taken == run.steps_in_all() {
                snapshot_with_history(run)?.save(checkpoints, taken)?;
            } else if is_due(checkpoints, taken)? {
                snapshot_with_history(run)?.save_in_passing(checkpoints, taken)?;
            }
        }
        Ok(())
    }
}

/// A summary with what `network` has carried, if there is one, and with those of `metrics` that are finite.
pub fn summary_of_rounds(network: Option<&Network>, metrics: &[(&str, f64)]) -> Summary {
    let finite = metrics.iter().filter(|(_, value)| value.is_finite());
    let metrics = finite.map(|&(name, value)| (name.into(), Some(value))).collect();
    let summary = Summary { metrics, ..Summary::default() };
    let Some(network) = network else { return summary };
    let (node_times, _) = network.times(network.seconds());
    Summary {
        bytes_sent: network.bytes_sent(),
        sim_seconds: network.seconds(),
        utilisation: NodeTime::utilisation(&node_times),
        sim_communication_seconds: NodeTime::held_up(&node_times),
        measured_communication_seconds: network.measured().map(|it| it.seconds),
        measured_bytes: network.measured().map(|it| it.bytes),
        node_times,
        ..summary
    }
}
