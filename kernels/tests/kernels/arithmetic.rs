//! Arithmetic on each value, and along each row.

use burn::tensor::Device;
use manynode_kernels::{Fold, Operand, Operation, Rows, Storage, Waiting, apply, fold};
use manynode_testkit::{Test, assert_close, tests};

use crate::fleets::{Fleet, Size};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: every_operation_is_its_formula,
        one_row_or_one_column_serves_all_and_the_padding_stays_zero,
        rows_fold_to_their_sum_and_extremes,
        rows_that_wait_give_the_same_bits;
        Cpu: rows_without_values_keep_their_shape,
    ]
}

fn sizes() -> [Size; 5] {
    let in_segments = Size { limit: Some(7 * 64), seed: 3, ..Size::new(7, 131) };
    [Size::new(1, 1), Size::new(2, 67), in_segments, Size::new(3, 20_003), Size::new(301, 1)]
}

fn formula(operation: Operation, x: f64, y: f64) -> f64 {
    match operation {
        Operation::Add => x + y,
        Operation::Subtract => x - y,
        Operation::SubtractFrom => y - x,
        Operation::Multiply => x * y,
        Operation::Divide => x / y,
        Operation::DivideInto => y / x,
        Operation::Power => x.powf(y),
        Operation::Exponent => y.powf(x),
        Operation::Maximum => x.max(y),
        Operation::Minimum => x.min(y),
        Operation::Less => (x < y).into(),
        Operation::LessEqual => (x <= y).into(),
        Operation::Greater => (x > y).into(),
        Operation::GreaterEqual => (x >= y).into(),
        Operation::Equal => (x == y).into(),
        Operation::NotEqual => (x != y).into(),
        Operation::KeepIf => x * f64::from(y != 0.0),
        Operation::Abs => x.abs(),
        Operation::Sign => x.signum() * f64::from(x != 0.0),
        Operation::Sqrt => x.sqrt(),
        Operation::Exp => x.exp(),
        Operation::Log => x.ln(),
        Operation::Tanh => x.tanh(),
        Operation::Floor => x.floor(),
        Operation::Round => x.round_ties_even(),
    }
}

fn every_operation_is_its_formula(device: &Device) {
    let numbers = [-2.5, -2.0, -1.5, -0.25, 0.0, 0.5, 0.75, 1.0, 1.5, 2.0];
    for &operation in Operation::ALL {
        let is_power = matches!(operation, Operation::Power | Operation::Exponent);
        let is_defined = |&[x, y]: &[f64; 2]| {
            formula(operation, x, y).is_finite() && !(is_power && x == 0.0 && y == 0.0)
        };
        let pairs = numbers.iter().flat_map(|&x| numbers.map(|y| [x, y]));
        let pairs: Vec<_> = pairs.filter(is_defined).collect();
        let [mut rows, other] = [0, 1].map(|side| {
            let values: Vec<_> = pairs.iter().map(|pair| pair[side] as f32).collect();
            Rows::from_values(1, &values, device).unwrap()
        });
        apply(&mut rows, operation, Operand::Rows(&other)).unwrap();
        let expected: Vec<_> = pairs.iter().map(|&[x, y]| formula(operation, x, y)).collect();
        assert_close(&format!("{operation:?}"), &rows.to_vec().unwrap(), &expected, 1e-5);
    }
}

fn one_row_or_one_column_serves_all_and_the_padding_stays_zero(device: &Device) {
    for size in sizes() {
        let mut fleet = size.fleet(0, device);
        apply(&mut fleet.rows, Operation::Add, Operand::Number(0.5)).unwrap();
        fleet.expected.iter_mut().flatten().for_each(|it| *it += 0.5);
        for (rows, width) in [(size.rows, size.width), (1, size.width), (size.rows, 1), (1, 1)] {
            let other = Fleet::filled(fleet.rows.zeros_shaped(rows, width).unwrap(), 5);
            apply(&mut fleet.rows, Operation::SubtractFrom, Operand::Rows(&other.rows)).unwrap();
            for (row, values) in fleet.expected.iter_mut().enumerate() {
                for (column, value) in values.iter_mut().enumerate() {
                    *value = other.expected[row % rows][column % width] - *value;
                }
            }
            fleet.check(&format!("{size:?} with [{rows}, {width}]"), 1e-6);
        }
        // A norm takes in the padding.
        let norm = |row: &Vec<f64>| row.iter().map(|it| it * it).sum::<f64>().sqrt();
        let norms: Vec<_> = fleet.expected.iter().map(norm).collect();
        assert_close("norms", &fleet.rows.norms().unwrap().to_vec().unwrap(), &norms, 1e-3);
        let taller = fleet.rows.zeros_shaped(size.rows + 1, 1).unwrap();
        assert!(apply(&mut fleet.rows, Operation::Add, Operand::Rows(&taller)).is_err());
    }
}

fn rows_fold_to_their_sum_and_extremes(device: &Device) {
    for size in sizes() {
        let mut fleet = size.fleet(0, device);
        // All values are then below the zeros of the padding.
        apply(&mut fleet.rows, Operation::Subtract, Operand::Number(2.0)).unwrap();
        let check = |how, combine: fn(f64, f64) -> f64, tolerance| {
            let of_row = |row: &Vec<f64>| row.iter().map(|it| it - 2.0).reduce(combine).unwrap();
            let expected: Vec<_> = fleet.expected.iter().map(of_row).collect();
            let actual = fold(&fleet.rows, how).unwrap().to_vec().unwrap();
            assert_close(&format!("{how:?} of {size:?}"), &actual, &expected, tolerance);
        };
        check(Fold::Sum, |a, b| a + b, 1e-6 * size.width as f64);
        check(Fold::Maximum, f64::max, 3e-7);
        check(Fold::Minimum, f64::min, 3e-7);
    }
}

fn centred_squares(mut rows: Rows) -> Rows {
    let mut means = fold(&rows, Fold::Sum).unwrap();
    apply(&mut means, Operation::Divide, Operand::Number(rows.width() as f32)).unwrap();
    apply(&mut rows, Operation::Subtract, Operand::Rows(&means)).unwrap();
    let same = rows.clone();
    apply(&mut rows, Operation::Multiply, Operand::Rows(&same)).unwrap();
    rows
}

fn rows_that_wait_give_the_same_bits(device: &Device) {
    let rows = Size::new(5, 1500).fleet(0, device).rows;
    let room = Waiting::new(u64::MAX, std::env::temp_dir(), 40_000);
    let waiting = centred_squares(room.admit(&rows).unwrap());
    assert!(waiting.waiting().is_some());
    assert_eq!(waiting.to_vec().unwrap(), centred_squares(rows).to_vec().unwrap());
}

fn rows_without_values_keep_their_shape(_: &Device) {
    let rows = centred_squares(Rows::without_values(4, 1 << 40).unwrap());
    assert_eq!((rows.rows(), rows.width(), rows.has_values()), (4, 1 << 40, false));
}
