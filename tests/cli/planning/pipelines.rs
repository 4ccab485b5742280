//! Nodes that are pipelines.

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::Value;

use super::{assert_one_clock, figure};
use crate::sandbox::Sandbox;

pub(super) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_pipeline_on_slow_links_has_its_measured_step,
        on_free_links_only_the_bubble_is_lost,
        stages_share_the_model_and_are_all_paid_for,
        bubbles_are_idle_and_the_traffic_between_stages_is_paid_for,
        a_pipeline_has_one_clock_in_training_and_plans,
        bad_pipelines_are_refused,
    ]
}

const MEASURED: &str = include_str!("../../reference/clusters/pipeline-wan.csv");

/// The model of those measurements, with 524,288 tokens in a step.
const PROTOCOL_NANOGPT: &str = r#"
    nodes = 1
    steps = 2
    precision = "bf16"
    model = { kind = "gpt", layers = 8, heads = 8, width = 1024, context = 1024 }
    data = { vocab = 50304, batch_size = 512 }
    cluster = { accelerator = "h100", stages = 8, stage_bandwidth = "200 Mbit/s", stage_latency = "50 ms" }
    price = { accelerator_hour = 2.0 }
"#;

fn plan(settings: &str) -> Value {
    let sandbox = Sandbox::new();
    sandbox.write("run.toml", PROTOCOL_NANOGPT);
    sandbox.json(&format!("plan run.toml --strategy ddp {settings}"))[0].take()
}

fn a_pipeline_on_slow_links_has_its_measured_step(_: &Device) {
    let dense = MEASURED.lines().find(|line| line.starts_with("dense")).unwrap();
    let cells: Vec<_> = dense.split(',').collect();
    let measured: f64 = cells[3].parse().unwrap();
    let plan = plan(&format!("data.micro_batches={}", cells[2]));
    let seconds = [figure(&plan, "step_seconds"), figure(&plan, "sim_seconds") / 2.0];
    assert_close("step", &seconds.map(|it| it / measured), &[1.0, 1.0], 0.01);
}

fn on_free_links_only_the_bubble_is_lost(_: &Device) {
    let free = "cluster.step_time=8s cluster.stage_bandwidth=infB/s cluster.stage_latency=0s";
    for parts in [1.0, 4.0, 64.0, 512.0] {
        let plan = plan(&format!("{free} data.micro_batches={parts}"));
        let step = (parts + 7.0) / parts;
        let figures = [figure(&plan, "step_seconds"), figure(&plan, "stage_utilisation")];
        assert_close("bubble", &figures, &[step, 1.0 / step], 1e-9);
    }
    assert_eq!(plan(free)["micro_batches"], 512);
    // The stage with two of the eight layers sets the pace.
    let uneven = plan(&format!("{free} cluster.stages=7"));
    assert_close("uneven", &[figure(&uneven, "step_seconds")], &[2.0], 0.02);
}

fn stages_share_the_model_and_are_all_paid_for(_: &Device) {
    let whole = plan("data.micro_batches=64 cluster.stages=1");
    let staged = plan("data.micro_batches=64");
    // The first stage has an eighth of the layers, and keeps eight micro-batches.
    let expected =
        figure(&whole, "memory_per_node_bytes") / 8.0 + figure(&whole, "activation_bytes");
    let memory = figure(&staged, "memory_with_activations_bytes");
    assert_close("memory", &[memory / expected], &[1.0], 1e-6);
    let rent = figure(&staged, "cost") / figure(&staged, "hours");
    assert_close("rent", &[rent], &[8.0 * 2.0], 1e-9);

    let chosen = plan("");
    assert!(figure(&chosen, "step_seconds") <= figure(&staged, "step_seconds"));
    assert_eq!(chosen, plan(&format!("data.micro_batches={}", chosen["micro_batches"])));
    let small = "cluster.accelerator_memory=2GB";
    assert_eq!(plan(small)["fits"], true);
    assert_eq!(plan(&format!("{small} cluster.stages=1"))["fits"], false);
}

fn bubbles_are_idle_and_the_traffic_between_stages_is_paid_for(_: &Device) {
    let dense = MEASURED.lines().find(|line| line.starts_with("dense")).unwrap();
    let token_bytes: f64 = dense.split(',').nth(1).unwrap().parse().unwrap();
    let step_bytes = 7.0 * token_bytes * 524_288.0;
    let sandbox = Sandbox::new();
    sandbox.write("run.toml", PROTOCOL_NANOGPT);
    let plan = |settings: &str| {
        let line = "plan run.toml data.micro_batches=64 price.accelerator_hour=0 price.gigabyte=1";
        sandbox.json(&format!("{line} {settings}"))[0].take()
    };
    // The long ones are not played in full.
    for (strategy, steps) in [("ddp", 2.0), ("diloco", 1e7), ("async-diloco", 1e7)] {
        let plan = plan(&format!("--strategy {strategy} --steps {steps}"));
        let ratios = [
            figure(&plan, "bytes_sent") / (steps * step_bytes),
            figure(&plan, "cost") * 1e9 / (steps * step_bytes),
            figure(&plan, "utilisation") / figure(&plan, "stage_utilisation"),
        ];
        assert_close(strategy, &ratios, &[1.0; 3], 1e-6);
    }
    for near in [
        "cluster.stages_across_sites=false",
        "cluster.stage_bandwidth=25Gbit/s cluster.stage_latency=50us",
    ] {
        let plan = plan(&format!("--strategy ddp {near}"));
        assert_eq!([figure(&plan, "bytes_sent"), figure(&plan, "cost")], [2.0 * step_bytes, 0.0]);
    }
    let exchange = |stages| {
        let settings = format!("--strategy diloco --nodes 2 --steps 40 cluster.stages={stages}");
        figure(&plan(&settings), "sync_seconds")
    };
    assert_eq!(exchange(8), exchange(1));
}

fn a_pipeline_has_one_clock_in_training_and_plans(_: &Device) {
    let cluster = "cluster.stages=2 cluster.stage_bandwidth=1Mbit/s cluster.stage_latency=5ms";
    assert_one_clock("--strategy ddp --steps 6 data.micro_batches=4", cluster);
}

fn bad_pipelines_are_refused(_: &Device) {
    let sandbox = Sandbox::new();
    for (settings, expected) in [
        ("cluster.stages=0", "from 1 to 256"),
        ("cluster.stages=3", "at most the model's 2 layers"),
        ("cluster.stage_latency=5ms", "needs `cluster.stages`"),
        ("cluster.stages=2 cluster.stage_bandwidth=0B/s", "above 0"),
    ] {
        for command in ["plan --strategy ddp", "train"] {
            sandbox.assert_fails(&format!("{command} {settings}"), 2, &[expected]);
        }
    }
    sandbox.assert_fails("evolve cluster.stages=2", 2, &["needs the model's layers"]);
}
