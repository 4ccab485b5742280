//! A mixture of experts against a plain loop in `f64`, and against itself where it must not differ.

use burn::tensor::{DType, Device, Tensor, TensorData};
use manynode_kernels::layers::{Balance, Experts, Parameters, Weight};
use manynode_kernels::{Block, Error, Precision, Rows};
use manynode_testkit::{Test, assert_close, tests, values};

use crate::exact::{Exact, dot, log_sum_exp};
use crate::families::with_each_family;
use crate::layer_case::{Case, NODES, Node, is_thorough, read};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: experts_are_exact,
        the_balancing_loss_of_two_layers_is_exact,
        padding_adds_nothing_to_the_balance_or_its_gradient,
        experts_that_tie_are_taken_in_order,
        a_token_that_is_not_a_number_spoils_no_other,
        recomputed_experts_give_the_same_bits,
        frozen_experts_serve_all_nodes_and_single_tokens,
    ]
}

pub(crate) fn tests_of_families() -> Vec<Test> {
    tests![Gpu: every_family_multiplies_for_experts]
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    tokens: usize,
    width: usize,
    hidden: usize,
    experts: usize,
    active: usize,
    renormalises: bool,
}

/// It has fewer choices than experts, so some get no token.
const SPARSE: Shape =
    Shape { tokens: 3, width: 7, hidden: 5, experts: 8, active: 2, renormalises: true };
/// On a GPU its experts take several tiles each.
const BUSY: Shape =
    Shape { tokens: 90, width: 12, hidden: 8, experts: 5, active: 3, renormalises: false };

/// What the plain loop makes of one node's tokens.
struct Mixed {
    output: Vec<Exact>,
    loads: Vec<f64>,
    probabilities: Vec<Exact>,
}

impl Shape {
    fn dims(self) -> [Vec<usize>; 3] {
        let Self { width, hidden, experts, .. } = self;
        [vec![experts, width], vec![experts, 2 * hidden, width], vec![experts, width, hidden]]
    }

    /// The router keeps `f32`, so that rounding changes no choice.
    fn layer(self, [router, gate_and_up, down]: [Weight; 3]) -> Experts {
        let Self { active, renormalises, .. } = self;
        Experts { router: router.at(Precision::F32), gate_and_up, down, active, renormalises }
    }

    /// Each weight of `nodes` nodes, as `[nodes, values]`.
    fn weights(self, nodes: usize, device: &Device) -> [Tensor<2>; 3] {
        [0, 1, 2].map(|at| random(at, [nodes, self.dims()[at].iter().product()], device))
    }

    fn stacked(self, weights: &[Tensor<2>; 3]) -> [Weight; 3] {
        [0, 1, 2].map(|at| Weight::stack(weights[at].clone(), &self.dims()[at]))
    }

    fn mix(self, input: &[Exact], [router, gate_and_up, down]: [&[Exact]; 3]) -> Mixed {
        let Self { width, hidden, experts, active, .. } = self;
        let zero = Exact::new(0.0);
        let mut mixed = Mixed {
            output: Vec::new(),
            loads: vec![0.0; experts],
            probabilities: vec![zero; experts],
        };
        for token in input.chunks(width) {
            let logits: Vec<_> = router.chunks(width).map(|row| dot(row, token)).collect();
            let total = log_sum_exp(&logits);
            let shares: Vec<_> = logits.iter().map(|&logit| (logit - total).exp()).collect();
            let mut order: Vec<_> = (0..experts).collect();
            order.sort_by(|&left, &right| logits[right].value.total_cmp(&logits[left].value));
            let chosen: Exact = order[..active].iter().map(|&expert| shares[expert]).sum();
            let mut sums = vec![zero; width];
            for &expert in &order[..active] {
                let rows = gate_and_up.chunks(width).skip(expert * 2 * hidden).take(2 * hidden);
                let both: Vec<_> = rows.map(|row| dot(row, token)).collect();
                let swiglu =
                    |at: usize| both[at] / ((zero - both[at]).exp() + 1.0) * both[hidden + at];
                let inner: Vec<_> = (0..hidden).map(swiglu).collect();
                let gate = if self.renormalises { shares[expert] / chosen } else { shares[expert] };
                for (sum, row) in sums.iter_mut().zip(down.chunks(hidden).skip(expert * width)) {
                    *sum = *sum + gate * dot(row, &inner);
                }
                mixed.loads[expert] += 1.0;
            }
            mixed.output.extend(sums);
            mixed.probabilities.iter_mut().zip(shares).for_each(|(sum, share)| *sum = *sum + share);
        }
        mixed
    }
}

fn random(seed: usize, shape: [usize; 2], device: &Device) -> Tensor<2> {
    Tensor::from_data(TensorData::new(values(seed as u64, shape[0] * shape[1]), shape), device)
}

fn assert_near(what: &str, actual: &[f32], expected: &[f32], precision: Precision) {
    let largest = expected.iter().fold(0.0f32, |largest, it| largest.max(it.abs()));
    assert_close(what, actual, expected, precision.tolerance() * f64::from(largest));
}

fn experts_are_exact(device: &Device) {
    let single = Shape { tokens: 1, experts: 1, active: 1, ..SPARSE };
    let aligned = Shape { tokens: 40, width: 16, hidden: 16, active: 2, ..BUSY };
    let all = [SPARSE, BUSY, single, aligned, Shape { active: 5, renormalises: true, ..BUSY }];
    for shape in &all[..if is_thorough(device) { all.len() } else { 2 }] {
        let [router, gate_and_up, down] = &shape.dims();
        Case { inputs: &[[shape.tokens, shape.width]], weights: &[router, gate_and_up, down] }
            .compare(
                device,
                |input, weights| {
                    shape
                        .layer([0, 1, 2].map(|at| weights[at].clone()))
                        .apply(input[0].clone(), None)
                },
                |node| shape.mix(node.inputs[0], [0, 1, 2].map(|at| node.weights[at])).output,
            );
    }
}

/// The layers share their experts, whose gradients must add up.
fn the_balancing_loss_of_two_layers_is_exact(device: &Device) {
    let shape = SPARSE;
    let coefficient = 3.0;
    let places = [[0, 2, 3], [1, 2, 3]];
    let [router, gate_and_up, down] = &shape.dims();
    let inputs = &[[shape.tokens, shape.width]; 2];
    Case { inputs, weights: &[router, router, gate_and_up, down] }.compare(
        device,
        |inputs, weights| {
            let balance = Balance::default();
            let [first, second] = [0, 1].map(|layer| {
                let experts = shape.layer(places[layer].map(|at| weights[at].clone()));
                experts.apply(inputs[layer].clone(), Some(&balance)).cast(DType::F32)
            });
            let losses = (first + second).reshape([NODES as i32, -1]).mean_dim(1).reshape([NODES]);
            balance.added_to(losses, coefficient).reshape([NODES, 1])
        },
        |Node { inputs, weights, .. }| {
            let [first, second] =
                [0, 1].map(|layer| shape.mix(inputs[layer], places[layer].map(|at| weights[at])));
            let tokens = 2.0 * shape.tokens as f64;
            let term = |expert: usize| {
                let share = (first.loads[expert] + second.loads[expert]) / tokens;
                (first.probabilities[expert] + second.probabilities[expert]) / tokens * share
            };
            let balancing = (0..shape.experts).map(term).sum::<Exact>() * shape.experts as f64;
            let sum: Exact = first.output.iter().chain(&second.output).copied().sum();
            vec![sum / first.output.len() as f64 + balancing * coefficient]
        },
    );
}

fn padding_adds_nothing_to_the_balance_or_its_gradient(device: &Device) {
    let shape @ Shape { tokens, width, .. } = BUSY;
    let lengths = [tokens - 31, 7];
    let weights = shape.weights(2, device);
    let input = random(3, [2 * tokens, width], device);
    let measure = |weights: [Tensor<2>; 3], input: Tensor<2>, balance: Balance| {
        let weights = weights.map(|weight| weight.autodiff().require_grad());
        let [nodes, _] = weights[0].dims();
        let output = shape.layer(shape.stacked(&weights)).apply(input.autodiff(), Some(&balance));
        let zeros = output.reshape([nodes as i32, -1]).mean_dim(1).reshape([nodes]) * 0.0;
        let losses = balance.added_to(zeros, 1.0);
        let of_router = weights[0].grad(&losses.clone().backward()).unwrap();
        [read(losses), read(balance.load().unwrap()), read(of_router)]
    };
    let mask = lengths.iter().flat_map(|&len| (0..tokens).map(move |at| f32::from(at < len)));
    let mask = Tensor::from_data(TensorData::new(mask.collect(), [2, tokens]), device);
    let padded = measure(weights.clone(), input.clone(), Balance::masked(mask));
    for (node, len) in lengths.into_iter().enumerate() {
        let weights = weights.clone().map(|weight| weight.narrow(0, node, 1));
        let alone =
            measure(weights, input.clone().narrow(0, node * tokens, len), Balance::default());
        for (padded, alone) in padded.iter().zip(alone) {
            assert_near(
                "balance",
                &padded[node * alone.len()..][..alone.len()],
                &alone,
                Precision::F32,
            );
        }
    }
}

fn experts_that_tie_are_taken_in_order(device: &Device) {
    let shape = BUSY;
    let [router, gate_and_up, down] = shape.weights(1, device);
    let experts = shape.layer(shape.stacked(&[router.zeros_like(), gate_and_up, down]));
    let balance = Balance::default();
    let _ = experts.apply(random(3, [shape.tokens, shape.width], device), Some(&balance));
    let load = balance.load().unwrap();
    assert_eq!(load.dims(), [1, 1, 5]);
    assert_close("load", &read(load), &[1.0 / 3.0, 1.0 / 3.0, 1.0 / 3.0, 0.0, 0.0], 1e-6);
    assert_close("loss", &read(balance.loss().unwrap()), &[3.0], 1e-5);
}

fn a_token_that_is_not_a_number_spoils_no_other(device: &Device) {
    let shape @ Shape { tokens, width, .. } = BUSY;
    let experts = shape.layer(shape.stacked(&shape.weights(1, device)));
    let input = random(3, [tokens, width], device);
    let clean = read(experts.apply(input.clone(), None));
    let spoilt = read(experts.apply(input.slice_fill([0..1, 0..1], f32::NAN), None));
    assert!(spoilt[..width].iter().all(|value| value.is_nan()));
    assert_eq!(spoilt[width..], clean[width..]);
}

fn recomputed_experts_give_the_same_bits(device: &Device) {
    let shape = BUSY;
    let all = Tensor::cat(shape.weights(NODES, device).to_vec(), 1);
    let mut params = Rows::zeros(NODES, all.dims()[1], device).unwrap();
    params.assign(0, 0, all).unwrap();
    let pass = |block: &Block, recomputes: bool| {
        let balance = Balance::default();
        let reported = balance.clone();
        let layer = move |input, parameters: Parameters| {
            let mut end = 0;
            let weights = shape.dims().map(|dims| {
                let weight = parameters.weight(end, &dims);
                end += dims.iter().product::<usize>();
                weight
            });
            shape.layer(weights).apply(input, Some(&reported))
        };
        let parameters = Parameters::new(&params, block);
        let input = random(3, [NODES * shape.tokens, shape.width], device);
        let output =
            if recomputes { parameters.recomputed(input, layer) } else { layer(input, parameters) };
        let losses = output.reshape([NODES as i32, -1]).mean_dim(1).reshape([NODES]);
        let _ = balance.added_to(losses, 1.0).backward();
        Ok::<_, Error>(read(balance.load().unwrap()))
    };
    let [kept, recomputed] = [false, true].map(|recomputes| {
        let mut gradients = params.zeros_like(NODES).unwrap();
        let rows = 0..NODES;
        let loads = Block::fill_each(&mut gradients, &[rows], true, |it| pass(it, recomputes));
        [loads.unwrap().remove(0), gradients.to_vec().unwrap()]
    });
    assert!(kept[1].iter().any(|&gradient| gradient != 0.0));
    assert_eq!(kept, recomputed);
}

/// The output, and the gradient of each of `leaves` for a random weighting of it.
fn results(output: Tensor<2>, leaves: &[Tensor<2>]) -> Vec<Vec<f32>> {
    let output = output.cast(DType::F32);
    let weighting = random(4, output.dims(), &output.device());
    let gradients = (output.clone() * weighting).backward();
    let of_leaves = leaves.iter().map(|leaf| read(leaf.grad(&gradients).unwrap()));
    [read(output)].into_iter().chain(of_leaves).collect()
}

fn frozen_experts_serve_all_nodes_and_single_tokens(device: &Device) {
    let shape @ Shape { tokens, width, hidden, experts, .. } = BUSY;
    let weights = shape.weights(1, device);
    let [router, gate_and_up, down] = weights.clone();
    let frozen = shape.layer([
        Weight::shared(router.reshape([experts, width]), NODES),
        Weight::shared(gate_and_up.reshape([experts, 2 * hidden, width]), NODES),
        Weight::shared(down.reshape([experts, width, hidden]), NODES),
    ]);
    let of_one_node = shape.layer(shape.stacked(&weights));
    let input = random(3, [NODES * tokens, width], device);
    let [shared, expected] = [&frozen, &of_one_node].map(|layer| {
        let leaf = input.clone().autodiff().require_grad();
        results(layer.apply(leaf.clone(), None), &[leaf])
    });
    assert_eq!(shared, expected);
    let first = read(of_one_node.apply(input.narrow(0, 0, 1), None));
    assert_near("one token", &first, &expected[0][..width], Precision::F32);
}

fn every_family_multiplies_for_experts(device: &Device) {
    let small = Shape { tokens: 150, width: 32, hidden: 24, experts: 3, active: 2, ..BUSY };
    let large = Shape { tokens: 600, width: 144, hidden: 136, experts: 6, ..small };
    let all = [small, large];
    for &shape in &all[..if is_thorough(device) { all.len() } else { 1 }] {
        let compute = |precision: Precision, device: &Device| {
            let [router, gate_and_up, down] = shape.weights(2, device);
            // The first node's router sees only ties, which leaves its last expert without a token.
            let router = router.slice_fill(0..1, 0.0);
            let weights =
                [router, gate_and_up, down].map(|it| (it * 0.25).autodiff().require_grad());
            let input =
                random(3, [2 * shape.tokens, shape.width], device).autodiff().require_grad();
            let layer = shape.layer(shape.stacked(&weights).map(|it| it.at(precision)));
            results(layer.apply(input.clone(), None), &[[input].as_slice(), &weights].concat())
        };
        let expected = compute(Precision::F32, &Device::flex());
        with_each_family(device, |precision, family| {
            let actual = compute(precision, device);
            for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                let what = format!("{shape:?} {precision:?} {family:?}, result {index}");
                assert_near(&what, actual, expected, precision);
            }
        });
    }
}
