//! Losses, gradients and weights that are not finite. All MPI ranks come to the same verdict.

use burn::tensor::Tensor;
use manynode_base::{Error, Result};
use manynode_kernels::{Guard, Policy, Rows, Status};

use crate::Fleet;

/// What was not finite on nodes that a fleet does not hold.
#[derive(Clone, Copy)]
pub(crate) enum Trouble {
    Loss,
    /// With all losses finite.
    Gradient,
}

impl Fleet {
    /// Notes that an outer optimizer has changed the weights in this step. If they then overflow the loss,
    /// the error names that update.
    pub fn note_outer_update(&mut self) {
        if self.outer_updates.last() != Some(&self.step) {
            self.outer_updates.push(self.step);
        }
    }

    /// The running statistics, if the passes that are about to change them may be skipped.
    pub(crate) fn statistics_to_revert_to(&self) -> Option<Rows> {
        let may_revert = self.guard.policy().may_skip() && self.buffers.width() > 0;
        may_revert.then(|| self.buffers.clone())
    }

    /// Judges this step's losses and gradients. A step that is skipped gets back `buffers_before`.
    ///
    /// It is skipped on all nodes or on none. So trouble in another group or rank is planted here, for this
    /// guard to see.
    pub(crate) fn inspect(
        &mut self,
        buffers_before: Option<Rows>,
        mut elsewhere: Option<Trouble>,
    ) -> Result<()> {
        if !self.gradients.has_values() {
            return Ok(());
        }
        if !self.world.is_alone() && self.guard.policy().may_skip() {
            elsewhere = self.trouble_on_any_rank()?;
        }
        let mut losses = self.losses.clone();
        if let Some(trouble) = elsewhere {
            let troubled = match trouble {
                Trouble::Loss => &mut losses,
                Trouble::Gradient => &mut self.gradients,
            };
            troubled.assign(0, 0, Tensor::full([1, 1], f32::INFINITY, self.params.device()))?;
        }
        self.guard.inspect(&mut self.gradients, &losses, self.step)?;
        if let Some(before) = buffers_before {
            let [after, before] =
                [&self.buffers, &before].map(|it| it.view(0..it.rows(), 0..it.width()));
            self.buffers.assign(0, 0, self.guard.choose(after?, before?))?;
        }
        Ok(())
    }

    fn trouble_on_any_rank(&self) -> Result<Option<Trouble>> {
        let first_bad = |values: Vec<f32>| -> Result<_> {
            Ok(self.world.gather(&values)?.concat().iter().position(|it| !it.is_finite()))
        };
        match (first_bad(self.losses()?)?, first_bad(self.own_norms()?)?) {
            (Some(node), _) if !self.guard.policy().skips => {
                Err(Error::diverged(node, self.step, None))
            }
            (Some(_), _) => Ok(Some(Trouble::Loss)),
            (None, bad_norm) => Ok(bad_norm.map(|_| Trouble::Gradient)),
        }
    }

    /// The norms of the gradients as they are, unseen by the guard. Waits for the device.
    pub(crate) fn own_norms(&self) -> Result<Vec<f32>> {
        let mut probe = Guard::new(self.gradients.rows(), Policy::default(), self.params.device());
        probe.clip(&self.gradients, 1.0)?;
        Ok(probe.norms()?)
    }

    /// What the guard has seen, or an error if that includes a fault. Waits for the device.
    pub(crate) fn status(&self) -> Result<Status> {
        let status = self.guard.status()?;
        self.fail_at_first(status.fault.map(|fault| (fault.step, fault.row))).map(|()| status)
    }

    /// Fails if the last update overflowed, which no gradient has shown yet.
    pub(crate) fn check_finite_params(&self) -> Result<()> {
        self.fail_at_first(self.params.first_row_not_finite()?.map(|row| (self.step, row)))
    }

    /// Given this rank's fault, as a step and a row, reports the earliest of all ranks'.
    fn fail_at_first(&self, own: Option<(u64, usize)>) -> Result<()> {
        let own = own.map(|(step, row)| [step, (self.local_nodes().start + row) as u64]);
        let first = self.world.gather(own.as_slice())?.concat().into_iter().min();
        first.map_or(Ok(()), |[step, node]| Err(Error::diverged(node as usize, step, None)))
    }
}
