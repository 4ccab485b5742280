//! Methods that must coincide at certain settings.

use burn::optim::{AdamWConfig, GradientsParams};
use manynode::prelude::*;
use manynode::strategies::{Grouping, Islands, Selector};
use manynode::{Key, Partition};
use manynode_testkit::{Test, assert_close, tests};

use crate::fixtures::{PARAMS, final_params, in_order, mlp_config, regression, trainer};
use crate::recordings::flat_params;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: ddp_is_one_node_with_the_batches_joined,
        fedavg_after_every_step_of_sgd_is_ddp,
        sparta_on_every_position_is_fedavg_after_every_step,
        diloco_with_a_plain_outer_step_is_fedavg,
        averaging_equal_replicas_changes_nothing;
        Cpu: ddp_on_one_node_is_plain_training_with_burn,
        micro_batches_change_nothing,
        fedavg_weighs_uneven_shards_by_their_size,
        a_round_is_exactly_sync_every_steps,
        islands_are_redrawn_each_round,
        shuffled_slices_repeat_and_partitioned_ones_are_redrawn,
    ]
}

const ROUNDING: f64 = 2e-6;

fn ddp_is_one_node_with_the_batches_joined(device: &Device) {
    let three = final_params(in_order(trainer(Ddp::new(), device)).clip_norm(0.3));
    // Node k's batch of step s is rows 20k + 4s.., wrapping after five steps.
    let joined = (0..5).flat_map(|step| {
        (0..3).flat_map(move |node| (0..4).map(move |row| 20 * node + 4 * step + row))
    });
    let one =
        Trainer::new(mlp_config().init(0, device).unwrap(), regression(joined, device), Ddp::new());
    let one = in_order(one)
        .nodes(1)
        .steps(12)
        .batch_size(12)
        .optimizer(Adam::decoupled(0.02))
        .clip_norm(0.3);
    assert_close("params", &three, &final_params(one).repeat(3), ROUNDING);
}

fn ddp_on_one_node_is_plain_training_with_burn(device: &Device) {
    let ours = in_order(trainer(Ddp::new(), device)).nodes(1).train().unwrap().model;

    let data = regression(0..60, device);
    let autodiff = device.clone().autodiff();
    let mut model = mlp_config().init(0, &autodiff).unwrap();
    let mut optimizer = AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.01).init();
    for step in 0..12 {
        let batch = data.batch(&Vec::from_iter(4 * step..4 * step + 4), &autodiff);
        let gradients =
            GradientsParams::from_grads(model.loss(batch, &Pass::inference()).backward(), &model);
        model = optimizer.step(0.02, model, gradients);
    }
    assert_close("params", &flat_params(&ours), &flat_params(&model), 1e-5);
}

fn micro_batches_change_nothing(device: &Device) {
    let [whole, cut] =
        [1, 4].map(|parts| final_params(trainer(Diloco::new(5), device).micro_batches(parts)));
    assert_close("params", &cut, &whole, ROUNDING);
}

fn fedavg_after_every_step_of_sgd_is_ddp(device: &Device) {
    let sgd = Sgd::new(0.1).momentum(0.9).weight_decay(0.01);
    let ddp = final_params(trainer(Ddp::new(), device).optimizer(sgd));
    assert_close(
        "params",
        &final_params(trainer(FedAvg::new(1), device).optimizer(sgd)),
        &ddp,
        ROUNDING,
    );
}

fn sparta_on_every_position_is_fedavg_after_every_step(device: &Device) {
    let fedavg = final_params(trainer(FedAvg::new(1), device));
    for selection in [Selection::Random, Selection::Shuffled, Selection::Partitioned] {
        assert_close(
            "params",
            &final_params(trainer(Sparta::new(selection(1.0)), device)),
            &fedavg,
            ROUNDING,
        );
    }
}

fn diloco_with_a_plain_outer_step_is_fedavg(device: &Device) {
    let diloco = final_params(trainer(Diloco::new(5).outer(Sgd::new(1.0)), device));
    assert_close("params", &diloco, &final_params(trainer(FedAvg::new(5), device)), ROUNDING);
}

fn averaging_equal_replicas_changes_nothing(device: &Device) {
    let train = |sync_every| {
        let model = mlp_config().init(0, device).unwrap();
        let data = regression(0..20, device);
        let trainer =
            Trainer::with_node_data(model, move |_| data.clone(), FedAvg::new(sync_every));
        final_params(trainer.nodes(3).steps(12).batch_size(4).shuffle(false))
    };
    assert_close("params", &train(1), &train(100), ROUNDING);
}

fn fedavg_weighs_uneven_shards_by_their_size(device: &Device) {
    let after_one_step = |sync_every| {
        let model = mlp_config().init(0, device).unwrap();
        let device = device.clone();
        let data = move |node: usize| regression([0..10, 10..40][node].clone(), &device);
        final_params(
            Trainer::with_node_data(model, data, FedAvg::new(sync_every))
                .nodes(2)
                .steps(1)
                .partition(Partition::Iid),
        )
    };
    let apart = after_one_step(2);
    let mean: Vec<_> = (0..PARAMS).map(|at| 0.25 * apart[at] + 0.75 * apart[PARAMS + at]).collect();
    assert_close("params", &after_one_step(1), &mean.repeat(2), 1e-7);
}

fn a_round_is_exactly_sync_every_steps(device: &Device) {
    let outcomes = [trainer(FedAvg::new(5), device), trainer(Diloco::new(5), device)]
        .map(|it| it.eval_every(1).train().unwrap());
    for outcome in outcomes {
        let in_agreement = outcome
            .history
            .iter()
            .filter(|it| it.evaluation.as_ref().unwrap().consensus_distance == 0.0);
        assert_eq!(in_agreement.map(|record| record.step).collect::<Vec<_>>(), [5, 10]);
    }
}

fn islands_are_redrawn_each_round(_: &Device) {
    let [first, second] = [0, 1].map(|round| Islands::of(3).groups(11, round, Key::new(0)));
    assert_ne!(first, second);
    for islands in [first, second] {
        assert_eq!(islands.iter().map(Vec::len).collect::<Vec<_>>(), [3, 3, 3, 2]);
        let mut nodes = islands.concat();
        nodes.sort_unstable();
        assert!(nodes.into_iter().eq(0..11));
    }
}

fn shuffled_slices_repeat_and_partitioned_ones_are_redrawn(_: &Device) {
    for (selection, repeats) in
        [(Selection::Shuffled(0.3), true), (Selection::Partitioned(0.3), false)]
    {
        let cycle = |first: u64| {
            (first..first + 4).flat_map(|step| selection.mask(step, Key::new(0)).positions(101))
        };
        let [first, mut second] = [0, 4].map(|first| cycle(first).collect::<Vec<_>>());
        assert_eq!(first == second, repeats);
        second.sort_unstable();
        assert!(second.into_iter().eq(0..101));
    }
    assert_eq!(Selection::Shuffled(1.0 / 49.0).mask(0, Key::new(0)).positions(490).len(), 10);
}
