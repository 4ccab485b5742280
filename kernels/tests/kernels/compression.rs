use burn::tensor::{Device, Tensor, TensorData, bf16, f16};
use manynode_kernels::{
    Codec, Feedback, MiniFloat, Reduction, Rounding, Rows, Tiling, compress, quantise_to_bin_means,
    reduce,
};
use manynode_testkit::{Test, assert_close, tests, values};

use crate::fleets::{Size, for_many_sizes};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: top_k_keeps_what_a_stable_sort_would_and_feeds_back_the_rest,
        half_types_round_as_the_half_crate_does,
        levels_are_the_nearest_of_an_even_grid,
        mini_floats_are_the_nearest_of_their_scaled_values,
        signs_carry_the_mean_magnitude_and_feed_back_the_rest,
        sent_values_become_the_means_of_their_bins,
        the_sparse_mean_counts_senders_only,
        tiles_are_transformed_as_the_definition_says,
    ]
}

/// The positions of the `count` largest magnitudes, earlier ones first among equals.
fn largest(run: &[f64], count: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..run.len());
    order.sort_by(|&a, &b| run[b].abs().total_cmp(&run[a].abs()));
    order[..count].to_vec()
}

fn top_k_keeps_what_a_stable_sort_would_and_feeds_back_the_rest(device: &Device) {
    let cases = [
        (Size::new(1, 1), 64),
        (Size::new(3, 9001), 4096),
        (Size { limit: Some(5 * 128), ..Size::new(5, 331) }, 64),
    ];
    for (size, run) in cases {
        let [mut fleet, mut residual] = [1, 2].map(|salt| size.fleet(salt, device));
        // Eighths add up exactly, and make many ties.
        for part in [&mut fleet, &mut residual] {
            part.expected
                .iter_mut()
                .flatten()
                .for_each(|value| *value = (*value * 8.0).round() / 8.0);
            part.rows
                .write(&part.expected.concat().iter().map(|&it| it as f32).collect::<Vec<_>>())
                .unwrap();
        }
        let codec = Codec { run, density: 0.1, rounding: Rounding::Exact };
        let rows = Vec::from_iter((0..size.rows).step_by(2));
        compress(
            &mut fleet.rows,
            &rows,
            codec,
            Some(Feedback { residual: &mut residual.rows, decay: 0.5 }),
        )
        .unwrap();
        for &row in &rows {
            for (values, residual) in
                fleet.expected[row].chunks_mut(run).zip(residual.expected[row].chunks_mut(run))
            {
                residual.iter_mut().zip(&mut *values).for_each(|(residual, value)| {
                    *residual = std::mem::take(value) + 0.5 * *residual
                });
                for at in largest(residual, values.len().div_ceil(10)) {
                    values[at] = std::mem::take(&mut residual[at]);
                }
            }
        }
        fleet.check("sent", 0.0);
        residual.check("residual", 0.0);
    }
}

fn compressed(values: &[f32], codec: Codec, device: &Device) -> Vec<f32> {
    let mut rows = Rows::zeros(1, values.len(), device).unwrap();
    rows.write(values).unwrap();
    compress(&mut rows, &[0], codec, None).unwrap();
    rows.to_vec().unwrap()
}

fn half_types_round_as_the_half_crate_does(device: &Device) {
    let scaled = values(1, 5000)
        .into_iter()
        .zip((-30..20).cycle())
        .map(|(value, power)| value * 2f32.powi(power));
    let ties = [
        1.0 + 2f32.powi(-11),
        1.0 + 3.0 * 2f32.powi(-11),
        1.0 + 2f32.powi(-8),
        2.5 * 2f32.powi(-24),
        0.0,
    ];
    let inputs: Vec<_> = scaled.chain(ties).collect();
    let rounded =
        |rounding| compressed(&inputs, Codec { run: 256, density: 1.0, rounding }, device);
    let as_f16: Vec<_> =
        inputs.iter().map(|it| f16::from_f32(it.clamp(-65_504.0, 65_504.0)).to_f32()).collect();
    assert_close("f16", &rounded(Rounding::F16), &as_f16, 0.0);
    let as_bf16: Vec<_> = inputs.iter().map(|&it| bf16::from_f32(it).to_f32()).collect();
    assert_close("bf16", &rounded(Rounding::Bf16), &as_bf16, 0.0);
}

fn levels_are_the_nearest_of_an_even_grid(device: &Device) {
    let inputs: Vec<_> = [
        vec![0.0; 256],
        vec![0.7; 256],
        values(1, 700).iter().map(|it| it + 3.0).collect(),
        values(2, 401),
    ]
    .concat();
    for (bits, density) in [(8, 1.0), (4, 1.0), (2, 1.0), (2, 0.25)] {
        let codec = Codec { run: 256, density, rounding: Rounding::Levels { bits } };
        let mut expected = vec![0.0; inputs.len()];
        for (run, expected) in inputs.chunks(256).zip(expected.chunks_mut(256)) {
            let run: Vec<f64> = run.iter().map(|&it| it.into()).collect();
            let kept = largest(&run, (density * run.len() as f64).ceil() as usize);
            let [least, greatest] = [f64::min, f64::max]
                .map(|pick| kept.iter().map(|&at| run[at]).reduce(pick).unwrap());
            for at in kept {
                let levels = (0..1 << bits).map(|level| {
                    least + (greatest - least) * f64::from(level) / f64::from((1 << bits) - 1)
                });
                expected[at] = levels
                    .min_by(|a, b| (a - run[at]).abs().total_cmp(&(b - run[at]).abs()))
                    .unwrap();
            }
        }
        assert_close(&format!("{bits} bits"), &compressed(&inputs, codec, device), &expected, 1e-6);
    }
}

/// The values of a float format that are not negative, in the order of their codes.
fn magnitudes(mantissa_bits: u32, bias: i32, codes: u32) -> Vec<f64> {
    let steps = 1 << mantissa_bits;
    let of_code = |code: u32| {
        let fraction = f64::from(code % steps) / f64::from(steps);
        match (code / steps) as i32 {
            0 => fraction * 2f64.powi(1 - bias),
            exponent => (1.0 + fraction) * 2f64.powi(exponent - bias),
        }
    };
    (0..codes).map(of_code).collect()
}

fn mini_floats_are_the_nearest_of_their_scaled_values(device: &Device) {
    let spread = values(1, 3001).into_iter().enumerate().map(|(at, value)| {
        let power = (at / 32) as i32 - 60 - (at % 19) as i32;
        value * 2f32.powi(power)
    });
    // Sixty-fourths lie halfway between two values of either format, and the last are above its largest.
    let ties = (-128..128).map(|at| at as f32 / 64.0);
    let inputs: Vec<_> = [0.0; 32].into_iter().chain(ties).chain(spread).collect();
    let formats = [
        (MiniFloat::E4M3, magnitudes(3, 7, 127), 448.0),
        (MiniFloat::E2M1, magnitudes(1, 1, 8), 6.0),
    ];
    for (format, magnitudes, greatest) in formats {
        assert_eq!(magnitudes.last(), Some(&greatest));
        let mut expected = Vec::new();
        for run in inputs.chunks(32) {
            let largest = run.iter().map(|&it| f64::from(it).abs()).fold(1e-300, f64::max);
            let scale = (largest.log2().floor() - f64::log2(greatest).floor()).exp2();
            for &value in run {
                let distance =
                    |code: usize| (magnitudes[code] * scale - f64::from(value.abs())).abs();
                let nearest = (0..magnitudes.len()).min_by(|&a, &b| {
                    distance(a).total_cmp(&distance(b)).then((a % 2).cmp(&(b % 2)))
                });
                expected.push((magnitudes[nearest.unwrap()] * scale).copysign(value.into()));
            }
        }
        let codec = Codec { run: 32, density: 1.0, rounding: Rounding::Mini(format) };
        assert_close(&format!("{format:?}"), &compressed(&inputs, codec, device), &expected, 0.0);
    }
}

fn signs_carry_the_mean_magnitude_and_feed_back_the_rest(device: &Device) {
    for (size, density) in
        [(Size::new(1, 1), 1.0), (Size::new(3, 701), 1.0), (Size::new(2, 300), 0.25)]
    {
        let [mut fleet, mut residual] = [1, 2].map(|salt| size.fleet(salt, device));
        let codec = Codec { run: 256, density, rounding: Rounding::Sign };
        let feedback = Feedback { residual: &mut residual.rows, decay: 1.0 };
        compress(&mut fleet.rows, &size.everyone()[0], codec, Some(feedback)).unwrap();
        for (row, residual) in fleet.expected.iter_mut().zip(&mut residual.expected) {
            for (run, residual) in row.chunks_mut(256).zip(residual.chunks_mut(256)) {
                for (residual, value) in residual.iter_mut().zip(&mut *run) {
                    *residual += std::mem::take(value);
                }
                let kept = largest(residual, (density * run.len() as f64).ceil() as usize);
                let mean =
                    kept.iter().map(|&at| residual[at].abs()).sum::<f64>() / kept.len() as f64;
                for at in kept {
                    run[at] = mean.copysign(residual[at]);
                    residual[at] -= run[at];
                }
            }
        }
        fleet.check("sent", 1e-6);
        residual.check("residual", 1e-6);
    }
}

fn the_sparse_mean_counts_senders_only(device: &Device) {
    for_many_sizes(|size| {
        let mut fleet = size.fleet(0, device);
        fleet
            .expected
            .iter_mut()
            .flatten()
            .filter(|value| value.abs() < 0.7)
            .for_each(|value| *value = 0.0);
        fleet
            .rows
            .write(&fleet.expected.concat().iter().map(|&it| it as f32).collect::<Vec<_>>())
            .unwrap();
        for group in [size.everyone().remove(0), size.groups().remove(0)] {
            let mean = |column: usize| {
                let sent: Vec<_> = group
                    .iter()
                    .map(|&row| fleet.expected[row][column])
                    .filter(|&it| it != 0.0)
                    .collect();
                sent.iter().sum::<f64>() / sent.len().max(1) as f64
            };
            let actual =
                reduce(&fleet.rows, &Reduction::sparse_mean(std::slice::from_ref(&group))).unwrap();
            assert_close(
                "mean",
                &actual.to_vec().unwrap(),
                &(0..size.width).map(mean).collect::<Vec<_>>(),
                3e-7,
            );
        }
    });
}

fn tiles_are_transformed_as_the_definition_says(device: &Device) {
    let cases: [(&[usize], usize, &[usize]); 5] = [
        (&[12], 5, &[4]),
        (&[13, 10], 6, &[1, 5]),
        (&[4, 6, 3, 3], 3, &[2, 3, 3, 3]),
        (&[1], 64, &[1]),
        (&[70, 64], 64, &[35, 64]),
    ];
    for (dims, longest_side, sides) in cases {
        let tiling = Tiling::new(dims, longest_side);
        let len = dims.iter().product::<usize>();
        let inputs = values(1, 2 * len);
        let coordinates = |at: usize| {
            (0..dims.len())
                .map(move |axis| at / dims[axis + 1..].iter().product::<usize>() % dims[axis])
        };
        let mut tiles = std::collections::BTreeMap::<Vec<usize>, Vec<usize>>::new();
        for at in 0..2 * len {
            let tile =
                coordinates(at).zip(sides).map(|(place, side)| place / side).chain([at / len]);
            tiles.entry(tile.collect()).or_default().push(at);
        }
        let cosine = |((frequency, place), &side): ((usize, usize), &usize)| {
            let frequency = (frequency % side) as f64;
            let place = (place % side) as f64;
            let side = side as f64;
            ((1.0 + frequency.min(1.0)) / side).sqrt()
                * (std::f64::consts::PI * frequency * (place + 0.5) / side).cos()
        };
        let mut expected = vec![0.0; 2 * len];
        let mut kept = vec![0.0; 2 * len];
        for tile in tiles.values() {
            for &out in tile {
                let term = |&at: &usize| {
                    f64::from(inputs[at])
                        * coordinates(out)
                            .zip(coordinates(at))
                            .zip(sides)
                            .map(cosine)
                            .product::<f64>()
                };
                expected[out] = tile.iter().map(term).sum();
            }
            for at in
                largest(&tile.iter().map(|&at| expected[at]).collect::<Vec<_>>(), tile.len().min(3))
            {
                kept[tile[at]] = expected[tile[at]];
            }
        }

        let read = |tensor: Tensor<2>| tensor.try_into_vec_as::<f32>().unwrap();
        let coefficients = tiling
            .dct(Tensor::from_data(TensorData::new(inputs.clone(), [2, len]), device))
            .unwrap();
        assert_eq!(2 * tiling.tiles(), tiles.len());
        assert_close(
            "largest",
            &read(tiling.keep_largest(coefficients.clone(), 3).unwrap()),
            &kept,
            2e-6,
        );
        assert_close("coefficients", &read(coefficients.clone()), &expected, 2e-6);
        let mut padded = Rows::zeros(3, len + 5, device).unwrap();
        padded.assign(1, 2, coefficients.clone()).unwrap();
        let view = padded.view(1..3, 2..2 + len).unwrap();
        assert_close("inverse of a view", &read(tiling.inverse_dct(view).unwrap()), &inputs, 2e-6);
        assert_close("inverse", &read(tiling.inverse_dct(coefficients).unwrap()), &inputs, 2e-6);
    }
}

/// The means of bins that span three deviations to each side, in place of the values that are not zero.
fn bin_means(row: &[f32], bits: u32) -> Vec<f64> {
    let sent: Vec<_> = row.iter().filter(|value| **value != 0.0).map(|&it| f64::from(it)).collect();
    let average = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
    let mean = average(&sent);
    let squares: f64 = sent.iter().map(|value| (value - mean).powi(2)).sum();
    if squares == 0.0 {
        return row.iter().map(|&value| value.into()).collect();
    }
    let bins = f64::from(1 << bits);
    let width = 6.0 * (squares / (sent.len() - 1) as f64).sqrt() / bins;
    let bin = |value: f64| ((value - mean) / width + bins / 2.0).round().clamp(0.0, bins - 1.0);
    let mut members = vec![Vec::new(); 1 << bits];
    sent.iter().for_each(|&value| members[bin(value) as usize].push(value));
    let means: Vec<_> = members.iter().map(|values| average(values)).collect();
    row.iter().map(|&it| if it == 0.0 { 0.0 } else { means[bin(it.into()) as usize] }).collect()
}

fn sent_values_become_the_means_of_their_bins(device: &Device) {
    // The widest rows are longer than one GPU thread may loop.
    for (width, bits) in [(7, 1), (3001, 8), (70_001, 2)] {
        // On a grid of sixteenths, no value lies within rounding of the edge of a bin.
        let thinned = |(at, value): (usize, f32)| {
            if at % 3 == 0 { (value.powi(3) * 16.0).round() / 16.0 } else { 0.0 }
        };
        let varied: Vec<_> = values(1, width).into_iter().enumerate().map(thinned).collect();
        let mut single = vec![0.0; width];
        single[width - 1] = -0.3;
        let rows = [varied, single, vec![0.25; width], vec![0.0; width]];

        let input = Tensor::from_data(TensorData::new(rows.concat(), [rows.len(), width]), device);
        let actual = quantise_to_bin_means(input, bits).unwrap().try_into_vec_as::<f32>().unwrap();
        let expected: Vec<_> = rows.iter().flat_map(|row| bin_means(row, bits)).collect();
        assert_close(&format!("{bits} bits"), &actual, &expected, 1e-6);
    }
}
