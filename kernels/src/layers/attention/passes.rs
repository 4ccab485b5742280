//! Both passes as kernels, which hand over to the code of their device.

use cubecl::prelude::*;

use super::choice::Plan;
use super::limits::Limits;
use super::portable::{self, FragmentSums, PlainSums};
use super::{Sizes, cpu, ptx};
use crate::cpu::matmul::Factors;
use crate::launch::{Buffer, Gpu, Kernel, launch};
use crate::ptx::{Generation, Map, Region};

#[derive(Clone, Copy)]
pub(super) struct Passes {
    pub(super) sizes: Sizes,
    /// On the CPU.
    pub(super) factors: Factors,
    /// A GPU has one.
    pub(super) plan: Option<Plan>,
}

/// What the forward pass leaves.
pub(super) struct Attended {
    pub(super) output: Buffer,
    /// With the table of limits after them, if there is one.
    log_sums: Buffer,
}

impl Passes {
    pub(super) fn forward(self, qkv: &Buffer, limits: &Limits) -> Attended {
        let Sizes { sequences, length, .. } = self.sizes;
        let device = qkv.device();
        let len = sequences * length * self.sizes.width();
        let mut output = Buffer::scratch_of(len, qkv.dtype(), &device);
        let tabulated = if self.sizes.is_limited { sequences } else { 0 };
        let mut log_sums = Buffer::scratch(self.sizes.first_keys_start(tabulated), &device);
        if self.sizes.is_limited {
            limits.tabulate(self.sizes, &mut log_sums);
        }
        launch(Forward(self), [&mut output, &mut log_sums], [qkv]);
        Attended { output, log_sums }
    }

    /// The gradient of `qkv`.
    pub(super) fn backward(self, qkv: &Buffer, attended: &Attended, upstream: &Buffer) -> Buffer {
        let Sizes { sequences, length, .. } = self.sizes;
        let device = qkv.device();
        let len = sequences * length * self.sizes.columns();
        let mut gradient = Buffer::scratch_of(len, qkv.dtype(), &device);
        let mut deltas = Buffer::scratch(self.sizes.statistics_len(), &device);
        let reads = [qkv, &attended.output, upstream, &attended.log_sums];
        launch(Backward(self), [&mut gradient, &mut deltas], reads);
        gradient
    }
}

struct Forward(Passes);

impl Kernel<2, 1> for Forward {
    fn cpu(&self, [output, log_sums]: [&mut [f32]; 2], [qkv]: [&[f32]; 1]) {
        let (log_sums, limits) = log_sums.split_at_mut(self.0.sizes.statistics_len());
        cpu::forward(self.0.sizes, self.0.factors, output, log_sums, qkv, limits);
    }

    fn gpu(&self, gpu: &Gpu, [output, log_sums]: [BufferArg; 2], [qkv]: [BufferArg; 1]) {
        let sizes = self.0.sizes;
        let buffers = [output, log_sums, qkv];
        match self.0.plan.expect("a GPU without a plan does not get here") {
            Plan::Ptx(it @ Generation::Hopper) => ptx::forward::<Map>(gpu, sizes, it, buffers),
            Plan::Ptx(it @ Generation::Ampere) => ptx::forward::<Region>(gpu, sizes, it, buffers),
            Plan::Portable { forward, .. } if forward.cores.is_some() => {
                portable::forward::<FragmentSums>(gpu, sizes, forward, buffers);
            }
            Plan::Portable { forward, .. } => {
                portable::forward::<PlainSums>(gpu, sizes, forward, buffers);
            }
        }
    }
}

struct Backward(Passes);

impl Kernel<2, 4> for Backward {
    fn cpu(&self, [gradient, _]: [&mut [f32]; 2], [qkv, output, upstream, log_sums]: [&[f32]; 4]) {
        let (log_sums, limits) = log_sums.split_at(self.0.sizes.statistics_len());
        let recorded = cpu::Recorded { qkv, output, upstream, log_sums };
        cpu::backward(self.0.sizes, self.0.factors, gradient, recorded, limits);
    }

    fn gpu(
        &self,
        gpu: &Gpu,
        [gradient, deltas]: [BufferArg; 2],
        [qkv, output, upstream, log_sums]: [BufferArg; 4],
    ) {
        let sizes = self.0.sizes;
        let buffers = [gradient, deltas, qkv, output, upstream, log_sums];
        match self.0.plan.expect("a GPU without a plan does not get here") {
            Plan::Ptx(it @ Generation::Hopper) => ptx::backward::<Map>(gpu, sizes, it, buffers),
            Plan::Ptx(it @ Generation::Ampere) => ptx::backward::<Region>(gpu, sizes, it, buffers),
            Plan::Portable { backward, .. } if backward.cores.is_some() => {
                portable::backward::<FragmentSums>(gpu, sizes, backward, buffers);
            }
            Plan::Portable { backward, .. } => {
                portable::backward::<PlainSums>(gpu, sizes, backward, buffers);
            }
        }
    }
}
