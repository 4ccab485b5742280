//! Which work has counted, and so when a run ends.

use manynode_base::Result;

use super::Run;
use crate::step::counted_steps;
use crate::{Fleet, Model};

impl<M: Model> Run<M> {
    /// Whether its steps are those that its work needs.
    fn follows_work(&self) -> bool {
        self.quota.work.is_some() && self.fleet.roster.work.is_counted()
    }

    /// The factor on the learning rate of the next step.
    pub(super) fn next_lr_factor(&self) -> f64 {
        let Fleet { step, roster, .. } = &self.fleet;
        let counted = if self.follows_work() { roster.work.whole_steps() } else { *step };
        self.settings.schedule.factor_by_work(*step, counted, self.quota.steps)
    }

    /// The step with which it ends, unless more work is lost.
    pub(super) fn last_step(&mut self) -> Result<u64> {
        if !self.follows_work() {
            return Ok(self.quota.steps);
        }
        let step = self.fleet.step;
        let nodes = self.fleet.nodes();
        let counted = counted_steps(&self.fleet, &self.network.timing, &*self.strategy);
        let last = self.quota.last_step(step, counted, nodes)?;
        if last > step {
            return Ok(last);
        }
        // Only now is the device asked for the steps that it has skipped.
        self.catch_up()?;
        self.quota.last_step(step, self.finite_steps()?, nodes)
    }

    /// After the last step, brings the work that is under way to the model. The checkpoint is of the state
    /// before, so that a run which is made longer goes on as if it had not ended.
    pub(super) fn end_if_due(&mut self, will_save: bool) -> Result<()> {
        let is_due = self.fleet.step >= self.steps && self.fleet.roster.work.is_counted();
        if !is_due || self.has_ended {
            return Ok(());
        }
        if will_save && self.saved_step != self.fleet.step {
            self.before_ending = Some(self.snapshot()?);
        }
        self.has_ended = true;
        let (mut simulation, workers) = self.simulation();
        simulation.finish(workers)
    }

    /// The steps that have counted, without the share that was skipped.
    fn finite_steps(&self) -> Result<f64> {
        let counted = counted_steps(&self.fleet, &self.network.timing, &*self.strategy);
        let Fleet { guard, step, .. } = &self.fleet;
        let skipped = if guard.policy().may_skip() { guard.status()?.skipped } else { 0 };
        Ok(counted - skipped.min(*step) as f64 * (counted / (*step).max(1) as f64))
    }

    /// For a language model, the tokens of all nodes that have counted.
    pub(super) fn counted_tokens(&self) -> Result<Option<u64>> {
        let per_example = self.workers.blueprint.module().tokens_per_example();
        let examples = self.finite_steps()? * self.population().examples_per_step();
        let tokens = per_example.map(|tokens| (tokens as f64 * examples).round() as u64);
        Ok(tokens.filter(|_| self.fleet.roster.work.is_counted()))
    }
}
