//! Timing a recorded run again, on another cluster.

use manynode_base::{Error, Result};

use crate::{
    Cluster, Collection, Ledger, NodeTime, Timeline, Timing, with_batch_shares, with_stage_load,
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
        let refuse = |why| {
            Error::setting("cluster", format!("cannot be changed without training again: {why}"))
        };
        let changes_result = cluster.closes_rounds() || !cluster.fails_like(&self.cluster);
        if let Some(why) = self.obstacle().or(changes_result
            .then_some("other failures, a deadline or a quorum would change the losses"))
        {
            return Err(refuse(why));
        }
        if cluster.backward_overlap.is_some() && !self.knows_gradients {
            return Err(refuse("its record does not say which exchanges are of gradients"));
        }
        let mut cluster = cluster.clone();
        cluster.faults.spot.mean_step = self.cluster.faults.spot.mean_step;
        let cluster = with_batch_shares(cluster, self.batch_shares.as_ref());
        let cluster = &with_stage_load(cluster, self.stage_load).for_step_of(self.step_flops)?;
        cluster.check(self.nodes)?;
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
