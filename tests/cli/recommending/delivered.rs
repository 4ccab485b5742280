//! Rankings by what the cluster could deliver.

use std::fs;

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::{Value, json};

use super::each;
use crate::sandbox::{Sandbox, TINY_GPT};

pub(super) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_mean_that_no_node_holds_is_paid_for,
        so_is_the_mean_of_learners,
        a_report_charges_the_runs_of_an_older_version_too,
        a_larger_row_takes_longer_for_a_step,
        the_recommendation_names_the_quickest_for_each_range_of_losses,
        a_larger_model_whose_nodes_return_costs_what_its_plan_does,
        a_run_that_cannot_be_timed_again_is_kept_apart,
        a_run_that_skips_its_way_to_nan_has_diverged,
        a_length_in_tokens_or_epochs_gets_six_evaluations,
    ]
}

/// A ring all-reduce of the default model among four nodes, at 100 kbit/s.
const BYTES: f64 = 6.0 * 4.0 * 4810.0;
const SECONDS: f64 = 6.0 * 0.02 + BYTES / 4.0 / 12_500.0;

fn number(row: &Value, key: &str) -> f64 {
    row[key].as_f64().unwrap_or_else(|| panic!("no `{key}` in {row}"))
}

fn a_mean_that_no_node_holds_is_paid_for(_: &Device) {
    let sandbox = Sandbox::new();
    let settings = "--steps 20 cluster.bandwidth=100kbit/s strategy.sync_every=1000";
    let strategies = "--strategies ddp,diloco,gossip,sparta,async-diloco";
    let text =
        sandbox.output(&format!("compare {strategies} {settings} --target-loss 9 --out all"));
    let row = text.lines().find(|line| line.starts_with("diloco")).unwrap();
    assert!(row.contains(" 115 kB ") && row.contains(" 4.4 s "), "{text}");
    let planned = sandbox.json(&format!("plan {strategies} {settings} price.gigabyte=1e9"));
    for plan in planned.as_array().unwrap() {
        let strategy = plan["strategy"].as_str().unwrap();
        let summary: Value =
            serde_json::from_str(&sandbox.text(&format!("all/{strategy}/seed-0/summary.json")))
                .unwrap();
        let share = f64::from(!["ddp", "async-diloco"].contains(&strategy));
        for row in [plan, &summary] {
            let collection = ["collection_seconds", "collection_bytes"].map(|key| number(row, key));
            assert_close(strategy, &collection, &[share * SECONDS, share * BYTES], 1e-9);
        }
        let seconds = number(&summary, "sim_seconds") + share * SECONDS;
        let bytes = number(&summary, "bytes_sent") + share * BYTES;
        assert_close(
            strategy,
            &[number(plan, "hours") * 3600.0, number(plan, "cost")],
            &[seconds, bytes],
            1e-6,
        );
    }
    // The end of a round comes sooner than the mean of an earlier step could be formed.
    sandbox.output(&format!("train {settings} strategy.sync_every=8 strategy.compression.kind=int4 eval.every=4 --out rounds"));
    let row = &sandbox.json("report rounds --target-loss 9")[0];
    assert_eq!(
        sandbox.column("rounds/metrics.csv", "sim_seconds")[1].parse(),
        Ok(number(row, "seconds_to_target"))
    );
    // The first evaluation is after 4 steps, with or without a validation set.
    sandbox.output(&format!("train {settings} data.validation=0 log.every=4 --out unvalidated"));
    for (folder, change) in
        [("all/diloco", ""), ("all/diloco", "cluster.latency=20ms"), ("unvalidated", "")]
    {
        let row = &sandbox.json(&format!("report {folder} --target-loss 9 {change}"))[0];
        let to_target = ["seconds_to_target", "bytes_to_target"].map(|key| number(row, key));
        assert_close(folder, &to_target, &[0.4 + SECONDS, BYTES], 1e-9);
        assert_eq!(row["bytes_sent"], 0.0);
    }
}

fn so_is_the_mean_of_learners(_: &Device) {
    let sandbox = Sandbox::new();
    let [ddp, gossip] = ["ddp", "gossip"]
        .map(|it| sandbox.json(&format!("rl --nodes 4 --strategy {it} --stop-after 1")));
    assert_eq!(ddp["collection_bytes"], 0);
    assert_eq!(number(&gossip, "collection_bytes"), 6.0 * 4.0 * number(&gossip, "params"));
}

fn a_report_charges_the_runs_of_an_older_version_too(_: &Device) {
    let sandbox = Sandbox::new();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1/methods/fedadam");
    crate::resuming::copy_folder(fixture.as_ref(), &sandbox.path("run"));
    // Its two nodes were stopped within a round.
    let row = &sandbox.json("report run")[0];
    assert_eq!(number(row, "collection_bytes"), 2.0 * 4.0 * 235.0);
    assert_eq!(number(row, "bytes_to_target"), number(row, "bytes_sent") + 2.0 * 4.0 * 235.0);
}

fn a_larger_row_takes_longer_for_a_step(_: &Device) {
    let sandbox = Sandbox::new();
    let run = "--strategy ddp --steps 2 --nodes 1";
    let seconds = |rows: &Value| {
        let mut seconds =
            Vec::from_iter(rows.as_array().unwrap().iter().map(|row| number(row, "sim_seconds")));
        seconds.sort_by(f64::total_cmp);
        seconds
    };
    // An MLP's operations follow its parameters.
    let expected = [0.2, 0.2 * 4810.0 / 610.0];
    let compared = sandbox.json(&format!("compare {run} --sweep=model.hidden=[8],[64] --out all"));
    assert_close("compare", &seconds(&compared), &expected, 1e-9);
    assert_close("report", &seconds(&sandbox.json("report all")), &expected, 1e-9);
    let folder = compared[1]["folder"].as_str().unwrap();
    assert_close(
        "plan",
        &seconds(&sandbox.json(&format!("plan {folder}/config.toml --strategy ddp"))),
        &expected[1..],
        1e-9,
    );

    for hidden in [8, 64] {
        sandbox.output(&format!("train {run} model.hidden=[{hidden}] --out apart/{hidden}"));
    }
    for change in ["", "cluster.latency=1s"] {
        assert_close(
            "trained apart",
            &seconds(&sandbox.json(&format!("report apart {change}"))),
            &expected,
            1e-9,
        );
    }
    let batches =
        sandbox.json(&format!("compare {run} model.kind=cnn --sweep=data.batch_size=2,6"));
    assert_close("batches", &seconds(&batches), &[0.2, 0.6], 1e-9);
    let given = sandbox
        .json(&format!("compare {run} --sweep=model.hidden=[8],[64] cluster.step_time=100ms"));
    assert_close("given", &seconds(&given), &[0.2; 2], 1e-9);
}

fn the_recommendation_names_the_quickest_for_each_range_of_losses(_: &Device) {
    let sandbox = Sandbox::new();
    // The losses of three strategies after 1, 2 and 3 steps, whose steps take 1, 2 and 5 seconds.
    let curves = [
        ("fedavg", 1, [0.9, 0.6, 0.5]),
        ("diloco", 2, [0.8, 0.4, 0.3]),
        ("ddp", 5, [0.7, 0.2, 0.1]),
    ];
    for (strategy, step_time, losses) in curves {
        let rows =
            (1..).zip(losses).map(|(step, loss)| format!("{step},{loss},1,{}\n", step * step_time));
        sandbox.write(
            &format!("all/{strategy}/metrics.csv"),
            format!("step,val_loss,bytes_sent,sim_seconds\n{}", String::from_iter(rows)),
        );
        sandbox.write(
            &format!("all/{strategy}/config.toml"),
            format!("strategy.kind = '{strategy}'\ndata.validation = 0.2"),
        );
    }
    let ranges = "The quickest to any validation loss down to 0.5000 is fedavg; from there to 0.3000, diloco; from there to 0.1000, ddp.";
    for (target, winner, worse) in [
        ("--target-loss 0.5", "fedavg", Some("0.5000")),
        ("", "diloco", Some("0.3000")),
        ("--target-loss 0.2", "ddp", None),
    ] {
        let text = sandbox.output(&format!("report all {target}"));
        let lines: Vec<_> = text.lines().collect();
        assert!(lines[0].starts_with(&format!("On this network, {winner} wins")), "{text}");
        let ending = worse.map(|loss| format!("at {loss}, against 0.1000 for ddp."));
        assert_eq!(lines[0].split_once(" But it ends worse: ").map(|it| it.1), ending.as_deref());
        assert_eq!(lines[2], ranges);
        assert!(sandbox.text("all/report.html").contains(ranges));
    }
}

fn a_larger_model_whose_nodes_return_costs_what_its_plan_does(_: &Device) {
    let sandbox = Sandbox::new();
    for strategy in [
        "power-sgd strategy.start_after=3",
        "sparse-loco strategy.sync_every=4",
        "parameter-server strategy.compression.kind=int4",
        "delayed-diloco strategy.sync_every=5",
        "fedavg strategy.local_epochs=1 data.partition=dirichlet",
    ] {
        let settings = format!(
            "--strategy {strategy} --steps 12 cluster.failures=[{{node=1,step=3,rejoin=7}}]"
        );
        sandbox.output(&format!("train {settings} --out run --overwrite"));
        let reported = &sandbox.json("report run --params 1B")[0];
        let planned = &sandbox.json(&format!("plan {settings} --params 1B"))[0];
        for key in ["sim_seconds", "bytes_sent", "collection_seconds"] {
            let expected = number(planned, key);
            assert_close(
                &format!("{strategy}: {key}"),
                &[number(reported, key)],
                &[expected],
                1e-9 * expected,
            );
        }
    }
}

fn a_run_that_cannot_be_timed_again_is_kept_apart(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.output("compare --strategies ddp,diloco,async-diloco --steps 20 --out all");
    let rows = sandbox.json("report all --params 1B");
    assert_eq!(each(&rows, "label"), json!(["diloco", "ddp"]));
    assert_eq!(rows, sandbox.json("report all/ddp all/diloco --params 1B"));
    for file in fs::read_dir(sandbox.path("all/retimed-files")).unwrap() {
        assert!(!fs::read_to_string(file.unwrap().path()).unwrap().contains("async"));
    }
    let sentence = "async-diloco (not re-timed) is left out: it is asynchronous";
    assert!(sandbox.output("report all --params 1B").contains(sentence));
}

fn a_run_that_skips_its_way_to_nan_has_diverged(_: &Device) {
    let sandbox = Sandbox::new();
    let ruinous =
        "--strategy ddp --steps 20 on_non_finite=skip optimizer.kind=sgd optimizer.lr=1e25";
    for settings in [
        "",
        "data.validation=0",
        "--stop-after 5",
        &format!("{TINY_GPT} data.kind=synthetic optimizer.lr=1e15"),
    ] {
        sandbox.assert_fails(
            &format!("train {ruinous} {settings} --out run --overwrite"),
            1,
            &["diverged"],
        );
        assert!(sandbox.text("run/summary.json").contains(r#""status": "diverged""#));
    }
    for line in ["eval run", "sample run", "export run --out exported"] {
        sandbox.assert_fails(line, 1, &["diverged"]);
    }
}

fn a_length_in_tokens_or_epochs_gets_six_evaluations(_: &Device) {
    let sandbox = Sandbox::new();
    // Twelve steps of each.
    for length in [&format!("{TINY_GPT} data.kind=synthetic tokens=1536"), "epochs=1"] {
        sandbox.output(&format!("compare --strategy ddp {length} --out all --overwrite"));
        let losses = sandbox.column("all/ddp/seed-0/metrics.csv", "val_loss");
        assert_eq!(losses.iter().filter(|loss| !loss.is_empty()).count(), 6, "{length}");
    }
}
