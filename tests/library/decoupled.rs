//! Decoupled DiLoCo: who is merged, with what weight, and that no learner waits.

use manynode::prelude::*;
use manynode::strategies::{DecoupledDiloco, StreamingDiloco};
use manynode::{Failure, Plan};
use manynode_testkit::{Test, assert_close, tests};

use crate::clusters::{free, slow};
use crate::fixtures::{PARAMS, assert_refused, final_params, trainer};
use crate::methods::{assert_same, descent};
use crate::models::{small_gpt, tokens};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: one_learner_is_diloco,
        learners_in_step_on_free_links_are_streaming_diloco,
        length_and_direction_are_averaged_apart_in_each_tensor,
        embeddings_take_the_plain_mean,
        a_slow_learner_counts_by_its_steps_if_the_syncer_waits_for_it,
        a_fragment_overwrites_the_steps_that_were_taken_while_it_travelled,
        no_learner_waits_and_slow_links_slow_the_calls,
        a_learner_that_returns_holds_nobody_up,
        the_syncer_goes_on_when_fewer_than_its_quorum_are_left,
        a_long_plan_sends_the_model_both_ways_in_each_round,
    ]
}

/// With one fragment, and an outer step that takes the merged Δ as it is.
fn plain(sync_every: u64) -> DecoupledDiloco {
    DecoupledDiloco::new(sync_every, 1).outer(Sgd::new(1.0))
}

/// Node 0's gradient is always 1, and node 1's is 3.
fn one_and_three(node: usize, _: u64) -> Vec<f32> {
    vec![1.0 + 2.0 * node as f32; PARAMS]
}

fn one_learner_is_diloco(device: &Device) {
    assert_same(DecoupledDiloco::new(5, 1), Diloco::new(5), 1, device);
}

fn learners_in_step_on_free_links_are_streaming_diloco(device: &Device) {
    // Streaming DiLoCo's first fragments are merged early, with weights that are equal all the same.
    let decoupled = trainer(DecoupledDiloco::new(4, 2).radial(false).mix(0.25), device);
    let streaming = trainer(StreamingDiloco::new(4, 2).mix(0.25), device);
    assert_close(
        "params",
        &final_params(decoupled.cluster(free())),
        &final_params(streaming),
        2e-6,
    );
}

fn length_and_direction_are_averaged_apart_in_each_tensor(device: &Device) {
    // In the first matrix the two are at right angles, and in the second they are parallel.
    fn gradients(node: usize, _: u64) -> Vec<f32> {
        let mut gradients = vec![0.0; PARAMS];
        gradients[node] = [3.0, 1.0][node];
        gradients[48] = [1.0, 9.0][node];
        gradients
    }
    let fallen = descent(plain(1), gradients, [2, 1], |it| it.cluster(free()), device);
    let mut expected = vec![0.0; PARAMS];
    expected[..2].fill(2f64.sqrt());
    expected[48] = 5.0;
    assert_close("descent", &fallen, &expected.repeat(2), 1e-5);
}

fn embeddings_take_the_plain_mean(device: &Device) {
    let start = |radial| {
        let model = small_gpt().init(0, device).unwrap();
        let trainer = Trainer::new(model, tokens(device), plain(1).radial(radial));
        let mut run = trainer.nodes(2).batch_size(4).cluster(free()).start().unwrap();
        run.step().unwrap();
        (run.fleet().layout(), run.fleet().params.to_vec().unwrap())
    };
    let (layout, radial) = start(true);
    let (_, mean) = start(false);
    for matrix in layout.spans().iter().filter(|span| span.dims.len() == 2) {
        let is_mean = radial[matrix.columns.clone()] == mean[matrix.columns.clone()];
        assert_eq!(is_mean, !matrix.name.starts_with("blocks."), "{}", matrix.name);
    }
}

fn a_slow_learner_counts_by_its_steps_if_the_syncer_waits_for_it(device: &Device) {
    // The call comes at 4 s, when node 0 has moved by 4. Node 1 can answer at 6 s, with 6 from two steps.
    let after_six_seconds = |strategy: DecoupledDiloco| {
        let cluster = free().step_time(vec![1.0, 3.0]);
        let fallen =
            descent(strategy, one_and_three, [2, 4], |it| it.cluster(cluster.clone()), device);
        [fallen[0], fallen[PARAMS]]
    };
    let merged = (4.0 * 4.0 + 2.0 * 6.0) / 6.0;
    assert_close(
        "in the grace period",
        &after_six_seconds(plain(4).grace(1.0)),
        &[merged; 2],
        1e-5,
    );
    assert_close(
        "in the quorum",
        &after_six_seconds(plain(4).grace(0.0).quorum(2)),
        &[merged; 2],
        1e-5,
    );
    // The syncer closes at 5.8 s with node 0 alone, and both receive that at 6 s.
    assert_close("too late", &after_six_seconds(plain(4).grace(0.9)), &[4.0; 2], 1e-5);
}

fn a_fragment_overwrites_the_steps_that_were_taken_while_it_travelled(device: &Device) {
    // Δ = 12 leaves at 6 s and takes 2.25 s each way, so it is there for the step that ends at 11 s.
    for (steps, expected) in [(10, [10.0, 30.0]), (11, [12.0, 12.0])] {
        let fallen = descent(plain(6), one_and_three, [2, steps], |it| it.cluster(slow()), device);
        assert_close("descent", &[fallen[0], fallen[PARAMS]], &expected, 1e-4);
    }
}

fn no_learner_waits_and_slow_links_slow_the_calls(device: &Device) {
    let step_times = [1.0, 1.3, 4.0];
    let cluster = slow().step_time(step_times.to_vec());
    let trainer = trainer(DecoupledDiloco::new(2, 2), device).steps(100).cluster(cluster);
    let outcome = trainer.train().unwrap();
    for (time, step_time) in outcome.node_times.iter().zip(step_times) {
        // They wait only at the end, for the slowest one's last step and its answers.
        let ending = 4.0 + 2.0 * 0.25 + 2.0;
        assert!(time.communicating == 0.0 && time.waiting <= step_time + ending, "{time:?}");
    }
    // Each of three links carries a model in 2 s, in each of two directions.
    let capacity = outcome.last.sim_seconds * 3.0 * (4 * PARAMS) as f64;
    let load = outcome.last.bytes_sent as f64 / capacity;
    assert!((0.2..1.0).contains(&load), "{load}");
}

fn a_learner_that_returns_holds_nobody_up(device: &Device) {
    let cluster = slow().failure(Failure::new(0, 2).rejoin(4));
    let outcome = trainer(plain(99), device).steps(20).cluster(cluster).train().unwrap();
    // It fetches the weights and Adam's two moments.
    let communicating = outcome.node_times.iter().map(|time| time.communicating);
    assert_close("times", &Vec::from_iter(communicating), &[0.25 + 3.0 * 2.0, 0.0, 0.0], 1e-9);
}

fn the_syncer_goes_on_when_fewer_than_its_quorum_are_left(device: &Device) {
    let cluster = free().failure(Failure::new(1, 1));
    let change = |trainer: Trainer<_>| trainer.cluster(cluster.clone());
    let doubling = plain(4).quorum(2).outer(Sgd::new(2.0));
    // Node 0 takes the steps of both.
    assert_close(
        "descent",
        &descent(doubling, one_and_three, [2, 4], change, device)[..1],
        &[16.0],
        1e-4,
    );
    assert_refused(
        trainer(plain(4).quorum(4), device).start(),
        "`strategy.quorum` must be from 1 to",
    );
}

fn a_long_plan_sends_the_model_both_ways_in_each_round(_: &Device) {
    let plan = Plan::new(&[vec![100, 100]], 64, 100_000, Cluster::default());
    let estimate = plan.estimate(&DecoupledDiloco::new(20, 4)).unwrap();
    let ratios =
        [estimate.bytes_sent / (5_000.0 * 64.0 * 2.0 * 40_000.0), estimate.sim_seconds / 10_000.0];
    assert_close("cost", &ratios, &[1.0; 2], 1e-3);
}
