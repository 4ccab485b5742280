//! Failures that are given in time, and what it costs to notice one.

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};

use super::{assert_one_clock, figure};
use crate::sandbox::Sandbox;

pub(super) fn tests() -> Vec<Test> {
    tests![
        Cpu: frequent_failures_cost_about_what_torchft_measured,
        a_failure_costs_the_timeout_and_under_ddp_the_step,
        machines_fail_by_the_day_however_long_the_exchanges_take,
        spot_machines_have_one_clock_in_training_and_plans,
        failures_in_time_follow_the_clock_of_a_report,
        a_run_waits_while_all_its_spot_machines_are_down,
        bad_spot_machines_are_refused,
    ]
}

const TORCHFT: &str = include_str!("../../reference/clusters/torchft-failures.csv");
const FREE_LINKS: &str = "cluster.bandwidth=infB/s cluster.latency=0s";

fn frequent_failures_cost_about_what_torchft_measured(_: &Device) {
    // Its failures were more evenly spaced than random ones, which leaves fewer steps between them.
    for (row, tolerance) in TORCHFT.lines().skip(1).zip([0.03, 0.2]) {
        let cells: Vec<_> = row.split(',').collect();
        let [groups, between, steps, committed, step, mean_groups] =
            [0, 1, 3, 4, 5, 6].map(|column| cells[column].parse::<f64>().unwrap());
        // The measured step includes the timeouts.
        let line = format!(
            "plan --strategy ddp --nodes {groups} --steps 5000 {FREE_LINKS} cluster.step_time={step}s \
             cluster.failures_per_day={} cluster.downtime={}s cluster.failure_timeout=0s",
            86_400.0 / between / mean_groups,
            (groups - mean_groups) * between,
        );
        let utilisation = figure(&Sandbox::new().json(&line)[0], "utilisation");
        let measured = committed / steps * mean_groups / groups;
        assert_close(row, &[utilisation / measured], &[1.0], tolerance);
    }
}

fn a_failure_costs_the_timeout_and_under_ddp_the_step(_: &Device) {
    let sandbox = Sandbox::new();
    let line = format!(
        "plan --steps 20 {FREE_LINKS} cluster.step_time=1s cluster.failures=[{{node=1,step=3,rejoin=7}}]"
    );
    let seconds = |settings| figure(&sandbox.json(&format!("{line} {settings}"))[0], "sim_seconds");
    let times = [
        "--strategy ddp",
        "--strategy ddp cluster.failure_timeout=30s",
        "--strategy diloco strategy.sync_every=10 cluster.failure_timeout=30s",
        "--strategy gossip cluster.failure_timeout=30s",
    ];
    assert_close("seconds", &times.map(seconds), &[20.0, 51.0, 50.0, 50.0], 1e-9);
}

fn machines_fail_by_the_day_however_long_the_exchanges_take(_: &Device) {
    let sandbox = Sandbox::new();
    let line = "plan --strategy ddp --nodes 16 --steps 8000 cluster.step_time=1s cluster.bandwidth=infB/s \
        cluster.all_reduce=butterfly";
    // Up for an hour and down for 20 minutes, a node works for three quarters of the time.
    let spot = "cluster.failures_per_day=24 cluster.downtime=20min cluster.failure_timeout=0s";
    for overhead in ["9s", "29s"] {
        let computing = |settings: &str| {
            let line = format!("{line} cluster.overhead={overhead} {settings}");
            let plan = &sandbox.json(&line)[0];
            figure(plan, "utilisation") * figure(plan, "sim_seconds")
        };
        assert_close(overhead, &[computing(spot) / computing("")], &[0.75], 0.03);
    }
}

fn spot_machines_have_one_clock_in_training_and_plans(_: &Device) {
    // The run is stopped while the node is down, and before that has been noticed.
    let failing = "--steps 8 cluster.failures=[{node=1,step=2,rejoin=7}]";
    for strategy in ["ddp", "diloco strategy.sync_every=4"] {
        assert_one_clock(&format!("{failing} --strategy {strategy}"), "cluster.failure_timeout=3s");
    }

    let sandbox = Sandbox::new();
    let run = "--strategy diloco strategy.sync_every=4 --steps 24 --nodes 6 \
        cluster.failures_per_day=30000 cluster.downtime=500ms";
    let planned = figure(&sandbox.json(&format!("plan {run}"))[0], "sim_seconds");
    sandbox.output(&format!("train {run} --stop-after 10 --out run"));
    let trained = sandbox.json("resume run");
    assert!(planned > 5.0, "no node has failed");
    assert_close("trained", &[figure(&trained, "sim_seconds")], &[planned], 1e-9);
    let sooner = figure(&sandbox.json("report run cluster.failure_timeout=0s")[0], "sim_seconds");
    assert!(sooner <= planned - 5.0 + 1e-9, "{sooner} and {planned}");
    sandbox.assert_fails("report run cluster.failures_per_day=1", 2, &["without training again"]);
}

fn failures_in_time_follow_the_clock_of_a_report(_: &Device) {
    let sandbox = Sandbox::new();
    let run =
        "--strategy ddp --steps 30 --nodes 6 cluster.failures_per_day=100 cluster.downtime=1min";
    sandbox.output(&format!("train {run} --out run"));
    for change in
        ["cluster.step_time=30s", "--params 2e7 cluster.step_time=1s cluster.all_reduce=ring"]
    {
        let planned = &sandbox.json(&format!("plan {run} {change}"))[0];
        let steady = &sandbox.json(&format!("plan {run} {change} cluster.failures_per_day=0"))[0];
        let retimed = &sandbox.json(&format!("report run {change}"))[0];
        let [planned, steady, retimed] =
            [planned, steady, retimed].map(|it| figure(it, "sim_seconds"));
        assert_ne!(planned, steady, "no node has failed");
        assert_close(change, &[retimed / planned], &[1.0], 1e-9);
        assert!(sandbox.output(&format!("report run {change}")).contains("fail at other steps"));
    }
    assert!(!sandbox.output("report run cluster.failure_timeout=1s").contains("at other steps"));
}

fn a_run_waits_while_all_its_spot_machines_are_down(_: &Device) {
    let sandbox = Sandbox::new();
    // Up for 100 s and down for as long, a node works for half of the time, however many there are.
    let spot = "cluster.failures_per_day=864 cluster.downtime=100s cluster.failure_timeout=0s";
    for (nodes, strategy) in [(1, "ddp"), (2, "ddp"), (3, "diloco"), (2, "async-diloco")] {
        let line = format!(
            "plan --nodes {nodes} --strategy {strategy} --steps 20000 cluster.step_time=1s"
        );
        let utilisation =
            figure(&sandbox.json(&format!("{line} {FREE_LINKS} {spot}"))[0], "utilisation");
        assert_close(&line, &[utilisation], &[0.5], 0.04);
    }

    for strategy in ["ddp", "diloco", "async-diloco", "decoupled-diloco"] {
        let run = format!(
            "--strategy {strategy} --nodes 2 --steps 40 cluster.step_time=50s cluster.failures_per_day=864 \
             cluster.downtime=500s"
        );
        let planned = figure(&sandbox.json(&format!("plan {run}"))[0], "sim_seconds");
        let whole = sandbox.json(&format!("train {run} --out whole --overwrite"));
        sandbox.output(&format!("train {run} --stop-after 17 --out run --overwrite"));
        let resumed = sandbox.json("resume run");
        let seconds = [&whole, &resumed].map(|it| figure(it, "sim_seconds") / planned);
        assert_close(strategy, &seconds, &[1.0, 1.0], 1e-9);
        assert_eq!(resumed["val_loss"], whole["val_loss"]);
        if strategy == "ddp" {
            let retimed = &sandbox.json("report run cluster.failure_timeout=5s")[0];
            assert_close("retimed", &[figure(retimed, "sim_seconds") / planned], &[1.0], 1e-9);
        }
    }
}

fn bad_spot_machines_are_refused(_: &Device) {
    let sandbox = Sandbox::new();
    for (settings, expected) in [
        ("cluster.failures_per_day=-1", "finite and 0 or more"),
        (
            "cluster.failures_per_day=1 cluster.failure_rate=0.1",
            "beside `cluster.failures_per_day`",
        ),
        ("cluster.downtime=soon", "a whole number"),
        ("cluster.failure_timeout=5", "with a unit"),
        ("cluster.failure_timeout=1e300s", "at most"),
    ] {
        for command in ["plan --strategy ddp", "train"] {
            sandbox.assert_fails(&format!("{command} {settings}"), 2, &[expected]);
        }
    }
}
