use std::ops::Range;

use manynode_base::Result;
use manynode_base::settings::Description;
use manynode_comm::Collectives;

use super::Strategy;
use crate::{Cohort, Fleet};

/// An exchange that follows the nodes' local optimizer step, on a timing of its own.
///
/// Each one is a [`Strategy`] by itself, and [`then`](Self::then) puts several in a row.
pub trait Communication: Send + Sync {
    /// As [`Strategy::start`].
    fn start(&self, _fleet: &mut Fleet) -> Result<()> {
        Ok(())
    }

    /// May change the gradients before each local step. Like an MPI rank, it may be given only
    /// [some of the nodes](Fleet::local_nodes), which take several steps before the others do.
    fn before_local_step(&self, _fleet: &mut Fleet) -> Result<()> {
        Ok(())
    }

    /// Whether it runs after step number `step`, counted from 1.
    fn is_due(&self, step: u64) -> bool;

    /// Does the exchange.
    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()>;

    /// As [`Strategy::finish`].
    fn finish(&self, _fleet: &mut Fleet, _network: &mut dyn Collectives) -> Result<()> {
        Ok(())
    }

    /// As [`Strategy::describe`].
    fn description(&self) -> Description {
        Description::unknown()
    }

    /// As [`Strategy::cohort`].
    fn round_cohort(&self) -> Option<Cohort> {
        None
    }

    /// As [`Strategy::all_exchanged_by`].
    fn all_exchanged_by(&self, mut steps: Range<u64>) -> Option<u64> {
        steps.find(|&step| self.is_due(step))
    }

    /// As [`Strategy::least_planned_steps`].
    fn least_planned_steps(&self) -> u64 {
        0
    }

    /// This exchange followed by `next`, each when it is due.
    fn then<Next: Communication>(self, next: Next) -> Chain<Self, Next>
    where
        Self: Sized,
    {
        Chain(self, next)
    }
}

impl<C: Communication> Strategy for C {
    fn describe(&self) -> Description {
        self.description()
    }

    fn exchanges_after(&self, step: u64) -> bool {
        self.is_due(step)
    }

    fn all_exchanged_by(&self, steps: Range<u64>) -> Option<u64> {
        Communication::all_exchanged_by(self, steps)
    }

    fn least_planned_steps(&self) -> u64 {
        Communication::least_planned_steps(self)
    }

    fn cohort(&self) -> Option<Cohort> {
        self.round_cohort()
    }

    fn communication(&self) -> Option<&dyn Communication> {
        Some(self)
    }

    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        Communication::start(self, fleet)
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        self.before_local_step(fleet)?;
        fleet.local_step()?;
        communicate_if_due(self, fleet, network)
    }

    fn finish(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        Communication::finish(self, fleet, network)
    }
}

fn communicate_if_due(
    module: &impl Communication,
    fleet: &mut Fleet,
    network: &mut dyn Collectives,
) -> Result<()> {
    if is_due_now(module, fleet) { module.communicate(fleet, network) } else { Ok(()) }
}

/// Whether `module` runs after the turn at hand.
pub(crate) fn is_due_now(module: &dyn Communication, fleet: &Fleet) -> bool {
    !fleet.has_local_steps_left() && module.is_due(fleet.step_number())
}

/// Two exchanges in a row; see [`Communication::then`].
#[derive(Clone, Debug)]
pub struct Chain<First, Second>(First, Second);

impl<First: Communication, Second: Communication> Communication for Chain<First, Second> {
    fn description(&self) -> Description {
        Description::new("chain")
            .part("first", self.0.description())
            .part("second", self.1.description())
    }

    fn before_local_step(&self, fleet: &mut Fleet) -> Result<()> {
        self.0.before_local_step(fleet)?;
        self.1.before_local_step(fleet)
    }

    fn round_cohort(&self) -> Option<Cohort> {
        self.0.round_cohort().or(self.1.round_cohort())
    }

    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        Communication::start(&self.0, fleet)?;
        Communication::start(&self.1, fleet)
    }

    fn is_due(&self, step: u64) -> bool {
        self.0.is_due(step) || self.1.is_due(step)
    }

    fn all_exchanged_by(&self, steps: Range<u64>) -> Option<u64> {
        let first = Communication::all_exchanged_by(&self.0, steps.clone());
        first.max(Communication::all_exchanged_by(&self.1, steps))
    }

    fn least_planned_steps(&self) -> u64 {
        Communication::least_planned_steps(&self.0).max(Communication::least_planned_steps(&self.1))
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        communicate_if_due(&self.0, fleet, network)?;
        communicate_if_due(&self.1, fleet, network)
    }

    fn finish(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        Communication::finish(&self.0, fleet, network)?;
        Communication::finish(&self.1, fleet, network)
    }
}
