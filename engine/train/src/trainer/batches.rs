//! The batches that follow from a run's settings.

use manynode_base::{Error, Result, require};
use manynode_cluster::{BatchShares, computing_speeds};

use super::Settings;
use crate::{BatchSizes, Strategy};

impl Settings {
    /// The examples that each node takes in a step.
    pub fn batches(&self) -> BatchSizes {
        let speeds = self.batch_by_speed.then(|| computing_speeds(&self.cluster, self.nodes));
        // A cluster that has no speeds is refused when the settings are checked.
        speeds.flatten().map_or_else(|| self.batch_size.clone(), |it| self.batch_size.by_speed(&it))
    }

    /// How those differ, if they do.
    pub fn batch_shares(&self) -> Option<BatchShares> {
        let batches = self.batches();
        let largest = batches.largest() as f64;
        let shares = batches.unequal()?.iter().map(|&size| size as f64 / largest).collect();
        Some(BatchShares { shares, are_by_speed: self.batch_by_speed })
    }

    pub(super) fn check_batches(&self, strategy: &dyn Strategy) -> Result<()> {
        self.batch_size.check(self.nodes)?;
        if self.batch_by_speed && self.batch_size.is_listed() {
            let problem = "needs one `data.batch_size`, that of the fastest node, and not a list";
            return Err(Error::setting("data.batch_by_speed", problem));
        }
        if strategy.cohort().is_some() && self.batches().unequal().is_some() {
            let key = if self.batch_by_speed { "data.batch_by_speed" } else { "data.batch_size" };
            let problem = "cannot tell nodes apart under `strategy.clients_per_round` or `strategy.local_epochs`";
            return Err(Error::setting(key, problem));
        }
        let largest = self.batch_size.largest();
        let parts = self.micro_batches.unwrap_or(1);
        let which = if self.batch_size.is_listed() { "the largest " } else { "" };
        let allowed = format!("a divisor of {which}`data.batch_size`, which is {largest}");
        require(parts > 0 && largest.is_multiple_of(parts), "data.micro_batches", allowed, parts)
    }
}
