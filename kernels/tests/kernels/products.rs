//! Products that are too large for a loop in `f64`, and that a large card cuts up in every way it has.
//! Their factors are -1, 0 and 1, so every precision must give the CPU's result exactly.

use burn::tensor::{DType, Device, Tensor, TensorData};
use manynode_kernels::Precision;
use manynode_kernels::layers::{self, Weight};
use manynode_testkit::{Test, tests, values};

use crate::families::with_each_family;
use crate::layer_case::{is_thorough, read};

pub(crate) fn tests() -> Vec<Test> {
    tests![Gpu: large_products_are_exact]
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    nodes: usize,
    rows: usize,
    inputs: usize,
    outputs: usize,
}

const SHAPES: [Shape; 6] = [
    Shape { nodes: 2, rows: 260, inputs: 72, outputs: 136 },
    // Small tiles, and an inner side that ends within a step.
    Shape { nodes: 2, rows: 40, inputs: 24, outputs: 56 },
    // More tiles than a card has multiprocessors, with a part of one at each edge.
    Shape { nodes: 2, rows: 2200, inputs: 328, outputs: 2296 },
    Shape { nodes: 1, rows: 8192, inputs: 576, outputs: 768 },
    // Long sums into few tiles.
    Shape { nodes: 3, rows: 2500, inputs: 128, outputs: 64 },
    Shape { nodes: 2, rows: 1001, inputs: 301, outputs: 515 },
];

fn signs(seed: u64, shape: [usize; 2], device: &Device) -> Tensor<2> {
    let signs = values(seed, shape[0] * shape[1]).iter().map(|value| value.round()).collect();
    Tensor::from_data(TensorData::new::<f32, _>(signs, shape), device)
}

/// The output of a layer with a bias, all its gradients, and the output for a weight that all nodes share.
fn results(shape: Shape, precision: Precision, device: &Device) -> Vec<Vec<f32>> {
    let Shape { nodes, rows, inputs, outputs } = shape;
    let leaf = |seed, shape| signs(seed, shape, device).autodiff().require_grad();
    let input = leaf(0, [nodes * rows, inputs]);
    let weight = leaf(1, [nodes, inputs * outputs]);
    let bias = leaf(2, [nodes, outputs]);
    let output = layers::linear(
        input.clone(),
        Weight::stack(weight.clone(), &[inputs, outputs]).at(precision),
        Some(Weight::stack(bias.clone(), &[outputs]).at(precision)),
    );
    let output = output.cast(DType::F32);
    let gradients = (output.clone() * signs(3, output.dims(), device)).backward();
    let shared = Weight::shared(signs(4, [outputs, inputs], device), nodes).at(precision);
    let of_shared = layers::linear_transposed(input.clone().without_autodiff(), shared);

    let mut results = vec![read(output), read(of_shared)];
    results.extend([input, weight, bias].map(|leaf| read(leaf.grad(&gradients).unwrap())));
    results
}

fn large_products_are_exact(device: &Device) {
    let shapes = if is_thorough(device) { &SHAPES } else { &SHAPES[..1] };
    for &shape in shapes {
        let expected = results(shape, Precision::F32, &Device::flex());
        with_each_family(device, |precision, family| {
            let actual = results(shape, precision, device);
            for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                let what = format!("{shape:?} {precision:?} {family:?}, result {index}");
                manynode_testkit::assert_close(&what, actual, expected, 0.0);
            }
        });
    }
}
