//! Each kernel beside a plain in-place pass over the same buffers, and beside Burn's own operations.

use std::time::Duration;

use burn::tensor::{Device, Distribution, Tensor};
use manynode::{Key, Mask, Result, Rows};
use manynode_kernels::device::is_cpu;
use manynode_kernels::{self as kernels, Guard, OuterSgd, Policy, Reduction, RowStep, Rule, Step};
use serde::Serialize;

use super::timing::{Spread, Timer};
use crate::cli::output;

/// Few wide rows, a middle, and many narrow ones; each is 64 MB, which every device can bind.
const SIZES: [[usize; 2]; 3] = [[8, 2_000_000], [64, 250_000], [1024, 15_625]];
const SAMPLES: u32 = 15;
const BURN_SAMPLES: usize = 3;
const MASKED_SHARE: f64 = 0.05;

#[derive(Serialize)]
pub(super) struct KernelResult {
    pub(super) kernel: &'static str,
    pub(super) nodes: usize,
    pub(super) width: usize,
    /// The bytes that the operation must read and write, over its time.
    pub(super) gb_per_second: Spread,
    pub(super) in_place_gb_per_second: Spread,
    /// The median ratio of the two above, taken sample by sample.
    pub(super) share: f64,
    pub(super) burn_gb_per_second: Spread,
}

/// The buffers of one kernel, as rows and as Burn's tensors.
struct Buffers<T> {
    fleet: Vec<T>,
    single: [T; 2],
}

struct Context {
    mean: Reduction,
    steps: Vec<Option<RowStep>>,
    guard: Guard,
}

struct Case {
    name: &'static str,
    /// The buffers with a row for each node.
    buffers: usize,
    /// How many times it must move one such buffer, and one single row.
    traffic: [f64; 2],
    ours: fn(&mut Buffers<Rows>, &mut Context) -> Result<()>,
    burn: fn(&mut Buffers<Tensor<2>>),
}

const CASES: [Case; 5] = [
    Case {
        name: "all-reduce",
        buffers: 1,
        traffic: [2.0, 0.0],
        ours: |it, context| Ok(kernels::all_reduce(&mut it.fleet[0], &context.mean)?),
        burn: burn_all_reduce,
    },
    Case {
        name: "outer-step",
        buffers: 1,
        traffic: [2.0, 4.0],
        ours: outer_step,
        burn: burn_outer_step,
    },
    Case { name: "adamw", buffers: 4, traffic: [7.0, 0.0], ours: adamw, burn: burn_adamw },
    Case {
        name: "norm",
        buffers: 1,
        traffic: [1.0, 0.0],
        ours: |it, context| Ok(context.guard.clip(&it.fleet[0], 1.0)?),
        burn: |it| it.single[0] = it.fleet[0].clone().square().sum_dim(1).sqrt(),
    },
    Case {
        name: "masked-mean",
        buffers: 1,
        traffic: [2.0 * MASKED_SHARE, 0.0],
        ours: masked_mean,
        burn: burn_masked_mean,
    },
];

pub(super) fn names() -> Vec<&'static str> {
    CASES.iter().map(|case| case.name).collect()
}

pub(super) fn measure(
    device: &Device,
    budget: Duration,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<KernelResult>> {
    let wanted = CASES.iter().filter(|case| is_wanted(case.name));
    wanted
        .flat_map(|case| SIZES.map(|size| (case, size)))
        .map(|(case, size)| case.measure(size, device, budget))
        .collect()
}

impl Case {
    fn measure(
        &self,
        [nodes, width]: [usize; 2],
        device: &Device,
        budget: Duration,
    ) -> Result<KernelResult> {
        output::note(format!("measuring {} on {nodes} x {width}", self.name));
        let tensor = |rows| Tensor::random([rows, width], Distribution::Uniform(0.5, 1.0), device);
        let mut tensors = Buffers {
            fleet: (0..self.buffers).map(|_| tensor(nodes)).collect(),
            single: [tensor(1), tensor(1)],
        };
        let shape = Rows::zeros(nodes, width, device)?;
        let copy = |tensor: &Tensor<2>| -> Result<Rows> {
            let mut rows = shape.zeros_like(tensor.dims()[0])?;
            rows.assign(0, 0, tensor.clone())?;
            Ok(rows)
        };
        let single = [copy(&tensors.single[0])?, copy(&tensors.single[1])?];
        let mut rows =
            Buffers { fleet: tensors.fleet.iter().map(copy).collect::<Result<_>>()?, single };
        let mut context = Context {
            mean: Reduction::mean(&[(0..nodes).collect()]),
            steps: vec![Some(RowStep { lr: 1e-3, count: 10 }); nodes],
            guard: Guard::new(nodes, Policy::default(), device),
        };

        let mut ours = |rows: &mut Buffers<Rows>| (self.ours)(rows, &mut context);
        let in_place = |rows: &mut Buffers<Rows>| {
            rows.fleet.iter_mut().for_each(|buffer| kernels::scale(buffer, 1.0));
            Ok(())
        };
        let mut burn = || {
            (self.burn)(&mut tensors);
            Ok(())
        };
        let sample = budget / (2 * SAMPLES);
        let timers = [
            Timer::new(device, sample, || ours(&mut rows))?,
            Timer::new(device, sample, || in_place(&mut rows))?,
        ];
        let row_gb = (width * size_of::<f32>()) as f64 / 1e9;
        let moved = (self.traffic[0] * nodes as f64 + self.traffic[1]) * row_gb;
        let passed = (2 * self.buffers * nodes) as f64 * row_gb;
        // The two take turns, so that both see the machine in the same mood.
        let pair = |_| {
            Ok((
                moved / timers[0].seconds(|| ours(&mut rows))?,
                passed / timers[1].seconds(|| in_place(&mut rows))?,
            ))
        };
        let pairs: Vec<_> = (0..SAMPLES).map(pair).collect::<Result<_>>()?;
        let burn_timer = Timer::new(device, sample, &mut burn)?;
        let of_burn: Vec<_> = (0..BURN_SAMPLES)
            .map(|_| Ok(moved / burn_timer.seconds(&mut burn)?))
            .collect::<Result<_>>()?;
        Ok(KernelResult {
            kernel: self.name,
            nodes,
            width,
            gb_per_second: Spread::of(pairs.iter().map(|pair| pair.0)),
            in_place_gb_per_second: Spread::of(pairs.iter().map(|pair| pair.1)),
            share: Spread::of(pairs.iter().map(|(ours, in_place)| ours / in_place)).median,
            burn_gb_per_second: Spread::of(of_burn),
        })
    }
}

/// Sets every row to `row`. On a GPU `repeat_dim` only makes a view, which must still be written.
fn fill(rows: &mut Tensor<2>, row: Tensor<2>) {
    let [nodes, width] = rows.dims();
    let repeated = row.repeat_dim(0, nodes);
    match is_cpu(&rows.device()) {
        true => *rows = repeated,
        false => rows.inplace(|rows| rows.slice_assign([0..nodes, 0..width], repeated)),
    }
}

fn burn_all_reduce(Buffers { fleet, .. }: &mut Buffers<Tensor<2>>) {
    let mean = fleet[0].clone().mean_dim(0);
    fill(&mut fleet[0], mean);
}

fn outer_step(
    Buffers { fleet, single: [shared, velocity] }: &mut Buffers<Rows>,
    context: &mut Context,
) -> Result<()> {
    // With no rate, repeats neither blow up nor sink into the slow subnormal numbers.
    let sgd = OuterSgd { lr: 0.0, momentum: 0.9, nesterov: true, weight_decay: 0.1 };
    Ok(kernels::outer_step(&mut fleet[0], shared, velocity, &context.mean, sgd)?)
}

fn burn_outer_step(Buffers { fleet, single: [shared, velocity] }: &mut Buffers<Tensor<2>>) {
    let gradient = shared.clone() - fleet[0].clone().mean_dim(0);
    *velocity = velocity.clone() * 0.9 + gradient.clone();
    *shared = shared.clone() - (gradient + velocity.clone() * 0.9) * 0.7;
    fill(&mut fleet[0], shared.clone());
}

fn adamw(buffers: &mut Buffers<Rows>, context: &mut Context) -> Result<()> {
    let [params, gradients, mean, square] = &mut buffers.fleet[..] else {
        unreachable!("AdamW has four buffers")
    };
    let rule = Rule::Adam { betas: [0.9, 0.999], eps: 1e-8, decoupled: true };
    let step = Step {
        rule,
        weight_decay: 0.01,
        decayed: params.width(),
        rows: &context.steps,
        guard: Some(&context.guard),
    };
    Ok(kernels::optimizer_step(params, gradients, &mut [mean, square], step)?)
}

fn burn_adamw(buffers: &mut Buffers<Tensor<2>>) {
    let [params, gradients, mean, square] = &mut buffers.fleet[..] else {
        unreachable!("AdamW has four buffers")
    };
    mean.inplace(|mean| mean * 0.9 + gradients.clone() * 0.1);
    square.inplace(|square| square * 0.999 + gradients.clone().square() * 0.001);
    params.inplace(|params| {
        params * (1.0 - 1e-5) - mean.clone() * 1.5e-3 / (square.clone().sqrt() * 10.0 + 1e-8)
    });
}

fn masked_mean(buffers: &mut Buffers<Rows>, context: &mut Context) -> Result<()> {
    let mask = Mask::random(Key::new(0), MASKED_SHARE);
    Ok(kernels::masked_reduce(&mut buffers.fleet[0], &context.mean, &mask).map(drop)?)
}

fn burn_masked_mean(Buffers { fleet, single }: &mut Buffers<Tensor<2>>) {
    let mask = single[0]
        .random_like(Distribution::Default)
        .lower_elem(MASKED_SHARE)
        .expand(fleet[0].dims());
    let mean = fleet[0].clone().mean_dim(0).expand(fleet[0].dims());
    fleet[0].inplace(|rows| rows.mask_where(mask, mean));
}
