//! `resume --nodes`.

use std::path::Path;

use burn::tensor::Device;
use manynode_testkit::{Test, tests};

use crate::resuming::copy_folder;
use crate::sandbox::{Sandbox, TINY_GPT};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_resized_folder_says_so_and_serves_every_command,
        lists_and_counts_must_be_given_anew,
        older_folders_grow_and_shrink,
    ]
}

fn a_resized_folder_says_so_and_serves_every_command(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("text.txt", "abcdefgh ".repeat(100));
    // A node takes 32 tokens in a step.
    let train = format!("train {TINY_GPT} data.path=text.txt --tokens 1280 strategy.sync_every=2");
    sandbox.output(&format!("{train} --nodes 2 --stop-after 4 --out runs/resized"));
    sandbox.output(&format!("{train} --nodes 1 --out runs/plain"));
    let message = sandbox.stderr("resume runs/resized --nodes 6 --stop-after 8");
    assert!(message.contains("going from 2 nodes to 6 after step 4"), "{message}");
    let summary = sandbox.json("resume runs/resized --nodes 1");

    assert_eq!([&summary["tokens"], &summary["steps"], &summary["nodes"]], [1280, 16, 1]);
    let resize = &summary["resizes"][1];
    assert_eq!([&resize["step"], &resize["from"], &resize["to"]], [8, 6, 1]);
    assert_eq!(sandbox.json("eval runs/resized")["val_loss"], summary["val_loss"]);
    sandbox.output("export runs/resized --out exported");
    sandbox.output("inspect runs/resized");
    let report = sandbox.output("report runs");
    assert!(report.contains("2, 6 after step 4, 1 after step 8"), "{report}");
    let retime = "report runs/resized cluster.bandwidth=1Gbit/s";
    sandbox.assert_fails(retime, 2, &["its number of nodes has changed"]);

    sandbox.assert_fails("resume runs/resized --nodes 2", 2, &["make it longer too"]);
    assert_eq!(sandbox.json("resume runs/resized --nodes 2 --tokens 1408")["steps"], 18);
}

fn lists_and_counts_must_be_given_anew(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.output(
        "train --nodes 3 --steps 8 --stop-after 3 --out run --strategy fedavg \
         strategy.island_size=3 cluster.step_time=[1s,2s,4s] data.batch_by_speed=true",
    );
    let settings = sandbox.text("run/config.toml");
    let mut line = "resume run --nodes 2".to_owned();
    for (problem, remedy) in [
        (
            "`cluster.step_time` must be one value, or one for each of 2 nodes",
            "cluster.step_time=[1s,2s]",
        ),
        ("`strategy.island_size` must be from 1 to the number of nodes", "strategy.island_size=2"),
    ] {
        sandbox.assert_fails(&line, 2, &[problem]);
        line = format!("{line} {remedy}");
    }
    sandbox.assert_fails(&format!("{line} optimizer.lr=0.5"), 2, &["`optimizer.lr` has changed"]);
    assert_eq!(sandbox.text("run/config.toml"), settings);
    sandbox.output(&format!("{line} --stop-after 5"));
    sandbox.assert_fails(
        "resume run cluster.step_time=1s",
        2,
        &["`cluster.step_time` has changed"],
    );
    assert_eq!(sandbox.json("resume run")["status"], "finished");
}

fn older_folders_grow_and_shrink(_: &Device) {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
    for run in [
        "fixtures/format-1/stopped",
        "fixtures/format-1/methods/sparse-loco",
        "fixtures/format-1/methods/streaming-diloco",
        "inputs/older-runs/decoupled",
        "inputs/older-runs/epochs",
        "inputs/older-runs/server",
    ] {
        for nodes in [1, 5] {
            let sandbox = Sandbox::new();
            copy_folder(&tests.join(run), &sandbox.path("run"));
            let cluster = "cluster.failures=[] cluster.bandwidth=1MB/s cluster.latency=1ms";
            let summary = sandbox.json(&format!("resume run --nodes {nodes} {cluster}"));
            assert_eq!(summary["live_nodes"], nodes, "{run}");
            assert_eq!(sandbox.json("resume run")["val_loss"], summary["val_loss"], "{run}");
        }
    }
}
