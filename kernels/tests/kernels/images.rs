//! The layers for images, forward and backward, against a plain loop in `f64`.

use burn::tensor::{Device, Tensor};
use manynode_kernels::layers::{self, Moments};
use manynode_testkit::{Test, tests};

use crate::exact::Exact;
use crate::layer_case::{Case, NODES, Node, read};
use crate::layers::shapes;

const EPS: f64 = 1e-3;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: convolutions_are_exact,
        batch_norm_and_pooling_are_exact,
        fixed_moments_get_no_gradient,
        the_first_of_equal_pixels_gets_the_gradient,
    ]
}

fn convolutions_are_exact(device: &Device) {
    // The second has more patches than the CPU holds at once, and enough for a GPU to cut its sums.
    let all = [
        [2, 4, 5, 3, 2, 3],
        [3, 16, 12, 8, 4, 3],
        [2, 6, 6, 1, 17, 3],
        [1, 2, 3, 20, 3, 5],
        [2, 3, 1, 2, 2, 1],
    ];
    for [count, height, width, inputs, outputs, side] in shapes(2, &all, device) {
        let pixels = count * height * width;
        Case { inputs: &[[pixels, inputs]], weights: &[&[outputs, inputs, side, side]] }.compare(
            device,
            |input, weights| {
                let images = input[0].clone().reshape([NODES * count, height, width, inputs]);
                layers::convolution(images, weights[0].clone()).flatten(0, 2)
            },
            |Node { inputs: images, weights, .. }| {
                let term = |pixel: usize, output: usize, at: usize| {
                    let y = (pixel / width % height + at / side % side).checked_sub(side / 2)?;
                    let x = (pixel % width + at % side).checked_sub(side / 2)?;
                    let neighbour = (pixel / (height * width) * height + y) * width + x;
                    let weight = weights[0][output * inputs * side * side + at];
                    (y < height && x < width)
                        .then(|| images[0][neighbour * inputs + at / (side * side)] * weight)
                };
                let result = |at: usize| {
                    (0..inputs * side * side)
                        .filter_map(|it| term(at / outputs, at % outputs, it))
                        .sum()
                };
                (0..pixels * outputs).map(result).collect()
            },
        );
    }
}

/// `fixed` is the mean and the variance of every channel.
fn compare_pooled_norm(
    [count, height, width, channels]: [usize; 4],
    fixed: Option<[f64; 2]>,
    device: &Device,
) {
    let pixels = count * height * width;
    Case { inputs: &[[pixels, channels]], weights: &[&[channels], &[channels]] }.compare(
        device,
        |input, weights| {
            let images = input[0].clone().reshape([NODES * count, height, width, channels]);
            let full = |value| Tensor::full([NODES, channels], value, device);
            let fixed = fixed
                .map(|[mean, variance]| Moments { mean: full(mean), variance: full(variance) });
            layers::batch_norm_and_pool(images, weights[0].clone(), weights[1].clone(), EPS, fixed)
                .0
                .flatten(0, 2)
        },
        |Node { inputs, weights, .. }| {
            let moments = |channel: usize| {
                let values = || inputs[0].iter().skip(channel).step_by(channels);
                let mean = values().copied().sum::<Exact>() / pixels as f64;
                [mean, values().map(|&it| (it - mean) * (it - mean)).sum::<Exact>() / pixels as f64]
            };
            let moments = Vec::from_iter(
                (0..channels).map(|it| fixed.map_or_else(|| moments(it), |it| it.map(Exact::new))),
            );
            let normed = |pixel: usize, channel: usize| {
                let [mean, variance] = moments[channel];
                (inputs[0][pixel * channels + channel] - mean) / (variance + EPS).sqrt()
                    * weights[0][channel]
                    + weights[1][channel]
            };
            let starts_window = |pixel: &usize| {
                [(pixel % width, width), (pixel / width % height, height)]
                    .iter()
                    .all(|&(at, end)| at % 2 == 0 && at + 1 < end)
            };
            let largest = |first: usize, channel: usize| {
                let window = [1, width, width + 1].map(|further| normed(first + further, channel));
                window.into_iter().fold(normed(first, channel), |best, it| {
                    if it.value > best.value { it } else { best }
                })
            };
            (0..pixels)
                .filter(starts_window)
                .flat_map(|first| (0..channels).map(move |it| largest(first, it)))
                .collect()
        },
    );
}

fn batch_norm_and_pooling_are_exact(device: &Device) {
    for shape in shapes(2, &[[3, 5, 7, 3], [4, 6, 4, 16], [1, 2, 2, 21], [9, 14, 14, 1]], device) {
        compare_pooled_norm(shape, None, device);
    }
}

fn fixed_moments_get_no_gradient(device: &Device) {
    compare_pooled_norm([3, 5, 7, 3], Some([0.25, 2.0]), device);
}

/// The background of an image gives whole windows of equal pixels.
fn the_first_of_equal_pixels_gets_the_gradient(device: &Device) {
    let pixels = [[[[1.0], [5.0], [2.0], [2.0]], [[5.0], [5.0], [2.0], [2.0]]]];
    let images = Tensor::<4>::from_floats(pixels, device).autodiff().require_grad();
    let moments =
        Moments { mean: Tensor::zeros([1, 1], device), variance: Tensor::ones([1, 1], device) };
    let [gain, bias] = [1.0, 0.0].map(|value| Tensor::<1>::from_floats([value], device).into());
    let (pooled, _) = layers::batch_norm_and_pool(images.clone(), gain, bias, 0.0, Some(moments));
    assert_eq!(
        read(images.grad(&pooled.backward()).unwrap()),
        [0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0]
    );
}
