//! What the clock needs to know of a model, which need not be the one that trains.

use manynode_base::Result;
use manynode_cluster::{
    BatchShares, Cluster, Ledger, StageLoad, with_batch_shares, with_stage_load,
};

use super::Settings;
use crate::ModelSize;

/// A model's steps on a cluster.
#[derive(Clone, Debug)]
pub struct TimedSteps {
    /// On which each node's step has its time.
    pub cluster: Cluster,
    /// The operations of the largest batch, if they are known.
    pub flops: Option<f64>,
    stage_load: Option<StageLoad>,
    batch_shares: Option<BatchShares>,
}

/// The model that a run stands in for. The clock charges its steps and its payloads.
#[derive(Debug)]
pub struct RealModel {
    /// Its tensors.
    pub size: ModelSize,
    /// Its steps.
    pub steps: TimedSteps,
}

impl TimedSteps {
    /// Notes what it takes to time these steps on another cluster.
    pub fn note_in(&self, ledger: &mut Ledger) {
        ledger.step_flops = self.flops;
        ledger.stage_load = self.stage_load;
        ledger.batch_shares = self.batch_shares.clone();
    }
}

impl Settings {
    /// The steps of a model of this size, with each batch cut into so many parts.
    pub fn timed_steps(&self, size: &ModelSize, micro_batches: usize) -> Result<TimedSteps> {
        let flops = self.step_flops(size.flops_per_example);
        let stage_load = self.stage_load(size.layers, micro_batches);
        let batch_shares = self.batch_shares();
        let cluster = self.cluster_with_assumed_step(flops);
        let cluster = with_batch_shares(cluster, batch_shares.as_ref());
        let cluster = with_stage_load(cluster, stage_load).for_step_of(flops)?;
        Ok(TimedSteps { cluster, flops, stage_load, batch_shares })
    }
}
