use burn::tensor::{Device, Tensor};
use manynode_kernels::{Fault, Guard, Policy, RowStep, Rows, Rule, Step, optimizer_step};
use manynode_testkit::{Test, assert_close, tests};

use crate::fleets::{Size, for_many_sizes, larger_than_one_binding};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: norms_and_clipping_match_a_loop,
        the_norm_of_a_fleet_larger_than_one_binding_is_whole,
        the_first_fault_is_kept_and_holds_back_every_row,
        a_skipped_step_leaves_no_trace_in_adam,
        the_loss_scale_halves_on_overflow_and_doubles_after_2000_good_steps,
    ]
}

fn descend(params: &mut Rows, gradients: &Rows, guard: &Guard) {
    let rule = Rule::Sgd { momentum: 0.0, nesterov: false };
    let rows = vec![Some(RowStep { lr: 1.0, count: 1 }); params.rows()];
    let step = Step { rule, weight_decay: 0.0, decayed: 0, rows: &rows, guard: Some(guard) };
    optimizer_step(params, gradients, &mut [], step).unwrap();
}

fn check_clipping(size: Size, device: &Device) {
    let mut params = size.fleet(0, device);
    let mut gradients = size.fleet(1, device);
    // About half of the rows are longer than this.
    let max_norm = (size.width as f64 / 3.0).sqrt();
    let mut guard = Guard::new(size.rows, Policy::default(), device);
    let losses = Rows::zeros(size.rows, 1, device).unwrap();
    guard.inspect(&mut gradients.rows, &losses, 1).unwrap();
    guard.clip(&gradients.rows, max_norm as f32).unwrap();
    descend(&mut params.rows, &gradients.rows, &guard);
    guard.apply_factors(&mut gradients.rows).unwrap();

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
    assert_eq!(guard.status().unwrap().fault, None);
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
        let mut params = size.fleet(0, device);
        let mut good = size.fleet(1, device).rows;
        let mut guard = Guard::new(300, Policy::default(), device);
        let zeros = Rows::zeros(300, 1, device).unwrap();
        let mut gradients = good.clone();
        let mut losses = zeros.clone();
        for row in [299, 270] {
            let (spoiled, column) =
                if is_in_loss { (&mut losses, 0) } else { (&mut gradients, 69) };
            spoiled.assign(row, column, Tensor::from_floats([[bad]], device)).unwrap();
        }
        guard.inspect(&mut gradients, &losses, STEP).unwrap();
        guard.clip(&gradients, 1.0).unwrap();
        descend(&mut params.rows, &gradients, &guard);
        guard.inspect(&mut good, &zeros, STEP + 1).unwrap();
        descend(&mut params.rows, &good, &guard);

        assert_eq!(guard.status().unwrap().fault, Some(Fault { row: 270, step: STEP }));
        params.check("held", 0.0);
    }
}

fn a_skipped_step_leaves_no_trace_in_adam(device: &Device) {
    let size = Size::new(3, 70);
    let train = |skips: bool, bad_steps: &[u64]| {
        let mut params = size.fleet(0, device).rows;
        let [mut mean, mut square] = [(); 2].map(|()| params.zeros_like(3).unwrap());
        let mut guard = Guard::new(3, Policy { skips, scales_loss: false }, device);
        let mut good_steps = 0;
        for count in 1..=12 + bad_steps.len() as u64 {
            good_steps += u64::from(!bad_steps.contains(&count));
            let mut gradients = size.fleet(good_steps, device).rows;
            if bad_steps.contains(&count) {
                gradients.assign(1, 5, Tensor::from_floats([[f32::NAN]], device)).unwrap();
            }
            guard.inspect(&mut gradients, &Rows::zeros(3, 1, device).unwrap(), count).unwrap();
            assert!(gradients.to_vec().unwrap().iter().all(|gradient| gradient.is_finite()));
            let rule = Rule::Adam { betas: [0.9, 0.999], eps: 1e-8, decoupled: true };
            let rows = [Some(RowStep { lr: 0.1, count }); 3];
            let step =
                Step { rule, weight_decay: 0.1, decayed: 70, rows: &rows, guard: Some(&guard) };
            optimizer_step(&mut params, &gradients, &mut [&mut mean, &mut square], step).unwrap();
        }
        let status = guard.status().unwrap();
        assert_eq!((status.fault, status.skipped), (None, bad_steps.len() as u64));
        params.to_vec().unwrap()
    };
    assert_close("params", &train(true, &[1, 4, 5]), &train(false, &[]), 1e-6);
}

fn the_loss_scale_halves_on_overflow_and_doubles_after_2000_good_steps(device: &Device) {
    let mut guard = Guard::new(1, Policy { skips: false, scales_loss: true }, device);
    let row = |value: f32| {
        let mut rows = Rows::zeros(1, 1, device).unwrap();
        rows.write(&[value]).map(|()| rows).unwrap()
    };
    let zero = row(0.0);
    let mut inspect = |gradient: f32, loss: &Rows, steps: u64| {
        let mut gradients = row(gradient);
        (0..steps).for_each(|step| guard.inspect(&mut gradients, loss, step).unwrap());
        let status = guard.status().unwrap();
        (gradients.to_vec().unwrap()[0], status.loss_scale, status.fault.is_some())
    };
    assert_eq!(inspect(f32::INFINITY, &zero, 1), (0.0, 32_768.0, false));
    assert_eq!(inspect(65_536.0, &zero, 1), (2.0, 32_768.0, false));
    assert_eq!(inspect(0.0, &zero, 1998), (0.0, 32_768.0, false));
    assert_eq!(inspect(0.0, &zero, 1), (0.0, 65_536.0, false));
    // No scale mends a loss that is not finite.
    assert_eq!(inspect(1.0, &row(f32::NAN), 1), (0.0, 65_536.0, true));
}
