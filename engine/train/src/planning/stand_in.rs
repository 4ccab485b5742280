//! Finds what the real model would send in place of a stand-in's payloads.

use manynode_base::Result;
use manynode_cluster::{Cluster, Payloads};

use super::Plan;
use crate::{ModelSize, Quota, Strategy};

/// The steps that are rehearsed. A payload that first comes later is taken to grow with the model.
const MOST_STEPS: u64 = 1 << 12;

impl Plan {
    /// Rehearses the strategy with its own model and with the `real` one, and pairs their payloads.
    pub(crate) fn payloads_of(
        &self,
        real: &ModelSize,
        strategy: &dyn Strategy,
    ) -> Result<Payloads> {
        let quota = Quota::of_steps(self.quota.steps.min(MOST_STEPS));
        let own = Self { quota, cluster: Cluster::default(), ..self.clone() };
        let real = own.clone().model(real);
        let [own_values, real_values] =
            [&own, &real].map(|it| it.layout.width() + it.buffer_values);
        let payloads = Payloads::in_proportion(own_values, real_values);
        // The engine sizes such a strategy's messages itself, by the real tensors.
        if strategy.is_asynchronous() {
            return Ok(payloads);
        }
        Ok(payloads.as_recorded(&own.ledger(strategy, None)?, &real.ledger(strategy, None)?))
    }
}
