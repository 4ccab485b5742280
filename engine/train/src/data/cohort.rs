//! What a federated strategy asks of each round.

use manynode_base::{Result, require};
use manynode_cluster::{Cluster, require_alike};
use manynode_kernels::Rows;

/// Makes a strategy's nodes clients that keep nothing from one round to the next: each starts a round with
/// a fresh optimizer. The strategy must end every round with the same weights on all nodes.
///
/// If only some clients are [`drawn`](Self::drawn), the [`Fleet`](crate::Fleet) has only that many nodes,
/// on which other clients work in each round. Its [`shard_sizes`](crate::Fleet::shard_sizes) are theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Cohort {
    pub(crate) size: Option<usize>,
    pub(crate) work: Work,
}

/// What each client does in a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Steps(u64),
    Epochs(u64),
}

/// With at most so many, no count of steps or examples overflows.
const MOST_EPOCHS: u64 = 1 << 16;

impl Cohort {
    /// Every client takes this many steps in a round.
    pub fn steps(steps: u64) -> Self {
        Self { size: None, work: Work::Steps(steps) }
    }

    /// Every client goes through its examples this many times in a round. Clients then differ in their
    /// steps, so one step of the run is a whole round, and a [`Communication`](crate::Communication) is
    /// asked whether it is due only at the end of that.
    pub fn epochs(epochs: u64) -> Self {
        Self { size: None, work: Work::Epochs(epochs) }
    }

    /// Only this many clients work in a round. They are drawn anew each time, all with equal chances.
    pub fn drawn(self, clients: usize) -> Self {
        Self { size: Some(clients), ..self }
    }

    /// Whether a round is made of local epochs, so that its length depends on the clients' examples.
    pub fn has_epochs(self) -> bool {
        matches!(self.work, Work::Epochs(_))
    }

    /// The nodes that hold weights, of this many clients.
    pub(crate) fn seats(self, clients: usize) -> usize {
        self.size.unwrap_or(clients)
    }

    /// The steps of the run that a round takes.
    pub(crate) fn period(self) -> u64 {
        match self.work {
            Work::Steps(steps) => steps,
            Work::Epochs(_) => 1,
        }
    }

    pub(crate) fn is_drawn(self) -> bool {
        self.size.is_some()
    }

    /// The first step of the round after that of `step`.
    pub(crate) fn next_round_start(self, step: u64) -> u64 {
        step.div_ceil(self.period()).saturating_mul(self.period()).saturating_add(1)
    }

    pub(crate) fn check(self, clients: usize, cluster: &Cluster) -> Result<()> {
        match self.work {
            Work::Steps(steps) => require(steps > 0, "strategy.sync_every", "1 or more", steps)?,
            Work::Epochs(epochs) => {
                let allowed = format!("from 1 to {MOST_EPOCHS}");
                let is_allowed = (1..=MOST_EPOCHS).contains(&epochs);
                require(is_allowed, "strategy.local_epochs", allowed, epochs)?;
            }
        }
        let Some(size) = self.size else { return Ok(()) };
        let most = u32::MAX as usize;
        require((1..=most).contains(&clients), "nodes", format!("from 1 to {most}"), clients)?;
        let largest = clients.min(Rows::MAX_ROWS);
        let allowed = format!("from 1 to {largest}, with {clients} clients");
        require((1..=largest).contains(&size), "strategy.clients_per_round", allowed, size)?;
        require_alike(cluster, "`strategy.clients_per_round`")
    }
}
