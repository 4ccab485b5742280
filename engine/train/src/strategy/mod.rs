//! What a training algorithm implements.

mod communication;
mod server;

use std::ops::Range;

use manynode_base::Result;
use manynode_base::settings::Description;
use manynode_comm::Collectives;

pub(crate) use self::communication::is_due_now;
pub use self::communication::{Chain, Communication};
pub(crate) use self::server::Server;
pub use self::server::{Asynchronous, Syncer};
use crate::{Cohort, Fleet};

/// A way to train on many nodes: what happens between one step's gradients and the next's.
///
/// It has no mutable state of its own. What it must remember goes in [`Fleet::state`], and whatever
/// crosses between nodes goes through the [`Collectives`], which charge for it.
///
/// A plan runs it on rows [without values](crate::Rows::has_values). So does a large run for a few
/// exchanges before it allocates anything, to find the memory that the strategy takes.
#[auto_impl::auto_impl(Arc)]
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

    /// Whether nodes may exchange anything after step number `step`. A node that fails loses its work
    /// since the last such step, and simulated time does not count that work.
    fn exchanges_after(&self, _step: u64) -> bool {
        true
    }

    /// The first of `steps` by which each of its parts that exchanges in them has done so. A long plan
    /// must play that far to see a part that is seldom due.
    fn all_exchanged_by(&self, mut steps: Range<u64>) -> Option<u64> {
        steps.find(|&step| self.exchanges_after(step))
    }

    /// The steps that a long plan must play, if some part is seldom due and
    /// [`all_exchanged_by`](Self::all_exchanged_by) cannot tell.
    fn least_planned_steps(&self) -> u64 {
        0
    }

    /// Whether it updates through [`Fleet::step_with_mean`] alone, which lets optimizer state be sharded,
    /// and one replica serve all nodes.
    fn steps_with_mean(&self) -> bool {
        false
    }

    /// Who works in each round and for how long, if its nodes are federated clients.
    fn cohort(&self) -> Option<Cohort> {
        None
    }

    /// Itself, if it is a [`Communication`]. Its nodes can then take a round's steps a group at a time.
    fn communication(&self) -> Option<&dyn Communication> {
        None
    }

    /// Itself, if it is [`Asynchronous`]. [`step`](Self::step) is then only the local part.
    fn asynchronous(&self) -> Option<&dyn Asynchronous> {
        None
    }

    /// Itself, if it is a [`Syncer`]. [`step`](Self::step) is then only the local part.
    fn syncer(&self) -> Option<&dyn Syncer> {
        None
    }
}

impl dyn Strategy + '_ {
    /// Whether its nodes do not wait for each other, because it is [`Asynchronous`] or a [`Syncer`].
    pub fn is_asynchronous(&self) -> bool {
        Server::of(self).is_some()
    }
}
