//! Nothing gives the answer away, and no name or column is taken for another.

use std::fs;

use burn::tensor::Device;
use manynode::Key;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::json;

use crate::inputs::Inputs;
use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: row_numbers_are_no_input_unless_they_are_asked_for,
        eval_refuses_data_that_has_changed,
        eval_refuses_a_file_that_was_trained_on,
        labels_with_thousands_stay_apart,
        two_spellings_of_a_name_are_both_named,
        a_model_keeps_its_standardisation_on_other_rows,
        calibrate_passes_over_no_column_that_it_needs,
        many_measurements_are_each_predicted_from_all_others,
        control_characters_do_not_reach_the_terminal,
    ]
}

fn noise(column: u64, row: usize) -> f64 {
    Key::new(column).at(row as u64).uniform()
}

fn table(header: &str, rows: usize, row: impl Fn(usize) -> String) -> String {
    format!("{header}\n{}", String::from_iter((0..rows).map(|at| row(at) + "\n")))
}

fn row_numbers_are_no_input_unless_they_are_asked_for(_: &Device) {
    type Numbering = fn(usize) -> String;
    let inputs = Inputs::new("tables");
    let sorted = |name: &str, number: Numbering| {
        let row = |at| format!("{},{:.3},{}", number(at), noise(0, at), ["a", "b", "c"][at / 100]);
        inputs.write("sorted.csv", table(&format!("{name},x,label"), 300, row));
    };
    let numberings: [(&str, Numbering); 4] = [
        ("countdown", |at| (300 - at).to_string()),
        ("n", |at| format!("{}.0", 100_000_000 + at)),
        ("customer_id", |at| (1000 * (at / 100) + at * 7 % 100).to_string()),
        ("Id", |at| (at + 1).to_string()),
    ];
    for (name, number) in numberings {
        sorted(name, number);
        let trained = inputs.train("data.path=sorted.csv steps=1 data.normalize=false");
        assert_eq!(trained.schema()["features"], json!(["x"]), "{name}");
        trained.assert_says(&[name, "`data.keep`"]);
    }
    let accuracy = |settings: &str| {
        inputs.train(&format!("data.path=sorted.csv {settings}")).summary["val_accuracy"].as_f64()
    };
    assert!(accuracy("") < Some(0.6) && accuracy("data.keep=Id") > Some(0.9));
    inputs.assert_refused("data.path=sorted.csv data.ignore=x", &["`Id` numbers the rows"]);
}

fn eval_refuses_data_that_has_changed(_: &Device) {
    let sandbox = Sandbox::new();
    let row = |at| format!("{:.3},{}", noise(0, at), ["a", "b"][at % 2]);
    sandbox.write("table.csv", table("x,label", 40, row));
    sandbox.write("other.csv", table("x,label", 9, |at| row(at + 40)));
    sandbox.output("train data.path=table.csv --steps 3 --out run");
    let scores = sandbox.json("eval run");
    let on_other = sandbox.json("eval run data.validation=other.csv")["val_accuracy"].take();
    fs::rename(sandbox.path("table.csv"), sandbox.path("moved.csv")).unwrap();
    assert_eq!(sandbox.json("eval run data.path=moved.csv"), scores);

    fs::remove_dir_all(sandbox.path("run/checkpoints")).unwrap();
    for changed in [table("x,label", 40, |at| row(39 - at)), table("x,label", 44, row)] {
        sandbox.write("table.csv", changed);
        sandbox.assert_fails("eval run", 2, &["table.csv", "`checksum of the data` has changed"]);
        assert_eq!(sandbox.json("eval run data.validation=other.csv")["val_accuracy"], on_other);
    }
}

fn eval_refuses_a_file_that_was_trained_on(_: &Device) {
    let inputs = Inputs::new("text");
    inputs.write("text/parts/test.txt", inputs.read("text/fewer.txt"));
    let run = inputs.train("data.path=text/parts").folder;
    inputs.output(&format!("eval {run} data.validation=text/parts/test.txt"));
    let trained_on = format!("eval {run} data.validation=text/parts/part-1.txt");
    inputs.assert_fails(&trained_on, 2, &["part-1.txt", "was trained on"]);
}

fn labels_with_thousands_stay_apart(_: &Device) {
    let inputs = Inputs::new("tables");
    let sizes = ["1", "10", "100", "1,000", "10,000"];
    inputs.write("sizes.csv", table("x,size", 50, |at| format!("0.{at},\"{}\"", sizes[at % 5])));
    let labels = inputs.train("data.path=sizes.csv steps=1").schema()["labels"].take();
    assert_eq!(labels, json!(["1", "1,000", "10", "10,000", "100"]));
}

fn two_spellings_of_a_name_are_both_named(_: &Device) {
    let inputs = Inputs::new("tables");
    let row = |at: usize| {
        format!(
            "0.{},{},{},{}",
            at % 7,
            ["red", "blue"][at % 2],
            ["Anna", "Bert"][at / 20],
            ["x", "y"][at % 3 % 2]
        )
    };
    let clean = table("size,colour,user,label", 40, row);
    let settings = "data.path=table.csv data.client=user steps=1";
    for (usual, odd) in [("red", "RED"), ("Anna", "Án na"), ("x", "X")] {
        inputs.write("table.csv", clean.clone() + &row(0).replace(usual, odd));
        inputs.assert_refused(settings, &["line 42", &format!("`{usual}` and `{odd}`")]);
        inputs.train(&format!("{settings} data.exact_names=true"));
    }
    inputs
        .write("other.csv", table("size,colour,user,label", 1, |at| row(at).replace("red", "Red")));
    inputs.write("table.csv", clean);
    inputs.assert_refused(&format!("{settings} data.validation=other.csv"), &["`red` and `Red`"]);

    let inputs = Inputs::new("text");
    let records = |users: [&str; 3]| {
        let record = |user| format!("{}\n", json!({ "text": "some words", "user": user }));
        inputs.write("users.jsonl", users.map(record).concat().repeat(3));
    };
    let settings = "data.path=users.jsonl data.client=user steps=1";
    records(["José", "Jose\u{301}", "Bert"]);
    assert_eq!(inputs.train(settings).summary["nodes"], 2);
    records(["Bert", "José", "bert "]);
    inputs.assert_refused(settings, &["users.jsonl", "`Bert` and `bert `"]);
}

fn a_model_keeps_its_standardisation_on_other_rows(_: &Device) {
    let inputs = Inputs::new("tables");
    let prices = |low: f64, high: f64| {
        let x = move |at| low + (high - low) * noise(0, at);
        table("x,z,price", 100, move |at| {
            format!("{:.3},{:.3},{:.1}", x(at), noise(1, at), 1000.0 * x(at))
        })
    };
    inputs.write("all.csv", prices(0.0, 100.0));
    inputs.write("part.csv", prices(60.0, 80.0));
    let train =
        |settings: &str| inputs.train(&format!("data.task=regression --strategy ddp {settings}"));
    for normalize in [true, false] {
        let first = train(&format!("data.path=all.csv steps=50 data.normalize={normalize}")).folder;
        let expected =
            inputs.json(&format!("eval {first} data.validation=part.csv"))["val_loss"].take();
        let on_part = format!("data.path=part.csv data.validation=part.csv model.init={first}");
        let second = train(&format!("{on_part} optimizer.lr=0 steps=2 --stop-after 1")).folder;
        let contradicting = format!("{on_part} data.task=regression data.normalize={}", !normalize);
        inputs.assert_refused(&contradicting, &["`data.normalize`"]);

        fs::remove_dir_all(inputs.path(&first)).unwrap();
        let loss = inputs.json(&format!("resume {second}"))["val_loss"].as_f64().unwrap();
        assert_close("ratio of losses", &[loss / expected.as_f64().unwrap()], &[1.0], 1e-4);
    }
    let [all, part] =
        ["all", "part"].map(|it| train(&format!("data.path={it}.csv steps=1")).folder);
    inputs.assert_fails(&format!("average {all} {part} --out mean"), 2, &["standardises"]);
}

fn calibrate_passes_over_no_column_that_it_needs(_: &Device) {
    let sandbox = Sandbox::new();
    let write = |latency: &str| {
        let rows =
            "4,30846720,50,20.5,37.83\n4,30846720,1000,10.5,1.605\n4,30846720,200,30.5,8.457\n";
        sandbox.write(
            "rig.csv",
            format!("nodes,params,bandwidth_mbit,{latency},sync_seconds\n{rows}"),
        );
    };
    write("Latency (ms)");
    assert!(sandbox.output("calibrate rig.csv").contains("latency = \"20.5 ms\""));
    for title in ["latency", "Latency (s)", "rtt_ms", "latancy_ms", "step time", "method"] {
        write(title);
        sandbox.assert_fails("calibrate rig.csv", 2, &[&format!("a column `{title}`")]);
    }
}

/// With so many, the fits that leave one out take a short cut. Each must still be that of the others.
fn many_measurements_are_each_predicted_from_all_others(_: &Device) {
    let sandbox = Sandbox::new();
    let header = "nodes,params,bandwidth_mbit,sync_seconds";
    let row = |at| {
        let mbit = (50.0 + 2000.0 * noise(0, at)).round();
        format!("4,3e7,{mbit},{:.4}", 0.1 + 1440.0 / mbit * (1.1 + 0.3 * noise(1, at)))
    };
    sandbox.write("all.csv", table(header, 41, row));
    let all = sandbox.json("calibrate all.csv");
    let error = |left_out: usize| {
        sandbox.write("others.csv", table(header, 40, |at| row(at + usize::from(at >= left_out))));
        sandbox.output("calibrate others.csv --out rig.toml --overwrite");
        let mbit = &all["rows"][left_out]["bandwidth_mbit"];
        let plan =
            format!("plan rig.toml --params 3e7 --strategy diloco cluster.bandwidth={mbit}Mbit/s");
        let predicted = sandbox.json(&plan)[0]["sync_seconds"].as_f64().unwrap();
        (predicted / all["rows"][left_out]["measured_seconds"].as_f64().unwrap() - 1.0).abs()
    };
    let mut errors = Vec::from_iter((0..41).map(error));
    errors.sort_by(f64::total_cmp);
    let reported = ["median", "worst"].map(|key| all["each_row_left_out"][key].as_f64().unwrap());
    assert_close("errors", &reported, &[errors[20], errors[40]], 1e-4);
}

fn control_characters_do_not_reach_the_terminal(_: &Device) {
    let sandbox = Sandbox::new();
    let odd = "\u{1b}[2J\u{9b}\u{7}";
    let rows = "red,x\nblue,y\n".repeat(9);
    sandbox.write("table.csv", format!("colour{odd},label\n{rows}"));
    sandbox.write("text.txt", odd.repeat(200));
    let lines = [
        "train data.path=table.csv --steps 1".to_owned(),
        "train data.path=table.csv data.target=colour".into(),
        format!(
            "train data.path=text.txt model.context=8 --steps 1 --nodes 1 --out run{odd} --json"
        ),
        format!("sample run{odd} --tokens 20"),
    ];
    for line in lines {
        let output = sandbox.run(&line);
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!text.contains(|it: char| it.is_control() && it != '\n'), "{line:?}: {text:?}");
        assert!(text.contains("\\u00"), "{line:?}: {text:?}");
    }
}
