use burn::tensor::{DType, Tensor};

use super::Weight;
use super::fused::{self, Layer, Operands, Target};
use crate::cpu::{Floats, math, vectorised};

/// Standardises the last dimension, multiplies it by `gain` and adds `bias`.
///
/// # Shapes
/// - `input` and result: `[.., width]`
/// - `gain` and `bias`: `[width]`
pub fn layer_norm<const D: usize>(
    input: Tensor<D>,
    gain: Weight,
    bias: Option<Weight>,
    eps: f64,
) -> Tensor<D> {
    let (shape, nodes) = (input.dims(), gain.nodes());
    let width = shape[D - 1];
    let rows = gain.rows_per_node("layer norm", shape[..D - 1].iter().product());
    for weight in [&gain].into_iter().chain(&bias) {
        let got = (weight.nodes(), weight.shape("layer norm"));
        assert_eq!(got, (nodes, [width]), "layer norm: the nodes and width of a weight");
    }

    if fused::is_fusable(&input) {
        let (standard, scales) =
            (Floats::scratch(nodes * rows * width), Floats::scratch(nodes * rows));
        let layer = LayerNorm { rows, width, eps: eps as f32, standard, scales };
        return fused::apply(layer, Some(input), [gain].into_iter().chain(bias).collect(), shape);
    }
    // The squares would overflow in half precision.
    let (dtype, input) = (input.dtype(), input.reshape([nodes, rows, width]).cast(DType::F32));
    let centred = input.clone() - input.mean_dim(2);
    let deviation = ((centred.clone() * centred.clone()).mean_dim(2) + eps).sqrt();
    let output = (centred / deviation).cast(dtype) * gain.values.unsqueeze_dim(1);
    match bias {
        Some(bias) => output + bias.values.unsqueeze_dim(1),
        None => output,
    }
    .reshape(shape)
}

struct LayerNorm {
    /// For each node.
    rows: usize,
    width: usize,
    eps: f32,
    /// The standardised input.
    standard: Floats,
    /// One over each row's deviation.
    scales: Floats,
}

impl Layer for LayerNorm {
    const KEEPS_INPUT: bool = false;

    fn forward(&mut self, operands: &Operands) -> Floats {
        let Self { rows, width, eps, .. } = *self;
        let mut output = Floats::scratch(self.standard.len());
        for node in 0..self.scales.len() / rows {
            let gain = operands.weight(0, node).expect("a layer norm has a gain");
            let (bias, input) = (operands.weight(1, node), operands.input());
            vectorised!({
                for row in node * rows..(node + 1) * rows {
                    let input = &input[row * width..][..width];
                    let standard = &mut self.standard[row * width..][..width];
                    let output = &mut output[row * width..][..width];
                    let mean = math::sum(input) / width as f32;
                    standard.iter_mut().zip(input).for_each(|(out, value)| *out = value - mean);
                    let scale = 1.0 / (math::dot(standard, standard) / width as f32 + eps).sqrt();
                    self.scales[row] = scale;
                    for ((out, standard), gain) in output.iter_mut().zip(standard).zip(gain) {
                        *standard *= scale;
                        *out = *standard * gain;
                    }
                    output
                        .iter_mut()
                        .zip(bias.unwrap_or_default())
                        .for_each(|(out, it)| *out += it);
                }
            });
        }
        output
    }

    fn input_gradient(&self, operands: &Operands, upstream: &[f32]) -> Floats {
        let Self { rows, width, .. } = *self;
        let mut gradient = Floats::scratch(upstream.len());
        for node in 0..self.scales.len() / rows {
            let gain = operands.weight(0, node).expect("a layer norm has a gain");
            vectorised!({
                for row in node * rows..(node + 1) * rows {
                    let standard = &self.standard[row * width..][..width];
                    let out = &mut gradient[row * width..][..width];
                    for ((out, upstream), gain) in
                        out.iter_mut().zip(&upstream[row * width..]).zip(gain)
                    {
                        *out = upstream * gain;
                    }
                    let mean = math::sum(out) / width as f32;
                    let along = math::dot(out, standard) / width as f32;
                    let scale = self.scales[row];
                    for (out, standard) in out.iter_mut().zip(standard) {
                        *out = scale * (*out - mean - standard * along);
                    }
                }
            });
        }
        gradient
    }

    fn weight_gradient(&self, _: &Operands, upstream: &[f32], mut target: Target) {
        let len = self.rows * self.width;
        let [upstream, standard] = [upstream, &self.standard]
            .map(|values| values[target.node * len..][..len].chunks_exact(self.width));
        let is_gain = target.weight == 0;
        let sums = target.accumulator();
        vectorised!({
            for (upstream, standard) in upstream.zip(standard) {
                for ((sum, &upstream), standard) in sums.iter_mut().zip(upstream).zip(standard) {
                    *sum += if is_gain { upstream * standard } else { upstream };
                }
            }
        });
    }
}
