use burn::tensor::Tensor;

use super::Weight;
use super::fused::{self, Layer, Operands, Target};
use crate::cpu::matmul::{Matrix, matmul};
use crate::cpu::{Floats, vectorised};

/// `input · weight + bias`.
///
/// # Shapes
/// - `input`: `[.., inputs]`
/// - `weight`: `[inputs, outputs]`, as in Burn's `Linear`
/// - `bias`: `[outputs]`
/// - result: `[.., outputs]`
pub fn linear<const D: usize>(input: Tensor<D>, weight: Weight, bias: Option<Weight>) -> Tensor<D> {
    product(input, weight, bias, false)
}

/// `input · weightᵀ`, as for an output layer that is tied to an embedding.
///
/// # Shapes
/// - `input`: `[.., inputs]`
/// - `weight`: `[outputs, inputs]`
/// - result: `[.., outputs]`
pub fn linear_transposed<const D: usize>(input: Tensor<D>, weight: Weight) -> Tensor<D> {
    product(input, weight, None, true)
}

fn product<const D: usize>(
    input: Tensor<D>,
    weight: Weight,
    bias: Option<Weight>,
    transposed: bool,
) -> Tensor<D> {
    let [first, second] = weight.shape("linear");
    let (inputs, outputs) = if transposed { (second, first) } else { (first, second) };
    let (mut shape, nodes) = (input.dims(), weight.nodes());
    assert_eq!(shape[D - 1], inputs, "linear: the input's last dimension must match the weight");
    let rows = weight.rows_per_node("linear", shape[..D - 1].iter().product());
    if let Some(bias) = &bias {
        assert_eq!((bias.nodes(), bias.shape("linear")), (nodes, [outputs]), "linear: the bias");
    }
    shape[D - 1] = outputs;

    if fused::is_fusable(&input) {
        let layer = Linear { nodes, rows, inputs, outputs, transposed };
        return fused::apply(layer, Some(input), [weight].into_iter().chain(bias).collect(), shape);
    }
    let weight = if transposed { weight.stacked().transpose() } else { weight.stacked() };
    let output = input.reshape([nodes, rows, inputs]).matmul(weight);
    match bias {
        Some(bias) => output + bias.values.unsqueeze_dim(1),
        None => output,
    }
    .reshape(shape)
}

struct Linear {
    nodes: usize,
    /// For each node.
    rows: usize,
    inputs: usize,
    outputs: usize,
    transposed: bool,
}

impl Linear {
    /// One node's weight as `[inputs, outputs]`.
    fn weight<'a>(&self, operands: &'a Operands, node: usize) -> Matrix<'a> {
        let values = operands.weight(0, node).expect("a linear layer has a weight");
        match self.transposed {
            true => Matrix::new(values, self.outputs, self.inputs).transpose(),
            false => Matrix::new(values, self.inputs, self.outputs),
        }
    }

    /// One node's rows of a matrix with `columns` columns.
    fn part<'a>(&self, values: &'a [f32], node: usize, columns: usize) -> Matrix<'a> {
        Matrix::new(&values[node * self.rows * columns..], self.rows, columns)
    }
}

impl Layer for Linear {
    const KEEPS_INPUT: bool = true;

    fn forward(&mut self, operands: &Operands) -> Floats {
        let mut output = Floats::scratch(self.nodes * self.rows * self.outputs);
        for (node, out) in output.chunks_exact_mut(self.rows * self.outputs).enumerate() {
            let input = self.part(operands.input(), node, self.inputs);
            matmul(out, self.outputs, input, self.weight(operands, node), false);
            let Some(bias) = operands.weight(1, node) else { continue };
            vectorised!({
                for row in out.chunks_exact_mut(bias.len()) {
                    row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
                }
            });
        }
        output
    }

    fn input_gradient(&self, operands: &Operands, upstream: &[f32]) -> Floats {
        let mut gradient = Floats::scratch(self.nodes * self.rows * self.inputs);
        for (node, out) in gradient.chunks_exact_mut(self.rows * self.inputs).enumerate() {
            let upstream = self.part(upstream, node, self.outputs);
            matmul(out, self.inputs, upstream, self.weight(operands, node).transpose(), false);
        }
        gradient
    }

    fn weight_gradient(&self, operands: &Operands, upstream: &[f32], mut target: Target) {
        let len = self.rows * self.outputs;
        if target.weight == 1 {
            let rows = upstream[target.node * len..][..len].chunks_exact(self.outputs);
            let sums = target.accumulator();
            return vectorised!({
                for row in rows {
                    sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
                }
            });
        }
        let input = self.part(operands.input(), target.node, self.inputs);
        let upstream = self.part(upstream, target.node, self.outputs);
        match self.transposed {
            true => matmul(target.values, self.inputs, upstream.transpose(), input, target.add),
            false => matmul(target.values, self.outputs, input.transpose(), upstream, target.add),
        }
    }
}
