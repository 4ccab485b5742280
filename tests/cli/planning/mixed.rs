//! Fleets of unlike machines, with a batch and a price for each node.

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};

use super::figure;
use crate::sandbox::{Sandbox, TINY_GPT};

pub(super) fn tests() -> Vec<Test> {
    tests![
        Cpu: slower_nodes_are_a_gain_with_batches_by_speed,
        each_node_must_hold_its_own_batch,
        training_plans_and_reports_agree_on_time_and_tokens,
    ]
}

const FLEET: &str = r#"
    nodes = 8
    tokens = 300e9
    precision = "bf16"
    model = { kind = "llama", layers = 32, heads = 32, kv_heads = 8, width = 4096, mlp_width = 14336, context = 4096, tie_embeddings = false }
    data = { vocab = 128256, batch_size = 64 }
    price.accelerator_hour = [3, 3, 3, 3, 1, 1, 1, 1]
    [cluster]
    accelerator = ["h100", "h100", "h100", "h100", "a100", "a100", "a100", "a100"]
    accelerators_per_node = 8
    bandwidth = "inf B/s"
    latency = "0 s"
"#;

fn slower_nodes_are_a_gain_with_batches_by_speed(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("fleet.toml", FLEET);
    let plan = |more: &str| sandbox.json(&format!("plan fleet.toml --strategy diloco {more}"));
    let fast = &plan("--nodes 4 cluster.accelerator=h100 price.accelerator_hour=3")[0];
    let equal = &plan("")[0];
    let by_speed = &plan("data.batch_by_speed=true")[0];

    // An A100 has 312 of an H100's 989 TFLOP/s, which is 20 of 64 sequences.
    assert_eq!(by_speed["batch_sizes"].to_string(), "[64,64,64,64,20,20,20,20]");
    let days = [equal, by_speed].map(|it| figure(it, "days") / figure(fast, "days"));
    assert_close("days", &days, &[989.0 / 312.0 / 2.0, 64.0 / 84.0], 1e-4);
    let hourly = figure(by_speed, "cost") / figure(by_speed, "hours");
    assert_close("cost", &[hourly], &[32.0 * (3.0 + 1.0)], 1e-9);

    let expected = ["`price.accelerator_hour`", "one for each of 4 nodes"];
    sandbox.assert_fails("plan fleet.toml --nodes 4 cluster.accelerator=h100", 2, &expected);
}

fn each_node_must_hold_its_own_batch(_: &Device) {
    let sandbox = Sandbox::new();
    let problem_node = |batches: &str| {
        let line = format!(
            "plan --params 1e8 --nodes 2 --strategy ddp cluster.accelerator=[h100,l4] \
             data.micro_batches=1 data.batch_size={batches}"
        );
        sandbox.json(&line)[0]["problem_node"].as_u64()
    };
    assert_eq!(["32", "[32,2]", "[512,2]"].map(problem_node), [Some(1), None, Some(0)]);
}

fn training_plans_and_reports_agree_on_time_and_tokens(_: &Device) {
    let machines = [
        "cluster.step_time=[1s,4s,2.5s] data.batch_by_speed=true",
        "cluster.accelerator=[h100,a100,l4] data.batch_size=[4,3,1]",
        "cluster.stages=2 model.layers=2 data.micro_batches=2 data.batch_size=[4,3,1]",
    ];
    for (machines, strategy) in machines.into_iter().zip(["async-diloco", "ddp", "diloco"]) {
        let sandbox = Sandbox::new();
        let run = format!(
            "{TINY_GPT} data.kind=synthetic nodes=3 tokens=700 strategy.kind={strategy} {machines} \
             cluster.failures=[{{node=0,step=2,rejoin=4}}]"
        );
        let faster = "cluster.bandwidth=1Gbit/s";
        let planned = &sandbox.json(&format!("plan {run}"))[0];
        sandbox.output(&format!("train {run} --stop-after 3 --out run"));
        let trained = sandbox.json("resume run");
        for key in ["sim_seconds", "tokens", "steps"] {
            assert_close(key, &[figure(&trained, key) / figure(planned, key)], &[1.0], 1e-9);
        }
        if strategy != "async-diloco" {
            let planned = &sandbox.json(&format!("plan {run} {faster}"))[0];
            let retimed = &sandbox.json(&format!("report run {faster}"))[0];
            let ratio = figure(retimed, "sim_seconds") / figure(planned, "sim_seconds");
            assert_close(machines, &[ratio], &[1.0], 1e-9);
        }
    }
}
