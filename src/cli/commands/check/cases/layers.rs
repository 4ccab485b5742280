//! Each layer's result and gradients, on two nodes, in round shapes and in awkward ones.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use manynode::{Error, Key, Precision, Result};
use manynode_kernels::layers::{
    self, Attention, Balance, Experts, Function, Heads, Linear, Norm, Packing, Residual, Rotary,
    SideBySide, Weight,
};

use super::{Case, Results, random_values};

const NODES: usize = 2;

pub(super) const MULTIPLYING: [Case; 16] = [
    Case {
        name: "linear of many tiles",
        compute: |device, at| linear([2048, 16, 1024], device, at),
    },
    Case { name: "large linear", compute: |device, at| linear([256, 256, 320], device, at) },
    Case { name: "awkward linear", compute: |device, at| linear([70, 37, 51], device, at) },
    Case {
        name: "attention with heads of 64",
        compute: |device, at| attention(192, 64, device, at),
    },
    Case {
        name: "attention with heads of 128",
        compute: |device, at| attention(80, 128, device, at),
    },
    Case {
        name: "attention with heads of 40",
        compute: |device, at| attention(150, 40, device, at),
    },
    Case { name: "awkward attention", compute: |device, at| attention(75, 10, device, at) },
    Case {
        name: "windowed and packed attention with heads of 64",
        compute: |device, at| limited_attention(200, 64, device, at),
    },
    Case {
        name: "windowed and packed attention with heads of 128",
        compute: |device, at| limited_attention(150, 128, device, at),
    },
    Case {
        name: "windowed and packed attention with heads of 256",
        compute: |device, at| limited_attention(70, 256, device, at),
    },
    Case { name: "output layer and cross-entropy", compute: output_layer },
    Case {
        name: "linear layers around GELU",
        compute: |device, at| two_layers([150, 40, 264], Function::Gelu, device, at),
    },
    Case {
        name: "narrow linear layers around tanh",
        compute: |device, at| two_layers([40, 24, 56], Function::Tanh, device, at),
    },
    Case { name: "linear layers side by side", compute: side_by_side },
    Case { name: "convolution", compute: convolution },
    Case { name: "mixture of experts", compute: experts },
];

pub(super) const OTHERS: [Case; 12] = [
    Case { name: "embedding and positions", compute: embedding },
    Case { name: "GELU", compute: |device, at| pointwise(layers::gelu, device, at) },
    Case { name: "GELU by tanh", compute: |device, at| pointwise(layers::gelu_tanh, device, at) },
    Case { name: "ReLU", compute: |device, at| pointwise(layers::relu, device, at) },
    Case { name: "tanh", compute: |device, at| pointwise(layers::tanh, device, at) },
    Case { name: "SwiGLU", compute: |device, at| pointwise(layers::swiglu, device, at) },
    Case { name: "GeGLU", compute: |device, at| pointwise(layers::geglu, device, at) },
    Case { name: "norms of queries and keys", compute: norms_of_heads },
    Case { name: "norms with residual and dropout", compute: norms },
    Case { name: "BatchNorm and pooling", compute: pooled_norm },
    Case { name: "softmax of many classes", compute: many_classes },
    Case { name: "ignored targets", compute: ignored_targets },
];

/// Makes a layer's operands, and remembers them for their gradients.
struct Operands<'a> {
    device: &'a Device,
    precision: Precision,
    leaves: Vec<Tensor<1>>,
}

impl<'a> Operands<'a> {
    fn new(device: &'a Device, precision: Precision) -> Self {
        Self { device, precision, leaves: Vec::new() }
    }

    fn random(&self, len: usize) -> Tensor<1> {
        Tensor::from_data(&*random_values(self.leaves.len() as u64, len), self.device)
    }

    fn leaf(&mut self, len: usize) -> Tensor<1> {
        let leaf = self.random(len).autodiff().require_grad();
        self.leaves.push(leaf.clone());
        leaf
    }

    /// `[NODES, rows, columns]`
    fn input(&mut self, rows: usize, columns: usize) -> Tensor<3> {
        let leaf = self.leaf(NODES * rows * columns);
        self.precision.cast(leaf).reshape([NODES, rows, columns])
    }

    fn weight(&mut self, dims: &[usize]) -> Weight {
        let len = dims.iter().product();
        Weight::stack(self.leaf(NODES * len).reshape([NODES, len]), dims).at(self.precision)
    }

    /// `[NODES, count]`
    fn indices(&self, count: usize, below: u64) -> Tensor<2, Int> {
        let indices = (0..NODES * count).map(|at| (Key::new(at as u64).bits() % below) as i32);
        Tensor::from_data(TensorData::new(indices.collect(), [NODES, count]), self.device)
    }

    /// The output, and each operand's gradient of a random weighting of it.
    fn results<const D: usize>(self, output: Tensor<D>) -> Result<Results> {
        let len = output.shape().num_elements();
        let output = output.cast(DType::F32).reshape([len]);
        let gradients = (output.clone() * self.random(len)).backward();
        let of_leaves = self.leaves.iter().filter_map(|leaf| leaf.grad(&gradients));
        let tensors = [output].into_iter().chain(of_leaves);
        tensors.map(|tensor| tensor.try_into_vec_as().map_err(Error::device)).collect()
    }
}

fn linear([rows, inputs, outputs]: [usize; 3], device: &Device, at: Precision) -> Result<Results> {
    let mut operands = Operands::new(device, at);
    let input = operands.input(rows, inputs);
    let weight = operands.weight(&[inputs, outputs]);
    let bias = operands.weight(&[outputs]);
    operands.results(layers::linear(input, weight, Some(bias)))
}

fn two_layers(
    [rows, width, hidden]: [usize; 3],
    function: Function,
    device: &Device,
    at: Precision,
) -> Result<Results> {
    let mut operands = Operands::new(device, at);
    let input = operands.input(rows, width) * 0.5;
    let first = Linear {
        weight: operands.weight(&[width, hidden]),
        bias: Some(operands.weight(&[hidden])),
        is_transposed: false,
    };
    let second = Linear::transposed(operands.weight(&[width, hidden]));
    operands.results(layers::two_layers(input, first, function, second))
}

fn side_by_side(device: &Device, at: Precision) -> Result<Results> {
    let mut operands = Operands::new(device, at);
    let input = operands.input(70, 48);
    let [first, second, added] =
        [72, 24, 24].map(|outputs| Linear::transposed(operands.weight(&[outputs, 48])));
    let results =
        SideBySide::new(&[first.clone(), second.clone()], &input).push(first, input.clone());
    operands.results(results.push(second, input.clone()).plus(added, input).into_tensor())
}

fn convolution(device: &Device, at: Precision) -> Result<Results> {
    let mut operands = Operands::new(device, at);
    let images = operands.input(4 * 14 * 10, 16).reshape([NODES * 4, 14, 10, 16]);
    let weight = operands.weight(&[24, 16, 3, 3]);
    operands.results(layers::convolution(images, weight))
}

/// The images have so few bits that every type holds them, since rounding would change the choices.
fn pooled_norm(device: &Device, at: Precision) -> Result<Results> {
    let mut operands = Operands::new(device, at);
    let values = operands.leaf(NODES * 3 * 7 * 10 * 12) * 32.0;
    let whole = values.clone() + (values.clone().round() - values).without_autodiff();
    let images = at.cast(whole).reshape([NODES * 3, 7, 10, 12]);
    let [gain, bias] = [(); 2].map(|()| operands.weight(&[12]));
    operands.results(layers::batch_norm_and_pool(images, gain, bias, 1e-5, None).0)
}

fn embedding(device: &Device, at: Precision) -> Result<Results> {
    let mut operands = Operands::new(device, at);
    let embedded = layers::embedding(operands.weight(&[50, 36]), operands.indices(300, 50));
    let positions = operands.weight(&[100, 36]);
    operands.results(layers::add_positions(embedded.reshape([NODES * 3, 100, 36]), positions))
}

fn pointwise(layer: fn(Tensor<3>) -> Tensor<3>, device: &Device, at: Precision) -> Result<Results> {
    let mut operands = Operands::new(device, at);
    let input = operands.input(33, 72) * 4.0;
    operands.results(layer(input))
}

fn norms(device: &Device, at: Precision) -> Result<Results> {
    let width = 776;
    let keys = [Key::new(0), Key::new(1)];
    let mut operands = Operands::new(device, at);
    let mut stream = Residual::new(layers::dropout(operands.input(70, width), 0.1, &keys));
    stream.add_dropped(operands.input(70, width), 0.1, &keys);
    let layer_norm = Norm::layer(operands.weight(&[width]), Some(operands.weight(&[width])), 1e-5);
    let normed = stream.normed(&layer_norm);
    stream.add(normed);
    let output = stream.normed(&Norm::rms(operands.weight(&[width]), 1e-5));
    operands.results(output)
}

fn norms_of_heads(device: &Device, at: Precision) -> Result<Results> {
    let heads = Heads::new(4, 2);
    let mut operands = Operands::new(device, at);
    let qkv = operands.input(33, 8 * 24);
    let queries = Norm::rms(operands.weight(&[24]), 1e-5).with_unit_offset();
    let keys = Norm::rms(operands.weight(&[2 * 24]), 1e-5);
    operands.results(layers::norm_heads(qkv, heads, &queries, &keys))
}

fn attention(length: usize, head_width: usize, device: &Device, at: Precision) -> Result<Results> {
    let heads = Heads::new(4, 2);
    let mut operands = Operands::new(device, at);
    let qkv = operands.input(length, 8 * head_width) * 2.0;
    let turned = Rotary::new(head_width, 1e4).apply(qkv, heads);
    operands.results(Attention::new(heads).at(at).apply(turned))
}

/// The second sequence has a conversation of one token, and then one that is longer than the window.
fn limited_attention(
    length: usize,
    head_width: usize,
    device: &Device,
    at: Precision,
) -> Result<Results> {
    let positions = (0..length).map(|it| it % 45).chain([0]).chain(0..length - 1);
    let positions = TensorData::new(positions.map(|it| it as i32).collect(), [NODES, length]);
    let packing = Packing::new(Tensor::from_data(positions, device));
    let attention = Attention::new(Heads::new(4, 2)).at(at).with_scale(0.1);
    let mut operands = Operands::new(device, at);
    let qkv = operands.input(length, 8 * head_width) * 2.0;
    operands.results(attention.with_window(Some(50)).with_packing(Some(packing)).apply(qkv))
}

fn output_layer(device: &Device, at: Precision) -> Result<Results> {
    let [rows, width, classes] = [128, 32, 5001];
    let mut operands = Operands::new(device, at);
    let input = operands.input(rows, width).flatten(0, 1);
    let weight = operands.weight(&[classes, width]);
    let targets = operands.indices(rows, classes as u64).flatten(0, 1);
    let two_chunks = rows * classes * 2 / 3;
    operands
        .results(layers::linear_cross_entropy_within(input, weight, targets, two_chunks).losses())
}

fn many_classes(device: &Device, at: Precision) -> Result<Results> {
    let [rows, classes] = [2, 20_004];
    let mut operands = Operands::new(device, at);
    let logits = operands.input(rows, classes).flatten(0, 1) * 4.0;
    let targets = operands.indices(rows, classes as u64).flatten(0, 1);
    operands.results(layers::cross_entropy(logits, targets, NODES))
}

fn ignored_targets(device: &Device, at: Precision) -> Result<Results> {
    let [rows, width, classes] = [40, 32, 101];
    let mut operands = Operands::new(device, at);
    let input = operands.input(rows, width).flatten(0, 1);
    let weight = operands.weight(&[classes, width]);
    let targets: Tensor<1, Int> = operands.indices(rows, classes as u64).flatten(0, 1);
    let targets = targets.clone().mask_fill(targets.lower_elem(50), layers::IGNORED);
    let predictions = layers::linear_cross_entropy(input, weight, targets);
    operands.results(predictions.losses_over(Tensor::from_floats([17.0, 23.0], device)))
}

/// The router and its input keep `f32`, since rounding would change its choices.
fn experts(device: &Device, at: Precision) -> Result<Results> {
    let [tokens, width, hidden, experts] = [200, 80, 72, 4];
    let mut operands = Operands::new(device, at);
    let input = operands.leaf(NODES * tokens * width).reshape([NODES, tokens, width]) * 0.2;
    let layer = Experts {
        router: operands.weight(&[experts, width]).at(Precision::F32),
        gate_and_up: operands.weight(&[experts, 2 * hidden, width]),
        down: operands.weight(&[experts, width, hidden]),
        active: 2,
        renormalises: true,
    };
    let is_no_padding = operands.indices(tokens, 8).greater_elem(0);
    let balance = Balance::masked(is_no_padding.float());
    let output = layer.apply(input, Some(&balance)).cast(DType::F32).flatten::<2>(1, 2);
    let losses = balance.added_to(output.clone().narrow(1, 0, 1).reshape([NODES]), 1.0);
    operands.results(Tensor::cat(vec![output, losses.reshape([NODES, 1])], 1))
}
