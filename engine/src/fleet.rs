use std::ops::Range;
use std::sync::Arc;

use manynode_kernels::{Guard, Status};

use crate::{Collectives, Error, Exchange, Key, Layout, Optimizer, Result, Rows, State, Update};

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

    /// The number of the step being taken, counted from 1; between steps, of the last one.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The inner optimizer's learning rate for this step, after the schedule.
    pub fn learning_rate(&self) -> f64 {
        self.optimizer.learning_rate() * self.lr_factor
    }

    /// Where each parameter tensor lies in a row.
    pub fn layout(&self) -> &Layout {
        &self.layout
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
        let first = manynode_kernels::Reduction::copy(0, &[]);
        Ok(manynode_kernels::reduce(&self.params, &first)?)
    }

    /// Clips each node's gradient, if the run clips, and takes a step of the inner optimizer.
    pub fn local_step(&mut self) -> Result<()> {
        // The strategy may have changed the gradients since they were inspected.
        if let Some(max_norm) = self.clip_norm {
            self.guard.clip(&self.gradients, max_norm)?;
        }
        let mut count = self.step;
        if !self.optimizer.is_fused() {
            // Only the built-in kernels can learn on the device that a step is skipped.
            if self.guard.policy().may_skip() {
                let status = self.status()?;
                if status.is_held {
                    return Ok(());
                }
                count -= status.skipped;
            }
            if self.clip_norm.is_some() {
                self.guard.apply_factors(&mut self.gradients)?;
            }
        }
        let (lr, state) = (self.learning_rate(), self.state.scope("inner"));
        let mut update = Update::new(&mut self.params, &self.gradients, state, lr, count);
        update.matrix_columns = self.layout.matrix_columns();
        update.guard = Some(&self.guard);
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
