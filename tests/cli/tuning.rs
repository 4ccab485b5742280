//! `tune`.

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::{Value, json};

use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_search_lowers_the_loss_and_saves_what_train_repeats,
        a_search_is_the_same_on_any_threads_and_across_a_break,
        a_range_replaces_the_declared_one_and_a_set_key_stays,
        a_target_loss_lets_a_search_choose_the_traffic,
        a_budget_decides_the_steps,
        bad_searches_are_refused,
        a_search_replaces_only_its_own_files,
        a_search_pays_for_the_mean_that_it_scores,
        a_report_on_a_search_has_its_winner,
        a_trial_of_a_larger_model_takes_longer,
        a_file_that_was_edited_is_not_replaced,
        the_files_of_a_version_without_checksums_are_copied_first,
        a_search_goes_on_from_what_a_kill_leaves,
    ]
}

/// A model that trains in no time.
const SMALL: &str = "--nodes 2 model.hidden=[8] data.batch_size=8";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn a_search_lowers_the_loss_and_saves_what_train_repeats(_: &Device) {
    let sandbox = Sandbox::new();
    let settings = format!("{SMALL} --steps 40");
    let rows = sandbox.json(&format!(
        "tune --strategies diloco,ddp --trials 10 --seeds 1 --seed 4 {settings} --out tuned"
    ));
    assert!(number(&rows[0]["val_loss"]) < number(&rows[1]["val_loss"]));
    for row in rows.as_array().unwrap() {
        let strategy = row["strategy"].as_str().unwrap();
        let chosen = row["settings"].as_object().unwrap();
        let keys = ["optimizer.lr", "strategy.outer.lr", "strategy.outer.momentum"];
        assert!(chosen.keys().eq(&keys[..if strategy == "ddp" { 1 } else { 3 }]), "{row}");
        assert_eq!((&row["trials"], &row["seeds"]), (&json!(10), &json!([5])));
        assert!(number(&row["stopped_early"]) > 0.0, "{row}");

        let train = format!("train --strategy {strategy} {settings}");
        let untuned = |seed| sandbox.json(&format!("{train} --seed {seed}"))["val_loss"].take();
        assert_eq!(row["first_trial_val_loss"], untuned(4));
        assert!(number(&row["val_loss"]) < 0.9 * number(&untuned(5)), "{row}");
        let chosen: String = chosen.iter().map(|(key, value)| format!(" {key}={value}")).collect();
        assert_eq!(
            sandbox.json(&format!("{train} --seed 5 {chosen}"))["val_loss"],
            row["val_loss"]
        );
    }

    sandbox.output("train tuned/diloco.toml --out again");
    sandbox.assert_same_run("again", "tuned/diloco/seed-5");
    sandbox.output("compare tuned/compare.toml --out compared");
    assert_eq!(sandbox.json("report compared"), sandbox.json("report tuned"));
}

fn a_search_is_the_same_on_any_threads_and_across_a_break(_: &Device) {
    let sandbox = Sandbox::new();
    let line = format!("tune --strategy demo --seeds 1 --steps 12 {SMALL}");
    let on_threads = |threads: &str, rest: &str| {
        let mut command = sandbox.command(&format!("{line} {rest}"));
        let output = command.env("RAYON_NUM_THREADS", threads).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    };
    let whole = on_threads("1", "--trials 11 --out whole");
    on_threads("3", "--trials 6 --out parts");

    // What an interrupt leaves: a later trial of a wave has ended, and an earlier one has not.
    let mut journal: Value = serde_json::from_slice(&sandbox.read("parts/search.json")).unwrap();
    journal["searches"]["demo"]["trials"][4]["outcome"] = Value::Null;
    sandbox.write("parts/search.json", journal.to_string());
    assert_eq!(on_threads("3", "--trials 11 --out parts"), whole);
    assert_eq!(sandbox.text("parts/trials.csv"), sandbox.text("whole/trials.csv"));
    sandbox.assert_same_run("parts/demo/seed-1", "whole/demo/seed-1");

    // A trial that has ended is not trained again.
    let mut journal: Value = serde_json::from_slice(&sandbox.read("parts/search.json")).unwrap();
    journal["searches"]["demo"]["trials"][0]["outcome"] =
        json!({ "status": "failed", "curve": [] });
    sandbox.write("parts/search.json", journal.to_string());
    on_threads("1", "--trials 4 --out parts");
    assert_eq!(sandbox.column("parts/trials.csv", "status")[0], "failed");

    let changed = format!("{line} --trials 2 --out parts strategy.top_k=4");
    sandbox.assert_fails(&changed, 2, &["`strategy.top_k` has changed from 32 to 4"]);
    assert_eq!(sandbox.json(&format!("{changed} --overwrite"))[0]["trials"], 2);
}

fn a_range_replaces_the_declared_one_and_a_set_key_stays(_: &Device) {
    let sandbox = Sandbox::new();
    let line = format!("tune --seeds 1 --steps 8 {SMALL}");
    let ranges = "--range=optimizer.lr=0.02..0.03 --range=diloco:strategy.sync_every=2..4";
    let rows = sandbox.json(&format!(
        "{line} --strategies diloco,fedavg --trials 4 {ranges} strategy.outer.lr=0.5 --out ranges"
    ));
    let rates = sandbox.column("ranges/trials.csv", "optimizer.lr");
    assert!(rates.iter().all(|rate| (0.02..=0.03).contains(&rate.parse::<f64>().unwrap())));
    let rounds = sandbox.column("ranges/trials.csv", "strategy.sync_every");
    assert!(rounds[..4].iter().all(|it| ["2", "3", "4"].contains(&it.as_str())), "{rounds:?}");
    assert_eq!(rounds[4..], [""; 4]);
    assert!(!rows.to_string().contains("outer.lr"));
    assert!(sandbox.text("ranges/diloco.toml").contains("lr = 0.5\n"));

    // A list ends when its values do, and a trial that diverges is a result.
    let line = format!("{line} --strategy ddp optimizer.kind=sgd");
    let row = sandbox.json(&format!("{line} --range=optimizer.lr=0.01,0.1,1e30"))[0].take();
    assert_eq!(
        json!([row["trials"], row["diverged"], row["settings"]]),
        json!([3, 1, { "optimizer.lr": 0.1 }])
    );
    assert_eq!(sandbox.run(&format!("{line} optimizer.lr=1e30")).status.code(), Some(1));
}

fn a_target_loss_lets_a_search_choose_the_traffic(_: &Device) {
    let sandbox = Sandbox::new();
    let rows = sandbox.json(&format!(
        "tune --strategies ddp,fedavg --trials 8 --seeds 1 --target-loss 1.2 --steps 60 {SMALL} optimizer.lr=0.02 cluster.latency=1s --out slow"
    ));
    // DDP has the lower loss at any step, and on this network it is far later.
    assert_eq!(json!([rows[0]["strategy"], rows[1]["strategy"]]), json!(["fedavg", "ddp"]));
    assert!(number(&rows[0]["settings"]["strategy.sync_every"]) >= 20.0, "{rows}");
    assert!(3.0 * number(&rows[0]["seconds_to_target"]) < number(&rows[1]["seconds_to_target"]));
    let mut ends = sandbox
        .column("slow/trials.csv", "status")
        .into_iter()
        .zip(sandbox.column("slow/trials.csv", "steps_taken"));
    for status in ["reached-target", "stopped-early"] {
        assert!(ends.any(|(ended, steps)| ended == status && steps != "60"), "{status}");
    }
}

fn a_budget_decides_the_steps(_: &Device) {
    let sandbox = Sandbox::new();
    let line = format!(
        "tune --strategies ddp,diloco --trials 1 --seeds 1 --steps 100 {SMALL} strategy.sync_every=10"
    );
    let steps = |budget: &str| {
        let rows = sandbox.json(&format!("{line} {budget}"));
        ["ddp", "diloco"].map(|strategy| {
            let row = rows.as_array().unwrap().iter().find(|row| row["strategy"] == strategy);
            row.unwrap()["settings"]["steps"].as_u64()
        })
    };
    // An exchange of 610 parameters between two nodes is 4,880 bytes, and takes 40.2 ms.
    assert_eq!(steps("--byte-budget 25kB"), [Some(5), Some(50)]);
    assert_eq!(steps("--time-budget 2.9s"), [Some(20), Some(20)]);
    assert_eq!(steps("--time-budget 0.9s"), [Some(6), None]);
    assert!(
        sandbox
            .output(&format!("{line} --byte-budget 25kB"))
            .starts_with("Within this budget, diloco (")
    );
}

fn bad_searches_are_refused(_: &Device) {
    let sandbox = Sandbox::new();
    let cases = [
        ("--trials 0", "`--trials` must be from 1"),
        ("--strategies ddp,ddp", "ddp twice"),
        ("--range=optimizer.lr", "KEY=LOW..HIGH"),
        ("--range=optimizer.lr=1..0.1", "rises between finite bounds"),
        ("--range=optimizer.lr=0.1..inf", "rises between finite bounds"),
        ("--range=optimizer.lr=-1..1", "`optimizer.lr` must be"),
        ("--range=strategy.outer.momentum=0..2", "`strategy.outer.momentum` must be"),
        ("--range=optimizer.lrr=0.1..1", "did you mean `optimizer.lr`"),
        ("--range=ddp:strategy.sync_every=2,5", "is not a setting for `strategy.kind = \"ddp\"`"),
        ("--range=demo:optimizer.lr=0.1..1", "names `demo`"),
        ("--range=cluster.latency=1s,2s", "cannot be over `cluster.latency`"),
        ("--target-loss 1 --time-budget 1s", "together with a budget"),
        ("--time-budget 60", "with a unit"),
        ("data.validation=0", "`data.validation` is needed"),
    ];
    for (flags, expected) in cases {
        sandbox.assert_fails(&format!("tune {flags}"), 2, &[expected]);
    }
    assert!(!sandbox.path("runs").exists());
}

fn a_search_replaces_only_its_own_files(_: &Device) {
    for name in ["ddp.toml", "compare.toml", "trials.csv", "search.json", "report.html"] {
        let sandbox = Sandbox::new();
        sandbox.write(&format!("out/{name}"), "mine");
        sandbox.assert_fails("tune --strategy ddp --out out --overwrite", 2, &[name]);
        assert_eq!(sandbox.text(&format!("out/{name}")), "mine");
        assert_eq!(std::fs::read_dir(sandbox.path("out")).unwrap().count(), 1);
    }
    let sandbox = Sandbox::new();
    sandbox.output("compare --strategy ddp --steps 2 --out out");
    sandbox.assert_fails("tune --strategy ddp --out out", 2, &["already holds a run"]);
}

fn a_search_pays_for_the_mean_that_it_scores(_: &Device) {
    let sandbox = Sandbox::new();
    let line = format!(
        "tune --trials 2 --seeds 1 --steps 30 {SMALL} optimizer.lr=0.02 cluster.latency=5s"
    );
    // An exchange of 610 parameters between two nodes is 4,880 bytes, and takes 10 s.
    let never = "--strategy fedavg strategy.sync_every=1000 --target-loss 2";
    let row = &sandbox.json(&format!("{line} {never}"))[0];
    assert!(
        number(&row["best_trial_seconds"]) > 10.0 && number(&row["seconds_to_target"]) > 10.0,
        "{row}"
    );

    let compressed =
        "--strategy fedavg strategy.sync_every=4 strategy.compression.kind=int4 eval.every=2";
    let slow = "cluster.latency=0s cluster.bandwidth=1kB/s --target-loss 9";
    let row = &sandbox.json(&format!("{line} {compressed} {slow}"))[0];
    assert!(
        number(&row["best_trial_seconds"]) < 1.0 && number(&row["seconds_to_target"]) < 1.0,
        "{row}"
    );

    for budget in ["--byte-budget 6kB", "--time-budget 45s"] {
        let row =
            &sandbox.json(&format!("{line} --strategy sparta strategy.fraction=0.05 {budget}"))[0];
        let total =
            |own: &str, of_collection: &str| number(&row[own]) + number(&row[of_collection]);
        assert_eq!(row["collection_bytes"], 4880.0);
        let is_within = if budget.contains("byte") {
            total("bytes_sent", "collection_bytes") <= 6e3
        } else {
            total("sim_seconds", "collection_seconds") <= 45.0
        };
        assert!(is_within, "{row}");
    }
}

fn a_report_on_a_search_has_its_winner(_: &Device) {
    let sandbox = Sandbox::new();
    for objective in ["--time-budget 3s", "--target-loss 2.1"] {
        let line = format!(
            "tune --strategies ddp,diloco --trials 2 --seeds 1 --steps 40 {SMALL} {objective}"
        );
        let tuned = sandbox.output(&format!("{line} --out out --overwrite"));
        let page = sandbox.text("out/report.html");
        assert!(tuned.starts_with(sandbox.output("report out").trim_end()), "{tuned}");
        assert_eq!(sandbox.text("out/report.html"), page);
    }
}

fn a_trial_of_a_larger_model_takes_longer(_: &Device) {
    let sandbox = Sandbox::new();
    let line = "tune --strategy ddp --nodes 1 --trials 2 --seeds 1 --steps 4 optimizer.lr=0.01";
    sandbox.output(&format!("{line} --range=data.batch_size=32,96 --out out"));
    let seconds = sandbox.column("out/trials.csv", "sim_seconds");
    assert_close(
        "seconds",
        &Vec::from_iter(seconds.iter().map(|it| it.parse::<f64>().unwrap())),
        &[0.4, 1.2],
        1e-9,
    );
}

fn a_file_that_was_edited_is_not_replaced(_: &Device) {
    let sandbox = Sandbox::new();
    let tune = format!("tune --strategy ddp --trials 2 --seeds 1 --steps 4 {SMALL} --out out");
    sandbox.output(&tune);
    let of_report = [
        "report.html",
        "report-files/table.csv",
        "report-files/loss-time.svg",
        "report-files/timeline-2.svg",
    ];
    for name in ["ddp.toml", "compare.toml", "trials.csv"].into_iter().chain(of_report) {
        let path = format!("out/{name}");
        let written = std::fs::read_to_string(sandbox.path(&path)).unwrap_or_default();
        let edited = format!("{written}\n# mine\n");
        sandbox.write(&path, &edited);
        sandbox.assert_fails(&tune, 2, &[name, "would be replaced"]);
        sandbox.assert_fails(&format!("{tune} --overwrite"), 2, &[name]);
        assert_eq!(sandbox.run("report out").status.success(), !of_report.contains(&name));
        assert_eq!(sandbox.text(&path), edited);
        std::fs::remove_file(sandbox.path(&path)).unwrap();
        sandbox.output(&tune);
    }
}

fn the_files_of_a_version_without_checksums_are_copied_first(_: &Device) {
    let sandbox = Sandbox::new();
    let tune = format!("tune --strategy ddp --trials 1 --seeds 1 --steps 4 {SMALL} --out out");
    sandbox.output(&tune);
    for (folder, name) in [("out", "ddp.toml"), ("out/report-files", "loss-time.svg")] {
        std::fs::remove_file(sandbox.path(&format!("{folder}/.written.json"))).unwrap();
        sandbox.write(&format!("{folder}/{name}"), "mine");
        sandbox.output(&tune);
        assert_eq!(sandbox.text(&format!("{folder}/earlier/{name}")), "mine");
    }
}

fn a_search_goes_on_from_what_a_kill_leaves(_: &Device) {
    let sandbox = Sandbox::new();
    let tune = format!("tune --strategy diloco --seeds 1 --steps 24 {SMALL}");
    let whole = sandbox.output(&format!("{tune} --trials 4 --out whole"));
    sandbox.output(&format!("{tune} --trials 1 --out parts"));
    // The confirming run was being deleted, and the last line of the log was being written.
    std::fs::remove_file(sandbox.path("parts/diloco/seed-1/config.toml")).unwrap();
    let journal = |folder: &str| -> Value {
        serde_json::from_slice(&sandbox.read(&format!("{folder}/search.json"))).unwrap()
    };
    let mut trial = journal("whole")["searches"]["diloco"]["trials"][1].take();
    trial["outcome"]["curve"][0]["bytes_sent"] = 7.into();
    let change = json!({ "writings": journal("parts")["writings"], "strategy": "diloco", "number": 1, "trial": trial });
    sandbox.write("parts/.search.log", format!("{change}\n{{\"writings\":"));

    assert_eq!(sandbox.output(&format!("{tune} --trials 4 --out parts")), whole);
    assert_eq!(journal("parts")["searches"]["diloco"]["trials"][1], change["trial"]);
    sandbox.assert_same_run("parts/diloco/seed-1", "whole/diloco/seed-1");
}
