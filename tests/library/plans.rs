//! A plan against the simulator.

use manynode::prelude::*;
use manynode::strategies::PowerSgd;
use manynode::{AllReduce, NodeTime, Plan};
use manynode_testkit::{Test, assert_close, tests};

use crate::contract::entries;
use crate::fixtures::assert_refused;

pub(crate) fn tests() -> Vec<Test> {
    tests![Cpu: a_plan_agrees_with_training_under_every_strategy, a_large_plan_follows_the_formulas, a_long_plan_counts_the_dense_steps_before_power_sgd_starts]
}

fn a_plan_agrees_with_training_under_every_strategy(device: &Device) {
    let shapes = [vec![64, 64], vec![64], vec![64, 10], vec![10]];
    let slow = Cluster::default().bandwidth(1e5);
    let sites = slow
        .clone()
        .sites(vec![0, 0, 0, 1, 1, 1], 1e7, 1e-4)
        .all_reduce(AllReduce::TwoLevel)
        .step_time(vec![0.1, 0.2, 0.1, 0.1, 0.3, 0.1]);
    for entry in entries() {
        // These draw members or positions at random, or arrive in an order that only training shows.
        let is_drawn = ["sparta", "islands", "sampled", "pairs", "exponential", "noloco"]
            .iter()
            .any(|it| entry.name.contains(it));
        let is_asynchronous = entry.strategy.asynchronous().is_some();
        for cluster in [&slow, &sites].into_iter().take(if is_drawn { 1 } else { 2 }) {
            let trained = entry
                .on_digits(device)
                .nodes(6)
                .steps(if is_asynchronous { 300 } else { 63 })
                .cluster(cluster.clone())
                .train()
                .unwrap();
            let planned = Plan::new(&shapes, 6, trained.last.step, cluster.clone())
                .estimate(&entry.strategy)
                .unwrap();
            let ratios = [
                planned.bytes_sent / trained.last.bytes_sent as f64,
                planned.sim_seconds / trained.last.sim_seconds,
                planned.utilisation.unwrap() / NodeTime::utilisation(&trained.node_times).unwrap(),
            ];
            let tolerance = if is_asynchronous {
                0.03
            } else if entry.name.contains("sparta") {
                0.01
            } else {
                1e-9
            };
            assert_close(entry.name, &ratios, &[1.0; 3], tolerance);
        }
    }
}

fn a_large_plan_follows_the_formulas(_: &Device) {
    let (shapes, cluster) = (
        Plan::transformer_shapes(10_000_000_007),
        Cluster::default().bandwidth(125e6).latency(0.05).step_time(4.0),
    );
    assert_eq!(
        shapes.iter().map(|dims| dims.iter().product::<usize>()).sum::<usize>(),
        10_000_000_007
    );
    let plan = Plan::new(&shapes, 1000, 100_250, cluster);
    let (estimate, payload) = (plan.estimate(&Diloco::new(500)).unwrap(), 4.0 * 10_000_000_007.0);
    let seconds = 100_250.0 * 4.0 + 200.0 * 2.0 * 999.0 * (0.05 + payload / 1000.0 / 125e6);
    let ratios = [
        estimate.bytes_sent / (200.0 * 2.0 * 999.0 * payload),
        estimate.sim_seconds / seconds,
        estimate.memory_per_node_bytes as f64 / (6.0 * payload),
    ];
    assert_close("DiLoCo", &ratios, &[1.0; 3], 1e-9);
    assert_close(
        "DDP",
        &[plan.estimate(&Ddp::new()).unwrap().bytes_sent / (100_250.0 * 2.0 * 999.0 * payload)],
        &[1.0],
        1e-9,
    );
    assert_refused(plan.estimate(&Diloco::new(0)), "`strategy.sync_every` must be 1 or more");
}

fn a_long_plan_counts_the_dense_steps_before_power_sgd_starts(_: &Device) {
    let plan = Plan::new(&[vec![100, 100]], 100, 1_000_000, Cluster::default());
    let estimate = plan.estimate(&PowerSgd::new(1).start_after(300_007)).unwrap();
    let values = 300_007.0 * 10_000.0 + 699_993.0 * 200.0;
    assert_close("bytes", &[estimate.bytes_sent / (2.0 * 99.0 * 4.0 * values)], &[1.0], 1e-9);
}
