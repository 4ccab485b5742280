//! Sites, uneven speeds, deadlines and failures.

use manynode::models::Mlp;
use manynode::prelude::*;
use manynode::strategies::{AsyncDiloco, Gossip, OverlappedDiloco, StreamingDiloco, Topology};
use manynode::{AllReduce, Error, Failure, NodeTime, Outcome};
use manynode_testkit::{Test, assert_close, tests};

use crate::fixtures::{PARAMS, assert_refused, final_params, trainer};
use crate::recordings::flat_params;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: simulated_times_follow_the_formulas,
        one_node_twice_as_slow_halves_ddps_rate,
        streaming_hides_its_exchange_behind_computing,
        eager_updates_hide_an_exchange_behind_a_whole_round,
        jitter_and_stragglers_are_seeded_and_have_the_right_mean,
        a_late_node_is_left_out_of_the_mean_and_sent_the_result,
        work_that_is_given_up_counts_in_neither_time_nor_loss,
        a_node_that_returns_is_not_held_up_by_work_that_is_given_up,
        a_node_that_returns_fetches_the_state_and_pays,
        the_run_ends_when_no_node_is_left,
        staleness_follows_from_the_speeds,
        a_program_can_have_stages_spot_machines_and_an_uplink,
    ]
}

const S: u64 = 4 * PARAMS as u64;

/// The model takes 2 s to send, a message 0.25 s, and a step 1 s.
pub(crate) fn slow() -> Cluster {
    Cluster::default().bandwidth(S as f64 / 2.0).latency(0.25).step_time(1.0)
}

pub(crate) fn free() -> Cluster {
    Cluster::default().bandwidth(f64::INFINITY).latency(0.0).step_time(1.0)
}

fn train(
    strategy: impl Strategy + 'static,
    cluster: Cluster,
    [nodes, steps]: [usize; 2],
    device: &Device,
) -> Outcome<Mlp> {
    trainer(strategy, device).nodes(nodes).steps(steps as u64).cluster(cluster).train().unwrap()
}

#[track_caller]
fn assert_cost(outcome: &Outcome<Mlp>, payloads: u64, seconds: f64) {
    assert_eq!(outcome.last.bytes_sent, payloads * S);
    assert_close("seconds", &[outcome.last.sim_seconds], &[seconds], 1e-9);
}

fn parts(time: NodeTime) -> [f64; 4] {
    [time.computing, time.communicating, time.waiting, time.down]
}

fn simulated_times_follow_the_formulas(device: &Device) {
    assert_cost(
        &train(Gossip::new(Topology::Ring), slow(), [5, 1], device),
        10,
        1.0 + 0.25 + 2.0 * 2.0,
    );
    assert_cost(&train(Gossip::new(Topology::Pairs), slow(), [5, 1], device), 4, 1.0 + 0.25 + 2.0);
    assert_cost(
        &train(FedAvg::new(1).participation(0.6), slow(), [5, 1], device),
        6,
        1.0 + 0.5 + 6.0 * 2.0,
    );

    // Inside a site the model takes 0.1 s, and a message 0.01 s. The larger site sets the pace.
    let sites = slow().sites(vec![0, 0, 0, 0, 1, 1], S as f64 * 10.0, 0.01);
    let inside = 6.0 * 0.01 + 1.5 * 0.1;
    let between = 2.0 * 0.25 + 2.0;
    let back = 2.0 * (0.01 + 0.1);
    let two_levels =
        train(Ddp::new(), sites.clone().all_reduce(AllReduce::TwoLevel), [6, 1], device);
    assert_cost(&two_levels, (6 + 2) + 2 + (3 + 1), 1.0 + inside + between + back);
    assert_cost(
        &train(Ddp::new(), sites, [6, 1], device),
        10,
        1.0 + 10.0 * 0.25 + 10.0 / 6.0 * 2.0,
    );
}

fn one_node_twice_as_slow_halves_ddps_rate(device: &Device) {
    assert_cost(&train(Ddp::new(), free(), [3, 10], device), 40, 10.0);
    let outcome = train(Ddp::new(), free().step_time(vec![1.0, 2.0, 1.0]), [3, 10], device);
    assert_cost(&outcome, 40, 20.0);
    assert_eq!(
        [0, 1].map(|node| parts(outcome.node_times[node])),
        [[10.0, 0.0, 10.0, 0.0], [20.0, 0.0, 0.0, 0.0]]
    );
}

fn streaming_hides_its_exchange_behind_computing(device: &Device) {
    // Half of the model takes 1.5 s to all-reduce on two nodes, and there are four exchanges.
    for (delay, exposed) in [(0, 1.5), (1, 0.5), (2, 0.0)] {
        let outcome = train(StreamingDiloco::new(6, 2).delay(delay), slow(), [2, 12], device);
        assert_cost(&outcome, 4, 12.0 + 4.0 * exposed);
        assert_close(
            "parts",
            &parts(outcome.node_times[0]),
            &[12.0, 4.0 * exposed, 0.0, 0.0],
            1e-9,
        );
    }
}

fn eager_updates_hide_an_exchange_behind_a_whole_round(device: &Device) {
    // The model takes 2.5 s to all-reduce on two nodes. Each round but the first waits for one, and the run
    // for the last.
    assert_cost(&train(OverlappedDiloco::eager(3), slow(), [2, 12], device), 4 * 2, 12.0 + 2.5);
    assert_cost(
        &train(OverlappedDiloco::eager(2), slow(), [2, 12], device),
        6 * 2,
        12.0 + 5.0 * 0.5 + 2.5,
    );
}

fn jitter_and_stragglers_are_seeded_and_have_the_right_mean(device: &Device) {
    let step_time = |seed| {
        let trainer = trainer(FedAvg::new(9999), device).nodes(20).steps(500).seed(seed);
        let times =
            trainer.cluster(free().jitter(0.3).stragglers(0.1, 6.0)).train().unwrap().node_times;
        times.iter().map(|time| time.computing).sum::<f64>() / 10_000.0
    };
    assert!(step_time(0) == step_time(0) && step_time(0) != step_time(1));
    // The deviation of this mean is 0.016.
    assert_close("step time", &[step_time(0)], &[1.5], 0.06);
}

fn a_late_node_is_left_out_of_the_mean_and_sent_the_result(device: &Device) {
    let uneven = slow().step_time(vec![1.0, 1.5, 9.0]);
    let apart = final_params(trainer(FedAvg::new(99), device).steps(2));
    let mean: Vec<_> = (0..PARAMS).map(|at| (apart[at] + apart[PARAMS + at]) / 2.0).collect();
    for (cluster, closed_at) in
        [(uneven.clone().quorum(2), 3.0), (uneven.clone().deadline(2.0), 4.0)]
    {
        let trainer = || trainer(FedAvg::new(2), device).steps(2).cluster(cluster.clone());
        assert_close("params", &final_params(trainer()), &mean.repeat(3), 1e-6);
        assert_cost(&trainer().train().unwrap(), 2 + 1, closed_at + (0.5 + 2.0) + (0.25 + 2.0));
    }
    assert_cost(
        &train(FedAvg::new(2), uneven.clone().deadline(99.0), [3, 2], device),
        4,
        18.0 + 1.0 + 8.0 / 3.0,
    );
    assert_refused(
        trainer(Gossip::new(Topology::Ring), device).cluster(uneven.quorum(2)).start(),
        "gossip has none",
    );
}

/// The simulated time after each of eight steps, in rounds of four.
fn times(cluster: Cluster, device: &Device) -> Vec<f64> {
    let trainer = trainer(Diloco::new(4), device).steps(8).log_every(1).cluster(cluster);
    trainer.train().unwrap().history.iter().map(|record| record.sim_seconds).collect()
}

fn work_that_is_given_up_counts_in_neither_time_nor_loss(device: &Device) {
    let uneven = || free().step_time(vec![1.0, 1.0, 100.0]);
    let failing = |step| uneven().failure(Failure::new(2, step));
    let steady = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
    assert_eq!(times(uneven().quorum(2), device), steady);
    assert_eq!(times(uneven().deadline(0.5), device), [1.5, 2.5, 3.5, 4.5, 6.0, 7.0, 8.0, 9.0]);
    assert_eq!(times(failing(4), device), steady);
    assert_eq!(times(failing(7), device), [100.0, 200.0, 300.0, 400.0, 401.0, 402.0, 403.0, 404.0]);

    let apart = final_params(trainer(FedAvg::new(99), device).steps(3));
    let mut in_time: Vec<_> =
        (0..PARAMS).map(|at| (apart[at] + apart[PARAMS + at]) / 2.0).collect();
    in_time.sort_by(f32::total_cmp);
    for cluster in [uneven().quorum(2), failing(4)] {
        let cut_short = train(Diloco::new(4), cluster, [3, 3], device);
        assert_eq!(cut_short.last.sim_seconds, 3.0);
        let mut model = flat_params(&cut_short.model);
        model.sort_by(f32::total_cmp);
        assert_close("model", &model, &in_time, 1e-6);
    }
}

fn a_node_that_returns_is_not_held_up_by_work_that_is_given_up(device: &Device) {
    let uneven = || free().step_time(vec![100.0, 1.0, 1.0]);
    let slow_one_returns = uneven().failure(Failure::new(0, 3).rejoin(5));
    assert_eq!(times(slow_one_returns, device), [1.0, 2.0, 3.0, 4.0, 104.0, 204.0, 304.0, 404.0]);
    let quorum_returns = uneven().quorum(2).failure(Failure::new(2, 2).rejoin(4));
    assert_eq!(times(quorum_returns, device), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
}

fn a_node_that_returns_fetches_the_state_and_pays(device: &Device) {
    let cluster = slow().failure(Failure::new(0, 2).rejoin(4));
    let outcome =
        trainer(Ddp::new(), device).steps(4).cluster(cluster.clone()).log_every(1).train().unwrap();
    assert!(outcome.history.iter().map(|record| record.live_nodes).eq([3, 2, 2, 3]));
    // It fetches the weights and Adam's two moments.
    let of_three = 1.0 + 8.0 / 3.0;
    let of_two = 2.5;
    let fetch = 0.25 + 3.0 * 2.0;
    assert_cost(&outcome, 4 + 2 + 2 + 3 + 4, 4.0 + 2.0 * (of_three + of_two) + fetch);
    assert_close(
        "parts",
        &parts(outcome.node_times[0]),
        &[2.0, 2.0 * of_three + fetch, 0.0, 2.0 * (1.0 + of_two)],
        1e-9,
    );

    let params = final_params(trainer(Ddp::new(), device).cluster(cluster));
    assert_eq!(params, params[..PARAMS].repeat(3));
}

fn the_run_ends_when_no_node_is_left(device: &Device) {
    let scripted =
        (0..3).fold(free(), |cluster, node| cluster.failure(Failure::new(node, 3 + node as u64)));
    for trainer in [trainer(Diloco::new(2), device), trainer(AsyncDiloco::new(2), device)] {
        assert!(matches!(
            trainer.cluster(scripted.clone()).train(),
            Err(Error::NoNodeLeft { step: 5, .. })
        ));
    }
    assert_refused(
        trainer(Ddp::new(), device).steps(9999).cluster(free().failure_rate(0.1, 0)).train(),
        "no node is left",
    );

    // A node is up for 49 steps on average, and then down for 10.
    let trainer = trainer(FedAvg::new(5), device).nodes(20).steps(1000).log_every(1);
    let history = trainer.cluster(free().failure_rate(0.02, 10)).train().unwrap().history;
    assert_close(
        "live",
        &[history.iter().map(|it| it.live_nodes as f64).sum::<f64>() / 20_000.0],
        &[49.0 / 59.0],
        0.03,
    );
}

fn staleness_follows_from_the_speeds(device: &Device) {
    let even = train(AsyncDiloco::new(2), slow(), [3, 4], device);
    assert_cost(&even, 12, 2.0 * (2.0 + 0.5 + 4.0));
    assert_eq!(even.last.staleness, Some((0.0 + 1.0 + 2.0 + 3.0 * 2.0) / 6.0));

    // The fast node arrives every 2 s. The slow one arrives at 7 s, three arrivals late, and so again at 14 s.
    let cluster = free().step_time(vec![1.0, 3.5]);
    let uneven = train(AsyncDiloco::new(2), cluster.clone(), [2, 8], device);
    assert_cost(&uneven, 16, 14.0);
    assert_eq!(uneven.last.staleness, Some((3.0 + 1.0 + 3.0) / 8.0));
    assert_eq!(parts(uneven.node_times[1]), [14.0, 0.0, 0.0, 0.0]);

    // With rounds of 7 and 2 steps, both arrive every 7 s.
    assert_cost(&train(AsyncDiloco::new(7).scale_steps(true), cluster, [2, 9], device), 8, 14.0);
    // Without any delay, the nodes still take turns.
    let instant = train(AsyncDiloco::new(2), free().step_time(0.0), [3, 4], device);
    assert_cost(&instant, 12, 0.0);
    assert_eq!(instant.last.staleness, even.last.staleness);
}

fn a_program_can_have_stages_spot_machines_and_an_uplink(device: &Device) {
    let seconds = |cluster| train(Ddp::new(), cluster, [4, 20], device).last.sim_seconds;
    // One micro-batch goes to the second stage and back.
    let staged = seconds(free().stages(2, f64::INFINITY, 0.25));
    let noticed = seconds(free().failure(Failure::new(1, 3)).failure_timeout(7.0));
    let sites = free().sites(vec![0, 0, 1, 1], f64::INFINITY, 0.0).all_reduce(AllReduce::Butterfly);
    let shared = seconds(sites.site_uplink(S as f64));
    assert_close("seconds", &[staged, noticed, shared], &[30.0, 28.0, 60.0], 1e-9);

    // Each failure costs the usual timeout and the step.
    let lost = seconds(free().spot_machines(4000.0, 2.0)) - 20.0;
    assert!(lost > 0.0 && lost % 6.0 == 0.0, "{lost}");
    let none = trainer(Ddp::new(), device).cluster(free().stages(0, 1.0, 0.0));
    assert!(none.train().is_err_and(|error| error.to_string().contains("cluster.stages")));
}
