//! The kernels that work on the nodes' rows.

use burn::tensor::Device;
use manynode::{Error, Key, Mask, Precision, Result, Rows};
use manynode_kernels::control::{Control, OBSERVATIONS, Perceptron, roll_out};
use manynode_kernels::{
    self as kernels, Codec, Feedback, Guard, OuterSgd, Policy, Reduction, Tiling,
};
use manynode_kernels::{Fold, MiniFloat, Operand, Operation, Rounding, RowStep, Rule, Step};

use super::{Case, Results, random_values};

const NODES: usize = 5;
const WIDTH: usize = 9000;

pub(super) const CASES: [Case; 11] = [
    Case { name: "means of rows", compute: means },
    Case { name: "masked means", compute: masked_means },
    Case { name: "robust means", compute: robust_means },
    Case { name: "arithmetic on rows", compute: arithmetic },
    Case { name: "outer step", compute: outer_step },
    Case { name: "optimizers and clipping", compute: optimizers },
    Case { name: "values that are not finite", compute: faults },
    Case { name: "compression", compute: compression },
    Case { name: "cosine transform", compute: cosine_transform },
    Case { name: "noise", compute: noise },
    Case { name: "episodes", compute: episodes },
];

fn random_rows(seed: u64, rows: usize, device: &Device) -> Result<Rows> {
    Ok(Rows::from_values(rows, &random_values(seed, rows * WIDTH), device)?)
}

fn everyone(nodes: usize) -> [Vec<usize>; 1] {
    [(0..nodes).collect()]
}

fn means(device: &Device, _: Precision) -> Result<Results> {
    let mut results = Vec::new();
    // Many rows are summed by teams of threads, and few by single ones.
    for nodes in [NODES, 70] {
        let mut rows = random_rows(0, nodes, device)?;
        results.push(kernels::reduce(&rows, &Reduction::sparse_mean(&everyone(nodes)))?.to_vec()?);
        kernels::all_reduce(&mut rows, &Reduction::mean(&[vec![0, 2], vec![1, 4]]))?;
        kernels::scale(&mut rows, 0.5)?;
        rows.combine(0.5, 2.0, &random_rows(1, nodes, device)?)?;
        results.push(rows.to_vec()?);
        kernels::all_reduce(&mut rows, &Reduction::mean(&everyone(nodes)))?;
        results.push(rows.to_vec()?);
    }
    Ok(results)
}

fn masked_means(device: &Device, _: Precision) -> Result<Results> {
    let key = Key::new(0);
    let mut rows = random_rows(0, NODES, device)?;
    for mask in [Mask::random(key, 0.1), Mask::slice(key, 2, 7), Mask::listed([3, 4000])] {
        kernels::masked_reduce(&mut rows, &Reduction::mean(&everyone(NODES)), &mask)?;
    }
    Ok(vec![rows.to_vec()?])
}

fn robust_means(device: &Device, _: Precision) -> Result<Results> {
    let members = &everyone(NODES)[0];
    let mut rows = random_rows(0, NODES, device)?;
    let trimmed = kernels::trimmed_mean(&rows, members, 1)?;
    let median_norm = kernels::trimmed_mean(&rows.norms()?, members, NODES)?;
    rows.clip_norms(&median_norm)?;
    let clipped = rows.to_vec()?;
    rows.set_norms(&median_norm)?;
    Ok(vec![trimmed.to_vec()?, median_norm.to_vec()?, clipped, rows.to_vec()?])
}

fn arithmetic(device: &Device, _: Precision) -> Result<Results> {
    let mut positive = random_rows(0, NODES, device)?;
    kernels::apply(&mut positive, Operation::Add, Operand::Number(2.0))?;
    let shared = positive.row(1)?;
    let mut results = Vec::new();
    for &operation in Operation::ALL {
        let mut rows = positive.clone();
        kernels::apply(&mut rows, operation, Operand::Rows(&shared))?;
        results.push(rows.to_vec()?);
    }
    for how in [Fold::Sum, Fold::Maximum, Fold::Minimum] {
        results.push(kernels::fold(&positive, how)?.to_vec()?);
    }
    Ok(results)
}

fn outer_step(device: &Device, _: Precision) -> Result<Results> {
    let mut rows = random_rows(0, NODES, device)?;
    let mut shared = random_rows(1, 1, device)?;
    let mut velocity = random_rows(2, 1, device)?;
    let sgd = OuterSgd { lr: 0.7, momentum: 0.9, nesterov: true, weight_decay: 0.1 };
    kernels::outer_step(
        &mut rows,
        &mut shared,
        &mut velocity,
        &Reduction::mean(&everyone(NODES)),
        sgd,
    )?;
    Ok(vec![rows.to_vec()?, shared.to_vec()?, velocity.to_vec()?])
}

fn optimizers(device: &Device, _: Precision) -> Result<Results> {
    let rules = [
        Rule::Sgd { momentum: 0.9, nesterov: true },
        Rule::Adam { betas: [0.9, 0.99], eps: 1e-4, decoupled: true },
        Rule::Timescale {
            betas: [0.99, 0.9],
            eps: 1e-4,
            of_gradient: 0.3,
            of_mean: 0.7,
            is_first: true,
        },
        Rule::RmsProp { alpha: 0.9, eps: 1e-4 },
    ];
    let losses = Rows::zeros(NODES, 1, device)?;
    let mut results = Vec::new();
    for rule in rules {
        let mut params = random_rows(0, NODES, device)?;
        let mut moments = vec![params.zeros_like(NODES)?; rule.moments()];
        let mut guard = Guard::new(NODES, Policy { skips: true, scales_loss: false }, device);
        for count in 1..=2 {
            let mut gradients = random_rows(count, NODES, device)?;
            guard.inspect(&mut gradients, &losses, count)?;
            guard.clip(&gradients, 20.0)?;
            let rows = [Some(RowStep { lr: 0.1, count }); NODES];
            let step =
                Step { rule, weight_decay: 0.1, decayed: 77, rows: &rows, guard: Some(&guard) };
            kernels::optimizer_step(
                &mut params,
                &gradients,
                &mut Vec::from_iter(&mut moments),
                step,
            )?;
        }
        results.extend([params.to_vec()?, guard.norms()?]);
    }
    Ok(results)
}

/// A compiler that takes every float for finite would let these through.
fn faults(device: &Device, _: Precision) -> Result<Results> {
    let mut faulty_rows = Vec::new();
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let values = [1.0, 1.0, bad];
        for [gradients, losses] in [[values, [1.0; 3]], [[1.0; 3], values]] {
            let mut guard = Guard::new(3, Policy::default(), device);
            let losses = Rows::from_values(3, &losses, device)?;
            guard.inspect(&mut Rows::from_values(3, &gradients, device)?, &losses, 1)?;
            faulty_rows.push(guard.status()?.fault.map_or(-1.0, |fault| fault.row as f32));
        }
    }
    Ok(vec![faulty_rows])
}

fn compression(device: &Device, _: Precision) -> Result<Results> {
    // Whole numbers from 0 to 7 never lie near the middle between two of four levels.
    let whole: Vec<_> =
        random_values(0, NODES * WIDTH).iter().map(|it| (4.0 * it + 4.0).floor()).collect();
    let mut levels = Rows::from_values(NODES, &whole, device)?;
    let codec = Codec { run: 500, density: 1.0, rounding: Rounding::Levels { bits: 2 } };
    kernels::compress(&mut levels, &everyone(NODES)[0], codec, None)?;
    let whole = Rows::from_values(NODES, &whole, device)?.view(0..NODES, 0..WIDTH)?;
    let bin_means =
        kernels::quantise_to_bin_means(whole, 2)?.try_into_vec_as().map_err(Error::device)?;
    let mut results = vec![levels.to_vec()?, bin_means];
    for rounding in
        [Rounding::Mini(MiniFloat::E4M3), Rounding::Mini(MiniFloat::E2M1), Rounding::Sign]
    {
        let mut rows = random_rows(0, NODES, device)?;
        let codec = Codec { run: 32, density: 1.0, rounding };
        kernels::compress(&mut rows, &everyone(NODES)[0], codec, None)?;
        results.push(rows.to_vec()?);
    }
    for rounding in [Rounding::Exact, Rounding::F16, Rounding::Bf16] {
        let mut rows = random_rows(0, NODES, device)?;
        let mut residual = rows.zeros_like(NODES)?;
        let codec = Codec { run: 4096, density: 0.03, rounding };
        let feedback = Feedback { residual: &mut residual, decay: 1.0 };
        kernels::compress(&mut rows, &everyone(NODES)[0], codec, Some(feedback))?;
        results.extend([rows.to_vec()?, residual.to_vec()?]);
    }
    Ok(results)
}

fn cosine_transform(device: &Device, _: Precision) -> Result<Results> {
    let tiling = Tiling::new(&[90, WIDTH / 90], 32);
    let coefficients = tiling.dct(random_rows(0, NODES, device)?.view(0..NODES, 0..WIDTH)?)?;
    let largest = tiling.keep_largest(coefficients.clone(), 8)?;
    let tensors = [coefficients, tiling.inverse_dct(largest)?];
    tensors.into_iter().map(|tensor| tensor.try_into_vec_as().map_err(Error::device)).collect()
}

fn noise(device: &Device, _: Precision) -> Result<Results> {
    let centre = random_rows(0, 1, device)?;
    let terms = [(Key::new(1), 0.5), (Key::new(2), -0.25)];
    Ok(vec![
        kernels::perturb(&centre, &terms)?.to_vec()?,
        kernels::recombine(&centre, &terms)?.to_vec()?,
    ])
}

/// Short episodes, since rounding errors grow along one.
fn episodes(device: &Device, _: Precision) -> Result<Results> {
    let policy = Perceptron {
        sizes: vec![4, 2],
        is_relu: true,
        shift: [0.0; OBSERVATIONS],
        scale: [1.0; OBSERVATIONS],
    };
    let members = Rows::from_values(NODES, &random_values(0, NODES * 10), device)?;
    let episodes = roll_out(Control::CartPole, &policy, &members, &[[0.0, 0.0, 0.15, 0.5]])?;
    let rewards = episodes.iter().map(|episode| episode.reward).collect();
    Ok(vec![rewards, episodes.iter().flat_map(|episode| episode.sums).collect()])
}
