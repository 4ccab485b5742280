//! What manynode's other crates need of a run, and users do not.

use std::collections::BTreeMap;

use manynode_base::Result;
use manynode_base::settings::Description;
use manynode_cluster::{Collection, Ledger, Timeline};
use manynode_comm::Network;
use manynode_kernels::{Precision, device};
use manynode_store::folder::UNKNOWN_CHECKSUM;
use manynode_store::weights::Weights;
use manynode_store::{History, Snapshot, Stored};

use super::Run;
use crate::{Binding, Footprint, Model, ModelSize, Observer, Outcome};

/// A run, with the parts that are no promise to users.
pub struct RunInternals<M: Model>(pub Run<M>);

/// Where a run's time went.
pub struct Costs<'a> {
    /// Up to the simulated present.
    pub timeline: Timeline,
    /// Its record of collectives.
    pub ledger: &'a Ledger,
}

impl<M: Model> RunInternals<M> {
    /// As [`Run::train`], keeping the run and giving the model as its weights.
    pub fn train(&mut self, observers: &mut [&mut dyn Observer]) -> Result<Outcome<Weights>> {
        let outcome = self.0.train_in_place(observers)?;
        Ok(Outcome {
            model: Weights::of(&outcome.model)?,
            history: outcome.history,
            last: outcome.last,
            params: outcome.params,
            cross_site_bytes: outcome.cross_site_bytes,
            tokens: outcome.tokens,
            round_steps: outcome.round_steps,
            node_times: outcome.node_times,
            node_steps_per_second: outcome.node_steps_per_second,
            tokens_per_second: outcome.tokens_per_second,
            peak_device_bytes: outcome.peak_device_bytes,
            measured: outcome.measured,
        })
    }

    /// Gives every node the parameters of `model`, and starts the strategy from them.
    pub fn set_model(&mut self, model: M) -> Result<()> {
        let Run { fleet, strategy, .. } = &mut self.0;
        let row = Binding::new(model, fleet.params.device())?.row()?.beside(&fleet.params)?;
        fleet.params.copy_from(&row)?;
        strategy.start(fleet)
    }

    /// Every setting that changes its result, but for the number of steps.
    pub fn describe(&self) -> Description {
        self.0.description.clone()
    }

    /// The settings and checksums that its checkpoints are tied to.
    pub fn identity(&self) -> BTreeMap<String, String> {
        self.0.identity()
    }

    /// Checksums of what it starts from, as far as they can be known. Call it before the first step.
    pub fn checksums(&self) -> Result<BTreeMap<String, String>> {
        // Burn draws other initial weights on a GPU, and a run may move between devices.
        let place = if device::is_cpu(self.0.fleet.params.device()) { "the CPU" } else { "a GPU" };
        let weights = Weights::of(&self.model_of_row(0)?)?.checksum();
        let mut checksums =
            BTreeMap::from([(format!("checksum of the initial weights on {place}"), weights)]);
        let of_sets: Vec<_> = self.0.data_sets.iter().filter_map(|set| set.checksum()).collect();
        if !of_sets.is_empty() {
            let data = crc32fast::hash(bytemuck::cast_slice(&of_sets));
            checksums.insert("checksum of the data".into(), format!("{data:08x}"));
        }
        if of_sets.len() < self.0.data_sets.len() {
            checksums.insert("checksum of the other data".into(), UNKNOWN_CHECKSUM.into());
        }
        Ok(checksums)
    }

    /// The logged steps as a table.
    pub fn history(&self) -> History {
        self.0.history_table.clone()
    }

    /// The size of its cohort, if clients are drawn.
    pub fn clients_per_round(&self) -> Option<usize> {
        self.0.population().cohort?.size
    }

    /// The examples of every node, or of every client in the population.
    pub fn shard_sizes(&self) -> Vec<usize> {
        self.0.population().sizes.clone()
    }

    /// The card on which its step is timed, if the settings say nothing of that.
    pub fn assumed_card(&self) -> Option<&'static str> {
        self.0.assumed_card
    }

    /// The type that its products are computed in.
    pub fn precision(&self) -> Precision {
        self.0.settings.precision
    }

    /// The memory that it holds.
    pub fn footprint(&self) -> Footprint {
        self.0.footprint
    }

    /// What a plan needs to know of its model.
    pub fn model_size(&self) -> ModelSize {
        ModelSize::of(&self.0.workers.blueprint)
    }

    /// How many runs like it may train at the same time, as far as memory goes. One on a GPU has that to
    /// itself, and those that draw from Burn's one random generator would only take turns.
    pub fn fitting_runs(&self) -> usize {
        let Run { workers, footprint, settings, .. } = &self.0;
        if workers.uses_global_rng || !device::is_cpu(&workers.device) {
            return 1;
        }
        footprint.fitting_runs(workers.grouping.pass_bytes, settings.memory)
    }

    /// Where its time went.
    pub fn costs(&self) -> Costs<'_> {
        let timing = &self.0.network.timing;
        Costs { timeline: timing.timeline(self.0.sim_seconds()), ledger: &timing.ledger }
    }

    /// What it would cost to form the mean model now.
    pub fn collection(&self) -> Result<Collection> {
        self.0.collection_after(&self.0.consensus()?)
    }

    /// Its network.
    pub fn network(&self) -> &Network {
        &self.0.network
    }

    /// Its network, for charging what happens between steps.
    pub fn network_mut(&mut self) -> &mut Network {
        &mut self.0.network
    }

    /// The model in one of this process's rows, in inference mode.
    pub fn model_of_row(&self, row: usize) -> Result<M> {
        let Run { fleet, workers, .. } = &self.0;
        workers.blueprint.for_inference(&fleet.params.row(row)?, &fleet.buffers.row(row)?)
    }

    /// Its whole state but the history.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.0.snapshot()
    }

    /// Goes back to a snapshot.
    pub fn restore(&mut self, stored: &Stored) -> Result<()> {
        self.0.restore(stored)
    }
}
