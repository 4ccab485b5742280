use burn::tensor::{DType, Tensor};

use super::Weight;
use super::tape::Tape;
use crate::device::is_cpu;
use crate::matrices::{Grid, Matrices};
use crate::ops::column_sums::column_sums;
use crate::ops::product::{Groups, Product};

/// `input · weight + bias`, in the weight's precision.
///
/// # Shapes
/// - `input`: `[.., inputs]`
/// - `weight`: `[inputs, outputs]`, as in Burn's `Linear`
/// - `bias`: `[outputs]`
/// - result: `[.., outputs]`
pub fn linear<const D: usize>(input: Tensor<D>, weight: Weight, bias: Option<Weight>) -> Tensor<D> {
    product(input, weight, bias, false, None)
}

/// `input · weightᵀ`, as for a weight in PyTorch's layout, or an output layer that is tied to an embedding.
///
/// # Shapes
/// - `input`: `[.., inputs]`
/// - `weight`: `[outputs, inputs]`
/// - result: `[.., outputs]`
pub fn linear_transposed<const D: usize>(input: Tensor<D>, weight: Weight) -> Tensor<D> {
    product(input, weight, None, true, None)
}

/// [`linear_transposed`] plus a `bias` of shape `[outputs]`, as PyTorch's `Linear` computes.
pub fn linear_transposed_with_bias<const D: usize>(
    input: Tensor<D>,
    weight: Weight,
    bias: Option<Weight>,
) -> Tensor<D> {
    product(input, weight, bias, true, None)
}

/// [`linear_transposed`] with a matrix for each group of rows: `weight` is `[groups, outputs, inputs]`.
pub(super) fn grouped_linear(input: Tensor<2>, weight: Weight, groups: &Groups) -> Tensor<2> {
    product(input, weight, None, true, Some(groups.clone()))
}

fn product<const D: usize>(
    input: Tensor<D>,
    weight: Weight,
    bias: Option<Weight>,
    is_transposed: bool,
    groups: Option<Groups>,
) -> Tensor<D> {
    let [matrices, height, width] = if groups.is_some() {
        weight.shape("linear")
    } else {
        let [height, width] = weight.shape("linear");
        [1, height, width]
    };
    let stored = [matrices * height, width];
    let [inputs, outputs] = if is_transposed { [width, height] } else { [height, width] };
    let mut shape = input.dims();
    let nodes = weight.nodes();
    assert_eq!(shape[D - 1], inputs, "linear: the input's last dimension must match the weight");
    let rows = weight.rows_per_node("linear", shape[..D - 1].iter().product());
    if let Some(bias) = &bias {
        assert_eq!((bias.nodes(), bias.shape("linear")), (nodes, [outputs]), "linear: the bias");
    }
    shape[D - 1] = outputs;

    let Weight { dtype, precision, .. } = weight;
    let mut tape = Tape::default();
    let input = tape.input(input);
    let weight = tape.weight(&weight, stored);
    let bias = bias.map(|bias| tape.weight(&bias, [1, outputs]));

    let device = input.values.device();
    let input_grid = Grid::dense(nodes, rows, inputs);
    let output_grid = Grid::dense(nodes, rows, outputs);
    let input_values = Matrices::new(input.values, input_grid).cast(dtype);
    // The CPU widens a factor only while it multiplies. A copy would stay until the backward pass.
    let is_widened = dtype == DType::F32 && is_cpu(&device);
    let weight_values = if is_widened { weight.values } else { weight.values.cast(dtype) };
    let bias_values = bias.as_ref().map(|bias| bias.values.clone().cast(DType::F32));
    let mut output = Matrices::scratch(output_grid, dtype, &device);
    Product {
        left: input_values.factor(),
        right: weight_values.factor().transposed_if(is_transposed),
        bias: bias_values.as_ref(),
        groups: groups.as_ref(),
        precision,
    }
    .write(output.target());

    tape.finish(output.buffer, shape, move |upstream, gradients| {
        let upstream = Matrices::new(upstream, output_grid);
        let product = |left, right| Product {
            groups: groups.as_ref(),
            ..Product::new(left, right, precision)
        };
        gradients.of_input(input.gradient, || {
            let mut gradient = Matrices::scratch(input_grid, dtype, &device);
            let right = weight_values.factor().transposed_if(!is_transposed);
            product(upstream.factor(), right).write(gradient.target());
            gradient.buffer
        });
        gradients.of_weight(weight.gradient, |target| {
            let [left, right] =
                if is_transposed { [&upstream, &input_values] } else { [&input_values, &upstream] };
            product(left.factor().transposed(), right.factor()).write(target);
        });
        if let Some(bias) = bias {
            gradients.of_weight(bias.gradient, |target| column_sums(target, &upstream, None));
        }
    })
}
