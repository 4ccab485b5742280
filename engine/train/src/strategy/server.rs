//! Strategies whose nodes do not wait for each other, but report to a server.

use manynode_base::Result;
use manynode_kernels::Rows;

use super::Strategy;
use crate::{Fleet, Layout};

/// A strategy in which each node, on its own clock, takes some steps, sends a contribution to a server
/// and starts again from the reply. The engine calls it in the order of simulated time, and charges
/// both messages. The strategy returns itself from [`Strategy::asynchronous`].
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
}

/// A server that merges one fragment of the model after another, while the nodes, its *learners*, step on.
///
/// It calls for a fragment, and each learner answers at the end of its current step. When a quorum has
/// answered and a grace period has passed, it merges the answers and sends the result to all. The engine
/// keeps the time, charges the messages, and calls these methods in the order of simulated time. The
/// strategy returns itself from [`Strategy::syncer`].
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

/// The server of a strategy, of either kind.
#[derive(Clone, Copy)]
pub(crate) enum Server<'a> {
    Asynchronous(&'a dyn Asynchronous),
    Syncer(&'a dyn Syncer),
}

impl<'a> Server<'a> {
    pub(crate) fn of(strategy: &'a dyn Strategy) -> Option<Self> {
        strategy.syncer().map(Self::Syncer).or(strategy.asynchronous().map(Self::Asynchronous))
    }

    /// Its weights, as one row.
    pub(crate) fn weights(self, fleet: &Fleet) -> Result<Rows> {
        match self {
            Self::Asynchronous(server) => server.server_params(fleet),
            Self::Syncer(syncer) => syncer.weights(fleet),
        }
    }

    /// The steps after which a node of this relative speed next looks to the server.
    pub(crate) fn round_steps(self, relative_speed: f64) -> u64 {
        match self {
            Self::Asynchronous(server) => server.round_steps(relative_speed).max(1),
            Self::Syncer(_) => 1,
        }
    }

    pub(crate) fn upload_bytes(self, width: usize) -> u64 {
        match self {
            Self::Asynchronous(server) => server.upload_bytes(width) as u64,
            Self::Syncer(syncer) => syncer.answer_bytes(width) as u64,
        }
    }

    pub(crate) fn has_queue(self) -> bool {
        matches!(self, Self::Asynchronous(server) if server.queues_at_server())
    }

    pub(crate) fn max_lead(self) -> Option<u64> {
        match self {
            Self::Asynchronous(server) => server.max_lead(),
            Self::Syncer(_) => None,
        }
    }
}
