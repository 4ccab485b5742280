//! Takes the step that training takes, with no model and no data.

use manynode_base::{Error, Result};
use manynode_comm::{Network, Outline};
use manynode_kernels::Rows;

use super::Plan;
use super::meter::{Meter, Totals};
use crate::step::{Passes, Simulation, Timetable, counted_steps};
use crate::{Fleet, Strategy};

/// If rows have values: the most in one buffer, and in all steps together.
pub(super) const LARGEST_BUFFER: u64 = 1 << 25;
const MOST_VALUES: u64 = 1 << 28;

/// A strategy at work on a fleet that computes no gradients.
pub(super) struct Rehearsal<'a> {
    pub(super) plan: &'a Plan,
    pub(super) strategy: &'a dyn Strategy,
    pub(super) fleet: Fleet,
    pub(super) network: Network,
    pub(super) passes: NoPasses<'a>,
    timetable: Timetable,
    meter: Meter,
}

/// Stands in for a model and its data.
pub(super) struct NoPasses<'a> {
    plan: &'a Plan,
    /// The gradients of every step, if rows have values.
    gradients: Option<Rows>,
    values_handled: u64,
    /// Whether a node's local steps before its last are charged without being taken.
    pub(super) skips_local_steps: bool,
    pub(super) runs_strategy: bool,
}

impl Passes for NoPasses<'_> {
    /// Clients differ only in their local steps.
    fn seat_clients(&mut self, _: &mut Fleet) {}

    fn local_steps(&self, step: u64) -> Option<Vec<u64>> {
        if self.skips_local_steps { None } else { self.plan.local_steps(step) }
    }

    fn fill_gradients(&mut self, fleet: &mut Fleet, _: &[usize]) -> Result<()> {
        let Some(gradients) = &self.gradients else { return Ok(()) };
        self.values_handled += (gradients.rows() * gradients.width()) as u64;
        if self.values_handled > MOST_VALUES {
            return Err(too_large_for_values());
        }
        Ok(fleet.gradients.copy_from(gradients)?)
    }

    fn runs_strategy(&self) -> bool {
        self.runs_strategy
    }
}

impl<'a> Rehearsal<'a> {
    /// On rows without values, unless `gradients` are given.
    pub(super) fn new(
        plan: &'a Plan,
        strategy: &'a dyn Strategy,
        gradients: Option<&Rows>,
    ) -> Result<Self> {
        let params = match gradients {
            Some(gradients) => gradients.zeros_like(plan.nodes)?,
            None => Rows::without_values(plan.nodes, plan.layout.width())?,
        };
        let network = plan.network()?;
        let mut fleet = plan.fleet(params, &network)?;
        strategy.start(&mut fleet)?;
        let passes = NoPasses {
            plan,
            gradients: gradients.cloned(),
            values_handled: 0,
            skips_local_steps: false,
            runs_strategy: true,
        };
        Ok(Self {
            plan,
            strategy,
            fleet,
            network,
            passes,
            timetable: Timetable::default(),
            meter: Meter::default(),
        })
    }

    /// The steps that have been played or skipped.
    pub(super) fn steps_done(&self) -> u64 {
        self.fleet.step
    }

    /// Takes the next step and counts its bytes. Returns a hash of the collectives in it.
    pub(super) fn play_step(&mut self) -> Result<u64> {
        let calls = self.try_step()?;
        self.meter.count_bytes(&mut self.network, self.plan)?;
        Ok(calls)
    }

    /// The same without counting.
    pub(super) fn try_step(&mut self) -> Result<u64> {
        if self.passes.runs_strategy {
            self.network.outline =
                Some(Outline::new(self.fleet.step + 1, self.fleet.strategy_key()));
        }
        let (mut simulation, passes) = self.simulation();
        simulation.take_step(passes)?;
        Ok(self.network.outline.take().map_or(0, |outline| outline.hash()))
    }

    /// Brings the work that is under way to the model.
    pub(super) fn finish(&mut self) -> Result<()> {
        let (mut simulation, passes) = self.simulation();
        simulation.finish(passes)?;
        self.meter.count_bytes(&mut self.network, self.plan)
    }

    /// The work so far, in steps of the whole fleet.
    pub(super) fn counted_steps(&self) -> f64 {
        counted_steps(&self.fleet, &self.network.timing, self.strategy)
    }

    /// Of the steps that were played.
    pub(super) fn totals(&self) -> Totals {
        self.meter.totals(&self.network.timing, self.counted_steps())
    }

    fn simulation(&mut self) -> (Simulation<'_>, &mut NoPasses<'a>) {
        let Self { fleet, network, strategy, timetable, passes, .. } = self;
        (Simulation { fleet, network, strategy: *strategy, timetable }, passes)
    }
}

pub(super) fn too_large_for_values() -> Error {
    let problem = "reads values, and a plan of this size holds none; let it pass over that work unless `Rows::has_values`";
    Error::setting("strategy", problem)
}
