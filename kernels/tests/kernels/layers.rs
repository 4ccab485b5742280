//! Each layer, given several nodes at once, against Burn's own operations on one node at a time.

use burn::tensor::{Device, Int, Tensor, TensorData, activation, module};
use manynode_kernels::layers::{self, Weight};
use manynode_kernels::{Error, Key, Rows, device};
use manynode_testkit::{Test, assert_close, tests, values};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: linear_matches_autodiff,
        a_weight_that_is_used_twice_gets_both_gradients,
        gelu_matches_autodiff,
        tanh_matches_autodiff,
        layer_norm_matches_autodiff,
        causal_attention_matches_autodiff,
        cross_entropy_matches_autodiff,
        dropout_is_the_same_on_every_device_and_in_every_grouping,
    ]
}

const NODES: usize = 3;

fn random(seed: u64, dims: [usize; 2], device: &Device) -> Tensor<2> {
    Tensor::from_data(TensorData::new(values(seed, dims[0] * dims[1]), dims), device)
}

fn read<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

/// The output, and the gradients of a random weighting of it.
fn differentiate(
    operands: &[Tensor<2>],
    layer: impl FnOnce(&[Tensor<2>]) -> Tensor<2>,
) -> Vec<Vec<f32>> {
    let leaves: Vec<_> = operands.iter().map(|it| it.clone().autodiff().require_grad()).collect();
    let output = layer(&leaves);
    let gradients = (output.clone() * random(99, output.dims(), &output.device())).sum().backward();
    let gradient = |leaf: &Tensor<2>| {
        leaf.grad(&gradients).map_or_else(|| vec![0.0; leaf.shape().num_elements()], read)
    };
    [read(output)].into_iter().chain(leaves.iter().map(gradient)).collect()
}

/// Compares `ours`, on all nodes at once, with `theirs` on the CPU, which is given each node's number,
/// rows and flat weights in turn. `ours` runs twice: with the weights' gradients going through
/// autodiff, and going straight into rows.
fn compare(
    [rows, columns]: [usize; 2],
    shapes: &[&[usize]],
    device: &Device,
    ours: impl Fn(Tensor<2>, &[Weight]) -> Tensor<2> + Sync,
    theirs: impl Fn(usize, Tensor<2>, &[Tensor<1>]) -> Tensor<2>,
) {
    let lens: Vec<usize> = shapes.iter().map(|dims| dims.iter().product()).collect();
    let operands = |device: &Device| -> Vec<_> {
        let weights = (1..).zip(&lens).map(|(seed, &len)| random(seed, [NODES, len], device));
        [random(0, [NODES * rows, columns], device) * 3.0].into_iter().chain(weights).collect()
    };
    let expected = differentiate(&operands(&Device::flex()), |leaves| {
        let node = |node: usize| {
            let weights: Vec<_> =
                leaves[1..].iter().map(|it| it.clone().narrow(0, node, 1).flatten(0, 1)).collect();
            theirs(node, leaves[0].clone().narrow(0, node * rows, rows), &weights)
        };
        Tensor::cat((0..NODES).map(node).collect(), 0)
    });
    let check = |what: &str, actual: &[f32], expected: &[f32]| {
        let largest = expected.iter().fold(1.0, |largest: f32, it| largest.max(it.abs()));
        assert_close(what, actual, expected, 3e-6 * f64::from(largest));
    };

    let starts: Vec<usize> = (0..lens.len()).map(|at| lens[..at].iter().sum()).collect();
    let run = |block: Option<&manynode_kernels::Block>| {
        differentiate(&operands(device), |leaves| {
            let weight = |at: usize| {
                Weight::of_nodes(
                    leaves[at + 1].clone(),
                    shapes[at],
                    block.map(|it| (it.clone(), starts[at])),
                )
            };
            ours(leaves[0].clone(), &(0..shapes.len()).map(weight).collect::<Vec<_>>())
        })
    };
    for (index, (actual, expected)) in run(None).iter().zip(&expected).enumerate() {
        check(&format!("result {index}"), actual, expected);
    }
    if device::is_cpu(device) && !shapes.is_empty() {
        let mut sink = Rows::zeros(NODES, lens.iter().sum(), device).unwrap();
        sink.map(|values| values + 7.0).unwrap();
        sink.fill_blocks(std::slice::from_ref(&(0..NODES)), false, |block| {
            Ok::<_, Error>(run(Some(block)))
        })
        .unwrap();
        for (at, expected) in expected[2..].iter().enumerate() {
            check(
                "sink",
                &read(sink.view(0..NODES, starts[at]..starts[at] + lens[at]).unwrap()),
                expected,
            );
        }
    }
}

/// The software adapter compiles each shape anew, so a GPU gets only the first.
fn shapes<T: Copy>(all: &[T], device: &Device) -> Vec<T> {
    all[..if device::is_cpu(device) { all.len() } else { 1 }].to_vec()
}

fn linear_matches_autodiff(device: &Device) {
    for [rows, inputs, outputs] in shapes(&[[5, 7, 3], [1, 1, 1], [200, 150, 131]], device) {
        compare(
            [rows, inputs],
            &[&[inputs, outputs], &[outputs]],
            device,
            |input, weights| layers::linear(input, weights[0].clone(), Some(weights[1].clone())),
            |_, input, weights| {
                module::linear(
                    input,
                    weights[0].clone().reshape([inputs, outputs]),
                    Some(weights[1].clone()),
                )
            },
        );
    }
}

fn indices(range: std::ops::Range<usize>, below: usize, device: &Device) -> Tensor<1, Int> {
    let indices: Vec<_> =
        range.map(|at| (Key::new(at as u64).bits() % below as u64) as i32).collect();
    Tensor::from_data(indices.as_slice(), device)
}

fn a_weight_that_is_used_twice_gets_both_gradients(device: &Device) {
    let [rows, entries, width] = [9, 5, 18];
    compare(
        [rows, width],
        &[&[entries, width]],
        device,
        |input, weights| {
            let indices = indices(0..NODES * rows, entries, device).reshape([NODES, rows]);
            let embedded = layers::embedding(weights[0].clone(), indices).flatten(0, 1);
            layers::linear_transposed(input + embedded, weights[0].clone())
        },
        |node, input, weights| {
            let table = weights[0].clone().reshape([entries, width]);
            let indices = indices(node * rows..(node + 1) * rows, entries, &Device::flex());
            (input + table.clone().select(0, indices)).matmul(table.transpose())
        },
    );
}

fn gelu_matches_autodiff(device: &Device) {
    // Spelt out, because the derivative of Burn's own `gelu` may be that of the approximation.
    let exact = |x: Tensor<2>| x.clone() * ((x / std::f64::consts::SQRT_2).erf() + 1.0) * 0.5;
    compare(
        [7, 101],
        &[],
        device,
        |input, _| layers::gelu(input * 2.0),
        |_, input, _| exact(input * 2.0),
    );
}

fn tanh_matches_autodiff(device: &Device) {
    compare(
        [7, 101],
        &[],
        device,
        |input, _| layers::tanh(input * 2.0),
        |_, input, _| (input * 2.0).tanh(),
    );
}

fn layer_norm_matches_autodiff(device: &Device) {
    for [rows, width] in shapes(&[[4, 37], [3, 2], [20, 128]], device) {
        compare(
            [rows, width],
            &[&[width], &[width]],
            device,
            |input, weights| {
                layers::layer_norm(input, weights[0].clone(), Some(weights[1].clone()), 0.1)
            },
            |_, input, weights| {
                module::layer_norm(input, weights[0].clone(), Some(weights[1].clone()), 0.1)
            },
        );
    }
}

fn causal_attention_matches_autodiff(device: &Device) {
    for [length, heads, size] in shapes(&[[5, 2, 3], [1, 1, 1], [64, 4, 16], [70, 3, 20]], device) {
        let width = heads * size;
        compare(
            [length, 3 * width],
            &[],
            device,
            |qkv, _| {
                layers::causal_attention(qkv.reshape([NODES, length, 3 * width]), heads)
                    .flatten(0, 1)
            },
            |_, qkv, _| {
                let future = Tensor::<2>::full([length, length], -1e9, &Device::flex()).triu(1);
                let head = |head: usize| {
                    let [q, k, v] = [0, 1, 2]
                        .map(|part| qkv.clone().narrow(1, part * width + head * size, size));
                    activation::softmax(
                        q.matmul(k.transpose()) / (size as f64).sqrt() + future.clone(),
                        1,
                    )
                    .matmul(v)
                };
                Tensor::cat((0..heads).map(head).collect(), 1)
            },
        );
    }
}

fn cross_entropy_matches_autodiff(device: &Device) {
    for [rows, classes] in shapes(&[[6, 10], [1, 2], [50, 65]], device) {
        compare(
            [rows, classes],
            &[],
            device,
            |logits, _| {
                layers::cross_entropy(
                    logits * 40.0,
                    indices(0..NODES * rows, classes, device),
                    NODES,
                )
                .unsqueeze_dim(1)
            },
            |node, logits, _| {
                let targets = indices(node * rows..(node + 1) * rows, classes, &Device::flex());
                let loss = burn::nn::loss::CrossEntropyLossConfig::new().init(&Device::flex());
                loss.forward(logits * 40.0, targets).unsqueeze_dim(1)
            },
        );
    }
}

fn dropout_is_the_same_on_every_device_and_in_every_grouping(device: &Device) {
    let keys = [Key::new(1), Key::new(2)];
    let together = read(layers::dropout(Tensor::<2>::ones([2, 10_000], device), 0.2, &keys));
    let apart = keys.map(|key| {
        read(layers::dropout(Tensor::<1>::ones([10_000], &Device::flex()), 0.2, &[key]))
    });
    assert!(together == apart.concat() && apart[0] != apart[1]);
    assert!(together.iter().all(|&factor| factor == 0.0 || factor == 1.25));
    // The deviation of the count is 57.
    assert!(together.iter().filter(|&&factor| factor == 0.0).count().abs_diff(4000) < 230);
}
