//! Gives a run the times and bytes that its record of collectives comes to.

use manynode_base::Result;
use manynode_cluster::{counting_every_link, slowest_link};
use manynode_store::folder::LEDGER;
use manynode_store::migrations;
use manynode_train::{Cluster, Collection, Ledger, NodeTime, Timeline};

use super::saved::{Mean, Saved};

/// What a run has been timed on.
pub(super) struct Replay {
    pub(super) cluster: Cluster,
    pub(super) timeline: Timeline,
    /// The record of the model that it stands in for, if it does.
    stand_in: Option<Ledger>,
}

impl Mean {
    /// What forming the model costs, if `collection` is that of nodes that differ.
    pub(super) fn cost(self, collection: Collection) -> Collection {
        if self == Self::Held { Collection::default() } else { collection }
    }
}

impl Saved {
    /// What its folder holds, whether or not that can be replayed.
    pub(super) fn stored_ledger(&self) -> std::result::Result<Ledger, String> {
        let ledger: Option<Ledger> = self.folder.read(LEDGER).map_err(|error| error.to_string())?;
        let ledger = ledger
            .ok_or("only a training run that has ended or stopped has a record of collectives")?;
        Ok(ledger.or_model_values(self.count("params")))
    }

    /// Its record of collectives, or why it cannot be timed again.
    pub(super) fn ledger(&self) -> std::result::Result<Ledger, String> {
        if let Some(ledger) = self.replay.as_ref().and_then(|it| it.stand_in.as_ref()) {
            return Ok(ledger.clone());
        }
        let ledger = self.stored_ledger()?;
        ledger.obstacle().map(str::to_owned).map_or(Ok(ledger), Err)
    }

    /// The cluster that its times are those of. `ledger` is its own.
    pub(super) fn cluster<'a>(&'a self, ledger: &'a Ledger) -> &'a Cluster {
        self.replay.as_ref().map_or(ledger.cluster(), |replay| &replay.cluster)
    }

    /// The bytes per second of the slowest link between its nodes, if it can be timed again.
    pub(super) fn bandwidth(&self) -> Option<f64> {
        let [bandwidth, _] = slowest_link(self.cluster(&self.ledger().ok()?), self.held_nodes());
        Some(bandwidth)
    }

    fn count(&self, key: &str) -> usize {
        self.summary[key].as_u64().unwrap_or(0) as usize
    }

    fn held_nodes(&self) -> usize {
        Some(self.count("clients_per_round")).filter(|&it| it > 0).unwrap_or(self.count("nodes"))
    }

    /// Times it on `cluster`, by the record of the model that it stands in for or else by its own.
    pub(super) fn replay(
        &mut self,
        own: &Ledger,
        stand_in: Option<Ledger>,
        cluster: Cluster,
    ) -> Result<()> {
        let stand_in = stand_in.or_else(|| self.replay.take()?.stand_in);
        let last = self.last_point(f64::NAN);
        let steps: Vec<_> = self.points.iter().chain([&last]).map(|it| it.step as u64).collect();
        let retimed = stand_in.as_ref().unwrap_or(own).retime(&cluster, &steps)?;
        let mut costs = retimed.totals.into_iter().zip(retimed.collections);
        for (point, ((seconds, bytes), collection)) in self.points.iter_mut().zip(&mut costs) {
            let collection = point.mean.cost(collection);
            point.seconds = seconds + collection.seconds;
            point.bytes = bytes as f64 + collection.bytes as f64;
        }
        if let Some(((seconds, bytes), collection)) =
            costs.next().filter(|_| self.summary.is_object())
        {
            self.summary["sim_seconds"] = seconds.into();
            self.summary["bytes_sent"] = bytes.into();
            self.set_collection(last.mean.cost(collection));
        }
        self.utilisation = NodeTime::utilisation(&retimed.node_times);
        self.replay = Some(Replay { cluster, timeline: retimed.timeline, stand_in });
        Ok(())
    }

    fn set_collection(&mut self, collection: Collection) {
        self.summary["collection_seconds"] = collection.seconds.into();
        self.summary["collection_bytes"] = collection.bytes.into();
    }

    /// An older version has passed over some links and the collection. This charges a run of one for those.
    pub(super) fn charge_what_was_free(&mut self) -> Result<()> {
        let is_older = !migrations::counts_collection(&self.summary)
            || self.points.iter().any(|point| point.mean == Mean::Uncounted);
        let ledger = is_older.then(|| self.stored_ledger().ok()).flatten();
        let Some(ledger) = ledger.filter(|_| self.summary.is_object() && !self.has_failed()) else {
            return Ok(());
        };
        let cluster = counting_every_link(ledger.cluster().clone());
        if ledger.obstacle().is_none() {
            return self.replay(&ledger, None, cluster);
        }
        let collection = ledger.collection_among_all();
        for point in self.points.iter_mut().filter(|point| point.mean == Mean::Uncounted) {
            point.seconds += collection.seconds;
            point.bytes += collection.bytes as f64;
        }
        if self.last_point(f64::NAN).mean == Mean::Uncounted {
            self.set_collection(collection);
        }
        Ok(())
    }
}
