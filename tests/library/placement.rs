//! Optimizer state on the host or in shards, and optimizers for parts of a model.

use manynode::prelude::*;
use manynode::{Decay, Failure, Muon, Placement, Precision, RunFolder};
use manynode_testkit::{Test, assert_close, tests};

use crate::checkpoints::check_resume;
use crate::fixtures::{PARAMS, assert_refused, final_params, trainer};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: every_placement_gives_the_same_update_and_resumes;
        Cpu: a_placement_reports_its_saving_and_pays_for_its_exchanges,
        a_part_of_the_model_follows_its_own_optimizer,
        sharding_is_refused_where_it_cannot_work,
    ]
}

fn every_placement_gives_the_same_update_and_resumes(device: &Device) {
    let optimizer = Adam::decoupled(0.02).weight_decay(0.3).decay(Decay::Matrices);
    let trainer = |placement| {
        trainer(Ddp::new(), device)
            .optimizer(optimizer)
            .optimizer_for("layers.1", Sgd::new(0.1).momentum(0.5))
            .clip_norm(0.3)
            .optimizer_state(placement)
    };
    let is_cpu = *device == Device::flex();
    for placement in [Placement::Host, Placement::Sharded] {
        for precision in
            [Precision::F32, Precision::F16].into_iter().take(if is_cpu { 2 } else { 1 })
        {
            let [placed, plain] = [placement, Placement::Device]
                .map(|it| final_params(trainer(it).precision(precision)));
            assert_close(
                &format!("{placement:?}"),
                &placed,
                &plain,
                if is_cpu { 0.0 } else { 1e-5 },
            );
        }
        check_resume("placement", || trainer(placement), [5]);
    }
}

fn a_placement_reports_its_saving_and_pays_for_its_exchanges(device: &Device) {
    let figures = |placement| {
        let folder = tempfile::tempdir().unwrap();
        let it = RunFolder::new(folder.path())
            .train("ddp", trainer(Ddp::new(), device).nodes(4).optimizer_state(placement), &mut [])
            .unwrap();
        [it.optimizer_bytes_per_node, it.optimizer_bytes_saved_per_node, it.bytes_sent]
    };
    // A reduce-scatter and an all-gather of the shards are the two halves of a ring all-reduce.
    let state = 8 * PARAMS as u64;
    let bytes = 12 * 2 * 3 * 4 * PARAMS as u64;
    let expected = [[state, 0, bytes], [0, state, bytes], [state / 4, 3 * state / 4, bytes]];
    assert_eq!([Placement::Device, Placement::Host, Placement::Sharded].map(figures), expected);
}

fn a_part_of_the_model_follows_its_own_optimizer(device: &Device) {
    let one_step = || trainer(Ddp::new(), device).nodes(1).steps(1);
    let [slow, fast] = [0.1, 0.5].map(|lr| final_params(one_step().optimizer(Sgd::new(lr))));
    let mixed =
        final_params(one_step().optimizer(Sgd::new(0.1)).optimizer_for("layers.1", Sgd::new(0.5)));
    // Both weights come first, and then both biases.
    assert_eq!(mixed, [&slow[..48], &fast[48..80], &slow[80..88], &fast[88..]].concat());
    assert_refused(one_step().optimizer_for("layers.10", Sgd::new(0.1)).start(), "for `layers.10`");
}

fn sharding_is_refused_where_it_cannot_work(device: &Device) {
    let sharded = || trainer(Ddp::new(), device).optimizer_state(Placement::Sharded);
    assert_refused(
        trainer(Diloco::new(5), device).optimizer_state(Placement::Sharded).start(),
        "mean gradient",
    );
    assert_refused(sharded().optimizer(Muon::new(0.02)).start(), "whole tensors");
    assert_refused(
        sharded().cluster(Cluster::default().failure(Failure::new(0, 2))).start(),
        "failures",
    );
}
