//! Clipping, loss scaling and the finiteness check, all of which stay on the device.

mod kernels;
mod parts;

use burn::tensor::{Device, Tensor};

use self::kernels::{Case, Clip, Judge, Unscale};
use super::norm::Squares;
use crate::launch::{Buffer, launch};
use crate::rows::{Piece, Reach, for_pieces};
use crate::{Error, Result, Rows};

/// Watches the losses and gradients of every row, and tells the optimizer how to scale them.
///
/// A step with a value that is not finite is held back on all rows. Unless the [`Policy`] lets it
/// pass it is also a fault, which holds back every later step, so the host may look as rarely as
/// it likes.
#[derive(Clone, Debug)]
pub struct Guard {
    rows: usize,
    policy: Policy,
    /// For each row, the factor on its gradient, or [`HELD`].
    pub(super) factors: Buffer,
    norms: Buffer,
    /// Indexed by the constants from [`FAULT_ROW`] on.
    pub(super) status: Buffer,
}

/// Which steps that are not finite a [`Guard`] lets a run go on after.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Policy {
    /// All of them.
    pub skips: bool,
    /// Those whose gradients overflowed under the loss scale. The scale starts at 2^16, is halved
    /// after such a step, and is doubled after 2,000 good ones in a row.
    pub scales_loss: bool,
}

/// What a [`Guard`] has seen so far.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Status {
    /// The first fault.
    pub fault: Option<Fault>,
    /// Whether the last step was held back.
    pub is_held: bool,
    /// The steps that were held back without a fault.
    pub skipped: u64,
    /// The factor on the next step's loss.
    pub loss_scale: f32,
}

/// Where a loss or gradient was first not finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The lowest row that was affected.
    pub row: usize,
    /// The step that was being inspected.
    pub step: u64,
}

// The places in the status buffer. Checkpoints hold it, so they must not move.
/// The row of the first fault plus one, or zero.
const FAULT_ROW: usize = 0;
/// The low [`EXACT_BITS`] of its step, followed by the high ones.
const FAULT_STEP: usize = 1;
/// The factor that undoes this step's loss scale, or zero if the step is held back.
const UNSCALE: usize = 3;
const LOSS_SCALE: usize = 4;
/// Good steps since the loss scale last changed.
const STREAK: usize = 5;
pub(super) const SKIPPED: usize = 6;
const STATUS_LEN: usize = 7;

/// In place of a factor: this row must not be updated.
const HELD: f32 = -1.0;
/// A float holds whole numbers of this many bits exactly.
const EXACT_BITS: u32 = 24;
const FIRST_SCALE: f32 = 65_536.0;
const LARGEST_SCALE: f32 = 16_777_216.0;
const GROWTH_STREAK: f32 = 2000.0;

impl Policy {
    /// Whether a step can be held back without a fault.
    pub fn may_skip(self) -> bool {
        self.skips || self.scales_loss
    }
}

impl Guard {
    /// A guard over `rows` rows that has seen nothing yet.
    pub fn new(rows: usize, policy: Policy, device: &Device) -> Self {
        let mut status = [0.0; STATUS_LEN];
        (status[UNSCALE], status[LOSS_SCALE]) =
            (1.0, if policy.scales_loss { FIRST_SCALE } else { 1.0 });
        let factors = Buffer::zeros(rows, device);
        let norms = Buffer::zeros(rows, device);
        Self { rows, policy, factors, norms, status: Buffer::from_values(&status, device) }
    }

    /// The policy that it follows.
    pub fn policy(&self) -> Policy {
        self.policy
    }

    /// What the next loss must be multiplied by, if losses are scaled. Of shape `[1]`.
    pub fn loss_scale(&self) -> Option<Tensor<1>> {
        self.policy.scales_loss.then(|| self.status.tensor().narrow(0, LOSS_SCALE, 1))
    }

    /// Judges a step by its losses and gradient norms; a norm too large for `f32` counts as not
    /// finite. If the policy may skip steps, it then undoes the loss scale, or zeroes the gradients of
    /// a step that is held back.
    ///
    /// # Shapes
    /// - `losses`: `[rows, 1]`
    pub fn inspect(&mut self, gradients: &mut Rows, losses: &Rows, step: u64) -> Result<()> {
        if [losses.rows(), losses.width()] != [self.rows, 1] {
            let got = format!("[{}, {}]", losses.rows(), losses.width());
            return Err(Error::mismatch("inspect", format!("losses of [{}, 1]", self.rows), got));
        }
        let squares = Squares::of(gradients, self.rows)?;
        let losses = losses.only_segment("inspect")?;
        let [step_low, step_high] =
            [step % (1 << EXACT_BITS), step >> EXACT_BITS].map(|half| half as f32);
        let case = Case {
            rows: self.rows,
            parts: squares.parts,
            loss_stride: losses.stride,
            step_low,
            step_high,
        };
        let kernel = Judge { case, policy: self.policy };
        launch(
            kernel,
            [&mut self.factors, &mut self.norms, &mut self.status],
            [&squares.sums, &losses.buffer],
        );
        self.unscale(gradients)
    }

    /// Does to other gradients of the same step what [`inspect`](Self::inspect) did to those that it judged.
    pub fn unscale(&self, gradients: &mut Rows) -> Result<()> {
        if !self.policy.may_skip() {
            return Ok(());
        }
        for_pieces([gradients], [], Reach::alike, |Piece { stride, .. }, gradients, []| {
            launch(Unscale { len: self.rows * stride }, gradients, [&self.status]);
        })
    }

    /// Takes each row's norm anew, and sets its factor to `min(1, max_norm / (norm + 1e-6))`.
    pub fn clip(&mut self, gradients: &Rows, max_norm: f32) -> Result<()> {
        let squares = Squares::of(gradients, self.rows)?;
        let kernel = Clip { rows: self.rows, parts: squares.parts, max_norm };
        launch(kernel, [&mut self.factors, &mut self.norms], [&squares.sums]);
        Ok(())
    }

    /// Multiplies each row of `gradients` by its factor, for an optimizer that does not do so itself.
    pub fn apply_factors(&self, gradients: &mut Rows) -> Result<()> {
        let factors = self.factors.tensor().clamp_min(0.0).unsqueeze_dim::<2>(1);
        gradients.map(|values| values * factors.clone())
    }

    /// `changed` after a good step, and `unchanged` after one that was held back.
    pub fn choose(&self, changed: Tensor<2>, unchanged: Tensor<2>) -> Tensor<2> {
        let is_held = self.status.tensor().narrow(0, UNSCALE, 1).reshape([1, 1]).equal_elem(0.0);
        changed.mask_where(is_held.expand(unchanged.dims()), unchanged)
    }

    /// The norms that it last saw. Waits for the device.
    pub fn norms(&self) -> Result<Vec<f32>> {
        self.norms.read()
    }

    /// Waits for the device.
    pub fn status(&self) -> Result<Status> {
        let status = self.status.read()?;
        let step = status[FAULT_STEP] as u64 | (status[FAULT_STEP + 1] as u64) << EXACT_BITS;
        Ok(Status {
            fault: (status[FAULT_ROW] as usize).checked_sub(1).map(|row| Fault { row, step }),
            is_held: status[UNSCALE] == 0.0,
            skipped: status[SKIPPED] as u64,
            loss_scale: status[LOSS_SCALE],
        })
    }

    /// Everything that it remembers: the status and the norms.
    pub fn save(&self) -> Result<(Vec<f32>, Vec<f32>)> {
        Ok((self.status.read()?, self.norms.read()?))
    }

    /// Goes back to what [`save`](Self::save) returned. If losses were scaled then, they go on
    /// being scaled, as `bf16` losses are in older runs.
    pub fn restore(&mut self, status: &[f32], norms: &[f32]) -> Result<()> {
        if (status.len(), norms.len()) != (STATUS_LEN, self.rows) {
            return Err(Error::mismatch(
                "restore a guard",
                STATUS_LEN + self.rows,
                status.len() + norms.len(),
            ));
        }
        self.policy.scales_loss |= status[LOSS_SCALE] != 1.0;
        let device = self.norms.tensor().device();
        (self.status, self.norms) =
            (Buffer::from_values(status, &device), Buffer::from_values(norms, &device));
        Ok(())
    }

    pub(super) fn rows(&self) -> usize {
        self.rows
    }
}
