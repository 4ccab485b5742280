//! The kernels that are measured, each with the same operation built from Burn's.

use burn::tensor::{Distribution, Tensor};
use manynode::{Key, Mask, Result, Rows};
use manynode_kernels::device::is_cpu;
use manynode_kernels::{self as kernels, Codec, OuterSgd, Reduction, Rounding, Rule, Step, Tiling};

use super::kernels::{Buffers, Case, Context};

const MASKED_SHARE: f64 = 0.05;

pub(super) const CASES: [Case; 9] = [
    Case {
        name: "all-reduce",
        buffers: 1,
        traffic: [2.0, 0.0],
        ours: |it, context| Ok(kernels::all_reduce(&mut it.fleet[0], &context.mean)?),
        burn: Some(burn_all_reduce),
    },
    Case {
        name: "outer-step",
        buffers: 1,
        traffic: [2.0, 4.0],
        ours: outer_step,
        burn: Some(burn_outer_step),
    },
    Case { name: "adamw", buffers: 4, traffic: [7.0, 0.0], ours: adamw, burn: Some(burn_adamw) },
    Case {
        name: "norm",
        buffers: 1,
        traffic: [1.0, 0.0],
        ours: |it, context| Ok(context.guard.clip(&it.fleet[0], 1.0)?),
        burn: Some(|it| it.single[0] = it.fleet[0].clone().square().sum_dim(1).sqrt()),
    },
    Case {
        name: "masked-mean",
        buffers: 1,
        traffic: [2.0 * MASKED_SHARE, 0.0],
        ours: masked_mean,
        burn: Some(burn_masked_mean),
    },
    Case {
        name: "quantise",
        buffers: 1,
        traffic: [2.0, 0.0],
        ours: quantise,
        burn: Some(burn_quantise),
    },
    Case { name: "top-k", buffers: 2, traffic: [4.0, 0.0], ours: top_k, burn: None },
    Case { name: "dct", buffers: 1, traffic: [2.0, 0.0], ours: dct, burn: Some(burn_dct) },
    Case {
        name: "sparse-mean",
        buffers: 1,
        traffic: [1.0, 1.0],
        ours: sparse_mean,
        burn: Some(burn_sparse_mean),
    },
];

/// Sets every row to `row`. On a GPU `repeat_dim` only makes a view, which must still be written.
fn fill(rows: &mut Tensor<2>, row: Tensor<2>) {
    let [nodes, width] = rows.dims();
    let repeated = row.repeat_dim(0, nodes);
    if is_cpu(&rows.device()) {
        *rows = repeated
    } else {
        rows.inplace(|rows| rows.slice_assign([0..nodes, 0..width], repeated))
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

fn all_rows(rows: &Rows) -> Vec<usize> {
    (0..rows.rows()).collect()
}

fn quantise(Buffers { fleet, .. }: &mut Buffers<Rows>, _: &mut Context) -> Result<()> {
    let codec = Codec { run: 256, density: 1.0, rounding: Rounding::Levels { bits: 8 } };
    let rows = all_rows(&fleet[0]);
    Ok(kernels::compress(&mut fleet[0], &rows, codec, None)?)
}

fn burn_quantise(Buffers { fleet, .. }: &mut Buffers<Tensor<2>>) {
    let dims = fleet[0].dims();
    let blocks = fleet[0].clone().reshape([-1, 256]);
    let least = blocks.clone().min_dim(1);
    let step = (blocks.clone().max_dim(1) - least.clone()) / 255.0;
    fleet[0] = (((blocks - least.clone()) / step.clone()).round() * step + least).reshape(dims);
}

/// With a copy first, so that every repeat has dense values to choose from.
fn top_k(Buffers { fleet, .. }: &mut Buffers<Rows>, _: &mut Context) -> Result<()> {
    let [source, values] = &mut fleet[..] else { unreachable!("top-k has two buffers") };
    values.copy_from(source)?;
    Ok(kernels::compress(
        values,
        &all_rows(source),
        Codec { run: 4096, density: 0.03, rounding: Rounding::Exact },
        None,
    )?)
}

/// Every width that is measured makes a matrix of this many columns.
const DCT_COLUMNS: usize = 200;
const DCT_SIDE: usize = 50;

fn dct(Buffers { fleet, .. }: &mut Buffers<Rows>, _: &mut Context) -> Result<()> {
    let nodes = fleet[0].rows();
    let width = fleet[0].width();
    Ok(Tiling::new(&[width / DCT_COLUMNS, DCT_COLUMNS], DCT_SIDE)
        .dct(fleet[0].view(0..nodes, 0..width)?)
        .map(drop)?)
}

fn burn_dct(Buffers { fleet, single }: &mut Buffers<Tensor<2>>) {
    let height = fleet[0].dims()[1] / DCT_COLUMNS;
    let side = (1..=DCT_SIDE).rfind(|&side| height.is_multiple_of(side)).unwrap_or(1);
    let basis = |side: usize| single[1].clone().narrow(1, 0, side * side).reshape([side, side]);
    let across = fleet[0].clone().reshape([-1, DCT_SIDE as i64]).matmul(basis(DCT_SIDE));
    single[0] = basis(side)
        .unsqueeze::<3>()
        .matmul(across.reshape([-1, side as i64, DCT_COLUMNS as i64]))
        .flatten(0, 1);
}

fn sparse_mean(Buffers { fleet, .. }: &mut Buffers<Rows>, _: &mut Context) -> Result<()> {
    Ok(kernels::reduce(&fleet[0], &Reduction::sparse_mean(&[all_rows(&fleet[0])])).map(drop)?)
}

fn burn_sparse_mean(Buffers { fleet, single }: &mut Buffers<Tensor<2>>) {
    let senders = fleet[0].clone().not_equal_elem(0.0).float().sum_dim(0).clamp_min(1.0);
    single[0] = fleet[0].clone().sum_dim(0) / senders;
}
