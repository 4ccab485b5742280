//! Tables and images in the forms that people save.

use std::path::Path;

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::json;

use crate::inputs::{Inputs, Trained};
use crate::resuming::copy_folder;
use crate::sandbox::gzip;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: every_form_of_a_table_gives_the_clean_ones_bits,
        what_would_mislead_is_refused_or_warned_of,
        large_targets_are_learned_and_reported_in_their_units,
        a_saved_regression_model_predicts_in_the_targets_units,
        released_runs_on_tables_and_text_resume_as_they_began,
        emnist_is_read_by_its_own_names;
        Gpu: standardised_targets_are_learned_on_a_gpu,
    ]
}

const PRICES: &str = "data.path=tables/prices.csv data.task=regression";

fn val_loss(trained: &Trained) -> f64 {
    trained.summary["val_loss"].as_f64().unwrap()
}

fn every_form_of_a_table_gives_the_clean_ones_bits(_: &Device) {
    let inputs = Inputs::new("tables");
    let clean = inputs.train("steps=30");
    assert!(!clean.remarks.contains("warning"), "{}", clean.remarks);
    for path in ["no-header.csv data.header=false", "spaces.txt", "row-number.csv"] {
        let trained = inputs.assert_same_bits(&format!("steps=30 data.path=tables/{path}"), &clean);
        assert_eq!(trained.checksum, clean.checksum, "{path}");
    }
    let clean = inputs.train("steps=30 data.path=tables/booleans-clean.csv");
    inputs.assert_same_bits("steps=30 data.path=tables/booleans.csv", &clean);

    let clean = inputs.train("data.path=tables/categories-clean.csv");
    let categories = inputs.assert_same_bits("data.path=tables/categories.csv", &clean);
    categories.assert_says(&["`colour` (3 categories)"]);
    assert_eq!(categories.summary["val_accuracy"], 1.0);
    assert_eq!(categories.schema(), clean.schema());
}

fn what_would_mislead_is_refused_or_warned_of(_: &Device) {
    let inputs = Inputs::new("tables");
    inputs.assert_refused("data.path=tables/no-header.csv", &["`data.header = false`"]);
    inputs.assert_refused(r#"data.path=tables/no-header.csv data.target=["1"]"#, &["data.header"]);
    inputs.assert_refused("data.header=false", &["line 1", "`length` is not a number"]);
    inputs.assert_refused("data.path=tables/measured.csv", &["data.task = \"regression\""]);
    inputs.assert_refused("data.path=text/records.parquet", &["is a Parquet file"]);
    inputs.write("wide.csv.gz", gzip(&b"a,".repeat(1 << 19)).repeat(17));
    inputs.assert_refused("data.path=wide.csv.gz", &["line 1 is longer than 16 MiB"]);

    let says = |settings: &str, expected| {
        inputs.train(&format!("steps=5 {settings}")).assert_says(expected)
    };
    says("data.path=tables/missing.csv", &["`width` (6 missing)", "mean of the training rows"]);
    says("data.validation=tables/plain.csv", &["warning: `data.validation` is `data.path`"]);
}

fn large_targets_are_learned_and_reported_in_their_units(_: &Device) {
    let inputs = Inputs::new("tables");
    let loss = val_loss(&inputs.train(PRICES));
    assert!((0.8e8..1.4e8).contains(&loss), "{loss}");

    // Plain SGD diverges unless the gradient is that of the standardised error.
    let sgd = "steps=60 optimizer.kind=sgd optimizer.lr=0.02 --strategy ddp";
    let in_units = inputs.train(&format!("{PRICES} {sgd}"));
    let clean = inputs.train(&format!("{PRICES} {sgd} data.path=tables/prices-clean.csv"));
    let ratios = ["train_loss", "val_loss"]
        .map(|key| in_units.summary[key].as_f64().unwrap() / clean.summary[key].as_f64().unwrap());
    // The clean file's targets are these, less their mean and divided by their deviation.
    let variance = ((250_300.0 - 234_100.0) / (1.19761 - 1.02818_f64)).powi(2);
    assert_close("ratios of losses", &ratios.map(|ratio| ratio / variance), &[1.0; 2], 1e-3);

    for unscaled in ["data.normalize_targets=false", "data.normalize=false"] {
        assert!(val_loss(&inputs.train(&format!("{PRICES} steps=60 {unscaled}"))) > 1e11);
    }
}

fn a_saved_regression_model_predicts_in_the_targets_units(_: &Device) {
    let inputs = Inputs::new("tables");
    let rows = (0..60).map(|at| {
        let [a, b, c, d] = [at % 5, at % 7, at % 3, at % 4];
        format!("{a},{b},{c},{d},{},{}\n", 9000 * a + 50_000, f64::from(b + c) / 100.0)
    });
    inputs.write("two.csv", String::from("a,b,c,d,price,rate\n") + &String::from_iter(rows));
    let two_targets = "data.path=two.csv data.task=regression data.target=[price,rate] steps=40";
    for model in ["model.kind=mlp", "model.kind=cnn model.channels=[4]"] {
        let trained = inputs.train(&format!("{two_targets} {model}"));
        let scores = inputs.json(&format!("eval {}", trained.folder));
        assert_close(
            model,
            &[scores["val_loss"].as_f64().unwrap() / val_loss(&trained)],
            &[1.0],
            1e-3,
        );

        // A run that does not standardise its targets takes the file's outputs as they are.
        let init = format!("model.init={} optimizer.lr=0 steps=1 --strategy ddp", trained.folder);
        let [plain, scaled] = [false, true].map(|normalizes| {
            val_loss(&inputs.train(&format!(
                "{two_targets} {model} {init} data.normalize_targets={normalizes}"
            )))
        });
        assert_close(model, &[plain / scaled], &[1.0], 1e-3);
    }
}

fn standardised_targets_are_learned_on_a_gpu(_: &Device) {
    let inputs = Inputs::new("tables");
    let on_cpu = val_loss(&inputs.train(&format!("{PRICES} steps=20")));
    let device = manynode_testkit::gpu_name();
    let on_gpu = val_loss(&inputs.train(&format!("{PRICES} steps=20 --device {device}")));
    assert_close("ratio of losses", &[on_gpu / on_cpu], &[1.0], 1e-3);
}

/// The fixtures were stopped halfway by a version that read neither records nor standardised targets.
fn released_runs_on_tables_and_text_resume_as_they_began(_: &Device) {
    let inputs = Inputs::new("tables");
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/before-records");
    copy_folder(&fixtures, &inputs.path("."));
    for (run, path) in [("prices", "tables/prices.csv"), ("characters", "text/plain.txt")] {
        let summary = inputs.json(&format!("resume {run} data.path={path}"));
        let expected: serde_json::Value =
            serde_json::from_slice(&inputs.read(&format!("{run}.json"))).unwrap();
        let ratio = summary["val_loss"].as_f64().unwrap() / expected["val_loss"].as_f64().unwrap();
        assert_close(run, &[ratio], &[1.0], 1e-5);
    }
}

fn emnist_is_read_by_its_own_names(_: &Device) {
    let inputs = Inputs::new("images");
    let clean = inputs.train("");
    let trained = inputs.assert_same_bits("data.path=images/emnist", &clean);
    let facts = inputs.json(&format!("inspect {}", trained.folder));
    assert_eq!([&facts["train_examples"], &facts["validation_examples"]], [&json!(60), &json!(20)]);

    inputs.write("images/emnist/emnist-letters-train-images-idx3-ubyte", "");
    inputs.assert_refused("data.path=images/emnist", &["several sets", "emnist-letters-"]);
}
