use std::ops::Range;
use std::sync::Arc;

use manynode_kernels::{Guard, Status};

use crate::roster::Roster;
use crate::{Collectives, Error, Exchange, Key, Layout, Optimizer, Result, Rows, State, Update};

/// The scope of the inner optimizer's state.
const INNER: &str = "inner";

/// The nodes that this process holds, as rows of buffers.
///
/// Row `i` belongs to node `local_nodes().start + i`. [`layout`](Self::layout) names the columns.
#[non_exhaustive]
pub struct Fleet {
    /// Each node's trainable parameters.
    pub params: Rows,
    /// Each node's gradient, from this step's batch.
    pub gradients: Rows,
    /// What the strategy and the optimizers keep between steps.
    pub state: State,
    /// Running statistics, which are averaged and never stepped.
    pub(crate) buffers: Rows,
    /// `[nodes, 1]`
    pub(crate) losses: Rows,
    pub(crate) guard: Guard,
    pub(crate) layout: Arc<Layout>,
    pub(crate) optimizer: Arc<dyn Optimizer>,
    pub(crate) clip_norm: Option<f32>,
    pub(crate) shard_sizes: Vec<usize>,
    pub(crate) roster: Roster,
    pub(crate) closes_rounds: bool,
    pub(crate) key: Key,
    pub(crate) step: u64,
    pub(crate) lr_factor: f64,
}

impl Fleet {
    /// The number of nodes in the whole cluster.
    pub fn nodes(&self) -> usize {
        self.shard_sizes.len()
    }

    /// The nodes whose rows this process holds.
    pub fn local_nodes(&self) -> Range<usize> {
        0..self.params.rows()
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
            self.roster.nodes.get_mut(node).into_iter().for_each(|node| node.is_resting = false);
        }
    }

    /// Whether the cluster has a deadline or a quorum. These act on reductions of whole rows among all
    /// nodes, or through a server, that are not in the background.
    pub fn closes_rounds(&self) -> bool {
        self.closes_rounds
    }

    /// Whether this step is skipped because it was not finite; its gradients are then zero. If the run
    /// can skip steps at all, this waits for the device.
    pub fn is_step_skipped(&self) -> Result<bool> {
        Ok(self.guard.policy().may_skip() && self.status()?.is_held)
    }

    /// The number of the step being taken, counted from 1; between steps, of the last one.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The inner optimizer's learning rate for this step, after the schedule.
    pub fn learning_rate(&self) -> f64 {
        self.optimizer.learning_rate() * self.lr_factor
    }

    /// Where each parameter tensor lies in a row.
    pub fn layout(&self) -> Arc<Layout> {
        self.layout.clone()
    }

    /// The number of examples in each node's shard, for all nodes of the cluster.
    pub fn shard_sizes(&self) -> &[usize] {
        &self.shard_sizes
    }

    /// A source of randomness that all nodes share and that follows from the run's seed.
    pub fn key(&self, purpose: &str) -> Key {
        self.key.with("strategy").with(purpose)
    }

    /// A copy of the weights that all nodes start from, as one row. For [`crate::Strategy::start`].
    pub fn initial_params(&self) -> Result<Rows> {
        Ok(self.params.row(0)?)
    }

    /// Clips each node's gradient in place, if the run clips, for a strategy that owns its update.
    pub fn clip_gradients(&mut self) -> Result<()> {
        let Some(max_norm) = self.clip_norm else { return Ok(()) };
        self.guard.clip(&self.gradients, max_norm)?;
        Ok(self.guard.apply_factors(&mut self.gradients)?)
    }

    /// Clips each working node's gradient, if the run clips, and takes a step of the inner optimizer.
    pub fn local_step(&mut self) -> Result<()> {
        if !self.optimizer.is_fused() {
            return self.unfused_step();
        }
        // The strategy may have changed the gradients since they were inspected.
        if let Some(max_norm) = self.clip_norm {
            self.guard.clip(&self.gradients, max_norm)?;
        }
        self.update(0)
    }

    /// Does for an optimizer what the built-in kernels do themselves: skipping, clipping, and leaving
    /// idle rows alone.
    fn unfused_step(&mut self) -> Result<()> {
        let status = self.guard.policy().may_skip().then(|| self.status()).transpose()?;
        if status.is_some_and(|status| status.is_held) {
            return Ok(());
        }
        self.clip_gradients()?;
        let idle = self.roster.those(|node| !node.is_stepping);
        let before = (!idle.is_empty()).then(|| (self.params.clone(), self.state.clone()));
        self.update(status.map_or(0, |status| status.skipped))?;

        let Some((params, state)) = before else { return Ok(()) };
        self.params.copy_into(&idle, &params)?;
        let own = |(name, rows): &(&String, &mut Rows)| {
            name.starts_with(INNER) && rows.rows() == params.rows()
        };
        for (name, rows) in self.state.buffers.iter_mut().filter(own) {
            let old = state.get(name).cloned().or_else(|_| rows.zeros_like(1))?;
            rows.copy_into(&idle, &old)?;
        }
        Ok(())
    }

    fn update(&mut self, skipped: u64) -> Result<()> {
        let lr = self.learning_rate();
        let rows = self.roster.row_steps(lr, skipped);
        let count = rows.iter().flatten().map(|row| row.count).max().unwrap_or(1);
        let mut update =
            Update::new(&mut self.params, &self.gradients, self.state.scope(INNER), lr, count)
                .of_model(&self.layout);
        (update.guard, update.rows) =
            (self.optimizer.is_fused().then_some(&self.guard), Some(rows.as_slice()));
        self.optimizer.update(update)
    }

    /// Averages running statistics, such as BatchNorm's, among the members of `exchange`. It
    /// belongs to every full synchronisation, and costs nothing if the model has none.
    pub fn average_buffers(
        &mut self,
        network: &mut dyn Collectives,
        exchange: &Exchange,
    ) -> Result<()> {
        match self.buffers.width() {
            0 => Ok(()),
            _ => network.all_reduce(&mut self.buffers, &exchange.plain_mean()),
        }
    }

    /// Each node's loss in the last step, before its update. Waits for the device.
    pub fn losses(&self) -> Result<Vec<f32>> {
        Ok(self.losses.to_vec()?)
    }

    /// Each node's gradient norm in the last step: the one that clipping saw, or without clipping
    /// that of its own gradient. Waits for the device.
    pub fn gradient_norms(&self) -> Result<Vec<f32>> {
        Ok(self.guard.norms()?)
    }

    /// Judges this step's losses and gradients. A step that is skipped gets back `buffers_before`.
    pub(crate) fn inspect(&mut self, buffers_before: Option<Rows>) -> Result<()> {
        self.guard.inspect(&mut self.gradients, &self.losses, self.step)?;
        if let Some(before) = buffers_before {
            let [after, before] =
                [&self.buffers, &before].map(|it| it.view(0..it.rows(), 0..it.width()));
            self.buffers.assign(0, 0, self.guard.choose(after?, before?))?;
        }
        Ok(())
    }

    /// What the guard has seen, or an error if that includes a fault. Waits for the device.
    pub(crate) fn status(&self) -> Result<Status> {
        let status = self.guard.status()?;
        status
            .fault
            .map_or(Ok(status), |fault| Err(Error::Diverged { node: fault.row, step: fault.step }))
    }

    /// Fails if the last update overflowed, which no gradient has shown yet.
    pub(crate) fn check_finite_params(&self) -> Result<()> {
        let mut seen = 0;
        self.params.read_in_blocks(|values| {
            match values.iter().position(|value| !value.is_finite()) {
                Some(at) => Err(Error::Diverged {
                    node: (seen + at) / self.params.width(),
                    step: self.step,
                }),
                None => {
                    seen += values.len();
                    Ok(())
                }
            }
        })
    }
}
