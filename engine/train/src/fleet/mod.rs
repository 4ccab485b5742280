//! The nodes of a run.

mod agreement;
mod backlog;
mod groups;
mod health;
mod inner;
mod timescales;

use std::ops::Range;
use std::sync::Arc;

use manynode_kernels::{Guard, Policy};

use self::agreement::Agreed;
pub(crate) use self::agreement::Differences;
pub use self::backlog::Order;
pub(crate) use self::backlog::Turn;
pub(crate) use self::groups::Outing;
pub(crate) use self::health::Trouble;
use self::inner::OF_SERVER;
pub use self::inner::Placement;
pub(crate) use self::inner::{INNER, Inner};
pub use self::timescales::Timescale;
use manynode_base::{Key, Result};
use manynode_comm::{Collectives, Exchange, Network, State, StateKind, World};
use manynode_kernels::Rows;

use crate::roster::Roster;
use crate::{Cohort, Layout};

/// The nodes that this process holds, as rows of buffers.
///
/// Row `i` belongs to node `local_nodes().start + i`. [`layout`](Self::layout) names the columns.
#[non_exhaustive]
pub struct Fleet {
    /// Each node's trainable parameters.
    pub params: Rows,
    /// Each node's gradient, from this step's batch. Between steps it has no values if the nodes take their
    /// rounds in groups that do not all fit on the device.
    pub gradients: Rows,
    /// What the strategy and the optimizers keep between steps.
    pub state: State,
    /// Running statistics, which are averaged and never stepped.
    pub(crate) buffers: Rows,
    /// `[nodes, 1]`
    pub(crate) losses: Rows,
    pub(crate) guard: Guard,
    pub(crate) world: World,
    /// The node that has row 0.
    first_node: usize,
    pub(crate) layout: Arc<Layout>,
    /// The tensors that messages to a server are charged for: those of the model that it stands in for.
    pub(crate) timed_layout: Arc<Layout>,
    pub(crate) inner: Inner,
    pub(crate) shard_sizes: Vec<usize>,
    /// For every node, the terms that its last loss was the mean of.
    pub(crate) terms: Vec<usize>,
    /// For every node, its batch over the mean batch, unless all are equal.
    batch_weights: Option<Vec<f64>>,
    pub(crate) has_clients: bool,
    pub(crate) cohort: Option<Cohort>,
    pub(crate) has_local_steps_left: bool,
    pub(crate) roster: Roster,
    pub(crate) closes_rounds: bool,
    has_faulty_nodes: bool,
    pub(crate) key: Key,
    pub(crate) step: u64,
    pub(crate) lr_factor: f64,
    /// The steps that had an outer update. A fault on the device shows only some steps later.
    pub(crate) outer_updates: Vec<u64>,
    agreed: Agreed,
    pub(crate) order: Order,
    /// The turns that the rows do not show yet.
    pub(crate) backlog: Vec<Turn>,
}

impl Fleet {
    /// `params` has a row for each local node, and `shard_sizes` an entry for every node.
    pub(crate) fn new(
        params: Rows,
        layout: Arc<Layout>,
        inner: Inner,
        shard_sizes: Vec<usize>,
        policy: Policy,
        network: &Network,
        seed: u64,
    ) -> Result<Self> {
        let rows = params.rows();
        let device = params.device();
        let nodes = shard_sizes.len();
        let Network { world, timing, node_weights, .. } = network;
        let over_mean = |weights: &[f64]| {
            let mean = weights.iter().sum::<f64>() / nodes as f64;
            weights.iter().map(|weight| weight / mean).collect()
        };
        let local = network.local_nodes();
        let mut state =
            if world.is_alone() { State::default() } else { State::of_nodes(local.clone()) };
        state.declare(INNER, StateKind::PerNode);
        state.declare(OF_SERVER, StateKind::Shared);
        Ok(Self {
            gradients: params.zeros_like(rows)?,
            state,
            world: *world,
            first_node: local.start,
            buffers: Rows::zeros(rows, 0, device)?,
            losses: if params.has_values() {
                Rows::zeros(rows, 1, device)?
            } else {
                Rows::without_values(rows, 1)?
            },
            guard: Guard::new(rows, policy, device),
            params,
            timed_layout: layout.clone(),
            layout,
            inner,
            shard_sizes,
            terms: vec![1; nodes],
            batch_weights: node_weights.as_deref().map(over_mean),
            has_clients: false,
            cohort: None,
            has_local_steps_left: false,
            roster: Roster::new(nodes, node_weights.as_deref()),
            closes_rounds: timing.cluster.closes_rounds(),
            has_faulty_nodes: !timing.cluster.faulty_nodes().is_empty(),
            key: Key::new(seed),
            step: 0,
            lr_factor: 1.0,
            outer_updates: Vec::new(),
            agreed: Agreed::default(),
            order: Order::Together,
            backlog: Vec::new(),
        })
    }

    /// The number of nodes in the whole cluster.
    pub fn nodes(&self) -> usize {
        self.shard_sizes.len()
    }

    /// The nodes whose rows this process holds.
    pub fn local_nodes(&self) -> Range<usize> {
        self.first_node..self.first_node + self.params.rows()
    }

    /// The rows of those of `nodes` that this process holds.
    pub fn rows_of(&self, nodes: &[usize]) -> Vec<usize> {
        let local = self.local_nodes();
        nodes.iter().filter(|node| local.contains(node)).map(|node| node - local.start).collect()
    }

    /// The nodes that have computed a gradient in this step.
    pub fn stepping_nodes(&self) -> Vec<usize> {
        self.roster.those(|node| node.is_stepping)
    }

    /// Those of them whose rows it holds.
    pub(crate) fn local_stepping_nodes(&self) -> Vec<usize> {
        self.local_nodes().filter(|&node| self.roster.nodes[node].is_stepping).collect()
    }

    /// Whether the step at hand is the first of a [`Cohort`]'s round.
    pub(crate) fn starts_round_of_clients(&self) -> bool {
        self.cohort.is_some_and(|cohort| (self.step - 1).is_multiple_of(cohort.period()))
    }

    /// Gives every node a fresh optimizer.
    pub(crate) fn reset_optimizers(&mut self) -> Result<()> {
        self.state.scope(INNER).clear();
        // An optimizer counts a node's steps less all that were ever skipped.
        let skipped = if self.guard.policy().may_skip() { self.guard.status()?.skipped } else { 0 };
        for status in &mut self.roster.nodes {
            status.steps = skipped;
            status.round_steps = 0;
        }
        Ok(())
    }

    /// The nodes that are not down.
    pub fn live_nodes(&self) -> Vec<usize> {
        self.roster.live()
    }

    /// The live nodes that take steps.
    pub fn working_nodes(&self) -> Vec<usize> {
        self.roster.working()
    }

    /// From the next step on, only these nodes take steps. If all of them fail, the others step in.
    pub fn set_working_nodes(&mut self, nodes: &[usize]) {
        self.roster.nodes.iter_mut().for_each(|node| node.is_resting = true);
        for &node in nodes {
            if let Some(status) = self.roster.nodes.get_mut(node) {
                status.is_resting = false;
            }
        }
    }

    /// Whether the cluster has a deadline or a quorum. These act on reductions of whole rows among all
    /// nodes, or through a server, that are not in the background.
    pub fn closes_rounds(&self) -> bool {
        self.closes_rounds
    }

    /// Whether some nodes corrupt what they contribute to an exchange.
    pub fn has_faulty_nodes(&self) -> bool {
        self.has_faulty_nodes
    }

    /// Whether this step is skipped because it was not finite; its gradients are then zero. If the run
    /// can skip steps at all, this waits for the device.
    pub fn is_step_skipped(&self) -> Result<bool> {
        Ok(self.guard.policy().may_skip() && self.guard.status()?.is_held)
    }

    /// The number of the step being taken, counted from 1; between steps, of the last one.
    pub fn step_number(&self) -> u64 {
        self.step
    }

    /// The inner optimizer's learning rate for this step, after the schedule.
    pub fn learning_rate(&self) -> f64 {
        self.inner.optimizer.learning_rate() * self.lr_factor
    }

    /// Where each parameter tensor lies in a row.
    pub fn layout(&self) -> Arc<Layout> {
        self.layout.clone()
    }

    /// The number of examples in each node's shard, for all nodes of the cluster.
    pub fn shard_sizes(&self) -> &[usize] {
        &self.shard_sizes
    }

    /// Whether the shards are clients' own, so that even a small difference in their sizes is meant.
    pub fn has_clients(&self) -> bool {
        self.has_clients
    }

    /// Under [local epochs](crate::Cohort::epochs), whether more steps of this round are to come.
    pub fn has_local_steps_left(&self) -> bool {
        self.has_local_steps_left
    }

    /// Whether some nodes take more examples in a step than others.
    pub fn has_unequal_batches(&self) -> bool {
        self.batch_weights.is_some()
    }

    /// A node's batch over the mean batch. The means of collectives weigh nodes by it already, so it is for
    /// contributions that are added up in another way, such as by a server.
    pub fn batch_weight(&self, node: usize) -> f64 {
        self.batch_weights.as_ref().map_or(1.0, |weights| weights[node])
    }

    /// Weights each node by the [terms](crate::Dataset::terms) of its last batch, so that the mean of the
    /// gradients is the gradient of one large batch. With equal terms, `exchange` stays as it is.
    pub fn weighted_by_terms(&self, exchange: Exchange) -> Exchange {
        let stepping = self.stepping_nodes();
        let are_equal = stepping.windows(2).all(|it| self.terms[it[0]] == self.terms[it[1]]);
        if are_equal && !self.has_unequal_batches() {
            return exchange;
        }
        // Should a deadline leave only nodes without terms, their weights must still have a sum.
        let weight = |&terms: &usize| (terms as f64).max(1e-9);
        exchange.weighted(self.terms.iter().map(weight).collect())
    }

    /// A source of randomness that all nodes share and that follows from the run's seed.
    pub fn key(&self, purpose: &str) -> Key {
        self.strategy_key().with(purpose)
    }

    pub(crate) fn strategy_key(&self) -> Key {
        self.key.with("strategy")
    }

    /// A copy of the weights that all nodes start from, as one row. For [`crate::Strategy::start`].
    pub fn initial_params(&self) -> Result<Rows> {
        Ok(self.params.row(0)?)
    }

    /// Stores a checkpoint's buffer that the strategy did not make at its start.
    pub(crate) fn put_saved_state(&mut self, name: &str, rows: Rows) -> Result<()> {
        self.state.put(name, rows);
        // Ranks with one node each save equal rows as one.
        let has_row_for_each = self.state.kind(name).is_some_and(|kind| kind != StateKind::Shared);
        let rows = self.state.get_mut(name)?;
        if has_row_for_each && rows.rows() < self.params.rows() {
            let saved = std::mem::replace(rows, rows.zeros_like(self.params.rows())?);
            rows.copy_from(&saved)?;
        }
        Ok(())
    }

    /// The names of the state's buffers, each with its kind.
    pub(crate) fn state_kinds(&self) -> Result<Vec<(String, StateKind)>> {
        let kind_of = |(name, rows): (&str, &Rows)| {
            let kind = match self.state.kind(name) {
                Some(declared) => declared,
                None if self.world.any(rows.rows() != self.params.rows())? => StateKind::Shared,
                None => StateKind::PerNode,
            };
            Ok((name.to_owned(), kind))
        };
        self.state.iter().map(kind_of).collect()
    }

    /// Lets `work` change the buffer of [`state`](Self::state) with this name while it also uses the fleet.
    pub fn with_state<T>(
        &mut self,
        name: &str,
        work: impl FnOnce(&mut Self, &mut Rows) -> Result<T>,
    ) -> Result<T> {
        let mut rows = self.state.take(name)?;
        let result = work(self, &mut rows);
        self.state.put(name, rows);
        result
    }

    /// Averages running statistics, such as BatchNorm's, among the members of `exchange`. It
    /// belongs to every full synchronisation, and costs nothing if the model has none.
    pub fn average_buffers(
        &mut self,
        network: &mut dyn Collectives,
        exchange: &Exchange,
    ) -> Result<()> {
        self.agreed.statistics = self.step;
        match self.buffers.width() {
            0 => Ok(()),
            _ => network.all_reduce(&mut self.buffers, &exchange.plain_mean()),
        }
    }

    /// Each local node's loss in the last step, before its update. Waits for the device.
    pub fn losses(&self) -> Result<Vec<f32>> {
        Ok(self.losses.to_vec()?)
    }

    /// Each local node's gradient norm in the last step: the one that clipping saw, or without
    /// clipping that of its own gradient. Waits for the device.
    pub fn gradient_norms(&self) -> Result<Vec<f32>> {
        self.params.require_values("gradient norms")?;
        Ok(self.guard.norms()?)
    }
}
