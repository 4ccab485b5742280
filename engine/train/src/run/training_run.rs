//! A training run whose model's type is hidden.

use std::collections::BTreeMap;

use manynode_base::Result;
use manynode_cluster::longest_step;
use manynode_store::weights::layers_by_type;

use super::Run;
use crate::workflow::{Summary, Supervision, Workflow};
use crate::{Footprint, Model, ModelSize, Observer};

/// A [`Run`] of any model, with what was settled when it was set up.
pub struct TrainingRun {
    /// The run itself.
    pub workflow: Box<dyn Workflow<Outcome = ()>>,
    /// The parts that each batch is cut into.
    pub micro_batches: usize,
    /// The examples of every node, or of every client in the population.
    pub shard_sizes: Vec<usize>,
    /// The seconds that the slowest node is planned to compute in a step.
    pub step_seconds: f64,
    /// What a plan needs to know of its model.
    pub model_size: ModelSize,
    /// How many layers of each type have parameters.
    pub layers: BTreeMap<String, usize>,
    /// The memory that it holds.
    pub footprint: Footprint,
    /// How many runs like it may train at the same time, as far as memory goes.
    pub fitting_runs: usize,
}

impl<M: Model> From<Run<M>> for TrainingRun {
    fn from(run: Run<M>) -> Self {
        let Run { workers, footprint, settings, .. } = &run;
        // One on a GPU has that to itself, and those that draw from Burn's one generator would take turns.
        let fitting_runs = if workers.uses_global_rng || run.is_on_gpu() {
            1
        } else {
            footprint.fitting_runs(workers.grouping.pass_bytes, settings.memory)
        };
        Self {
            micro_batches: run.micro_batches(),
            shard_sizes: run.population().sizes.clone(),
            step_seconds: longest_step(run.network.timing.ledger.cluster()),
            model_size: ModelSize::of(&workers.blueprint),
            layers: layers_by_type(workers.blueprint.module()),
            footprint: *footprint,
            fitting_runs,
            workflow: Box::new(run),
        }
    }
}

impl TrainingRun {
    /// As [`Run::train`], without a folder.
    pub fn train(&mut self, observers: &mut [&mut dyn Observer]) -> Result<Summary> {
        let watch = &mut |_, _: &_| Ok(false);
        Ok(self.workflow.advance(Supervision { checkpoints: None, observers, watch })?.summary)
    }
}
