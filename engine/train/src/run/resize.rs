//! Going on from a checkpoint with more or fewer nodes.
//!
//! The change follows from the checkpoint and the run's settings alone, and is written only with the next
//! checkpoint. So after a crash it is made again, in the same way.

use manynode_base::settings::Setting;
use manynode_base::{Error, Result};
use manynode_cluster::has_failures;
use manynode_store::{Snapshot, Stored};
use serde::{Deserialize, Serialize};

use super::Run;
use crate::trainer::Dealing;
use crate::workflow::Resize;
use crate::{BatchSizes, Model};

const RESIZES: &str = "resizes";
const SOURCE_WEIGHTS: &str = "source_weights";

/// What a run remembers of the nodes that it had.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Resizes {
    pub(super) all: Vec<Resize>,
    /// One for each of those, if the data can be dealt out anew.
    dealings: Vec<Dealing>,
    /// The steps that each node had taken at the last of those.
    steps_before: Vec<u64>,
}

impl<M: Model> Run<M> {
    /// The nodes of a checkpoint, if this run has another number.
    pub(super) fn other_nodes_of(&self, stored: &Stored) -> Option<usize> {
        let nodes = stored.pinned("nodes")?.parse().ok();
        nodes.filter(|&nodes| nodes != self.population().sizes.len())
    }

    pub(super) fn save_resizes(&self, snapshot: &mut Snapshot) {
        if !self.resizes.all.is_empty() {
            snapshot.value(RESIZES, &self.resizes);
        }
        // They may change with the nodes, and then say how the data was dealt out until then.
        let sources = self.data_sets[0].sources();
        if !sources.is_empty() {
            snapshot.value(SOURCE_WEIGHTS, &Vec::from_iter(sources.iter().map(|it| &it.weights)));
        }
    }

    /// Takes the earlier changes of a checkpoint, and makes one more if it has other nodes. The fleet has
    /// its roster already.
    pub(super) fn restore_resizes(&mut self, stored: &Stored) -> Result<()> {
        self.resizes = stored.value(RESIZES).unwrap_or_default();
        if let Some(nodes) = self.other_nodes_of(stored) {
            self.resize(stored, nodes)?;
        }
        let Resizes { dealings, steps_before, .. } = &self.resizes;
        if !dealings.is_empty() {
            let data = &*self.data_sets[0];
            self.workers.sampler = self.settings.deal_after(dealings, data, data.sources())?;
            self.workers.sampler.steps_before.clone_from(steps_before);
        }
        Ok(())
    }

    fn resize(&mut self, stored: &Stored, from: usize) -> Result<()> {
        let step = self.fleet.step;
        let nodes = self.fleet.nodes();
        if self.fleet.roster.live().iter().all(|&node| node >= nodes) {
            let problem = format!(
                "cannot be {nodes} after step {step}: all of the nodes that would stay are down"
            );
            return Err(Error::setting("nodes", problem));
        }
        let batches = stored_batches(stored)?;
        if self.workers.sampler.can_be_dealt_anew {
            self.note_dealing(stored, &batches);
        }
        self.resize_work(from, &batches);
        let sim_seconds = self.resize_clock(stored)?;

        let roster = &mut self.fleet.roster;
        roster.resize(nodes, step);
        // On a cluster that no longer has failures, none lasts.
        if !has_failures(&self.network.timing.cluster) {
            let ends = roster.nodes.iter_mut().filter_map(|node| node.down_until.as_mut());
            ends.for_each(|until| *until = step + 1);
        }
        // A node that is down will go on from the step of another.
        let donor = self.simulation().0.donor().unwrap_or(0);
        let statuses = &self.fleet.roster.nodes;
        let steps =
            statuses.iter().map(|it| it.down_until.map_or(it.steps, |_| statuses[donor].steps));
        self.resizes.steps_before = steps.collect();
        self.resizes.all.push(Resize {
            step,
            sim_seconds,
            from,
            to: self.population().sizes.len(),
        });
        Ok(())
    }

    /// Notes how far the checkpoint's nodes, which took these `batches`, have read.
    fn note_dealing(&mut self, stored: &Stored, batches: &BatchSizes) {
        let before = self.resizes.steps_before.iter().chain(std::iter::repeat(&0));
        let statuses = self.fleet.roster.nodes.iter();
        let taken = statuses.zip(before).map(|(node, &before)| node.steps.saturating_sub(before));
        self.resizes.dealings.push(Dealing {
            batch_sizes: batches.to_vec(),
            // Older checkpoints have none.
            source_weights: stored.value(SOURCE_WEIGHTS).unwrap_or_default(),
            batches_taken: taken.collect(),
        });
    }

    /// Counts the work so far, that of `from` nodes with these `batches`, in steps of the new fleet.
    fn resize_work(&mut self, from: usize, batches: &BatchSizes) {
        let population = self.population();
        let held_before = self.fleet.roster.nodes.len();
        let held = self.fleet.nodes();
        let ratio = match population.epochs() {
            // A step is a round, over the share of the data that its clients have.
            Some(_) => (held_before * population.sizes.len()) as f64 / (from * held) as f64,
            None => batches.total(held_before) as f64 / population.batches.total(held) as f64,
        };
        let weights = (0..held).map(|node| population.batches.of(node) as u64).collect();
        self.fleet.roster.work.resize(self.fleet.step, weights, ratio);
    }

    /// Takes the checkpoint's clock to the new cluster, and returns the time of the change.
    fn resize_clock(&mut self, stored: &Stored) -> Result<f64> {
        let mut clock = stored.clock()?;
        let nodes = self.fleet.nodes();
        let live = self.fleet.roster.live();
        let latest = live.iter().map(|&node| clock.now(node)).fold(0.0, f64::max);
        let time = clock.present().unwrap_or(latest);
        clock.resize(nodes, time);
        // Time must not fall because the slowest node has left.
        live.into_iter().filter(|&node| node < nodes).for_each(|node| clock.wait_until(node, time));

        let timing = &self.network.timing;
        let cluster = &timing.cluster;
        if !self.strategy.is_asynchronous() && !has_failures(cluster) && !cluster.closes_rounds() {
            clock.forget_present();
        }
        let mut ledger = timing.ledger.clone();
        if ledger.obstacle().is_none() {
            ledger.give_up("its number of nodes has changed on the way");
        }
        self.network.restore(clock, ledger);
        Ok(time)
    }
}

fn stored_batches(stored: &Stored) -> Result<BatchSizes> {
    let value = stored.pinned("data.batch_size").and_then(|text| text.parse().ok());
    let batches = value.as_ref().and_then(BatchSizes::from_toml);
    batches.ok_or_else(|| stored.misfit("does not say how large its batches were"))
}
