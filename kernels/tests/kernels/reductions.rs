use burn::tensor::Device;
use manynode_kernels::{OuterSgd, Reduction, Rows, all_reduce, outer_step, reduce};
use manynode_testkit::{Test, assert_close, tests};

use crate::fleets::{Fleet, Size, for_many_sizes, larger_than_one_binding};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: means_and_sums_match_a_loop,
        a_broadcast_copies_one_row_exactly,
        the_outer_step_matches_a_loop,
        a_fleet_larger_than_one_binding_is_reduced,
        a_launch_of_more_than_65535_workgroups_reaches_every_group,
        groups_that_cannot_work_are_refused;
        Cpu: the_result_has_the_same_bits_for_any_number_of_threads,
        many_wide_rows_are_summed_in_their_order,
        many_rows_that_fit_in_no_cache_are_reduced,
    ]
}

/// Checks both `reduce` and `all_reduce` against `factor(group)` times the weighted mean.
fn check(
    mut fleet: Fleet,
    groups: &[Vec<usize>],
    reduction: &Reduction,
    weight: impl Fn(usize) -> f64,
    factor: impl Fn(&[usize]) -> f64,
) {
    let reduced = |group: &Vec<usize>| -> Vec<f64> {
        (0..fleet.rows.width())
            .map(|column| factor(group) * fleet.mean(group, column, &weight))
            .collect()
    };
    let results: Vec<_> = groups.iter().map(reduced).collect();
    let tolerance = 3e-7 * factor(&groups[0]);
    let apart = reduce(&fleet.rows, reduction).unwrap().to_vec().unwrap();
    assert_close("reduced", &apart, &results.concat(), tolerance);

    all_reduce(&mut fleet.rows, reduction).unwrap();
    for (group, result) in groups.iter().zip(&results) {
        group.iter().for_each(|&row| fleet.expected[row].clone_from(result));
    }
    fleet.check("all-reduced", tolerance);
}

fn check_mean(fleet: Fleet, groups: &[Vec<usize>]) {
    check(fleet, groups, &Reduction::mean(groups), |_| 1.0, |_| 1.0);
}

fn means_and_sums_match_a_loop(device: &Device) {
    for_many_sizes(|size| {
        let weights: Vec<_> = (0..size.rows).map(|row| (row % 7 + 1) as f64 / 3.0).collect();
        for groups in [size.everyone(), size.groups()] {
            check_mean(size.fleet(1, device), &groups);
            let sum = Reduction::sum(&groups);
            let weighted = Reduction::weighted_mean(&groups, &weights);
            check(size.fleet(2, device), &groups, &sum, |_| 1.0, |group| group.len() as f64);
            check(size.fleet(3, device), &groups, &weighted, |row| weights[row], |_| 1.0);
        }
    });
}

fn a_broadcast_copies_one_row_exactly(device: &Device) {
    for_many_sizes(|size| {
        let mut fleet = size.fleet(0, device);
        let root = size.rows / 2;
        let targets = size.groups().remove(0);
        all_reduce(&mut fleet.rows, &Reduction::copy(root, &targets)).unwrap();
        targets.iter().for_each(|&row| fleet.expected[row] = fleet.expected[root].clone());
        fleet.check("broadcast", 0.0);
    });
}

fn check_outer_step(size: Size, group: Vec<usize>, nesterov: bool, device: &Device) {
    let mut fleet = size.fleet(0, device);
    let [mut shared, mut velocity] =
        [1, 2].map(|seed| Fleet::filled(fleet.rows.zeros_like(1).unwrap(), seed));
    let sgd = OuterSgd { lr: 0.7, momentum: 0.9, nesterov, weight_decay: 0.1 };
    let mean = Reduction::mean(std::slice::from_ref(&group));
    outer_step(&mut fleet.rows, &mut shared.rows, &mut velocity.rows, &mean, sgd).unwrap();
    for column in 0..size.width {
        let theta = &mut shared.expected[0][column];
        let velocity = &mut velocity.expected[0][column];
        let gradient = *theta - fleet.mean(&group, column, |_| 1.0) + 0.1 * *theta;
        *velocity = 0.9 * *velocity + gradient;
        *theta -= 0.7 * if nesterov { gradient + 0.9 * *velocity } else { *velocity };
        group.iter().for_each(|&row| fleet.expected[row][column] = *theta);
    }
    fleet.check("rows", 1e-6);
    shared.check("shared weights", 1e-6);
    velocity.check("velocity", 1e-6);
}

fn the_outer_step_matches_a_loop(device: &Device) {
    for_many_sizes(|size| {
        check_outer_step(size, size.everyone().remove(0), true, device);
        check_outer_step(size, size.groups().remove(0), false, device);
    });
}

fn a_fleet_larger_than_one_binding_is_reduced(device: &Device) {
    let size = larger_than_one_binding(device);
    check_mean(size.fleet(0, device), &size.everyone());
    check_outer_step(size, vec![0, 1, 2], true, device);
}

fn many_rows_that_fit_in_no_cache_are_reduced(device: &Device) {
    let size = Size::new(203, 52_003);
    let all_but_one = Vec::from_iter((0..size.rows).filter(|&row| row != 7));
    check_mean(size.fleet(0, device), std::slice::from_ref(&all_but_one));
    check_outer_step(size, all_but_one, true, device);
}

fn a_launch_of_more_than_65535_workgroups_reaches_every_group(device: &Device) {
    // Four workgroups of 512 floats for each of 16,384 groups: just what 128 MiB can hold.
    let size = Size::new(Rows::MAX_ROWS, 2039);
    let groups: Vec<_> = (0..size.rows).map(|row| vec![row]).collect();
    let halves = Reduction::weighted_mean(&groups, &vec![0.5; size.rows]);
    check(size.fleet(0, device), &groups, &halves, |_| 0.5, |_| 1.0);
}

fn groups_that_cannot_work_are_refused(device: &Device) {
    let mut rows = Rows::zeros(3, 2, device).unwrap();
    let cases = [
        (Reduction::mean(&[vec![0, 3]]), "rows below 3"),
        (Reduction::mean(&[vec![0, 1], vec![1, 2]]), "disjoint groups"),
        (Reduction::mean(&[vec![0, 0]]), "each row once"),
        (Reduction::mean(&[vec![]]), "at least one row"),
        (Reduction::weighted_mean(&[vec![0, 1]], &[0.0, 0.0]), "not all 0"),
        (Reduction::weighted_mean(&[vec![0, 2]], &[1.0, 1.0]), "for each row"),
    ];
    for (reduction, expected) in cases {
        let message = all_reduce(&mut rows, &reduction).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

fn the_result_has_the_same_bits_for_any_number_of_threads(device: &Device) {
    let size = Size::new(37, 20_011);
    let [one, many] = [1, 7].map(|threads| {
        let mut rows = size.fleet(0, device).rows;
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| all_reduce(&mut rows, &Reduction::mean(&size.everyone()))).unwrap();
        rows.to_vec().unwrap()
    });
    assert!(one == many);
}

/// The CPU reduces such a fleet in several runs of columns, and a few rows at a time.
fn many_wide_rows_are_summed_in_their_order(device: &Device) {
    let size = Size::new(1027, 4999);
    let mut rows = size.fleet(0, device).rows;
    let values = rows.to_vec().unwrap();
    let mean = |column: usize| {
        values.iter().skip(column).step_by(size.width).sum::<f32>() / size.rows as f32
    };
    let expected: Vec<_> = (0..size.width).map(mean).collect();
    all_reduce(&mut rows, &Reduction::mean(&size.everyone())).unwrap();
    assert!(rows.to_vec().unwrap() == expected.repeat(size.rows));
    check_outer_step(size, size.everyone().remove(0), true, device);
}
