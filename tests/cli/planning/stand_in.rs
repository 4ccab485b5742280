//! Small runs on the clock of the real model.

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::Value;

use super::figure;
use crate::sandbox::Sandbox;

pub(super) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_stand_in_has_the_time_and_bytes_of_the_plan,
        the_real_clock_decides_who_is_late,
        a_stand_in_resumes_without_the_file_of_its_plan,
        a_report_takes_a_plans_file_and_gives_its_cost,
        bad_real_runs_are_refused,
    ]
}

/// Its shapes are not those of the stand-in, an MLP, and it has no algorithm for the all-reduce.
const REAL: &str = r#"
    nodes = 4
    tokens = 1e8
    precision = "bf16"
    model = { kind = "llama", layers = 4, heads = 8, width = 1024, context = 512 }
    data = { vocab = 32000, batch_size = 16 }
    cluster = { accelerator = ["a100", "a100", "a100", "l4"], regions = ["tokyo", "london"] }
    price = { accelerator_hour = 2.0, gigabyte = 0.02 }
"#;

fn with_real_run() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("real.toml", REAL);
    sandbox
}

fn assert_same_costs(what: &str, run: &Value, planned: &Value) {
    for key in ["sim_seconds", "bytes_sent", "collection_seconds"] {
        let ratio = (1.0 + figure(run, key)) / (1.0 + figure(planned, key));
        assert_close(&format!("{key} of {what}"), &[ratio], &[1.0], 1e-9);
    }
}

fn a_stand_in_has_the_time_and_bytes_of_the_plan(_: &Device) {
    let sandbox = with_real_run();
    for run in [
        "async-diloco strategy.sync_every=2",
        "decoupled-diloco strategy.sync_every=4 strategy.fragments=2",
        "diloco strategy.sync_every=3 cluster.deadline=100ms",
        "power-sgd strategy.start_after=2",
        "sparse-loco strategy.sync_every=4",
        "gossip cluster.failures_per_day=1000 cluster.downtime=20s",
        "ddp cluster.stages=2 cluster.stage_bandwidth=1Gbit/s",
    ] {
        let run = format!("--steps 8 --strategy {run}");
        let planned = &sandbox.json(&format!("plan real.toml {run}"))[0];
        let trained =
            sandbox.json(&format!("train real.plan=real.toml {run} --out run --overwrite"));
        assert_same_costs(&run, &trained, planned);
    }
    let run = "--steps 8 --strategy async-diloco strategy.sync_every=2";
    let planned = &sandbox.json(&format!("plan --params 1e9 {run}"))[0];
    let trained = sandbox.json(&format!("train real.params=1e9 {run} --out sized"));
    assert_same_costs("a size", &trained, planned);
}

fn the_real_clock_decides_who_is_late(_: &Device) {
    let sandbox = with_real_run();
    let line =
        "compare --strategies ddp --steps 6 real.plan=real.toml --sweep=cluster.deadline=50ms,1h";
    // The L4 needs 55 ms longer than the others for the real model's step, and no time for the stand-in's.
    let runs = sandbox.json(line);
    assert_ne!(runs[0]["val_loss"], runs[1]["val_loss"]);
    assert!(sandbox.output(line).contains("have the bytes and times of"));
    let waiting = sandbox.json("train --strategy ddp --steps 6 --out plain");
    assert!([0, 1].iter().any(|&run| runs[run]["val_loss"] == waiting["val_loss"]));
}

fn a_stand_in_resumes_without_the_file_of_its_plan(_: &Device) {
    let sandbox = with_real_run();
    sandbox.write("small/run.toml", "real.plan = '../real.toml'\ncluster.jitter = 0.2");
    let line = "train small/run.toml --steps 8 --strategy async-diloco strategy.sync_every=2";
    let whole = sandbox.json(&format!("{line} --out whole"));
    sandbox.output(&format!("{line} --stop-after 3 --out run"));
    sandbox.assert_fails("resume run real.data.batch_size=32", 2, &["real.data.batch_size"]);
    sandbox.write("real.toml", "gone");
    let resumed = sandbox.json("resume run");
    assert_same_costs("the resumed run", &resumed, &whole);
    assert_eq!(resumed["val_loss"], whole["val_loss"]);
}

fn a_report_takes_a_plans_file_and_gives_its_cost(_: &Device) {
    let sandbox = with_real_run();
    let rounds = "strategy.sync_every=4";
    sandbox.output(&format!(
        "compare --strategies diloco,async-diloco {rounds} --steps 8 --out small"
    ));
    let timed = format!("train real.plan=real.toml --strategy async-diloco {rounds} --steps 8");
    sandbox.output(&format!("{timed} --out timed"));
    let spot =
        "cluster.failures_per_day=500 cluster.downtime=30s cluster.preset=cross-region steps=900";
    for (folder, strategy, change) in [
        ("small", "diloco", ""),
        ("small", "diloco", spot),
        ("timed", "async-diloco", "tokens=3e7"),
    ] {
        let rows = sandbox.json(&format!("report {folder} --plan real.toml {change}"));
        assert_eq!(rows.as_array().unwrap().len(), 1, "{rows}");
        let plan = format!("plan real.toml --strategy {strategy} {rounds}");
        let whole = &sandbox.json(&format!("{plan} {change}"))[0];
        assert_eq!([&rows[0]["days"], &rows[0]["cost"]], [&whole["days"], &whole["cost"]]);
        let short = format!("{plan} {} steps=8", change.replace("tokens=3e7", ""));
        assert_same_costs(change, &rows[0], &sandbox.json(&short)[0]);
    }
    let text = sandbox.output("report small --plan real.toml");
    for part in ["whole run", "cost", "100M tokens", "async-diloco (not re-timed)"] {
        assert!(text.contains(part), "{text}");
    }
    for (line, expected) in [
        ("small --plan real.toml nodes=8 cluster.accelerator=l4", "the same in the plan"),
        ("small --plan real.toml strategy.sync_every=8", "without training again"),
        ("small --plan real.toml model.layer=8", "`model.layer` is not a setting"),
        ("timed --plan real.toml cluster.mfu=0.2", "`--plan` cannot be changed"),
    ] {
        sandbox.assert_fails(&format!("report {line}"), 2, &[expected]);
    }
}

fn bad_real_runs_are_refused(_: &Device) {
    let sandbox = with_real_run();
    for (line, expected) in [
        ("train real=real.toml", "`real.plan = FILE`"),
        ("train real.plan=absent.toml", "absent.toml"),
        ("train real.params=many", "`real.params` must be a number"),
        ("train real.data.batch_size=8", "needs `real.params`"),
        ("train real.params=1e9 real.nodes=8", "has the `nodes` of this one"),
        ("train real.plan=real.toml real.model.layer=8", "`real.model.layer` is not a setting"),
        ("plan real.params=1e9", "the real run's own file"),
    ] {
        sandbox.assert_fails(line, 2, &[expected]);
    }
}
