//! BatchNorm together with the max-pooling after it, so that the normalised images never exist whole.

mod pooling;
mod sums;

use burn::tensor::{DType, Tensor};

use self::pooling::{Pool, Sizes, Unpool};
use self::sums::channel_sums;
use super::Weight;
use super::tape::Tape;
use crate::launch::{Buffer, launch};
use crate::matrices::{Grid, Matrices};

/// Of each channel of each node, as `[nodes, channels]`.
#[derive(Clone, Debug)]
pub struct Moments {
    /// The means.
    pub mean: Tensor<2>,
    /// The means of the squared distances from those.
    pub variance: Tensor<2>,
}

/// Standardises each channel, multiplies it by `gain`, adds `bias`, and keeps the largest of each 2 x 2 pixels.
///
/// The moments are `fixed`, or else those of each node's images. It returns them too.
///
/// # Shapes
/// - `images`: `[images, height, width, channels]`
/// - `gain` and `bias`: `[channels]`
/// - result: `[images, height / 2, width / 2, channels]`
pub fn batch_norm_and_pool(
    images: Tensor<4>,
    gain: Weight,
    bias: Weight,
    eps: f64,
    fixed: Option<Moments>,
) -> (Tensor<4>, Moments) {
    let [count, height, width, channels] = images.dims();
    let nodes = gain.nodes();
    for weight in [&gain, &bias] {
        assert_eq!(
            (weight.nodes(), weight.shape("batch norm")),
            (nodes, [channels]),
            "batch norm: a weight"
        );
    }
    assert!(height > 1 && width > 1, "batch norm: images of {height}x{width} cannot be pooled");
    let sizes =
        Sizes { nodes, images: gain.rows_per_node("batch norm", count), height, width, channels };
    let grid = Grid::dense(nodes, sizes.images * height * width, channels);
    let pooled_grid = Grid::dense(nodes, sizes.images * (height / 2) * (width / 2), channels);

    let mut tape = Tape::default();
    let input = tape.input(images);
    let [gain, bias] = [gain, bias].map(|weight| tape.weight(&weight, [1, channels]));
    let mut images = Matrices::new(input.values, grid);
    // The share that a pixel has in the moments.
    let share = if fixed.is_some() { 0.0 } else { 1.0 / grid.rows as f32 };
    let moments = fixed.unwrap_or_else(|| moments_of(&images));
    let mean = moments.mean.clone();
    let scale = (moments.variance.clone() + eps).sqrt().recip();
    let factor = of_each_node(&gain.values) * scale.clone();

    let (dtype, device) = (images.buffer.dtype(), images.buffer.device());
    let [mut output, mut chosen] = [(); 2].map(|()| Matrices::scratch(pooled_grid, dtype, &device));
    let table = Tensor::cat(vec![mean.clone(), factor.clone(), of_each_node(&bias.values)], 1);
    launch(
        Pool(sizes),
        [&mut output.buffer, &mut chosen.buffer],
        [&images.buffer, &Buffer::flat(table)],
    );

    let shape = [count, height / 2, width / 2, channels];
    let output = tape.finish(output.buffer, shape, move |upstream, gradients| {
        let [of_bias, along] = channel_sums(&chosen, mean.clone(), Some(&upstream));
        let of_gain = along * scale.clone();
        for (weight, gradient) in [(gain, &of_gain), (bias, &of_bias)] {
            let gradient =
                Matrices::new(Buffer::flat(gradient.clone()), Grid::dense(nodes, 1, channels));
            gradients.of_weight(weight.gradient, |mut target| target.copy(&gradient));
        }
        gradients.of_input(input.gradient, || {
            let table =
                Tensor::cat(vec![mean, factor, of_bias * share, of_gain * scale * share], 1);
            launch(Unpool(sizes), [&mut images.buffer], [&upstream, &Buffer::flat(table)]);
            images.buffer
        });
    });
    (output, moments)
}

/// It reads the images twice, since the mean of the squares less the square of the mean would lose digits.
fn moments_of(images: &Matrices) -> Moments {
    let Grid { nodes, rows, columns, .. } = images.grid;
    let zeros = Tensor::zeros([nodes, columns], (&images.buffer.device(), DType::F32));
    let [sums, _] = channel_sums(images, zeros, None);
    let mean = sums / rows as f32;
    let [_, squares] = channel_sums(images, mean.clone(), None);
    Moments { mean, variance: squares / rows as f32 }
}

/// `[nodes, channels]`, in `f32`.
fn of_each_node(weight: &Matrices) -> Tensor<2> {
    let mut copy = Matrices::scratch(weight.grid, DType::F32, &weight.buffer.device());
    copy.target().copy(weight);
    copy.buffer.take().reshape([weight.grid.nodes, weight.grid.columns])
}
