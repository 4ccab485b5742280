//! A convolution, as the product of each pixel's *patch* of neighbours with a matrix.

mod patches;

use std::ops::Range;

use burn::tensor::{DType, Tensor};

use self::patches::{Images, Sizes};
use super::tape::Tape;
use super::{Weight, logits_held};
use crate::Precision;
use crate::hardware::{binding_limit, is_gpu};
use crate::launch::Buffer;
use crate::matrices::{Grid, Matrices, Target};
use crate::ops::column_sums::column_sums;
use crate::ops::product::Product;
use crate::rows::cut;

/// On the CPU, a node makes so many values of patches at once, which stay in a core's cache.
const HELD_IN_CACHE: usize = 1 << 15;
/// Unless they have fewer pixels than this, for which a product would not repay packing its weights.
const FEWEST_PIXELS: usize = 96;
/// A GPU cuts the sums of the weight's gradient into at most so many pieces, of at least so many pixels.
const MOST_PIECES: usize = 64;
const SHORTEST_PIECE: usize = 256;

/// A convolution with a stride of one, and with zeros around the images so that they keep their size. It has
/// no bias.
///
/// # Shapes
/// - `images`: `[images, height, width, inputs]`, with the channels last
/// - `weight`: `[outputs, inputs, side, side]`, as in Burn's `Conv2d`, with an odd side
/// - result: `[images, height, width, outputs]`
pub fn convolution(images: Tensor<4>, weight: Weight) -> Tensor<4> {
    let [outputs, inputs, side, other_side] = weight.shape("convolution");
    let [count, height, width, channels] = images.dims();
    assert!(side == other_side && side % 2 == 1, "convolution: a window of {side}x{other_side}");
    assert_eq!(channels, inputs, "convolution: the images' last dimension must match the weight");
    let nodes = weight.nodes();
    let pixels = weight.rows_per_node("convolution", count) * height * width;
    let sizes = Sizes { nodes, pixels, height, width, channels, side };
    let taps = side * side;

    let Weight { dtype, precision, .. } = weight;
    let mut tape = Tape::default();
    let input = tape.input(images);
    let weight = tape.weight(&weight, [outputs, inputs * taps]);
    let images = Images { values: input.values.cast(dtype), sizes };
    let mut filters = weight.values.dense_copy([outputs, inputs * taps], dtype);
    let filters =
        filters.buffer.take().reshape([filters.grid.stored().nodes, outputs, inputs, taps]);
    let output = convolve(&images, filters.clone().permute([0, 3, 2, 1]), precision);

    tape.finish(output, [count, height, width, outputs], move |upstream, gradients| {
        let upstream = Images { values: upstream, sizes: Sizes { channels: outputs, ..sizes } };
        gradients.of_weight(weight.gradient, |mut target| {
            let grid = Grid::dense(nodes, taps * inputs, outputs);
            let mut sums = Matrices::scratch(grid, DType::F32, &images.values.device());
            correlate(&mut sums, &images, &upstream, precision);
            let sums = sums.buffer.take().reshape([nodes, taps, inputs, outputs]);
            let grid = Grid::dense(nodes, outputs, inputs * taps);
            target.copy(&Matrices::new(Buffer::flat(sums.permute([0, 3, 2, 1])), grid));
        });
        // A pixel's gradient comes from its neighbours, each through the opposite tap.
        gradients.of_input(input.gradient, || {
            convolve(&upstream, filters.flip([3]).permute([0, 3, 1, 2]), precision)
        });
    })
}

/// `filters` is `[nodes or 1, taps, channels, outputs]`.
fn convolve(images: &Images, filters: Tensor<4>, precision: Precision) -> Buffer {
    let Sizes { nodes, pixels, .. } = images.sizes;
    let [stored, taps, channels, outputs] = filters.dims();
    let dense = Grid::dense(nodes, taps * channels, outputs);
    let grid = if stored < nodes { Grid { node_stride: 0, ..dense } } else { dense };
    let filters = Matrices::new(Buffer::flat(filters), grid);
    let grid = Grid::dense(nodes, pixels, outputs);
    let mut output = Matrices::scratch(grid, images.values.dtype(), &images.values.device());
    for chunk in chunks(images) {
        let patches = images.patches(chunk.clone());
        Product::new(patches.factor(), filters.factor(), precision)
            .write(output.target().narrow(chunk));
    }
    output.buffer
}

/// Sums each pixel's patch times its gradient.
fn correlate(sums: &mut Matrices, images: &Images, upstream: &Images, precision: Precision) {
    let Sizes { nodes, pixels, channels: outputs, .. } = upstream.sizes;
    let upstream = Matrices::new(upstream.values.clone(), Grid::dense(nodes, pixels, outputs));
    for chunk in chunks(images) {
        let target = sums.target().adding(chunk.start > 0);
        let patches = images.patches(chunk.clone());
        let upstream = upstream.narrow(chunk);
        if is_gpu(&patches.buffer.device()) {
            sum_in_pieces(target, patches, upstream, precision);
        } else {
            Product::new(patches.factor().transposed(), upstream.factor(), precision).write(target);
        }
    }
}

/// The result has few tiles, so it keeps a card busy only in pieces. Each counts as a node.
fn sum_in_pieces(target: Target, patches: Matrices, mut upstream: Matrices, precision: Precision) {
    let Grid { nodes, rows, columns, node_stride, .. } = upstream.grid;
    if node_stride > rows * columns {
        upstream = upstream.dense_copy([rows, columns], upstream.buffer.dtype());
    }
    let most = (rows / SHORTEST_PIECE.max(target.grid.rows)).clamp(1, MOST_PIECES);
    let pieces = (1..=most).rfind(|&it| rows.is_multiple_of(it)).unwrap_or(1);
    let [patches, upstream] = [patches, upstream].map(|it| {
        Matrices::new(it.buffer, Grid::dense(nodes * pieces, rows / pieces, it.grid.columns))
    });
    let mut parts = Matrices::scratch(
        Grid { nodes: nodes * pieces, ..target.grid },
        DType::F32,
        &patches.buffer.device(),
    );
    Product::new(patches.factor().transposed(), upstream.factor(), precision).write(parts.target());
    let len = target.grid.rows * columns;
    column_sums(
        Target { grid: Grid::dense(nodes, 1, len), ..target },
        &Matrices::new(parts.buffer, Grid::dense(nodes, pieces, len)),
    );
}

/// The runs of a node's pixels whose patches are made at once. As with logits, they do not depend on the nodes
/// unless the buffer forces it, and so neither does the order of the sums.
fn chunks(images: &Images) -> impl Iterator<Item = Range<usize>> {
    let Sizes { nodes, pixels, .. } = images.sizes;
    let patch_len = images.sizes.patch_len();
    let device = images.values.device();
    // In another type, the CPU converts all the images for each run.
    if !is_gpu(&device) && images.values.dtype() == DType::F32 {
        return cut(0..pixels, (HELD_IN_CACHE / patch_len).max(FEWEST_PIXELS));
    }
    let most =
        logits_held(&device).min(binding_limit(&device) / size_of::<f32>() / nodes) / patch_len;
    cut(
        0..pixels,
        if most < pixels && most > MOST_PIECES { most - most % MOST_PIECES } else { most },
    )
}
