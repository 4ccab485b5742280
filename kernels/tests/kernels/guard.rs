use burn::tensor::{Device, Tensor};
use manynode_kernels::{Fault, Guard, RowStep, Rows, Rule, Step, optimizer_step};
use manynode_testkit::{Test, assert_close, tests};

use crate::fleets::{Size, for_many_sizes, larger_than_one_binding};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: norms_and_clipping_match_a_loop,
        the_norm_of_a_fleet_larger_than_one_binding_is_whole,
        the_first_fault_is_kept_and_holds_back_every_row,
    ]
}

fn descend(params: &mut Rows, gradients: &Rows, guard: &Guard) {
    let rule = Rule::Sgd { momentum: 0.0, nesterov: false };
    let rows = vec![Some(RowStep { lr: 1.0, count: 1 }); params.rows()];
    let step = Step { rule, weight_decay: 0.0, decayed: 0, rows: &rows, guard: Some(guard) };
    optimizer_step(params, gradients, &mut [], step).unwrap();
}

fn check_clipping(size: Size, device: &Device) {
    let (mut params, mut gradients) = (size.fleet(0, device), size.fleet(1, device));
    // About half of the rows are longer than this.
    let max_norm = (size.width as f64 / 3.0).sqrt();
    let (mut guard, losses) =
        (Guard::new(size.rows, device), Rows::zeros(size.rows, 1, device).unwrap());
    guard.inspect(&gradients.rows, &losses, 1, Some(max_norm as f32)).unwrap();
    descend(&mut params.rows, &gradients.rows, &guard);
    guard.clip(&mut gradients.rows).unwrap();

    let norms: Vec<_> = gradients
        .expected
        .iter()
        .map(|row| row.iter().map(|it| it * it).sum::<f64>().sqrt())
        .collect();
    for ((params, gradients), norm) in
        params.expected.iter_mut().zip(&mut gradients.expected).zip(&norms)
    {
        for (param, gradient) in params.iter_mut().zip(gradients) {
            *gradient *= (max_norm / (norm + 1e-6)).min(1.0);
            *param -= *gradient;
        }
    }
    assert_close("norms", &guard.norms().unwrap(), &norms, 1e-6 * max_norm);
    assert_eq!(guard.fault().unwrap(), None);
    params.check("stepped", 1e-6);
    gradients.check("clipped", 1e-6);
}

fn norms_and_clipping_match_a_loop(device: &Device) {
    for_many_sizes(|size| check_clipping(size, device));
}

fn the_norm_of_a_fleet_larger_than_one_binding_is_whole(device: &Device) {
    check_clipping(larger_than_one_binding(device), device);
}

fn the_first_fault_is_kept_and_holds_back_every_row(device: &Device) {
    const STEP: u64 = (1 << 33) + 5;
    let size = Size { limit: Some(300 * 64), ..Size::new(300, 70) };
    for (bad, is_in_loss) in [(f32::NAN, false), (f32::INFINITY, false), (f32::NAN, true)] {
        let (mut params, good) = (size.fleet(0, device), size.fleet(1, device).rows);
        let (mut guard, zeros) = (Guard::new(300, device), Rows::zeros(300, 1, device).unwrap());
        let (mut gradients, mut losses) = (good.clone(), zeros.clone());
        for row in [299, 270] {
            let (spoiled, column) =
                if is_in_loss { (&mut losses, 0) } else { (&mut gradients, 69) };
            spoiled.assign(row, column, Tensor::from_floats([[bad]], device)).unwrap();
        }
        guard.inspect(&gradients, &losses, STEP, None).unwrap();
        descend(&mut params.rows, &gradients, &guard);
        guard.inspect(&good, &zeros, STEP + 1, None).unwrap();
        descend(&mut params.rows, &good, &guard);

        assert_eq!(guard.fault().unwrap(), Some(Fault { row: 270, step: STEP }));
        params.check("held", 0.0);
    }
}
