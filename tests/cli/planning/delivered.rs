//! Plans that a real cluster could keep.

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::Value;

use super::figure;
use crate::sandbox::{Sandbox, TINY_GPT};

pub(super) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_slow_link_counts_inside_a_region_too,
        a_cluster_that_loses_nodes_takes_longer_for_its_tokens,
        training_makes_up_for_lost_work_and_resumes_exactly,
        rows_that_cannot_work_come_last_with_the_reason_and_the_node,
        the_work_of_a_learner_that_is_left_behind_does_not_count,
        a_learner_that_is_left_behind_does_not_spoil_the_last_merge,
        a_large_model_takes_the_step_of_a_named_card,
        a_plan_says_that_its_assumed_card_may_be_too_small,
        a_config_json_has_the_context_that_its_model_is_trained_on,
        a_plan_without_data_has_the_vocabulary_of_its_tokenizer,
    ]
}

const LLAMA_1B: &str = include_str!("../../../examples/llama-1b.toml");

fn a_slow_link_counts_inside_a_region_too(_: &Device) {
    let sandbox = Sandbox::new();
    let exchange = |settings: &str| {
        let line = format!("plan --params 1e9 --nodes 4 --strategy diloco {settings}");
        figure(&sandbox.json(&line)[0], "sync_seconds")
    };
    let with_slow = |node: usize| {
        let mut rates = ["1Gbit/s"; 4];
        rates[node] = "1kbit/s";
        format!("cluster.bandwidth=[{}]", rates.join(","))
    };
    // The model takes 32e6 s on that link: once in its site, once between the sites, and once back.
    for node in 0..4 {
        let regions = "cluster.regions=[virginia,tokyo] cluster.all_reduce=two-level";
        let seconds = exchange(&format!("{regions} {}", with_slow(node)));
        assert_close("two regions", &[seconds / 32e6], &[3.0], 1e-6);
        let seconds = exchange(&format!("cluster.sites=2 {}", with_slow(node)));
        assert_close("two data centres", &[seconds / 32e6], &[1.0], 1e-6);
    }
    let homes = "cluster.preset=home-internet";
    let in_a_region = exchange(&format!("{homes} cluster.regions=[london]"));
    assert_close("homes", &[in_a_region / exchange(homes)], &[1.0], 1e-12);
}

fn a_cluster_that_loses_nodes_takes_longer_for_its_tokens(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("run.toml", LLAMA_1B);
    let failures: Vec<_> = (2..8).map(|node| format!("{{node={node},step=10}}")).collect();
    let line = format!(
        "plan run.toml --strategy sparse-loco strategy.sync_every=50 cluster.failures=[{}]",
        failures.join(",")
    );
    let by_tokens = &sandbox.json(&line)[0];
    assert_close("hours", &[figure(by_tokens, "hours")], &[36.0], 0.5);
    // Two nodes take 64 x 2048 tokens each in a step.
    assert_eq!(by_tokens["steps"], 100_000_000_000_u64.div_ceil(2 * 64 * 2048));
    assert_eq!(
        figure(&sandbox.json(&format!("{line} --steps 100"))[0], "tokens"),
        100.0 * 2.0 * 64.0 * 2048.0
    );
}

fn training_makes_up_for_lost_work_and_resumes_exactly(_: &Device) {
    let sandbox = Sandbox::new();
    // A node's step has 32 tokens. Node 1 brings 4 steps to an exchange, and loses the next 2.
    let run = format!(
        "{TINY_GPT} data.kind=synthetic nodes=2 strategy.sync_every=4 schedule.kind=linear log.every=1 cluster.failures=[{{node=1,step=7}}]"
    );
    let whole = sandbox.json(&format!("train {run} tokens=640 --out whole"));
    assert_eq!(
        (&whole["status"], &whole["steps"], &whole["tokens"]),
        (&"finished".into(), &16.into(), &640.into())
    );
    assert_close(
        "last rate",
        &[sandbox.column("whole/metrics.csv", "lr")[15].parse::<f64>().unwrap()],
        &[1e-4],
        1e-12,
    );
    assert_eq!(
        sandbox.json(&format!("train {run} tokens=640 --out parts --stop-after 10"))["status"],
        "stopped"
    );
    sandbox.output("resume parts");
    sandbox.assert_same_run("whole", "parts");
    assert_eq!(sandbox.json(&format!("train {run} steps=10"))["tokens"], 14 * 32);

    let epoch = |settings| {
        sandbox.json(&format!("train epochs=2 --strategy fedavg {settings}"))["steps"].take()
    };
    assert_eq!([epoch(""), epoch("strategy.participation=0.5")], [23, 45]);

    let hopeless = "strategy.sync_every=1000000 cluster.failure_rate=0.02 cluster.downtime=1 nodes=8 tokens=1e5";
    sandbox.assert_fails(
        &format!("plan {TINY_GPT} data.kind=synthetic --strategy diloco {hopeless}"),
        2,
        &["throws away nearly all work"],
    );
}

fn rows_that_cannot_work_come_last_with_the_reason_and_the_node(_: &Device) {
    let sandbox = Sandbox::new();
    let line = "plan --params 10e9 --nodes 8 cluster.step_time=100ms --strategies decoupled-diloco,delayed-diloco,ddp,async-diloco";
    let rates =
        "cluster.bandwidth=[1Gbit/s,1Gbit/s,100Mbit/s,1Gbit/s,1Gbit/s,1Gbit/s,1Gbit/s,1Gbit/s]";
    let rows = sandbox.json(&format!("{line} {rates}"));
    let last = &rows[3];
    assert_eq!((&last["strategy"], &last["problem_node"]), (&"decoupled-diloco".into(), &2.into()));
    assert_eq!(last["round_steps"], 600.0);
    assert!(last["problem"].as_str().unwrap().contains("the link of node 2 is too slow"), "{last}");
    // However long a round is meant to be, the work must cross the links once.
    for row in sandbox.json(&format!("{line} strategy.sync_every=600")).as_array().unwrap() {
        assert!(figure(row, "sim_seconds") >= 3200.0, "{row}");
    }

    sandbox.write("run.toml", LLAMA_1B);
    let mixed = "plan run.toml --steps 20 cluster.accelerators_per_node=[8,8,8,1,8,8,8,8] cluster.accelerator_memory=45GB";
    let rows = sandbox.json(&format!("{mixed} --strategies eager-diloco,ddp"));
    assert_eq!(
        (&rows[0]["fits"], &rows[1]["strategy"], &rows[1]["problem_node"]),
        (&true.into(), &"eager-diloco".into(), &3.into())
    );
    assert!(figure(&rows[1], "hours") < figure(&rows[0], "hours"));

    let text = sandbox.output("plan cluster.quorum=2");
    assert!(text.contains("gossip cannot run: `cluster.deadline`"), "{text}");
}

fn the_work_of_a_learner_that_is_left_behind_does_not_count(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("run.toml", LLAMA_1B);
    // Only the three nodes in the syncer's region ever hold its latest weights.
    let rows = sandbox.json("plan run.toml --strategies decoupled-diloco,ddp");
    let last = &rows[1];
    assert_eq!(last["strategy"], "decoupled-diloco");
    assert!(last["problem"].as_str().unwrap().contains("of the work never reaches"), "{last}");
    assert_close("hours", &[figure(last, "hours")], &[9.0 * 8.0 / 3.0], 0.2);

    let run = format!(
        "{TINY_GPT} data.kind=synthetic --strategy decoupled-diloco nodes=2 tokens=12800 cluster.download_bandwidth=[1Gbit/s,100bit/s]"
    );
    let [trained, planned] =
        [sandbox.json(&format!("train {run}")), sandbox.json(&format!("plan {run}"))[0].take()];
    // One node does all 400 steps of 32 tokens, but for those that the other's first answers held.
    assert!(
        figure(&trained, "steps") > 350.0 && figure(&trained, "tokens") >= 12800.0,
        "{trained}"
    );
    for key in ["steps", "tokens", "bytes_sent"] {
        assert_eq!(figure(&trained, key), figure(&planned, key), "{key}");
    }
}

fn a_learner_that_is_left_behind_does_not_spoil_the_last_merge(_: &Device) {
    let sandbox = Sandbox::new();
    let rates = "cluster.bandwidth=[100Mbit/s,100Mbit/s,10kbit/s,10kbit/s]";
    let line = format!("train --strategy decoupled-diloco --steps 600 {rates}");
    // With the answers of the two slow nodes, it ends at 1.24.
    let loss = figure(&sandbox.json(&line), "val_loss");
    assert!(loss < 0.5, "{loss}");
}

fn a_plan_says_that_its_assumed_card_may_be_too_small(_: &Device) {
    let sandbox = Sandbox::new();
    let warns = |settings: &str| {
        sandbox.output(&format!("plan --strategy ddp {settings}")).contains("may not fit one h100")
    };
    assert!(warns("--params 10e9"));
    assert!(!warns("--params 10e9 memory=80GB") && !warns(""));
}

fn a_large_model_takes_the_step_of_a_named_card(_: &Device) {
    let sandbox = Sandbox::new();
    let plan = |settings: &str| sandbox.json(&format!("plan --strategy ddp {settings}"))[0].take();
    for params in ["1e9", "10e9"] {
        let assumed = plan(&format!("--params {params}"));
        let named = plan(&format!("--params {params} cluster.accelerator=h100"));
        assert_eq!(assumed["assumed_accelerator"], "h100");
        assert_close(
            "step",
            &[figure(&assumed, "step_seconds")],
            &[figure(&named, "step_seconds")],
            1e-9,
        );
    }
    assert!(
        sandbox
            .output("plan --strategy ddp --params 1e9")
            .contains("32 x 2048 is timed on one h100")
    );
    assert_eq!(
        (&plan("")["step_seconds"], &plan("")["assumed_accelerator"]),
        (&0.1.into(), &Value::Null)
    );
    assert_eq!(plan("--params 1e9 cluster.step_time=100ms")["step_seconds"], 0.1);
}

fn a_config_json_has_the_context_that_its_model_is_trained_on(_: &Device) {
    let sandbox = Sandbox::new();
    for (longest, context) in [(2048, 2048), (8192, 8192), (131_072, 8192)] {
        let config = format!(
            r#"{{ "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
            "num_attention_heads": 32, "vocab_size": 128256, "max_position_embeddings": {longest} }}"#
        );
        sandbox.write("config.json", config);
        let text = sandbox.output("plan config.json --strategy ddp");
        assert!(text.contains(&format!("a node takes 32 x {context} in a step")), "{text}");
    }
    assert_eq!(
        sandbox.json("plan config.json --strategy ddp model.context=512")[0]["context"],
        512
    );
}

fn a_plan_without_data_has_the_vocabulary_of_its_tokenizer(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("text.txt", "abcdefgh ".repeat(2000));
    sandbox.write("tokenizer.json", include_bytes!("../../inputs/tokenizers/gpt2.json"));
    for tokenizer in ["bytes", "tokenizer.json"] {
        let line = format!(
            "plan --strategy ddp model.kind=llama data.kind=text data.tokenizer={tokenizer}"
        );
        let params = |rest| sandbox.json(&format!("{line} {rest}"))[0]["params"].take();
        assert_eq!(params(""), params("data.path=text.txt"));
    }
}
