use std::ops::Range;
use std::sync::Arc;

use manynode_base::Result;
use manynode_base::settings::Description;
use manynode_comm::Collectives;
use manynode_kernels::Rows;

use crate::{Cohort, Fleet, Syncer};

/// A way to train on many nodes: what happens between one step's gradients and the next's.
///
/// It has no mutable state of its own. What it must remember goes in [`Fleet::state`], and whatever
/// crosses between nodes goes through the [`Collectives`], which charge for it.
pub trait Strategy: Send + Sync {
    /// Refuses settings that cannot work, and creates state. All nodes still have the same weights.
    fn start(&self, _fleet: &mut Fleet) -> Result<()> {
        Ok(())
    }

    /// Takes one step, given each node's own gradient in [`Fleet::gradients`].
    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()>;

    /// After the run's last step, applies an exchange that is still under way, if the weights would
    /// otherwise lack that work. The run waits for all such exchanges anyway.
    fn finish(&self, _fleet: &mut Fleet, _network: &mut dyn Collectives) -> Result<()> {
        Ok(())
    }

    /// Its settings, by which a folder tells its run from another.
    fn describe(&self) -> Description {
        Description::unknown()
    }

    /// About how many rows of the model's width it keeps in all, from which memory is planned.
    fn state_rows(&self, _nodes: usize) -> usize {
        0
    }

    /// Whether nodes may exchange anything after step number `step`. A node that fails loses its work
    /// since the last such step, and simulated time does not count that work.
    fn exchanges_after(&self, _step: u64) -> bool {
        true
    }

    /// The first of `steps` by which each of its parts that exchanges in them has done so. A long plan
    /// must play that far to see a part that is seldom due.
    #[doc(hidden)]
    fn all_exchanged_by(&self, mut steps: Range<u64>) -> Option<u64> {
        steps.find(|&step| self.exchanges_after(step))
    }

    /// Whether it updates through [`Fleet::step_with_mean`] alone, which lets optimizer state be sharded.
    fn steps_with_mean(&self) -> bool {
        false
    }

    /// Who works in each round and for how long, if its nodes are federated clients.
    fn cohort(&self) -> Option<Cohort> {
        None
    }

    /// Itself, if nodes do not wait for each other. [`step`](Self::step) is then only the local part.
    fn asynchronous(&self) -> Option<&dyn Asynchronous> {
        None
    }
}

/// A strategy in which each node, on its own clock, takes some steps, sends a contribution to a server
/// and starts again from the reply. The engine calls it in the order of simulated time, and charges
/// both messages.
pub trait Asynchronous {
    /// The steps in a round of a node whose speed is this share of the fastest one's.
    fn round_steps(&self, relative_speed: f64) -> u64;

    /// The bytes of a contribution, for a model of this width. A reply is the whole model.
    fn upload_bytes(&self, width: usize) -> usize;

    /// Takes in the contribution of `node`, which is arrival number `arrival`, counted from 1.
    fn receive(&self, fleet: &mut Fleet, node: usize, arrival: u64) -> Result<()>;

    /// Gives `node` the weights that its next round starts from.
    fn reply(&self, fleet: &mut Fleet, node: usize) -> Result<()>;

    /// The server's weights, as one row. They are what is evaluated and saved.
    fn server_params(&self, fleet: &Fleet) -> Result<Rows>;

    /// Whether the server's link carries one node's messages at a time, or is never the bottleneck.
    fn queues_at_server(&self) -> bool {
        false
    }

    /// The steps that a node may be ahead of the slowest before its reply is held back.
    fn max_lead(&self) -> Option<u64> {
        None
    }

    /// Itself, if it is a [`Syncer`], whose own methods then decide what is sent.
    #[doc(hidden)]
    fn syncer(&self) -> Option<&dyn Syncer> {
        None
    }
}

impl Strategy for Arc<dyn Strategy> {
    fn describe(&self) -> Description {
        (**self).describe()
    }

    fn exchanges_after(&self, step: u64) -> bool {
        (**self).exchanges_after(step)
    }

    fn all_exchanged_by(&self, steps: Range<u64>) -> Option<u64> {
        (**self).all_exchanged_by(steps)
    }

    fn steps_with_mean(&self) -> bool {
        (**self).steps_with_mean()
    }

    fn cohort(&self) -> Option<Cohort> {
        (**self).cohort()
    }

    fn asynchronous(&self) -> Option<&dyn Asynchronous> {
        (**self).asynchronous()
    }

    fn state_rows(&self, nodes: usize) -> usize {
        (**self).state_rows(nodes)
    }

    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        (**self).start(fleet)
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        (**self).step(fleet, network)
    }

    fn finish(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        (**self).finish(fleet, network)
    }
}

/// An exchange that follows the nodes' local optimizer step, on a timing of its own.
///
/// Each one is a [`Strategy`] by itself, and [`then`](Self::then) puts several in a row.
pub trait Communication: Send + Sync {
    /// As [`Strategy::start`].
    fn prepare(&self, _fleet: &mut Fleet) -> Result<()> {
        Ok(())
    }

    /// May change the gradients before each local step.
    fn before_local_step(&self, _fleet: &mut Fleet) -> Result<()> {
        Ok(())
    }

    /// Whether it runs after step number `step`, counted from 1.
    fn is_due(&self, step: u64) -> bool;

    /// Does the exchange.
    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()>;

    /// As [`Strategy::finish`].
    fn conclude(&self, _fleet: &mut Fleet, _network: &mut dyn Collectives) -> Result<()> {
        Ok(())
    }

    /// As [`Strategy::describe`].
    fn description(&self) -> Description {
        Description::unknown()
    }

    /// As [`Strategy::state_rows`].
    fn kept_rows(&self, _nodes: usize) -> usize {
        0
    }

    /// As [`Strategy::cohort`].
    fn round_cohort(&self) -> Option<Cohort> {
        None
    }

    /// As `Strategy::all_exchanged_by`.
    #[doc(hidden)]
    fn all_due_by(&self, mut steps: Range<u64>) -> Option<u64> {
        steps.find(|&step| self.is_due(step))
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
        self.all_due_by(steps)
    }

    fn state_rows(&self, nodes: usize) -> usize {
        self.kept_rows(nodes)
    }

    fn cohort(&self) -> Option<Cohort> {
        self.round_cohort()
    }

    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.prepare(fleet)
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        self.before_local_step(fleet)?;
        fleet.local_step()?;
        communicate_if_due(self, fleet, network)
    }

    fn finish(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        self.conclude(fleet, network)
    }
}

fn communicate_if_due(
    module: &impl Communication,
    fleet: &mut Fleet,
    network: &mut dyn Collectives,
) -> Result<()> {
    let is_due = !fleet.has_local_steps_left() && module.is_due(fleet.step());
    if is_due { module.communicate(fleet, network) } else { Ok(()) }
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

    fn kept_rows(&self, nodes: usize) -> usize {
        self.0.kept_rows(nodes) + self.1.kept_rows(nodes)
    }

    fn round_cohort(&self) -> Option<Cohort> {
        self.0.round_cohort().or(self.1.round_cohort())
    }

    fn prepare(&self, fleet: &mut Fleet) -> Result<()> {
        self.0.prepare(fleet)?;
        self.1.prepare(fleet)
    }

    fn is_due(&self, step: u64) -> bool {
        self.0.is_due(step) || self.1.is_due(step)
    }

    fn all_due_by(&self, steps: Range<u64>) -> Option<u64> {
        self.0.all_due_by(steps.clone()).max(self.1.all_due_by(steps))
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        communicate_if_due(&self.0, fleet, network)?;
        communicate_if_due(&self.1, fleet, network)
    }

    fn conclude(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        self.0.conclude(fleet, network)?;
        self.1.conclude(fleet, network)
    }
}
