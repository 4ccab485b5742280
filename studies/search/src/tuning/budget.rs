//! How many steps fit in a budget of time or bytes.

use manynode_base::Result;
use manynode_experiment::Config;
use manynode_train::{Quota, TrainingRun};

use super::objective::Budget;

impl Budget {
    /// The most steps of `run` that fit together with the collection, if any do. They end with an exchange.
    pub(super) fn fitting_steps(self, config: &Config, run: &TrainingRun) -> Result<Option<u64>> {
        let real = config.trainer.real.as_ref();
        let size = real.map_or(&run.model_size, |real| &real.size);
        let cluster = match real {
            Some(real) => real.steps.cluster.clone(),
            None => config.cluster_for(size)?,
        };
        let fits = |steps: u64| -> Result<bool> {
            let plan =
                config.plan(size, Quota::of_steps(steps), cluster.clone(), run.shard_sizes.clone());
            let cost = plan.estimate(&config.strategy)?;
            // A sum of step times is not exact.
            Ok(cost.total_seconds() <= self.seconds * (1.0 + 1e-9)
                && cost.total_bytes() <= self.bytes)
        };
        let mut best = None;
        let mut tried = 0;
        let mut too_many = run.workflow.steps_in_all().saturating_add(1);
        while too_many - tried > 1 {
            let middle = tried.midpoint(too_many);
            match (tried + 1..=middle).rev().find(|&step| config.strategy.exchanges_after(step)) {
                Some(steps) if !fits(steps)? => too_many = steps,
                steps => {
                    best = steps.or(best);
                    tried = middle;
                }
            }
        }
        Ok(best)
    }
}
