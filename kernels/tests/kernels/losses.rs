//! Cross-entropy, alone and with the output layer, against a plain loop in `f64`.

use burn::tensor::{Device, Tensor};
use manynode_kernels::Precision;
use manynode_kernels::layers::{self, Weight};
use manynode_testkit::{Test, assert_close, tests};

use crate::exact::{Exact, log_sum_exp};
use crate::layer_case::{Case, NODES, read};
use crate::layers::{index, indices, shapes, times_transposed};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: cross_entropy_is_exact,
        the_output_layer_in_chunks_is_exact,
        ignored_targets_have_no_loss_and_the_caller_divides,
        the_first_of_the_largest_logits_is_the_guess,
        an_ignored_row_is_never_a_hit,
        tiny_probabilities_reach_the_gradient_in_f16,
    ]
}

fn mean_loss(logits: &[Exact], classes: usize, node: usize) -> Vec<Exact> {
    let rows = logits.len() / classes;
    let loss = |(row, logits): (usize, &[Exact])| {
        log_sum_exp(logits) - logits[index(node * rows + row, classes)]
    };
    vec![logits.chunks(classes).enumerate().map(loss).sum::<Exact>() / rows as f64]
}

fn cross_entropy_is_exact(device: &Device) {
    for [rows, classes] in shapes(1, &[[6, 10], [1, 2], [50, 65], [3, 5000]], device) {
        Case { inputs: &[[rows, classes]], weights: &[] }.compare(
            device,
            |logits, _| {
                let targets = indices(NODES * rows, classes, device);
                layers::cross_entropy(logits[0].clone() * 64.0, targets, NODES).unsqueeze_dim(1)
            },
            |node| {
                let logits: Vec<_> = node.inputs[0].iter().map(|&logit| logit * 64.0).collect();
                mean_loss(&logits, classes, node.number)
            },
        );
    }
}

fn the_output_layer_in_chunks_is_exact(device: &Device) {
    let all = [[10, 6, 37, 3], [4, 3, 8, 100], [150, 16, 61, 70]];
    for [rows, width, classes, chunk_rows] in shapes(1, &all, device) {
        Case { inputs: &[[rows, width]], weights: &[&[classes, width]] }.compare(
            device,
            |input, weights| {
                let targets = indices(NODES * rows, classes, device);
                let held = chunk_rows * classes;
                let predictions = layers::linear_cross_entropy_within(
                    input[0].clone(),
                    weights[0].clone(),
                    targets,
                    held,
                );
                // As a sum over rows, the gradients are not small beside the tolerance.
                predictions.losses().unsqueeze_dim(1) * rows as f64
            },
            |node| {
                let logits = times_transposed(node.inputs[0], node.weights[0], width);
                vec![mean_loss(&logits, classes, node.number)[0] * rows as f64]
            },
        );
    }
}

fn ignored_targets_have_no_loss_and_the_caller_divides(device: &Device) {
    let width = 6;
    let divisors = [0.5, 2.0, 3.0];
    for [rows, classes] in shapes(1, &[[10, 37], [20, 5]], device) {
        // The last node has no target at all.
        let counts = |at: &usize| at % 3 != 1 && *at < (NODES - 1) * rows;
        let target = |at| if counts(&at) { index(at, classes) as i32 } else { layers::IGNORED };
        let targets: Vec<_> = (0..NODES * rows).map(target).collect();
        Case { inputs: &[[rows, width]], weights: &[&[classes, width]] }.compare(
            device,
            |input, weights| {
                let targets = Tensor::from_data(targets.as_slice(), device);
                let predictions = layers::linear_cross_entropy_within(
                    input[0].clone(),
                    weights[0].clone(),
                    targets,
                    4 * classes,
                );
                predictions.losses_over(Tensor::from_floats(divisors, device)).unsqueeze_dim(1)
            },
            |node| {
                let logits = times_transposed(node.inputs[0], node.weights[0], width);
                let loss = |(at, logits): (usize, &[Exact])| {
                    (log_sum_exp(logits) - logits[index(at, classes)]) * f64::from(counts(&at))
                };
                let losses = (node.number * rows..).zip(logits.chunks(classes)).map(loss);
                vec![losses.sum::<Exact>() / divisors[node.number]]
            },
        );
    }
}

fn an_ignored_row_is_never_a_hit(device: &Device) {
    // A GPU reads an ignored target as the last class.
    let weight = Tensor::<2>::from_floats([[0.0], [1.0]], device);
    let targets = Tensor::from_ints([1, layers::IGNORED, 0], device);
    let predictions =
        layers::linear_cross_entropy(Tensor::ones([3, 1], device), weight.into(), targets);
    assert_eq!(predictions.hits().try_into_vec_as::<i64>().unwrap(), [1]);
    let log_sum = 1f64.exp().ln_1p();
    assert_close("losses", &read(predictions.of_rows()), &[log_sum - 1.0, 0.0, log_sum], 1e-6);
}

fn the_first_of_the_largest_logits_is_the_guess(device: &Device) {
    // All are negative, so a GPU's padding of zeros would win if it counted.
    let weight = Tensor::<2>::from_floats([[-3.0], [-1.0], [-1.0], [-2.0], [-5.0]], device);
    let targets = Tensor::from_ints([1, 2, 0, 1, 1, 1], device);
    let predictions = layers::linear_cross_entropy(
        Tensor::ones([6, 1], device),
        Weight::shared(weight, 2),
        targets,
    );
    assert_eq!(predictions.hits().try_into_vec_as::<i64>().unwrap(), [1, 3]);
}

fn tiny_probabilities_reach_the_gradient_in_f16(device: &Device) {
    let precision = if Precision::F16.is_on(device) { Precision::F16 } else { Precision::F32 };
    let weight = Tensor::<2>::from_floats([[0.0], [-18.0]], device).autodiff().require_grad();
    let head = Weight::from(weight.clone()).at(precision);
    let predictions = layers::linear_cross_entropy(
        Tensor::ones([1, 1], device),
        head,
        Tensor::zeros([1], device),
    );
    let gradient = read(weight.grad(&predictions.losses().backward()).unwrap());
    assert_close("e^-18", &gradient[1..], &[(-18f64).exp()], 1e-10);
}
