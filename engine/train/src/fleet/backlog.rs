//! Turns that have been counted and charged, and that the nodes have yet to compute.

use manynode_base::{Error, Result};
use manynode_comm::{Exchange, Network};
use manynode_kernels::Group;
use serde::Serialize;

use super::Fleet;
use crate::roster::NodeStatus;

/// Bounds the backlog's memory, and the time until an interrupt is heard.
const MOST_TURNS: usize = 128;

/// The order in which the nodes' work is done. None changes what is computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// All nodes take each step together.
    #[default]
    Together,
    /// One group after another takes all steps up to the next exchange.
    Rounds,
    /// One group after another computes its gradients, and the strategy then steps all nodes.
    Steps,
    /// One replica computes each node's gradient, adds them up, and takes the step for all.
    OneReplica,
}

/// What the nodes must know of a turn to take it later.
pub(crate) struct Turn {
    step: u64,
    lr_factor: f64,
    has_local_steps_left: bool,
    statuses: Vec<NodeStatus>,
    /// The nodes that took the turn before, and do not take this one.
    pausing: Vec<usize>,
    /// Under [`Order::OneReplica`], how the strategy has asked for the gradients to be combined.
    pub(crate) mean: Option<Exchange>,
}

impl Turn {
    /// Whether it changes anything of this node.
    pub(crate) fn concerns(&self, node: usize) -> bool {
        self.statuses[node].is_stepping || self.pausing.binary_search(&node).is_ok()
    }

    /// Under [`Order::OneReplica`], the sum that all nodes step with.
    pub(crate) fn exact_mean(&self, network: &Network) -> Result<Group> {
        let all_step = self.statuses.iter().all(|status| status.is_stepping);
        let mean = self.mean.as_ref().filter(|_| all_step).and_then(|it| network.exact_mean(it));
        mean.ok_or_else(|| {
            let problem = "a strategy that began by stepping all nodes with their plain mean gradient has stopped doing so, and the nodes share one replica to save memory";
            Error::Contract(problem.into())
        })
    }
}

impl Fleet {
    /// Makes `nodes`, which are in rising order, the stepping ones. If their work is to be done later, it
    /// joins the backlog.
    pub(crate) fn begin_turn(&mut self, nodes: &[usize]) -> Result<()> {
        let mut pausing = Vec::new();
        if self.params.has_values() {
            pausing = self.stepping_nodes();
            pausing.retain(|node| nodes.binary_search(node).is_err());
        }
        self.roster.begin_step(nodes);
        match self.order {
            Order::Together | Order::Steps => return self.clear_results(&pausing),
            Order::Rounds | Order::OneReplica => self.backlog.push(Turn { pausing, ..self.now() }),
        }
        Ok(())
    }

    pub(crate) fn is_backlog_full(&self) -> bool {
        self.backlog.len() >= MOST_TURNS
    }

    /// What [`go_to`](Self::go_to) needs to come back to the present.
    pub(crate) fn now(&self) -> Turn {
        Turn {
            step: self.step,
            lr_factor: self.lr_factor,
            has_local_steps_left: self.has_local_steps_left,
            statuses: self.roster.nodes.clone(),
            pausing: Vec::new(),
            mean: None,
        }
    }

    /// Makes `turn` the one at hand.
    pub(crate) fn go_to(&mut self, turn: &Turn) -> Result<()> {
        self.step = turn.step;
        self.lr_factor = turn.lr_factor;
        self.has_local_steps_left = turn.has_local_steps_left;
        self.roster.nodes.copy_from_slice(&turn.statuses);
        self.clear_results(&turn.pausing)
    }

    /// Refuses a choice of who works that was made within `turn`, since the later turns are settled already.
    pub(crate) fn require_workers_of(&self, turn: &Turn) -> Result<()> {
        if self
            .local_nodes()
            .all(|it| self.roster.nodes[it].is_resting == turn.statuses[it].is_resting)
        {
            return Ok(());
        }
        let problem = "`before_local_step` cannot set the working nodes; do so in `communicate`";
        Err(Error::Contract(problem.into()))
    }

    /// What the nodes that pause hold from their last step must not count again.
    fn clear_results(&mut self, pausing: &[usize]) -> Result<()> {
        let rows = self.rows_of(pausing);
        if !rows.is_empty() {
            self.gradients.copy_into(&rows, &self.gradients.zeros_like(1)?)?;
            self.losses.copy_into(&rows, &self.losses.zeros_like(1)?)?;
        }
        Ok(())
    }
}
