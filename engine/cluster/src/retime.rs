//! Timing a recorded run again, on another cluster.

use manynode_base::{Error, Result};

use crate::{
    Cluster, Collection, Ledger, NodeTime, Timeline, Timing, fails_in_time, have_same_machines,
    with_batch_shares, with_stage_load, without_failures,
};

/// What a run would have cost on another cluster.
#[derive(Debug)]
pub struct Retimed {
    /// The simulated seconds and the bytes after each of the steps that were asked for.
    pub totals: Vec<(f64, u64)>,
    /// What it would cost to form the mean of the live nodes after each of those steps.
    pub collections: Vec<Collection>,
    /// Up to the last of those steps.
    pub node_times: Vec<NodeTime>,
    /// Up to the last of those steps.
    pub timeline: Timeline,
}

impl Ledger {
    /// Times the run on `cluster`, up to the last of `steps`, which are in rising order.
    pub fn retime(&self, cluster: &Cluster, steps: &[u64]) -> Result<Retimed> {
        self.obstacle().map_or(Ok(()), |why| Err(refuse(why)))?;
        require_same_members(&self.cluster, cluster)?;
        if cluster.backward_overlap.is_some() && !self.knows_gradients {
            return Err(refuse("its record does not say which exchanges are of gradients"));
        }
        let mut cluster = cluster.clone();
        cluster.faults.spot.mean_step = self.cluster.faults.spot.mean_step;
        let cluster = with_batch_shares(cluster, self.batch_shares.as_ref());
        let cluster = &with_stage_load(cluster, self.stage_load).for_step_of(self.step_flops)?;
        cluster.check(self.nodes)?;
        if !has_same_failures(&self.cluster, cluster) {
            return Err(refuse("its failures are given in time, and would strike at other steps"));
        }
        let mut timing = Timing::new(cluster, self.nodes, self.seed);
        timing.ledger.is_of_cohort = self.is_of_cohort;
        let mut totals = Vec::new();
        let mut collections = Vec::new();
        let mut recorded = self.replay();
        let mut done = 0;
        for &step in steps {
            for _ in done..step {
                let mut events = recorded
                    .next()
                    .ok_or_else(|| refuse("its record of collectives ends too early"))?;
                events.try_for_each(|event| timing.apply(event))?;
            }
            done = done.max(step);
            totals.push((timing.present(), timing.clock.bytes_sent()));
            collections.push(timing.collection(self.model_values.unwrap_or(0)));
        }
        let end = timing.present();
        Ok(Retimed {
            totals,
            collections,
            node_times: timing.node_times(end),
            timeline: timing.timeline(end),
        })
    }
}

/// Refuses a `changed` cluster whose settings let other nodes take part than those of a run's `own`.
pub fn require_same_members(own: &Cluster, changed: &Cluster) -> Result<()> {
    if changed.closes_rounds() || !changed.fails_like(own) {
        return Err(refuse("other failures, a deadline or a quorum would change the losses"));
    }
    Ok(())
}

/// Whether the same nodes fail at the same steps on both clusters, whose steps have their times.
pub fn has_same_failures(own: &Cluster, changed: &Cluster) -> bool {
    let [steady, changed_steady] = [own, changed].map(|it| without_failures(it.clone()));
    changed.fails_like(own) && (!fails_in_time(own) || have_same_machines(&steady, &changed_steady))
}

fn refuse(why: &str) -> Error {
    Error::setting("cluster", format!("cannot be changed without training again: {why}"))
}
