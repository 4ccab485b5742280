//! Each layer, forward and backward, against a plain loop in `f64`.

use burn::tensor::{DType, Device, Int, Tensor};
use manynode_base::Key;
use manynode_kernels::Precision;
use manynode_kernels::layers::{
    self, Function, Heads, Linear, Norm, Residual, Rotary, SideBySide, Weight,
};
use manynode_testkit::{Test, assert_close, tests};

use crate::exact::{Exact, dot};
use crate::layer_case::{Case, NODES, Node, is_thorough, read};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: linear_is_exact,
        joined_weights_multiply_as_one,
        layers_write_side_by_side_and_add_to_each_other,
        a_sum_longer_than_a_thread_may_loop_is_whole,
        a_weight_that_is_used_twice_gets_both_gradients,
        linear_layers_around_an_activation_are_exact,
        positions_are_added,
        activations_are_exact,
        gated_activations_are_exact,
        norms_are_exact,
        norms_of_queries_and_keys_are_exact,
        the_residual_stream_adds_and_drops_inside_its_norms,
        rotary_positions_are_exact,
        dropout_is_the_same_on_every_device_and_in_every_grouping,
        layers_work_under_burns_own_checkpointing,
    ]
}

/// The first `quick` of `all`, or all of them where that takes little time.
pub(crate) fn shapes<T: Copy>(quick: usize, all: &[T], device: &Device) -> Vec<T> {
    all[..if is_thorough(device) { all.len() } else { quick }].to_vec()
}

pub(crate) fn index(at: usize, below: usize) -> usize {
    (Key::new(at as u64).bits() % below as u64) as usize
}

pub(crate) fn indices(count: usize, below: usize, device: &Device) -> Tensor<1, Int> {
    let indices: Vec<_> = (0..count).map(|at| index(at, below) as i32).collect();
    Tensor::from_data(indices.as_slice(), device)
}

/// Each row of `input` times each row of `weight`.
pub(crate) fn times_transposed(input: &[Exact], weight: &[Exact], width: usize) -> Vec<Exact> {
    input.chunks(width).flat_map(|row| weight.chunks(width).map(move |it| dot(row, it))).collect()
}

fn linear_is_exact(device: &Device) {
    let all = [[5, 7, 3], [40, 36, 68], [1, 1, 1], [70, 150, 131], [32, 64, 48]];
    for [rows, inputs, outputs] in shapes(2, &all, device) {
        Case { inputs: &[[rows, inputs]], weights: &[&[inputs, outputs], &[outputs]] }.compare(
            device,
            |input, weights| {
                layers::linear(input[0].clone(), weights[0].clone(), Some(weights[1].clone()))
            },
            |Node { inputs: input, weights, .. }| {
                let output = |row: &[Exact], column: usize| {
                    let terms = (0..inputs).map(|at| row[at] * weights[0][at * outputs + column]);
                    terms.sum::<Exact>() + weights[1][column]
                };
                let rows = input[0].chunks(inputs);
                rows.flat_map(|row| (0..outputs).map(move |column| output(row, column))).collect()
            },
        );
    }
}

fn joined_weights_multiply_as_one(device: &Device) {
    // In the second order the weights are not neighbours in their rows.
    for order in shapes(1, &[[0, 1, 2], [2, 0, 1]], device) {
        Case { inputs: &[[5, 7]], weights: &[&[3, 7], &[1, 7], &[2, 7]] }.compare(
            device,
            |input, weights| {
                let joined = Weight::join(&order.map(|at| weights[at].clone()));
                layers::linear_transposed(input[0].clone(), joined)
            },
            |node| times_transposed(node.inputs[0], &order.map(|at| node.weights[at]).concat(), 7),
        );
    }
}

fn layers_write_side_by_side_and_add_to_each_other(device: &Device) {
    for [rows, inputs, left, right] in
        shapes(2, &[[5, 7, 3, 2], [24, 16, 32, 24], [1, 70, 18, 5], [20, 17, 19, 21]], device)
    {
        Case {
            inputs: &[[rows, inputs]],
            weights: &[&[left, inputs], &[right, inputs], &[right], &[right, inputs]],
        }
        .compare(
            device,
            |input, weights| {
                let layer = |at: usize| Linear::transposed(weights[at].clone());
                let second = Linear { bias: Some(weights[2].clone()), ..layer(1) };
                let input = || input[0].clone();
                let results =
                    SideBySide::new(&[layer(0), second.clone()], &input()).push(layer(0), input());
                results.push(second, input()).plus(layer(3), input()).into_tensor()
            },
            |Node { inputs: input, weights, .. }| {
                let of_row = |row: &[Exact]| {
                    let [first, second, added] =
                        [0, 1, 3].map(|at| times_transposed(row, weights[at], inputs));
                    [first, (0..right).map(|at| second[at] + weights[2][at] + added[at]).collect()]
                        .concat()
                };
                input[0].chunks(inputs).flat_map(of_row).collect()
            },
        );
    }
}

fn linear_layers_around_an_activation_are_exact(device: &Device) {
    for [rows, width, hidden] in shapes(1, &[[20, 16, 24], [5, 7, 3], [70, 24, 136]], device) {
        Case {
            inputs: &[[rows, width]],
            weights: &[&[hidden, width], &[hidden], &[width, hidden]],
        }
        .compare(
            device,
            |input, weights| {
                let first = Linear {
                    bias: Some(weights[1].clone()),
                    ..Linear::transposed(weights[0].clone())
                };
                layers::two_layers(
                    input[0].clone() * 0.25,
                    first,
                    Function::Gelu,
                    Linear::transposed(weights[2].clone()),
                )
            },
            |Node { inputs, weights, .. }| {
                let sums = times_transposed(inputs[0], weights[0], width).into_iter();
                let widened =
                    sums.zip(weights[1].iter().cycle()).map(|(sum, &bias)| sum * 0.25 + bias);
                times_transposed(
                    &Vec::from_iter(widened.map(|x| x * x.normal_cdf())),
                    weights[2],
                    hidden,
                )
            },
        );
    }
}

/// Sums of ones are exact in `f32`, so a term that is lost shows.
fn a_sum_longer_than_a_thread_may_loop_is_whole(device: &Device) {
    let terms = 70_001;
    let weight = Tensor::<2>::ones([terms, 3], device).into();
    assert_eq!(
        read(layers::linear(Tensor::<2>::ones([1, terms], device), weight, None)),
        [70_001.0; 3]
    );

    let table = Tensor::<2>::zeros([2, 3], device).autodiff().require_grad();
    let embedded = layers::embedding(table.clone().into(), Tensor::ones([1, terms], device));
    let gradient = read(table.grad(&embedded.backward()).unwrap());
    assert_eq!(gradient, [[0.0; 3], [70_001.0; 3]].concat());
}

fn a_weight_that_is_used_twice_gets_both_gradients(device: &Device) {
    for [rows, entries, width] in shapes(1, &[[9, 5, 18], [70, 300, 16]], device) {
        Case { inputs: &[[rows, width]], weights: &[&[entries, width]] }.compare(
            device,
            |input, weights| {
                let indices = indices(NODES * rows, entries, device).reshape([NODES, rows]);
                let embedded = layers::embedding(weights[0].clone(), indices).flatten(0, 1);
                layers::linear_transposed(input[0].clone() + embedded, weights[0].clone())
            },
            |Node { number, inputs, weights }| {
                let embedded = |at: usize| {
                    weights[0][index(number * rows + at / width, entries) * width + at % width]
                };
                let sums: Vec<_> =
                    (0..rows * width).map(|at| inputs[0][at] + embedded(at)).collect();
                times_transposed(&sums, weights[0], width)
            },
        );
    }
}

fn positions_are_added(device: &Device) {
    for [sequences, length, positions, width] in shapes(1, &[[4, 3, 5, 7], [70, 4, 4, 8]], device) {
        Case { inputs: &[[sequences * length, width]], weights: &[&[positions, width]] }.compare(
            device,
            |input, weights| {
                let input = input[0].clone().reshape([NODES * sequences, length, width]);
                layers::add_positions(input, weights[0].clone()).flatten(0, 1)
            },
            |node| {
                let table = node.weights[0][..length * width].iter().cycle();
                node.inputs[0].iter().zip(table).map(|(&value, &added)| value + added).collect()
            },
        );
    }
}

fn activations_are_exact(device: &Device) {
    let compare = |ours: fn(Tensor<2>) -> Tensor<2>, exact: fn(Exact) -> Exact| {
        for shape in shapes(1, &[[7, 101], [64, 300]], device) {
            Case { inputs: &[shape], weights: &[] }.compare(
                device,
                |input, _| ours(input[0].clone() * 4.0),
                |node| node.inputs[0].iter().map(|&x| exact(x * 4.0)).collect(),
            );
        }
    };
    compare(layers::tanh, Exact::tanh);
    compare(layers::relu, |x| x * f64::from(x.value > 0.0));
    compare(layers::gelu, |x| x * x.normal_cdf());
    compare(layers::gelu_tanh, gelu_tanh);
    let odd =
        read(layers::relu(Tensor::<1>::from_floats([f32::NEG_INFINITY, 0.0, f32::NAN], device)));
    assert!(odd[..2] == [0.0, 0.0] && odd[2].is_nan(), "{odd:?}");
    let far = Tensor::<1>::from_floats([-1e4, 1e4], device);
    assert_close("tanh", &read(layers::tanh(far.clone())), &[-1.0, 1.0], 1e-6);
    assert_close("gelu", &read(layers::gelu_tanh(far)), &[0.0, 1e4], 1e-2);
}

fn gelu_tanh(x: Exact) -> Exact {
    let inner = (x + x * x * x * 0.044715) * std::f64::consts::FRAC_2_PI.sqrt();
    x * (inner.tanh() + 1.0) * 0.5
}

fn gated_activations_are_exact(device: &Device) {
    let compare = |ours: fn(Tensor<2>) -> Tensor<2>, gate: fn(Exact) -> Exact| {
        for [rows, width] in shapes(1, &[[7, 13], [1, 1], [33, 64]], device) {
            Case { inputs: &[[rows, 2 * width]], weights: &[] }.compare(
                device,
                |input, _| ours(input[0].clone() * 4.0),
                |node| {
                    let rows = node.inputs[0].chunks(2 * width);
                    rows.flat_map(|row| {
                        (0..width).map(|at| gate(row[at] * 4.0) * row[width + at] * 4.0)
                    })
                    .collect()
                },
            );
        }
    };
    compare(layers::swiglu, |x| x / ((x * -1.0).exp() + 1.0));
    compare(layers::geglu, gelu_tanh);
}

const EPS: f64 = 0.1;

/// LayerNorm if there is a bias, and otherwise RMSNorm.
fn norm(input: &[Exact], gain: &[Exact], bias: Option<&[Exact]>) -> Vec<Exact> {
    let width = gain.len();
    let of_row = |row: &[Exact]| {
        let mean = if bias.is_some() {
            row.iter().copied().sum::<Exact>() / width as f64
        } else {
            0.0.into()
        };
        let centred: Vec<_> = row.iter().map(|&value| value - mean).collect();
        let deviation = (dot(&centred, &centred) / width as f64 + EPS).sqrt();
        (0..width).map(move |at| {
            centred[at] / deviation * gain[at] + bias.map_or(0.0.into(), |it| it[at])
        })
    };
    input.chunks(width).flat_map(of_row).collect()
}

fn norms_are_exact(device: &Device) {
    for [rows, width] in shapes(1, &[[4, 37], [3, 2], [70, 128], [2, 4100]], device) {
        Case { inputs: &[[rows, width]], weights: &[&[width], &[width]] }.compare(
            device,
            |input, weights| {
                layers::layer_norm(
                    input[0].clone(),
                    weights[0].clone(),
                    Some(weights[1].clone()),
                    EPS,
                )
            },
            |node| norm(node.inputs[0], node.weights[0], Some(node.weights[1])),
        );
        Case { inputs: &[[rows, width]], weights: &[&[width]] }.compare(
            device,
            |input, weights| layers::rms_norm(input[0].clone(), weights[0].clone(), EPS),
            |node| norm(node.inputs[0], node.weights[0], None),
        );
    }
}

/// The queries' norm multiplies by one plus its gain.
fn norms_of_queries_and_keys_are_exact(device: &Device) {
    let [length, heads, kv_heads] = [5, 4, 2];
    for [width, of_queries, of_keys] in shapes(1, &[[6, 6, 12], [16, 16, 16], [5, 20, 10]], device)
    {
        let columns = (heads + 2 * kv_heads) * width;
        Case { inputs: &[[length, columns]], weights: &[&[of_queries], &[of_keys]] }.compare(
            device,
            |qkv, weights| {
                let qkv = qkv[0].clone().reshape([NODES, length, columns]);
                let queries = Norm::rms(weights[0].clone(), EPS).with_unit_offset();
                let keys = Norm::rms(weights[1].clone(), EPS);
                layers::norm_heads(qkv, Heads::new(heads, kv_heads), &queries, &keys).flatten(0, 1)
            },
            |Node { inputs, weights, .. }| {
                let offset: Vec<_> = weights[0].iter().map(|&gain| gain + 1.0).collect();
                let of_token = |token: &[Exact]| {
                    let (queries, rest) = token.split_at(heads * width);
                    let (keys, values) = rest.split_at(kv_heads * width);
                    [norm(queries, &offset, None), norm(keys, weights[1], None), values.to_vec()]
                        .concat()
                };
                inputs[0].chunks(columns).flat_map(of_token).collect()
            },
        );
    }
}

fn the_residual_stream_adds_and_drops_inside_its_norms(device: &Device) {
    let keys: Vec<_> = (0..NODES as u64).map(Key::new).collect();
    for [rows, width] in shapes(1, &[[6, 20], [5, 37]], device) {
        let ones = Tensor::<1>::ones([NODES * rows * width], &Device::flex());
        let factors = read(layers::dropout(ones, 0.5, &keys));
        Case { inputs: &[[rows, width]; 2], weights: &[&[width], &[width]] }.compare(
            device,
            |inputs, weights| {
                let [start, branch] =
                    [0, 1].map(|at| inputs[at].clone().reshape([NODES, rows, width]));
                let mut stream = Residual::new(start);
                stream.add_dropped(branch.clone(), 0.5, &keys);
                let first =
                    stream.normed(&Norm::layer(weights[0].clone(), Some(weights[1].clone()), EPS));
                assert_eq!(first.dtype(), branch.dtype());
                stream.add(first);
                let second = stream.normed(&Norm::rms(weights[0].clone(), EPS));
                stream.add(second);
                stream.add_dropped(branch, 0.5, &keys);
                let end = stream.into_tensor();
                assert_eq!(end.dtype(), DType::F32);
                end.flatten(0, 1)
            },
            |Node { number, inputs, weights }| {
                let add = |left: &[Exact], right: &[Exact]| -> Vec<_> {
                    left.iter().zip(right).map(|(&left, &right)| left + right).collect()
                };
                let factors = &factors[number * rows * width..];
                let dropped: Vec<_> =
                    inputs[1].iter().zip(factors).map(|(&it, &by)| it * f64::from(by)).collect();
                let stream = add(inputs[0], &dropped);
                let stream = add(&stream, &norm(&stream, weights[0], Some(weights[1])));
                let stream = add(&stream, &norm(&stream, weights[0], None));
                add(&stream, &dropped)
            },
        );
    }
}

fn rotary_positions_are_exact(device: &Device) {
    // The last of each is the number of pairs that are turned.
    let all = [[5, 2, 1, 6, 3], [5, 2, 1, 10, 4], [9, 3, 3, 16, 8], [9, 2, 1, 48, 20]];
    for [length, heads, kv_heads, width, half] in shapes(2, &all, device) {
        let columns = (heads + 2 * kv_heads) * width;
        let frequency = |pair: usize| 100f64.powf(-(pair as f64) / half as f64);
        let (rotary, factor) = if width == 2 * half {
            (Rotary::new(width, 100.0), 1.0)
        } else {
            let frequencies = (0..half).map(|pair| frequency(pair) as f32).collect();
            (Rotary::from_frequencies(frequencies).scaled(1.25), 1.25)
        };
        Case { inputs: &[[2 * length, columns]], weights: &[] }.compare(
            device,
            |qkv, _| {
                let qkv = qkv[0].clone().reshape([2 * NODES, length, columns]);
                rotary.apply(qkv, Heads::new(heads, kv_heads)).flatten(0, 1)
            },
            |Node { inputs, .. }| {
                let turned = |at: usize| {
                    let value = inputs[0][at];
                    if at % columns >= (heads + kv_heads) * width || at % width >= 2 * half {
                        return value;
                    }
                    let angle = (at / columns % length) as f64 * frequency(at % width % half);
                    let partner = if at % width < half {
                        inputs[0][at + half] * -1.0
                    } else {
                        inputs[0][at - half]
                    };
                    (value * angle.cos() + partner * angle.sin()) * factor
                };
                (0..inputs[0].len()).map(turned).collect()
            },
        );
    }
}

fn dropout_is_the_same_on_every_device_and_in_every_grouping(device: &Device) {
    // More keys than one launch takes.
    let keys: Vec<_> = (0..80).map(Key::new).collect();
    let ones = Tensor::<2>::ones([80, 250], device).autodiff().require_grad();
    let dropped = layers::dropout(ones.clone(), 0.2, &keys);
    let gradient = read(ones.grad(&dropped.backward()).unwrap());
    let together = read(dropped);
    let alone =
        |key: &Key| read(layers::dropout(Tensor::<1>::ones([250], &Device::flex()), 0.2, &[*key]));
    let apart: Vec<_> = keys.iter().map(alone).collect();
    assert!(together == apart.concat() && together == gradient && apart[0] != apart[1]);
    assert!(together.iter().all(|&factor| factor == 0.0 || factor == 1.25));
    // The deviation of the count is 57.
    assert!(together.iter().filter(|&&factor| factor == 0.0).count().abs_diff(4000) < 230);
}

fn layers_work_under_burns_own_checkpointing(device: &Device) {
    let device = device.clone().autodiff().gradient_checkpointing();
    let input = Tensor::<2>::from_floats([[1.0, 2.0]], &device).require_grad();
    let weight = Tensor::<2>::from_floats([[3.0], [4.0]], &device).require_grad();
    let output =
        layers::linear(input.clone() * 2.0, Weight::from(weight.clone()).at(Precision::F32), None);
    let gradients = (output.clone() * output).backward();
    assert_eq!(read(input.grad(&gradients).unwrap()), [264.0, 352.0]);
    assert_eq!(read(weight.grad(&gradients).unwrap()), [88.0, 176.0]);
}
