//! Asynchronous strategies in which the nodes never wait, not even for their server.

mod schedule;
mod state;

pub(crate) use self::schedule::{Action, Schedule};
pub(crate) use self::state::SyncerState;
use manynode_base::{Error, Result};
use manynode_kernels::Rows;

use crate::{Asynchronous, Fleet, Layout};

/// A server that merges one fragment of the model after another, while the nodes, its *learners*, step on.
///
/// It calls for a fragment, and each learner answers at the end of its current step. When a quorum has
/// answered and a grace period has passed, it merges the answers and sends the result to all. The engine
/// keeps the time, charges the messages, and calls these methods in the order of simulated time. A
/// strategy that implements this is [`Asynchronous`].
pub trait Syncer {
    /// The number of values in each fragment of a model with this layout.
    fn fragment_widths(&self, layout: &Layout) -> Vec<usize>;

    /// The steps of the fastest learner from one call to the next.
    fn steps_between_calls(&self) -> u64;

    /// The answers that a call waits for, if so many learners are live.
    fn least_answers(&self) -> usize;

    /// How long it then waits for more, as a multiple of the nodes' mean step time.
    fn grace_steps(&self) -> f64;

    /// The bytes of an answer, for a fragment of this width. The result has four for each value.
    fn answer_bytes(&self, width: usize) -> usize;

    /// Keeps what `learners` send of a fragment, until it is merged.
    fn upload(&self, fleet: &mut Fleet, fragment: usize, learners: &[usize]) -> Result<()>;

    /// Merges a fragment in its round number `round`, counted from 1. `steps` has each learner's steps
    /// since it received that fragment, or 0 if it has not answered.
    fn merge(&self, fleet: &mut Fleet, fragment: usize, steps: &[u64], round: u64) -> Result<()>;

    /// Gives `learners` the syncer's fragment.
    fn download(&self, fleet: &mut Fleet, fragment: usize, learners: &[usize]) -> Result<()>;

    /// The syncer's weights, as one row. They are what is evaluated and saved.
    fn weights(&self, fleet: &Fleet) -> Result<Rows>;
}

impl<S: Syncer> Asynchronous for S {
    /// Every step ends with a look at what has arrived.
    fn round_steps(&self, _: f64) -> u64 {
        1
    }

    fn upload_bytes(&self, width: usize) -> usize {
        self.answer_bytes(width)
    }

    fn receive(&self, _: &mut Fleet, _: usize, _: u64) -> Result<()> {
        Err(Error::Contract("a syncer takes fragments, not whole contributions".into()))
    }

    /// Only a learner that returns from a failure is given all fragments at once.
    fn reply(&self, fleet: &mut Fleet, node: usize) -> Result<()> {
        let weights = self.weights(fleet)?;
        Ok(fleet.params.copy_into(&[node], &weights)?)
    }

    fn server_params(&self, fleet: &Fleet) -> Result<Rows> {
        self.weights(fleet)
    }

    fn syncer(&self) -> Option<&dyn Syncer> {
        Some(self)
    }
}

impl Action {
    /// Moves the values.
    pub(crate) fn carry_out(self, strategy: &dyn Asynchronous, fleet: &mut Fleet) -> Result<()> {
        let syncer = strategy.syncer().expect("only a syncer's schedule makes actions");
        match self {
            Self::Upload { fragment, learners } => syncer.upload(fleet, fragment, &learners),
            Self::Merge { fragment, steps, round } => syncer.merge(fleet, fragment, &steps, round),
            Self::Download { fragment, learners } => syncer.download(fleet, fragment, &learners),
        }
    }
}
