use burn::tensor::{Device, Tensor};
use manynode_base::Key;
use manynode_kernels::{
    Block, Error, Mask, Reduction, Rows, Stretch, masked_reduce, reduce, scale,
};
use manynode_testkit::{Test, tests};

use crate::fleets::{Fleet, Size, for_many_sizes};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: combinations_match_a_loop,
        a_write_leaves_clones_and_views_as_they_were,
        a_stretch_lies_in_the_buffer_unless_it_crosses_segments,
        blocks_add_up_their_runs_and_zero_the_rest,
        buffers_that_do_not_fit_each_other_are_refused;
        Cpu: a_buffer_without_values_takes_every_change_and_shows_nothing,
    ]
}

fn combinations_match_a_loop(device: &Device) {
    for_many_sizes(|size| {
        let mut fleet = size.fleet(1, device);
        let other = size.fleet(2, device);
        let single = Fleet::filled(fleet.rows.zeros_like(1).unwrap(), 3);
        let copied = size.groups().remove(0);
        fleet.rows.combine(0.5, -2.0, &other.rows).unwrap();
        fleet.rows.map(|values| values + 1.0).unwrap();
        scale(&mut fleet.rows, 3.0).unwrap();
        fleet.rows.copy_into(&copied, &single.rows).unwrap();
        for (row, values) in fleet.expected.iter_mut().enumerate() {
            for (value, other) in values.iter_mut().zip(&other.expected[row]) {
                *value = 3.0 * (0.5 * *value - 2.0 * other + 1.0);
            }
            if copied.contains(&row) {
                values.clone_from(&single.expected[0]);
            }
        }
        fleet.check("combined", 2e-6);
    });
}

fn a_write_leaves_clones_and_views_as_they_were(device: &Device) {
    let mut fleet = Size::new(2, 128).fleet(0, device);
    let view = fleet.rows.view(1..2, 64..128).unwrap();
    let mut clone = fleet.rows.clone();
    scale(&mut clone, 0.0).unwrap();
    fleet.check("the original", 0.0);
    scale(&mut fleet.rows, 0.0).unwrap();
    let seen: Vec<f64> = view.try_into_vec_as().unwrap();
    assert_eq!(seen, fleet.expected[1][64..]);
}

fn a_stretch_lies_in_the_buffer_unless_it_crosses_segments(device: &Device) {
    let fleet = Size { limit: Some(5 * 64), ..Size::new(5, 100) }.fleet(0, device);
    for (columns, is_copied) in [(3..20, false), (70..99, false), (60..70, true)] {
        let Stretch { buffer, range } = Stretch::of(&fleet.rows, 2, columns.clone()).unwrap();
        let values: Vec<f64> = buffer.try_into_vec_as().unwrap();
        assert_eq!(values.len() == columns.len(), is_copied);
        assert_eq!(values[range], fleet.expected[2][columns]);
    }
}

fn blocks_add_up_their_runs_and_zero_the_rest(device: &Device) {
    for limit in [None, Some(5 * 64)] {
        let mut fleet = Size { limit, ..Size::new(5, 100) }.fleet(0, device);
        let firsts = Block::fill_each(&mut fleet.rows, &[0..2, 3..4, 4..5], true, |block| {
            for _ in 0..2 {
                block.add(
                    60,
                    Tensor::full([block.rows().len(), 10], block.rows().end as f32, device),
                );
            }
            Ok::<_, Error>(block.rows().start)
        });
        assert_eq!(firsts.unwrap(), [0, 3, 4]);
        for (row, end) in [(0, 2.0), (1, 2.0), (3, 4.0), (4, 5.0)] {
            fleet.expected[row].fill(0.0);
            fleet.expected[row][60..70].fill(2.0 * end);
        }
        fleet.check("filled", 0.0);
    }
}

fn buffers_that_do_not_fit_each_other_are_refused(device: &Device) {
    let mut rows = Rows::zeros(3, 10, device).unwrap();
    let message = |result: Result<(), Error>| result.unwrap_err().to_string();
    assert!(message(rows.copy_from(&Rows::zeros(3, 11, device).unwrap())).contains("got [3, 11]"));
    assert!(message(rows.copy_from(&Rows::zeros(2, 10, device).unwrap())).contains("got [2, 10]"));
    assert!(message(rows.write(&[0.0; 29])).contains("3 rows of 10"));
    assert!(message(rows.view(0..4, 0..1).map(drop)).contains("inside [3, 10]"));
    assert!(message(Rows::zeros(0, 1, device).map(drop)).contains("got 0 rows"));
}

fn a_buffer_without_values_takes_every_change_and_shows_nothing(device: &Device) {
    const WIDTH: usize = 1 << 40;
    let mut rows = Rows::without_values(3, WIDTH).unwrap();
    let mean = Reduction::mean(&[vec![0, 1, 2]]);
    let one = reduce(&rows, &mean).unwrap();
    assert_eq!((one.rows(), one.width(), one.has_values()), (1, WIDTH, false));
    rows.combine(0.5, 0.5, &one).unwrap();
    rows.assign(2, WIDTH - 1, Tensor::ones([1, 1], device)).unwrap();
    let quarter = Mask::slice(Key::new(0), 1, 4);
    assert_eq!(masked_reduce(&mut rows, &mean, &quarter).unwrap(), WIDTH / 4);
    assert!(matches!(rows.copy_from(&rows.columns(0..9).unwrap()), Err(Error::Mismatch { .. })));

    let mut real = Rows::zeros(3, 9, device).unwrap();
    let part = rows.columns(0..9).unwrap();
    let refusals = [
        rows.to_vec().map(drop),
        rows.view(0..1, 0..1).map(drop),
        rows.map(|values| values),
        part.beside(&real).map(drop),
        real.copy_from(&part),
        real.set_columns(0, &part),
    ];
    assert!(refusals.iter().all(|it| matches!(it, Err(Error::NoValues { .. }))), "{refusals:?}");
}
