//! The plots and tables beside the page of a report.

use std::fs;

use manynode::prelude::Device;
use manynode_testkit::{Test, tests};
use serde_json::json;

use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![Cpu:
        each_run_has_a_line_and_each_swept_key_a_column,
        runs_that_were_trained_apart_have_the_key_that_parts_them,
        a_large_sweep_gets_panels_with_the_same_axes,
        three_sizes_get_the_fit_that_forecast_draws,
        times_that_differ_a_hundredfold_get_a_log_axis,
        labels_keep_apart_and_long_names_stay_whole,
    ]
}

/// A piece of text in a plot.
struct Label {
    text: String,
    x: f64,
    y: f64,
    size: f64,
}

fn labels(svg: &str) -> Vec<Label> {
    let label = |element: &str| {
        let (tag, rest) = element.split_once('>').unwrap();
        let attribute = |name: &str| {
            let value = tag.split(&format!(" {name}=\"")).nth(1).unwrap();
            value.split('"').next().unwrap().parse().unwrap()
        };
        let text = rest.split('<').next().unwrap().trim().to_owned();
        Label { text, x: attribute("x"), y: attribute("y"), size: attribute("font-size") }
    };
    svg.split("<text").skip(1).map(label).collect()
}

/// The labels on the height of the one that says `one`.
fn beside(svg: &str, one: &str) -> Vec<Label> {
    let mut labels = labels(svg);
    let height = labels.iter().rfind(|it| it.text == one).expect(one).y;
    labels.retain(|it| it.y == height);
    labels
}

fn texts(labels: &[Label]) -> Vec<&str> {
    labels.iter().map(|it| it.text.as_str()).collect()
}

fn each_run_has_a_line_and_each_swept_key_a_column(_: &Device) {
    let sandbox = Sandbox::new();
    let runs = sandbox.json("compare --strategies ddp,fedavg --steps 2 --nodes 2 --seeds 2 --sweep=fedavg:strategy.sync_every=1,2 --out all");
    let column = |name| sandbox.column("all/report-files/table.csv", name);
    assert_eq!(column("label").len(), 6);
    assert!(column("folder").contains(&"all/ddp/seed-1".into()));
    for run in runs.as_array().unwrap() {
        let mut lines = column("label").into_iter().zip(column("seed"));
        let line = lines
            .position(|(label, seed)| {
                run["label"] == label && seed.parse().ok() == run["seed"].as_u64()
            })
            .unwrap();
        let every = run["sweep"]["strategy.sync_every"].as_u64();
        assert_eq!(column("strategy.sync_every")[line].parse().ok(), every);
        assert_eq!(column("strategy")[line], run["strategy"]);
        assert_eq!(column("is_shown")[line] == "false", run["is_best"] == false);
        let loss: f64 = column("loss")[line].parse().unwrap();
        assert!((loss - run["val_loss"].as_f64().unwrap()).abs() < 1e-12);
    }
    assert_eq!(sandbox.column("all/report-files/means.csv", "seeds"), ["2", "2"]);

    let rows = sandbox.json("report all");
    let row =
        rows.as_array().unwrap().iter().find(|it| it["label"] == "fedavg sync_every=2").unwrap();
    let loss = |run: usize| row["runs"][run]["loss"].as_f64().unwrap();
    assert_eq!(row["sweep"], json!({ "strategy.sync_every": 2 }));
    assert_eq!([&row["runs"][0]["seed"], &row["runs"][1]["seed"]], [0, 1]);
    assert!(loss(0) != loss(1));
    assert!((row["loss"].as_f64().unwrap() - f64::midpoint(loss(0), loss(1))).abs() < 1e-12);
}

fn runs_that_were_trained_apart_have_the_key_that_parts_them(_: &Device) {
    let sandbox = Sandbox::new();
    for kind in ["sgd", "adamw"] {
        sandbox
            .output(&format!("train --steps 1 --nodes 1 optimizer.kind={kind} --out all/{kind}"));
    }
    // Other keys differ too, but only follow from the kind.
    let sweep = &sandbox.json("report all")[0]["sweep"];
    assert_eq!(Vec::from_iter(sweep.as_object().unwrap().keys()), ["optimizer.kind"]);
    let plot = sandbox.text("all/report-files/sweep-loss-optimizer.kind.svg");
    assert_eq!(texts(&beside(&plot, "sgd")), ["adamw", "sgd"]);
}

fn a_large_sweep_gets_panels_with_the_same_axes(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.output("compare --strategies fedavg --steps 2 --nodes 2 --sweep=strategy.sync_every=1,2,10 --sweep=optimizer.lr=0.1,0.001,0.01 --out all");
    let plot = |name: &str| sandbox.text(&format!("all/report-files/{name}.svg"));
    let panels = [1, 2, 3].map(|number| labels(&plot(&format!("loss-time-{number}"))));
    let rates = ["optimizer.lr=0.001", "optimizer.lr=0.01", "optimizer.lr=0.1"];
    assert!(texts(&panels[0]).ends_with(&rates));
    assert!(panels.iter().all(|panel| texts(panel) == texts(&panels[0])));
    assert!(sandbox.text("all/report.html").contains("<figcaption>fedavg sync_every=10<"));
    assert_eq!(plot("loss-time").matches("fedavg sync_every").count(), 5);

    let ticks = beside(&plot("sweep-loss-optimizer.lr"), "0.001");
    assert_eq!(texts(&ticks), ["0.001", "0.01", "0.1"]);
    assert!((ticks[0].x + ticks[2].x - 2.0 * ticks[1].x).abs() <= 2.0);
    assert!(sandbox.path("all/report-files/sweep-time-strategy.sync_every.svg").exists());
    assert!(!sandbox.path("all/report-files/sweep-time-optimizer.lr.svg").exists());

    // A smaller report leaves none of those behind.
    sandbox.output("report all/fedavg,sync_every=1,optimizer.lr=0.1 --out all");
    for entry in fs::read_dir(sandbox.path("all/report-files")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert!(!name.starts_with("sweep-") && !name.starts_with("loss-time-"), "{name}");
    }
}

fn three_sizes_get_the_fit_that_forecast_draws(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("story.txt", "All work and no play makes Jack a dull boy. ".repeat(20));
    let line = "compare --strategies ddp,fedavg --steps 2 --nodes 2 data.path=story.txt data.batch_size=50 model.kind=llama model.layers=1 model.heads=1 model.context=4 --out all";
    sandbox.output(&format!("{line} --sweep=model.width=4,8"));
    assert!(!sandbox.text("all/report.html").contains("against size"));
    // The last step has seen 800 tokens.
    assert!(texts(&labels(&sandbox.text("all/report-files/loss-tokens.svg"))).contains(&"800"));

    sandbox.output(&format!("{line} --sweep=model.width=4,8,12 --overwrite"));
    sandbox.output("forecast all --plot fit.svg");
    assert!(sandbox.text("all/report.html").contains(&sandbox.text("fit.svg")));
    sandbox.output("report all --out again.html");
    assert!(sandbox.text("again.html").contains("Gap to ddp against size"));
}

fn times_that_differ_a_hundredfold_get_a_log_axis(_: &Device) {
    let sandbox = Sandbox::new();
    let ticks = |slow: &str| {
        sandbox.output(&format!("compare --strategies ddp --steps 1 --nodes 1 --sweep=cluster.step_time=1s,{slow} --out {slow}"));
        let plot = sandbox.text(&format!("{slow}/report-files/loss-time.svg"));
        texts(&beside(&plot, "10")).join(" ")
    };
    assert_eq!(ticks("50s"), "0 10 20 30 40 50");
    assert_eq!(ticks("100s"), "1 2 5 10 20 50 100");
}

fn labels_keep_apart_and_long_names_stay_whole(_: &Device) {
    let sandbox = Sandbox::new();
    let long = "model.hidden=[2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2]";
    sandbox.output(&format!("compare --strategies ddp --steps 1 --nodes 1 --sweep=optimizer.lr=0.010001,0.010002,0.011,0.02,0.021 --sweep={long} --out all"));
    let plot = sandbox.text("all/report-files/sweep-loss-optimizer.lr.svg");
    let ticks = beside(&plot, "0.010001");
    assert!(ticks.len() > 1);
    for pair in ticks.windows(2) {
        let letters = (pair[0].text.len() + pair[1].text.len()) as f64;
        assert!(pair[1].x - pair[0].x > 0.6 * pair[0].size * letters / 2.0);
    }
    let legend = texts(&labels(&sandbox.text("all/report-files/loss-time.svg"))).concat();
    assert!(legend.replace(' ', "").contains(&format!("ddpoptimizer.lr=0.021{long}")), "{legend}");
}
