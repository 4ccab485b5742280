//! Runs that the first release stopped halfway go on under the rule that they began with.
//!
//! The fixtures must never be regenerated: they stand for the runs that users have on their disks.

use std::fs;
use std::path::{Path, PathBuf};

use burn::tensor::Device;
use manynode::models::MlpConfig;
use manynode::strategies::{Diloco, muloco, sparse_loco};
use manynode::{Adam, Checkpoints, Compression, Optimizer, Trainer, Weights, data};
use manynode_testkit::{Test, assert_close, tests};
use serde_json::Value;

use crate::resuming::copy_folder;
use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: each_ends_as_the_release_would_have_ended_it,
        none_takes_a_newer_rule_midway,
        the_library_goes_on_under_the_old_rules_too,
    ]
}

const NAMES: [&str; 7] = [
    "sparse-loco",
    "muloco",
    "muloco-muon",
    "muloco-sgd",
    "fedadam",
    "streaming-diloco",
    "power-sgd",
];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1/methods").join(name)
}

fn with_run(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    copy_folder(&fixture(name), &sandbox.path("run"));
    sandbox
}

#[track_caller]
fn assert_ends_as_released(name: &str, actual: &Weights) {
    let values = |weights: &Weights| {
        Vec::from_iter(weights.tensors.values().flat_map(|tensor| tensor.iter::<f64>()))
    };
    let expected = Weights::read(fixture(&format!("{name}.safetensors"))).unwrap();
    assert_close(name, &values(actual), &values(&expected), 1e-5);
}

fn each_ends_as_the_release_would_have_ended_it(_: &Device) {
    for name in NAMES {
        for has_checkpoint in [true, false] {
            let sandbox = with_run(name);
            if !has_checkpoint {
                // As if it had been killed before its first checkpoint.
                fs::remove_dir_all(sandbox.path("run/checkpoints/step-00000005")).unwrap();
                fs::remove_file(sandbox.path("run/model.safetensors")).unwrap();
            }
            // The second time, the rule must come from what the first has written.
            sandbox.output("resume run --stop-after 7");
            sandbox.output("resume run");
            assert_ends_as_released(name, &Weights::read(sandbox.path("run")).unwrap());
        }
    }
}

fn none_takes_a_newer_rule_midway(_: &Device) {
    for (name, setting) in [
        ("sparse-loco", "strategy.rule=authors"),
        ("muloco", "optimizer.matrices=hidden"),
        ("fedadam", "strategy.bias_correction=true"),
    ] {
        let (key, _) = setting.split_once('=').unwrap();
        with_run(name).assert_fails(&format!("resume run {setting}"), 2, &[key, "has changed"]);
    }

    let sandbox = Sandbox::new();
    copy_folder(&fixture("sparse-loco"), &sandbox.path("study/sparse-loco/seed-0"));
    let described = sandbox.json("inspect study/sparse-loco/seed-0");
    assert_eq!(described["settings"]["strategy"]["rule"], "flat");
    fs::copy(fixture("sparse-loco").join("config.toml"), sandbox.path("study.toml")).unwrap();
    let compare = "compare study.toml --strategies sparse-loco --out study";
    sandbox.assert_fails(compare, 2, &[r#"`strategy.rule` has changed from "flat" to "authors""#]);
    sandbox.output(&format!("{compare} strategy.rule=flat"));
    let finished = Weights::read(sandbox.path("study/sparse-loco/seed-0")).unwrap();
    assert_ends_as_released("sparse-loco", &finished);
}

/// A program has no `config.toml` to say which rule it had, so the checkpoint's state must show it.
fn the_library_goes_on_under_the_old_rules_too(device: &Device) {
    let sparse = sparse_loco(3, Compression::top_k(0.25, 4096).value_bits(2), 0.95, 1.0);
    resume_in_library("sparse-loco", sparse, Adam::decoupled(1e-3), device);
    let (strategy, muon) = muloco(3);
    resume_in_library("muloco", strategy, muon.weight_decay(0.01), device);
}

fn resume_in_library(
    name: &str,
    strategy: Diloco,
    optimizer: impl Optimizer + 'static,
    device: &Device,
) {
    let sandbox = with_run(name);
    let manifest = sandbox.read("run/checkpoints/step-00000005/manifest.json");
    let manifest: Value = serde_json::from_slice(&manifest).unwrap();
    let mut checkpoints = Checkpoints::open(sandbox.path("run/checkpoints")).unwrap();
    for (key, value) in manifest["identity"].as_object().unwrap() {
        checkpoints = checkpoints.pin(key, value.as_str().unwrap());
    }

    let ledger: Value = serde_json::from_slice(&sandbox.read("run/collectives.json")).unwrap();
    let cluster = serde_json::from_value(ledger["cluster"].clone()).unwrap();

    let model = MlpConfig::new(64, &[3], 10).init(0, device).unwrap();
    let trainer = Trainer::new(model, data::digits(0.2, device).unwrap().train, strategy);
    let mut run = trainer.nodes(2).steps(12).optimizer(optimizer).cluster(cluster).start().unwrap();
    assert_eq!(run.resume_from(checkpoints).unwrap().step, 5);
    assert_ends_as_released(name, &Weights::of(&run.train(&mut []).unwrap().model).unwrap());
}
