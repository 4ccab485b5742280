//! Grids, the recommendation, and runs that stand in for a larger model.

mod delivered;

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::{Value, json};

use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    let mut tests = tests![
        Cpu: a_grid_shows_the_best_of_each_strategy,
        bad_grids_are_refused,
        a_key_that_changes_nothing_gets_a_warning,
        the_default_target_leaves_out_a_run_that_is_far_behind,
        another_strategy_wins_beyond_the_bandwidth_that_is_named,
        a_lead_within_the_spread_of_the_seeds_is_called_so,
        a_report_for_a_larger_model_costs_what_its_plan_does,
        the_distance_between_nodes_is_taken_before_an_exchange,
    ];
    tests.extend(delivered::tests());
    tests
}

fn each(rows: &Value, key: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

fn a_grid_shows_the_best_of_each_strategy(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write(
        "grid.toml",
        "steps = 20\n[grid.ddp]\noptimizer.lr = [1e-4, 1e-2]\n[grid.fedavg]\n\"optimizer.lr\" = [3e-3]",
    );
    let line = "compare grid.toml --sweep=fedavg:strategy.sync_every=1,20 --out all";
    let runs = sandbox.json(line);
    assert_eq!(each(&runs, "is_best"), json!([false, true, true, false]));
    assert_eq!(runs[3]["sweep"], json!({ "strategy.sync_every": 20, "optimizer.lr": 3e-3 }));
    let labels = |flags: &str| {
        sandbox.output(&format!("{line} {flags}"));
        sandbox.column("all/report-files/means.csv", "label")
    };
    assert_eq!(labels(""), ["ddp optimizer.lr=0.01", "fedavg sync_every=1"]);
    assert!(sandbox.text("all/report.html").contains(">ddp optimizer.lr=0.0001</td>"));
    assert_eq!(labels("--target-loss 2"), ["ddp optimizer.lr=0.01", "fedavg sync_every=20"]);

    // The command line wins over the file's grid, and a single run has no use for that.
    let runs = sandbox.json("compare grid.toml --steps 2 optimizer.lr=0.5");
    assert_eq!(each(&runs, "label"), json!(["ddp", "fedavg"]));
    sandbox.output("train grid.toml --steps 2");
}

fn bad_grids_are_refused(_: &Device) {
    let sandbox = Sandbox::new();
    let cases = [
        ("grid = 3", "a table for each strategy"),
        ("[grid.dlioco]", "`grid.dlioco` names no strategy"),
        ("[grid.ddp]\noptimizer.lr = 0.1", "must be a list"),
        ("[grid.ddp]\noptimizer.lr = []", "must be a list"),
        ("[grid.ddp]\nseed = [1, 2]", "use --seeds"),
        ("[grid.ddp]\ndata.path = ['a.csv']", "is a path"),
        ("[grid.diloco]\n[grid.ddp]\noptimizer.lrr = [0.1]", "did you mean `optimizer.lr`"),
        ("[grid.diloco]\n[grid.ddp]\nstrategy.sync_every = [5]", "is not a setting for"),
    ];
    for (text, expected) in cases {
        sandbox.write("grid.toml", text);
        sandbox.assert_fails("compare grid.toml", 2, &[expected]);
    }
    sandbox.assert_fails("compare --strategy ddp --sweep=demo:nodes=2,3", 2, &["names `demo`"]);
    assert!(!sandbox.path("runs").exists());
}

fn a_key_that_changes_nothing_gets_a_warning(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("run.toml", "steps = 4\n[strategy]\nkind = 'demo'\ntop_k = 4");
    let sweeps = "--sweep=cluster.downtime=5,9 --sweep=strategy.sync_every=1,2";
    let output = sandbox.run(&format!("compare run.toml --strategies ddp,fedavg {sweeps}"));
    let messages = String::from_utf8(output.stderr).unwrap();
    let warnings = messages.lines().filter(|line| line.contains("changes nothing"));
    let keys: Vec<_> = warnings.map(|line| line.split('`').nth(1).unwrap()).collect();
    assert_eq!(keys, ["strategy.top_k", "cluster.downtime"]);
}

fn the_default_target_leaves_out_a_run_that_is_far_behind(_: &Device) {
    let sandbox = Sandbox::new();
    let rows = |rates: &str| {
        let line = format!("compare --strategy ddp --steps 12 --sweep=optimizer.lr={rates}");
        sandbox.output(&format!("{line} --out {rates}"));
        sandbox.json(&format!("report {rates}"))
    };
    let far = rows("1e-6,3e-3,1e-2");
    assert_eq!(far[0]["target_loss"], far[1]["loss"]);
    assert!(far[2]["seconds_to_target"].is_null());
    let close = rows("3.00e-3,3.01e-3,3.02e-3");
    assert_eq!(close[0]["target_loss"], close[2]["loss"]);
}

fn another_strategy_wins_beyond_the_bandwidth_that_is_named(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write(
        "grid.toml",
        "[grid.ddp]\noptimizer.lr = [0.01]\n[grid.fedavg]\noptimizer.lr = [0.003]",
    );
    let text = sandbox.output(
        "compare grid.toml --steps 40 eval.every=1 cluster.latency=0s strategy.sync_every=5 --out all",
    );
    let sentences: Vec<_> = text.lines().take(2).collect();
    let rows = sandbox.json("report all");
    let seconds = |row: usize| rows[row]["seconds_to_target"].as_f64().unwrap();
    let margin = format!(
        "after {:.1} s, {:.1} times as fast as fedavg",
        seconds(0),
        seconds(1) / seconds(0)
    );
    assert!(sentences[0].starts_with("On this network, ddp (optimizer.lr=0.01) wins"), "{text}");
    assert!(sentences[0].ends_with(&format!("{margin}, going by a single seed.")), "{text}");
    let page = sandbox.text("all/report.html");
    assert!(sentences.iter().all(|sentence| page.contains(sentence)));

    let named = sentences[1].strip_prefix("Below a bandwidth of ").unwrap();
    let named = named.strip_suffix(", fedavg would win.").unwrap();
    let (number, unit) = named.split_once(' ').unwrap();
    let at = |factor: f64| {
        let bandwidth = factor * number.parse::<f64>().unwrap();
        sandbox.output(&format!("report all cluster.bandwidth={bandwidth}{unit}"))
    };
    assert!(at(1.06).starts_with("On this network, ddp ("));
    let below = at(0.94);
    assert!(
        below.starts_with("On this network, fedavg (optimizer.lr=0.003, sync_every=5)"),
        "{below}"
    );
    assert!(below.contains(&format!("Above a bandwidth of {named}, ddp would win.")), "{below}");

    let unreached = sandbox.output("report all --target-loss 0");
    assert!(
        unreached.contains("wins: it ends at a validation loss of")
            && unreached.contains("No run reaches")
    );
}

fn a_lead_within_the_spread_of_the_seeds_is_called_so(_: &Device) {
    let sandbox = Sandbox::new();
    let first_sentence = |rates: &str| {
        let line = "compare --strategy ddp --steps 24 eval.every=1 --seeds 3 --target-loss 1.5";
        let text = sandbox.output(&format!("{line} --sweep=optimizer.lr={rates}"));
        text.lines().next().unwrap().to_owned()
    };
    let close = first_sentence("3e-3,3.2e-3");
    assert!(
        close.ends_with("is within the spread of the seeds.") && !close.contains("wins"),
        "{close}"
    );
    let clear = first_sentence("3e-3,2e-2");
    assert!(clear.contains("ddp optimizer.lr=2e-2 wins") && !clear.contains("seed"), "{clear}");
}

fn a_report_for_a_larger_model_costs_what_its_plan_does(_: &Device) {
    let sandbox = Sandbox::new();
    let settings = "--strategies ddp,demo,gossip,parameter-server,power-sgd,sparse-loco,sparta,streaming-diloco --steps 8 strategy.sync_every=4";
    sandbox.output(&format!("compare {settings} --out all"));
    let larger = "--params 1e9 cluster.step_time=3s cluster.sites=2";
    let rows = sandbox.json(&format!("report all {larger}"));
    let own = sandbox.json("report all");
    assert_eq!(each(&rows, "loss"), each(&own, "loss"));
    for planned in sandbox.json(&format!("plan {settings} {larger}")).as_array().unwrap() {
        let row = rows.as_array().unwrap().iter().find(|row| row["label"] == planned["strategy"]);
        let figures = |it: &Value| {
            ["bytes_sent", "sim_seconds", "utilisation"].map(|key| it[key].as_f64().unwrap())
        };
        for (got, expected) in figures(row.unwrap()).into_iter().zip(figures(planned)) {
            assert_close(&planned["strategy"].to_string(), &[got / expected], &[1.0], 1e-5);
        }
    }

    let text = sandbox.output("report all/ddp --params 1e9");
    for part in [
        "with 1B parameters",
        "the small model's",
        "overstate DiLoCo's",
        "on one h100 in each node",
    ] {
        assert!(text.contains(part), "{part}: {text}");
    }
    let idle = "report all/ddp --params 1e9 data.batch_size=64 cluster.step_time=1s";
    sandbox.assert_fails(idle, 2, &["changes nothing"]);

    sandbox.output("train --strategy ddp --steps 2 data.kind=synthetic model.kind=gpt model.width=8 model.context=4 --out gpt");
    let real = "--params 1e9 cluster.accelerator=h100 data.batch_size=64 model.context=2048";
    let planned = sandbox.json(&format!("plan --strategy ddp --steps 2 {real}"));
    let utilisation = |rows: &Value| [rows[0]["utilisation"].as_f64().unwrap()];
    let reported = sandbox.json(&format!("report gpt {real}"));
    assert_close("utilisation", &utilisation(&reported), &utilisation(&planned), 1e-7);
}

fn the_distance_between_nodes_is_taken_before_an_exchange(_: &Device) {
    let sandbox = Sandbox::new();
    let column = |run: &str, name| sandbox.column(&format!("{run}/metrics.csv"), name);
    let train = "train --steps 12 strategy.sync_every=4 log.every=0";
    sandbox.output(&format!("{train} eval.every=1 --out dense"));
    sandbox.output(&format!("{train} eval.every=3 --out sparse --stop-after 5"));
    sandbox.output("resume sparse");
    let after_step = column("dense", "consensus_distance");
    assert!(after_step[2] != "0" && after_step[3] == "0");
    // The evaluations of steps 3, 6, 9 and 12 follow no exchange, and those of steps 4, 8 and 12.
    assert_eq!(
        column("sparse", "distance_before_exchange"),
        ["", &after_step[2], &after_step[6], &after_step[10]]
    );
}
