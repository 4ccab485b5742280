use burn::tensor::Device;
use manynode_base::Key;
use manynode_kernels::{Mask, Reduction, Rows, masked_reduce};
use manynode_testkit::{Test, tests};

use crate::fleets::{Size, for_many_sizes, larger_than_one_binding};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: the_device_averages_exactly_the_positions_that_the_host_derives,
        a_mask_spans_bindings_and_more_than_65535_workgroups,
        a_position_outside_the_row_is_refused;
        Cpu: a_random_mask_selects_its_share, the_slices_of_a_cycle_cover_each_position_once,
        dense_and_sparse_masks_reach_every_column_of_many_wide_rows,
    ]
}

fn check(size: Size, groups: &[Vec<usize>], mask: &Mask, device: &Device) {
    let mut fleet = size.fleet(0, device);
    let positions = mask.positions(size.width);
    let count = masked_reduce(&mut fleet.rows, &Reduction::mean(groups), mask).unwrap();
    assert_eq!(count, positions.len());
    for group in groups {
        for &column in &positions {
            let mean = fleet.mean(group, column, |_| 1.0);
            group.iter().for_each(|&row| fleet.expected[row][column] = mean);
        }
    }
    fleet.check("masked", 3e-7);
}

fn the_device_averages_exactly_the_positions_that_the_host_derives(device: &Device) {
    for_many_sizes(|size| {
        let key = Key::new(size.seed);
        let masks = [
            Mask::random(key, 0.3),
            Mask::random(key, 1.0),
            Mask::random(key, 0.0),
            Mask::slice(key, size.seed, 3),
            Mask::listed([size.width - 1, 0, size.width / 2, 0]),
        ];
        for (mask, groups) in masks.iter().zip([size.everyone(), size.groups()].iter().cycle()) {
            check(size, groups, mask, device);
        }
    });
}

fn a_mask_spans_bindings_and_more_than_65535_workgroups(device: &Device) {
    // Two groups of 11 million candidates take 175,000 workgroups.
    let size = larger_than_one_binding(device);
    check(size, &[vec![1], vec![0, 2]], &Mask::random(Key::new(1), 0.01), device);
}

fn a_position_outside_the_row_is_refused(device: &Device) {
    let mut rows = Rows::zeros(2, 5, device).unwrap();
    let mean = Reduction::mean(&[vec![0, 1]]);
    let error = masked_reduce(&mut rows, &mean, &Mask::listed([5])).unwrap_err();
    assert!(error.to_string().contains("positions below 5, got 5"), "{error}");
}

fn a_random_mask_selects_its_share(_: &Device) {
    let [first, second] =
        [1, 2].map(|seed| Mask::random(Key::new(seed), 0.05).positions(1_000_000));
    // The deviation of the count is 218, and that of the overlap 50.
    assert!(first.len().abs_diff(50_000) < 900, "{}", first.len());
    let shared = first.iter().filter(|position| second.binary_search(position).is_ok()).count();
    assert!(shared.abs_diff(2500) < 200, "{shared}");
    assert_eq!(Mask::random(Key::new(1), 1.0).positions(1000).len(), 1000);
}

fn the_slices_of_a_cycle_cover_each_position_once(_: &Device) {
    let slices = (0..7).map(|index| Mask::slice(Key::new(3), index, 7).positions(1000));
    let mut seen: Vec<_> =
        slices.inspect(|it| assert!(matches!(it.len(), 142 | 143))).flatten().collect();
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..1000));
}

fn dense_and_sparse_masks_reach_every_column_of_many_wide_rows(device: &Device) {
    let size = Size::new(1027, 4999);
    for share in [0.005, 0.3] {
        check(size, &size.everyone(), &Mask::random(Key::new(1), share), device);
    }
}
