//! Nodes whose batches differ.

use manynode::Experiment;
use manynode::models::Mlp;
use manynode::prelude::*;
use manynode::strategies::{
    AsyncDiloco, Consistency, FedAdam, Gossip, OverlappedDiloco, ServerSgd, StreamingDiloco,
    Topology,
};
use manynode::{Failure, Placement};
use manynode_experiment::plan::narrowed;
use manynode_testkit::{Test, assert_close, tests};

use crate::checkpoints::check_resume;
use crate::clusters::free;
use crate::contract::entries;
use crate::fixtures::{PARAMS, assert_refused, final_params, mlp_config, regression, trainer};
use crate::recordings::flat_params;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_step_on_unequal_batches_is_one_on_all_their_examples,
        contributions_that_arrive_alone_add_up_to_that_step,
        equal_batches_give_the_same_bits_however_they_are_given,
        batches_by_speed_let_no_node_wait,
        a_length_in_epochs_counts_each_node_by_its_batch,
        every_strategy_resumes_with_unequal_batches,
        batches_that_cannot_work_are_refused,
        a_narrowed_experiment_is_the_one_that_names_only_those_nodes,
    ]
}

const BATCHES: [usize; 3] = [6, 1, 3];

/// Plain descent, in which every step takes all ten rows.
fn descent(strategy: impl Strategy + 'static, device: &Device) -> Trainer<Mlp> {
    let model = mlp_config().init(0, device).unwrap();
    let trainer = Trainer::new(model, regression(0..10, device), strategy);
    trainer.nodes(3).batch_sizes(BATCHES.into()).optimizer(Sgd::new(0.3)).steps(3)
}

fn alone(device: &Device) -> Trainer<Mlp> {
    descent(Ddp::new(), device).nodes(1).batch_size(10)
}

fn a_step_on_unequal_batches_is_one_on_all_their_examples(device: &Device) {
    let expected = alone(device).train().unwrap();
    let streaming = StreamingDiloco::new(1, 1).delay(0).mix(0.0).outer(Sgd::new(1.0));
    let cases = [
        ("ddp", descent(Ddp::new(), device)),
        ("in parts", descent(Ddp::new(), device).micro_batches(3)),
        ("sharded", descent(Ddp::new(), device).optimizer_state(Placement::Sharded)),
        ("server", descent(ServerSgd::new(Consistency::Synchronous), device)),
        ("fedavg", descent(FedAvg::new(1), device)),
        ("diloco", descent(Diloco::new(1).outer(Sgd::new(1.0)), device)),
        ("streaming", descent(streaming, device)),
        ("sparta", descent(Sparta::new(Selection::Random(1.0)), device)),
        ("gossip", descent(Gossip::new(Topology::Ring), device)),
    ];
    for (name, trainer) in cases {
        let outcome = trainer.train().unwrap();
        assert_close(name, &flat_params(&outcome.model), &flat_params(&expected.model), 1e-6);
        assert_close(name, &[outcome.last.train_loss], &[expected.last.train_loss], 1e-6);
    }
}

fn contributions_that_arrive_alone_add_up_to_that_step(device: &Device) {
    let expected = flat_params(&alone(device).steps(1).train().unwrap().model);
    let server = descent(ServerSgd::new(Consistency::Asynchronous), device);
    let cases = [
        ("async", descent(AsyncDiloco::new(1).lr(1.0).momentum(0.0), device)),
        ("server", server.optimizer(Sgd::new(0.1))),
        ("within a round", descent(Diloco::new(5), device)),
    ];
    for (name, trainer) in cases {
        // With equal times, every node takes the one step.
        let trainer = trainer.steps(1).cluster(free().step_time(vec![1.0; 3]));
        assert_close(name, &flat_params(&trainer.train().unwrap().model), &expected, 1e-6);
    }

    // Each node has moved by its own share of the step.
    let start = alone(device).start().unwrap().fleet().params.to_vec().unwrap();
    let expected = final_params(alone(device).steps(1));
    let eager = OverlappedDiloco::eager(1).outer(Sgd::new(1.0));
    let rows = final_params(descent(eager, device).steps(1));
    let sum = |at: usize| rows.iter().skip(at).step_by(PARAMS).sum::<f32>() - 2.0 * start[at];
    assert_close("eager", &Vec::from_iter((0..PARAMS).map(sum)), &expected, 1e-6);
}

fn equal_batches_give_the_same_bits_however_they_are_given(device: &Device) {
    let usual = || trainer(Diloco::new(5), device);
    let expected = final_params(usual());
    assert_eq!(final_params(usual().batch_sizes(vec![4; 3])), expected);
    assert_eq!(final_params(usual().batch_by_speed(true)), expected);
}

fn batches_by_speed_let_no_node_wait(device: &Device) {
    let cluster = free().step_time(vec![1.0, 6.0, 2.0]);
    let by_speed = descent(Ddp::new(), device).batch_size(6).batch_by_speed(true).cluster(cluster);
    let by_speed = by_speed.train().unwrap();
    assert_close("seconds", &[by_speed.last.sim_seconds], &[3.0], 1e-12);
    assert!(by_speed.node_times.iter().all(|time| time.waiting < 1e-12));

    // One step time is that of the largest batch, and a list has each node's own.
    let computing = |cluster| {
        let outcome = descent(Ddp::new(), device).cluster(cluster).train().unwrap();
        assert_eq!(flat_params(&outcome.model), flat_params(&by_speed.model));
        Vec::from_iter(outcome.node_times.iter().map(|time| time.computing))
    };
    assert_close("one", &computing(free()), &[3.0, 0.5, 1.5], 1e-12);
    let listed = free().step_time(vec![1.0, 6.0, 2.0]);
    assert_close("listed", &computing(listed), &[3.0, 18.0, 6.0], 1e-12);
}

fn a_length_in_epochs_counts_each_node_by_its_batch(device: &Device) {
    let steps_without = |node| {
        let cluster = free().failure(Failure::new(node, 1));
        descent(Ddp::new(), device).epochs(18.0).cluster(cluster).train().unwrap().last.step
    };
    assert_eq!([0, 1].map(steps_without), [180 / 4, 180 / 9]);
}

fn every_strategy_resumes_with_unequal_batches(device: &Device) {
    for entry in entries() {
        let cluster = Cluster::default().failure(Failure::new(0, 3).rejoin(9));
        let mixed = || entry.on_regression(device).batch_sizes(BATCHES.into());
        check_resume(entry.name, || mixed().epochs(1.5).cluster(cluster.clone()), [7]);
    }
}

fn batches_that_cannot_work_are_refused(device: &Device) {
    let usual = || descent(Ddp::new(), device);
    assert_refused(usual().nodes(2).start(), "one for each of 2 nodes, not 3 values");
    assert_refused(usual().batch_sizes(Vec::new()).start(), "not 0 values");
    assert_refused(usual().batch_sizes(vec![1, 0, 1]).start(), "`data.batch_size` must be from 1");
    assert_refused(usual().batch_by_speed(true).start(), "not a list");
    assert_refused(usual().micro_batches(4).start(), "the largest `data.batch_size`, which is 6");
    let drawn = FedAdam::new(2).clients_per_round(2);
    assert_refused(descent(drawn, device).start(), "cannot tell nodes apart");
}

fn a_narrowed_experiment_is_the_one_that_names_only_those_nodes(_: &Device) {
    let experiment = |text: &str| {
        let common = "steps = 40\nmodel.kind = 'gpt'\ndata.kind = 'synthetic'\ndata.vocab = 64";
        Experiment::from_toml(&format!("{common}\n{text}")).unwrap()
    };
    let whole = experiment(
        "nodes = 4
        data.batch_size = [8, 4, 2, 1]
        price.accelerator_hour = [4, 3, 2, 1]
        [cluster]
        accelerator = ['h100', 'a100', 'l4', 'l40s']
        accelerators_per_node = [1, 2, 1, 1]
        regions = ['tokyo', 'london']
        quorum = 3
        failures = [{ node = 0, step = 3 }, { node = 3, step = 5, rejoin = 9 }]",
    );
    let whole = whole.set("cluster.bandwidth=[1MB/s,2MB/s,3MB/s,4MB/s]").unwrap();
    let part = experiment(
        "nodes = 3
        data.batch_size = [4, 2, 1]
        price.accelerator_hour = [3, 2, 1]
        [cluster]
        accelerator = ['a100', 'l4', 'l40s']
        accelerators_per_node = [2, 1, 1]
        regions = ['tokyo', 'london']
        sites = [0, 1, 1]
        bandwidth = ['2MB/s', '3MB/s', '4MB/s']
        quorum = 3
        failures = [{ node = 2, step = 5, rejoin = 9 }]",
    );
    let narrow = narrowed(&whole, &[1, 2, 3]).unwrap();
    assert_eq!(narrow.settings().unwrap(), part.settings().unwrap());
    let lone = narrowed(&whole, &[2]).unwrap().plan(&["ddp".into()], None).unwrap();
    assert_eq!(lone.rows[0].batch_sizes, [2]);
    assert_refused(narrowed(&whole, &[1, 1]), "each named once");
}
