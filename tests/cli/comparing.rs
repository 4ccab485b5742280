//! `compare`, `report` and `plan`.

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::{Value, json};

use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: strategies_values_and_seeds_are_crossed,
        a_diverged_run_is_marked_and_the_rest_go_on,
        the_same_command_continues_a_comparison,
        a_report_times_runs_again_or_says_why_it_cannot,
        partial_and_diverged_runs_leave_the_figures_of_finished_ones,
        a_comparison_keeps_its_labels_and_its_data,
        a_plan_gives_what_training_costs,
        bad_sweeps_reports_and_plans_are_refused,
        control_characters_reach_no_table,
    ]
}

fn each(runs: &Value, pick: impl Fn(&Value) -> Value) -> Value {
    runs.as_array().unwrap().iter().map(pick).collect()
}

fn strategies_values_and_seeds_are_crossed(_: &Device) {
    let sandbox = Sandbox::new();
    let runs = sandbox.json("compare --strategies ddp,fedavg --sweep=strategy.sync_every=1,5 --seeds 2 --seed 7 --steps 10 optimizer.kind=sgd optimizer.lr=0.1 --out all");
    let named = |seed| {
        [("ddp", 1), ("ddp", 5), ("fedavg", 1), ("fedavg", 5)]
            .map(|(strategy, every)| json!([strategy, every, seed]))
    };
    assert_eq!(
        each(&runs, |run| json!([
            run["strategy"],
            run["sweep"]["strategy.sync_every"],
            run["seed"]
        ])),
        json!([named(7), named(8)].concat())
    );
    // DDP has no such key and trains once. FedAvg with rounds of one step is DDP, if weights and data are the same.
    let loss = |at: usize| runs[at]["val_loss"].as_f64().unwrap();
    assert!(
        runs[0]["folder"] == runs[1]["folder"]
            && (loss(0) - loss(2)).abs() < 1e-6
            && (loss(0) - loss(4)).abs() > 1e-3
    );
    assert_eq!(sandbox.text("all/report-files/means.csv").lines().count(), 1 + 3);
    assert!(sandbox.text("all/report.html").contains("fedavg sync_every=5"));

    let runs = sandbox.json("compare --strategy ddp --sweep=nodes=2,8 --sweep=model.hidden=[4,4],[8] --total-batch 64 --steps 5 --out fixed");
    assert_eq!(
        each(&runs, |run| json!([run["nodes"], run["params"]])),
        json!([[2, 330], [2, 610], [8, 330], [8, 610]])
    );
    let batch_size = |at: usize| {
        sandbox.json(&format!("inspect {}", runs[at]["folder"].as_str().unwrap()))["settings"]["data"]["batch_size"].clone()
    };
    assert_eq!([0, 3].map(batch_size), [32, 8]);
}

fn a_diverged_run_is_marked_and_the_rest_go_on(_: &Device) {
    let sandbox = Sandbox::new();
    let line = "compare --strategy ddp --steps 20 optimizer.kind=sgd";
    let both = format!("{line} --sweep=optimizer.lr=1e30,0.1 --out both");
    assert_eq!(
        each(&sandbox.json(&both), |run| json!([run["status"], run["val_loss"].is_null()])),
        json!([["diverged", true], ["finished", false]])
    );
    assert!(
        sandbox
            .output(&both)
            .lines()
            .last()
            .unwrap()
            .starts_with("ddp optimizer.lr=1e30 [diverged]")
    );
    assert_eq!(sandbox.run(&format!("{line} optimizer.lr=1e30")).status.code(), Some(1));
}

fn the_same_command_continues_a_comparison(_: &Device) {
    let sandbox = Sandbox::new();
    let line = "compare --strategies diloco,sparta --seeds 2 --steps 30";
    sandbox.output(&format!("{line} --stop-after 13"));
    std::fs::remove_dir_all(sandbox.path("runs/compare-001/sparta/seed-1")).unwrap();
    let continued = sandbox.output(line);
    let fresh = sandbox.output(line);
    assert_eq!(continued, fresh);
    sandbox.assert_same_run("runs/compare-001/diloco/seed-1", "runs/compare-002/diloco/seed-1");
    let summary = sandbox.read("runs/compare-002/sparta/seed-0/summary.json");
    assert_eq!(sandbox.output(&format!("{line} --out runs/compare-002")), fresh);
    sandbox.assert_fails(
        &format!("{line} --out runs/compare-002 optimizer.lr=0.5"),
        2,
        &["`optimizer.lr` has changed"],
    );
    assert_eq!(sandbox.read("runs/compare-002/sparta/seed-0/summary.json"), summary);
    assert_ne!(
        sandbox.output(&format!("{line} --out runs/compare-002 optimizer.lr=0.5 --overwrite")),
        fresh
    );
}

fn a_report_times_runs_again_or_says_why_it_cannot(_: &Device) {
    let sandbox = Sandbox::new();
    let line =
        "compare --steps 40 cluster.jitter=0.2 --strategies ddp,streaming-diloco strategy.delay=2";
    sandbox.output(&format!("{line} --out first"));
    for change in [
        "cluster.bandwidth=1Mbit/s",
        "cluster.preset=datacenter",
        "cluster.sites=2 cluster.step_time=1s",
    ] {
        sandbox.output(&format!("{line} {change} --out fresh --overwrite"));
        assert_eq!(
            sandbox.json(&format!("report first {change}")),
            sandbox.json("report fresh"),
            "{change}"
        );
    }
    assert!(sandbox.path("first/retimed-files/time-bandwidth.svg").is_file());

    sandbox.output("train --strategy async-diloco --steps 40 --out async");
    sandbox.assert_fails("report async cluster.latency=1s", 2, &["it is asynchronous"]);
    assert!(
        sandbox
            .output("report first async cluster.latency=1s --out both.html")
            .contains("async-diloco (not re-timed)")
    );
    assert!(
        sandbox
            .text("both.html")
            .contains("async-diloco (not re-timed) is left out: it is asynchronous")
    );
    sandbox.assert_fails("report first cluster.failure_rate=0.1", 2, &["would change the losses"]);
    sandbox.assert_fails("report first nodes=8", 2, &["`nodes` cannot be changed"]);
}

fn partial_and_diverged_runs_leave_the_figures_of_finished_ones(_: &Device) {
    let sandbox = Sandbox::new();
    let line = "compare --strategy ddp --steps 60 --out all/compared";
    let figures = |row: &Value| {
        ["loss", "sim_seconds", "target_loss", "seconds_to_target"].map(|key| row[key].clone())
    };
    sandbox.output(line);
    let alone = figures(&sandbox.json("report all")[0]);
    sandbox.output(&format!("{line} --seeds 2 --stop-after 5"));
    sandbox.assert_fails(
        "train --out all/diverged optimizer.kind=sgd optimizer.lr=1e6 log.every=1 eval.every=1",
        1,
        &["diverged"],
    );
    sandbox.write("all/config.toml", "steps = 5");
    sandbox.write("mine.csv", "a,b");
    let rows = sandbox.json("report all --out mine.html");
    assert_eq!(
        (figures(&rows[0]), &rows[0]["status"], &rows[1]["status"]),
        (alone, &json!("stopped 1/2"), &json!("diverged"))
    );
    assert!(
        sandbox.text("mine.csv") == "a,b"
            && sandbox
                .text("all/diverged/metrics.csv")
                .split([',', '\n'])
                .all(|cell| cell.len() < 25)
    );
    assert!(
        figures(&sandbox.json("report all/compared/ddp/seed-1")[0]).iter().all(Value::is_number)
    );
}

fn a_comparison_keeps_its_labels_and_its_data(_: &Device) {
    let sandbox = Sandbox::new();
    let table = format!("a,b,label\n{}", "1,2,x\n3,4,y\n".repeat(10));
    let line = "compare data.kind=csv data.path=table.csv --steps 10 --sweep=nodes=2,3 --seeds 2 --out all --strategies";
    sandbox.write("table.csv", &table);
    sandbox.output(&format!("{line} ddp --stop-after 4"));
    assert_eq!(sandbox.json("resume all/ddp,nodes=2/seed-0")["label"], "ddp nodes=2");
    sandbox.write("table.csv", table.replacen('3', "5", 1));
    sandbox.assert_fails(&format!("{line} fedavg,ddp"), 2, &["`checksum of the data` has changed"]);
    assert!(!sandbox.path("all/fedavg,nodes=2").exists());
}

fn a_plan_gives_what_training_costs(_: &Device) {
    let sandbox = Sandbox::new();
    let settings = "--strategy power-sgd --nodes 5 --steps 30 cluster.preset=home-internet";
    let planned = sandbox.json(&format!("plan {settings}")).take();
    let trained = sandbox.json(&format!("train {settings}"));
    let figures = |it: &Value| {
        ["params", "bytes_sent", "sim_seconds", "utilisation"].map(|key| it[key].as_f64().unwrap())
    };
    assert_close("figures", &figures(&planned[0]), &figures(&trained), 1e-9);
    let table = sandbox.output("plan --params 10e9 --nodes 1000");
    assert!(
        ["not loss", "parameter-server", "160 GB", "hours"].iter().all(|it| table.contains(it)),
        "{table}"
    );
}

fn bad_sweeps_reports_and_plans_are_refused(_: &Device) {
    let sandbox = Sandbox::new();
    let cases = [
        ("compare --sweep=nodes", "KEY=V1,V2"),
        ("compare --sweep=nodes=2,,4", "KEY=V1,V2"),
        ("compare --sweep=nodes=2,2", "nodes=2 twice"),
        ("compare --sweep=node=2,4", "did you mean `nodes`"),
        ("compare --sweep=nodes=2,0", "`nodes` must be"),
        ("compare --sweep=nodes=2,3 --total-batch 64", "a multiple of the number of nodes, 3"),
        ("compare --seeds 0", "--seeds"),
        ("report nowhere", "holds no run"),
        ("plan --params many", "10e9"),
        ("plan --params 1e9 --nodes 0", "`nodes` must be"),
        ("plan --params 1e9 --strategy gossip cluster.quorum=2", "gossip has none"),
    ];
    cases.into_iter().for_each(|(line, expected)| sandbox.assert_fails(line, 2, &[expected]));
    assert!(!sandbox.path("runs").exists());
}

fn control_characters_reach_no_table(_: &Device) {
    let sandbox = Sandbox::new();
    for (folder, rate) in [("a\u{1b}[2Jb", 0.1), ("c\u{9b}d", 0.2)] {
        let mut train = sandbox.command(&format!("train --steps 2 optimizer.lr={rate}"));
        let output = train.arg(format!("--out=all/{folder}")).output().unwrap();
        assert!(!String::from_utf8(output.stdout).unwrap().contains(['\u{1b}', '\u{9b}']));
    }
    let printed = sandbox.output("report all");
    for text in
        [printed, sandbox.text("all/report.html"), sandbox.text("all/report-files/table.csv")]
    {
        assert!(text.contains("a\u{fffd}[2Jb") && !text.contains(['\u{1b}', '\u{9b}']), "{text}");
    }
}
