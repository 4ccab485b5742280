//! Figures that would be wrong, and are refused or put right.

use std::fs;
use std::path::Path;

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};

use crate::resuming::copy_folder;
use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_comparison_notices_other_initial_weights,
        a_failed_case_notices_other_data,
        a_resume_without_a_checkpoint_refuses_changes,
        a_seed_that_was_run_twice_counts_once,
        a_cluster_that_would_overflow_the_clock_is_refused,
        a_last_update_that_overflows_the_loss_fails_the_run,
        a_plan_takes_every_setting_that_training_pays_for,
        timing_again_keeps_an_all_reduce_that_was_chosen,
        a_run_from_before_work_was_counted_ends_as_it_would_have,
    ]
}

fn table(value: u32) -> String {
    format!("a,b,label\n{}", format!("1,2,x\n{value},4,y\n").repeat(10))
}

fn a_comparison_notices_other_initial_weights(_: &Device) {
    let sandbox = Sandbox::new();
    let plain = "compare --strategy ddp --steps 5";
    let line = format!("{plain} model.init=start --out all");
    sandbox.output("train --steps 1 --out start");
    let first = sandbox.output(&line);
    assert_eq!(sandbox.output(&line), first);

    sandbox.output("train --steps 30 --out start --overwrite");
    sandbox.assert_fails(&line, 2, &["`checksum of model.init` has changed"]);
    assert_ne!(sandbox.output(&format!("{line} --overwrite")), first);

    sandbox.output(&format!("{plain} --out plain"));
    let with_init = format!("{plain} model.init=start --out plain");
    sandbox.assert_fails(&with_init, 2, &["`model.init` has changed from not set"]);
}

fn a_failed_case_notices_other_data(_: &Device) {
    let sandbox = Sandbox::new();
    let line = "compare data.kind=csv data.path=table.csv --strategy ddp --steps 9 optimizer.kind=sgd optimizer.lr=1e30 --out all";
    sandbox.write("table.csv", table(3));
    assert_eq!(sandbox.run(line).status.code(), Some(1));
    sandbox.write("table.csv", table(5));
    sandbox.assert_fails(line, 2, &["`checksum of the data` has changed"]);
}

fn a_resume_without_a_checkpoint_refuses_changes(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("table.csv", table(3));
    sandbox.output("train data.kind=csv data.path=table.csv --steps 9 --stop-after 4 --out run");
    // What a crash before the first checkpoint leaves.
    fs::remove_dir_all(sandbox.path("run/checkpoints/step-00000004")).unwrap();
    for name in ["model.safetensors", "summary.json", "timeline.json", "collectives.json"] {
        fs::remove_file(sandbox.path("run").join(name)).unwrap();
    }
    let settings = sandbox.text("run/config.toml");
    sandbox.write("run/config.toml", settings.replace("steps = 9", "steps = 8"));
    sandbox.assert_fails("resume run", 2, &["`steps` has changed from 9 to 8"]);
    sandbox.write("run/config.toml", &settings);
    sandbox.write("other.csv", table(5));
    sandbox.assert_fails("resume run data.path=other.csv", 2, &["`checksum of the data`"]);

    // Version 0.1.0 kept no inventory.
    fs::remove_file(sandbox.path("run/checkpoints/.inventory.json")).unwrap();
    sandbox.assert_fails("resume run optimizer.lr=0.5", 2, &["has changed from 0.001 to 0.5"]);
    sandbox.assert_fails("resume run optimizer.clip_norm=1", 2, &["from not set to 1.0"]);
    assert_eq!(sandbox.text("run/config.toml"), settings);
    assert_eq!(sandbox.json("resume run checkpoint.every=3")["steps"], 9);
}

fn a_seed_that_was_run_twice_counts_once(_: &Device) {
    let sandbox = Sandbox::new();
    let train = "train data.kind=csv data.path=table.csv --steps 9";
    sandbox.write("table.csv", table(3));
    sandbox.output(&format!("{train} --out all/a --stop-after 4"));
    sandbox.output(&format!("{train} --out all/b"));
    sandbox.output(&format!("{train} --out all/c"));
    let rows = sandbox.json("report all");
    assert_eq!(rows, sandbox.json("report all/b"));
    assert!(rows[0]["seeds"] == 1 && rows[0]["loss_deviation"].is_null());

    sandbox.output(&format!("{train} --out all/d --seed 1"));
    assert_eq!(sandbox.json("report all"), sandbox.json("report all/b all/d"));
    assert_eq!(sandbox.json("report all")[0]["seeds"], 2);

    // With other data under the same name, it is another experiment.
    sandbox.write("table.csv", table(5));
    sandbox.output(&format!("{train} --out all/e"));
    assert_eq!(sandbox.json("report all").as_array().unwrap().len(), 2);
}

fn timing_again_keeps_an_all_reduce_that_was_chosen(_: &Device) {
    let sandbox = Sandbox::new();
    let clusters = [
        "",
        "cluster.all_reduce=ring",
        "cluster.all_reduce=tree",
        "cluster.sites=4",
        "cluster.sites=4 cluster.all_reduce=ring",
    ];
    for cluster in clusters {
        let train = format!("train --strategy ddp --steps 6 {cluster} --overwrite");
        sandbox.output(&format!("{train} --out first --stop-after 3"));
        sandbox.output("resume first");
        for change in ["cluster.sites=2", "cluster.latency=5ms"] {
            let fresh = sandbox.json(&format!("{train} {change} --out fresh"));
            let retimed = sandbox.json(&format!("report first {change}"));
            assert_eq!(retimed[0]["sim_seconds"], fresh["sim_seconds"], "{cluster} {change}");
        }
    }
}

fn a_cluster_that_would_overflow_the_clock_is_refused(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.output("train --steps 2 --out run");
    let settings = [
        ("cluster.step_time", "1e308s"),
        ("cluster.step_time", "[1s,1s,1s,1e308s]"),
        ("cluster.latency", "1e308s"),
        ("cluster.site_latency", "1e308s"),
        ("cluster.bandwidth", "1e-308B/s"),
        ("cluster.site_bandwidth", "1e-308B/s"),
    ];
    for (key, value) in settings {
        for command in ["train", "plan", "evolve", "report run"] {
            let line = format!("{command} cluster.sites=2 {key}={value}");
            sandbox.assert_fails(&line, 2, &[&format!("`{key}` must be at")]);
        }
    }
}

fn a_last_update_that_overflows_the_loss_fails_the_run(_: &Device) {
    let sandbox = Sandbox::new();
    let cases = [
        "--steps 20 strategy.outer.lr=1e30",
        "--steps 25 strategy.outer.lr=1e30",
        "--steps 25 strategy.outer.lr=1e30 --stop-after 20",
        "--steps 20 strategy.outer.lr=1e30 data.validation=0",
        "--steps 20 strategy.outer.lr=1e30 on_non_finite=skip",
        "--steps 20 strategy.outer.lr=1e30 --strategy streaming-diloco strategy.fragments=1",
        "--steps 20 strategy.lr=1e30 --strategy fedadam",
        "--steps 20 strategy.lr=1e30 --strategy noloco",
        "--steps 20 strategy.lr=1e30 --strategy async-diloco",
    ];
    for settings in cases {
        let line = format!("train strategy.sync_every=20 {settings}");
        sandbox.assert_fails(&line, 1, &["diverged", "the outer update of step 20"]);
    }
    let inner = "train --strategy ddp --steps 1 optimizer.lr=1e30 --out run";
    sandbox.assert_fails(inner, 1, &["diverged", "at step 1\n"]);
    assert!(!sandbox.path("run/model.safetensors").exists());
}

fn a_plan_takes_every_setting_that_training_pays_for(_: &Device) {
    let sandbox = Sandbox::new();
    let cases = [
        "--strategy ddp optimizer.state=sharded optimizer.clip_norm=1",
        "--strategy ddp model.kind=cnn model.channels=[2] data.batch_size=2",
        "--strategy fedavg strategy.participation=0.25 strategy.sync_every=2 cluster.step_time=[100ms,100ms,100ms,900ms]",
        "--strategy parameter-server strategy.mode=stale strategy.max_staleness=1 cluster.jitter=0.5",
    ];
    for settings in cases {
        let planned = sandbox.json(&format!("plan --steps 30 --seed 7 {settings}"));
        let trained = sandbox.json(&format!("train --steps 30 --seed 7 {settings}"));
        for key in ["sim_seconds", "bytes_sent"] {
            let expected = trained[key].as_f64().unwrap();
            assert_close(settings, &[planned[0][key].as_f64().unwrap()], &[expected], 1e-9);
        }
    }
}

/// These runs were stopped by a version that made up for no work, brought none in at the end, and passed over
/// some links. They must never be made again. The steps and losses are those with which it ended them.
fn a_run_from_before_work_was_counted_ends_as_it_would_have(_: &Device) {
    let sandbox = Sandbox::new();
    copy_folder(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/inputs/older-runs"),
        &sandbox.path("."),
    );
    for (run, steps, loss) in [
        ("epochs", 15, 2.048616409301758),
        ("decoupled", 14, 2.0621683597564697),
        ("server", 14, 1.8397347927093506),
        ("deadline", 14, 2.0812489986419678),
    ] {
        // The second time, the rules must come from what the first has written.
        sandbox.output(&format!("resume {run} --stop-after 8"));
        let summary = sandbox.json(&format!("resume {run}"));
        assert_eq!(summary["steps"], steps);
        assert_close(run, &[summary["val_loss"].as_f64().unwrap()], &[loss], 1e-5);
    }
}
