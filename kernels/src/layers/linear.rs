use burn::tensor::{DType, Tensor};

use super::Weight;
use super::tape::Tape;
use crate::device::is_cpu;
use crate::launch::Buffer;
use crate::matrices::{Grid, Matrices};
use crate::ops::activation::Function;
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
    Linear { weight, bias, is_transposed: false }.apply(input)
}

/// `input · weightᵀ`, as for a weight in PyTorch's layout, or an output layer that is tied to an embedding.
///
/// # Shapes
/// - `input`: `[.., inputs]`
/// - `weight`: `[outputs, inputs]`
/// - result: `[.., outputs]`
pub fn linear_transposed<const D: usize>(input: Tensor<D>, weight: Weight) -> Tensor<D> {
    Linear::transposed(weight).apply(input)
}

/// [`linear_transposed`] with a matrix for each group of rows: `weight` is `[groups, outputs, inputs]`.
pub(super) fn grouped_linear(input: Tensor<2>, weight: Weight, groups: &Groups) -> Tensor<2> {
    Linear::transposed(weight).product(input, Extra::Groups(groups.clone()))
}

/// `second(function(first(input)))`, in which the products apply the function and its slopes themselves.
pub fn two_layers<const D: usize>(
    input: Tensor<D>,
    first: Linear,
    function: Function,
    second: Linear,
) -> Tensor<D> {
    let mut slopes = None;
    let hidden = first.product(input, Extra::Activation(function, &mut slopes));
    second.product(hidden, Extra::AfterActivation(slopes.expect("the product has left them")))
}

/// A linear layer with its weights.
#[derive(Clone, Debug)]
pub struct Linear {
    /// `[inputs, outputs]`, unless it is transposed.
    pub weight: Weight,
    /// `[outputs]`
    pub bias: Option<Weight>,
    /// Whether the weight is `[outputs, inputs]`, as in PyTorch.
    pub is_transposed: bool,
}

/// The results of several linear layers, which write them side by side into one tensor.
pub struct SideBySide<const D: usize> {
    values: Tensor<D>,
    /// Where the results of the latest layer start and end.
    latest: [usize; 2],
}

/// What a product does beside multiplying.
enum Extra<'a, const D: usize> {
    Nothing,
    Groups(Groups),
    Into(Place<D>),
    /// It applies the function, and leaves the slopes here. Its upstream gradient must have been multiplied by them.
    Activation(Function, &'a mut Option<Buffer>),
    /// It multiplies its input's gradient by these slopes.
    AfterActivation(Buffer),
}

/// Some columns of an earlier result, which a product takes as its own.
struct Place<const D: usize> {
    values: Tensor<D>,
    first_column: usize,
    add: bool,
}

impl<const D: usize> SideBySide<D> {
    /// With room for what `layers` make of `input`. Each of them must then be [pushed](Self::push).
    pub fn new(layers: &[Linear], input: &Tensor<D>) -> Self {
        let mut shape = input.dims();
        shape[D - 1] = layers.iter().map(Linear::outputs).sum();
        let device = input.device().without_autodiff();
        let mut values =
            Buffer::scratch_of(shape.iter().product(), layers[0].weight.dtype, &device);
        Self { values: values.take().reshape(shape), latest: [0, 0] }
    }

    /// Puts a layer's results after those so far.
    #[must_use]
    pub fn push(self, layer: Linear, input: Tensor<D>) -> Self {
        let [_, first_column] = self.latest;
        let latest = [first_column, first_column + layer.outputs()];
        let place = Place { values: self.values, first_column, add: false };
        Self { values: layer.product(input, Extra::Into(place)), latest }
    }

    /// Adds the results of a layer without a bias to those of the latest one.
    #[must_use]
    pub fn plus(self, layer: Linear, input: Tensor<D>) -> Self {
        let [first_column, end] = self.latest;
        assert_eq!(first_column + layer.outputs(), end, "linear: the width of what is added");
        let place = Place { values: self.values, first_column, add: true };
        Self { values: layer.product(input, Extra::Into(place)), ..self }
    }

    /// All results.
    pub fn into_tensor(self) -> Tensor<D> {
        assert_eq!(self.latest[1], self.values.dims()[D - 1], "linear: a layer is missing");
        self.values
    }
}

impl Linear {
    /// Without a bias, and with a weight of `[outputs, inputs]`.
    pub fn transposed(weight: Weight) -> Self {
        Self { weight, bias: None, is_transposed: true }
    }

    /// As [`linear`].
    pub fn apply<const D: usize>(self, input: Tensor<D>) -> Tensor<D> {
        self.product(input, Extra::Nothing)
    }

    fn outputs(&self) -> usize {
        self.weight.shape::<2>("linear")[usize::from(!self.is_transposed)]
    }

    fn product<const D: usize>(self, input: Tensor<D>, extra: Extra<D>) -> Tensor<D> {
        let (mut groups, mut place, mut activation, mut slopes) = (None, None, None, None);
        match extra {
            Extra::Nothing => {}
            Extra::Groups(it) => groups = Some(it),
            Extra::Into(it) => place = Some(it),
            Extra::Activation(function, slopes) => activation = Some((function, slopes)),
            Extra::AfterActivation(it) => slopes = Some(it),
        }
        let Self { weight, bias, is_transposed } = self;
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
        assert_eq!(
            shape[D - 1],
            inputs,
            "linear: the input's last dimension must match the weight"
        );
        let rows = weight.rows_per_node("linear", shape[..D - 1].iter().product());
        if let Some(bias) = &bias {
            assert_eq!(
                (bias.nodes(), bias.shape("linear")),
                (nodes, [outputs]),
                "linear: the bias"
            );
        }
        shape[D - 1] = place.as_ref().map_or(outputs, |it| it.values.dims()[D - 1]);
        let (first_column, add) = place.as_ref().map_or((0, false), |it| (it.first_column, it.add));
        assert!(first_column + outputs <= shape[D - 1], "linear: no room for the result");

        let Weight { dtype, precision, .. } = weight;
        let mut tape = Tape::default();
        let input = tape.input(input);
        let weight = tape.weight(&weight, stored);
        let bias = bias.map(|bias| tape.weight(&bias, [1, outputs]));
        let earlier = place.map(|place| tape.input(place.values));
        let earlier_slot = earlier.as_ref().map(|it| it.gradient).unwrap_or_default();

        let device = input.values.device();
        let input_grid = Grid::dense(nodes, rows, inputs);
        let whole_grid = Grid::dense(nodes, rows, shape[D - 1]);
        let output_grid = whole_grid.columns(first_column..first_column + outputs);
        let input_values = Matrices::new(input.values, input_grid).cast(dtype);
        // The CPU widens a factor only while it multiplies. A copy would stay until the backward pass.
        let is_widened = dtype == DType::F32 && is_cpu(&device);
        let weight_values = if is_widened { weight.values } else { weight.values.cast(dtype) };
        let bias_values = bias.as_ref().map(|bias| bias.values.clone().cast(DType::F32));
        let output = match earlier {
            Some(earlier) => earlier.values.cast(dtype),
            None => Buffer::scratch_of(whole_grid.len(), dtype, &device),
        };
        let mut output = Matrices::new(output, output_grid);
        let product = Product {
            left: input_values.factor(),
            right: weight_values.factor().transposed_if(is_transposed),
            bias: bias_values.as_ref(),
            groups: groups.as_ref(),
            precision,
        };
        match activation {
            Some((function, slopes)) => {
                *slopes = Some(product.write_activated(&mut output, function))
            }
            None => product.write(output.target().adding(add)),
        }

        tape.finish(output.buffer, shape, move |upstream, gradients| {
            let upstream = Matrices::new(upstream, output_grid);
            let product = |left, right| Product {
                groups: groups.as_ref(),
                ..Product::new(left, right, precision)
            };
            gradients.of_input(input.gradient, || {
                let mut gradient = Matrices::scratch(input_grid, dtype, &device);
                let right = weight_values.factor().transposed_if(!is_transposed);
                let product = product(upstream.factor(), right);
                match slopes {
                    Some(slopes) => product.write_times(&mut gradient, slopes.cast(dtype)),
                    None => product.write(gradient.target()),
                }
                gradient.buffer
            });
            gradients.of_weight(weight.gradient, |target| {
                let [left, right] = if is_transposed {
                    [&upstream, &input_values]
                } else {
                    [&input_values, &upstream]
                };
                product(left.factor().transposed(), right.factor()).write(target);
            });
            if let Some(bias) = bias {
                gradients.of_weight(bias.gradient, |target| column_sums(target, &upstream));
            }
            // Each earlier layer reads only its own columns of it.
            gradients.of_input(earlier_slot, || upstream.buffer);
        })
    }
}
