//! A user's own files are never replaced or deleted.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use burn::tensor::Device;
use manynode_testkit::{Test, tests};

use crate::resuming::copy_folder;
use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_folder_with_a_users_file_is_refused_untouched,
        a_report_replaces_only_a_report,
        overwrite_removes_only_what_the_old_run_wrote,
        overwrite_knows_the_files_of_a_released_run,
        overwrite_never_removes_an_input,
        a_resume_keeps_files_that_were_added,
    ]
}

const TRAIN: &str = "train --steps 3";
const EVOLVE: &str = "evolve --steps 2 population=8";
const COMPARE: &str = "compare --strategy ddp --steps 3";

/// Everything below `folder`, with the content of each file.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut all = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            all.extend(contents(&path));
        }
        all.insert(path.clone(), fs::read(path).unwrap_or_default());
    }
    all
}

#[track_caller]
fn assert_refused_untouched(sandbox: &Sandbox, line: &str, expected: &[&str]) {
    let before = contents(&sandbox.path("."));
    sandbox.assert_fails(line, 2, expected);
    assert!(contents(&sandbox.path(".")) == before, "{line} changed a file");
}

fn table() -> String {
    format!("a,b,label\n{}", "1,2,x\n3,4,y\n".repeat(10))
}

fn a_folder_with_a_users_file_is_refused_untouched(_: &Device) {
    let names = [
        "best.safetensors",
        "pareto.csv",
        "pareto.svg",
        "payoffs.csv",
        "timeline.json",
        "collectives.json",
        "config.toml",
        "model.safetensors",
        "checkpoints/unfinished/notes.txt",
        "checkpoints/step-00000001/notes.txt",
    ];
    for name in names {
        let sandbox = Sandbox::new();
        let shown = name.split('/').next().unwrap();
        sandbox.write(&format!("out/{name}"), "mine");
        for command in [TRAIN, EVOLVE, "rl", "league"] {
            assert_refused_untouched(&sandbox, &format!("{command} --out out"), &[shown]);
        }
        sandbox.write(&format!("all/ddp/seed-0/{name}"), "mine");
        assert_refused_untouched(&sandbox, &format!("{COMPARE} --out all"), &[shown]);
    }
}

fn a_report_replaces_only_a_report(_: &Device) {
    for name in ["report.html", "report-files/table.csv", "report-files/timeline-7.svg"] {
        let sandbox = Sandbox::new();
        let shown = name.rsplit('/').next().unwrap();
        sandbox.output(&format!("{TRAIN} --out run"));
        sandbox.write(&format!("out/{name}"), "mine");
        for command in [COMPARE, &format!("{COMPARE} --overwrite"), "report run"] {
            assert_refused_untouched(&sandbox, &format!("{command} --out out"), &[shown]);
        }
    }
    let sandbox = Sandbox::new();
    sandbox.write("out/report.html.partial", "mine");
    for command in [COMPARE, COMPARE, "report out"] {
        sandbox.output(&format!("{command} --out out"));
    }
    assert_eq!(sandbox.text("out/report.html.partial"), "mine");
}

fn overwrite_removes_only_what_the_old_run_wrote(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.output(&format!("{EVOLVE} --out run"));
    sandbox.write("run/pareto.csv", table());
    sandbox.write("run/checkpoints/step-00000002/notes.txt", "mine");
    sandbox
        .output(&format!("{TRAIN} data.kind=csv data.path=run/pareto.csv --out run --overwrite"));
    assert_eq!(sandbox.text("run/pareto.csv"), table());
    assert_eq!(sandbox.text("run/checkpoints/step-00000002.kept-1/notes.txt"), "mine");
    assert!(!sandbox.path("run/best.safetensors").exists());

    sandbox.write("run/best.safetensors", "mine");
    assert_refused_untouched(
        &sandbox,
        &format!("{EVOLVE} --out run --overwrite"),
        &["best.safetensors"],
    );
    sandbox.write("mine/config.toml", "command = 'train'");
    assert_refused_untouched(
        &sandbox,
        "train mine/config.toml --out mine --overwrite",
        &["config.toml"],
    );
}

fn overwrite_knows_the_files_of_a_released_run(_: &Device) {
    let sandbox = Sandbox::new();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1/league");
    copy_folder(&fixture, &sandbox.path("run"));
    sandbox.write("run/best.safetensors", "mine");
    sandbox.output(&format!("{TRAIN} --out run --overwrite"));
    assert_eq!(sandbox.text("run/best.safetensors"), "mine");
    assert!(!sandbox.path("run/payoffs.csv").exists());
    assert!(!sandbox.path("run/checkpoints/step-00000002").exists());
}

fn overwrite_never_removes_an_input(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("table.csv", table());
    sandbox.output(&format!("{EVOLVE} optimizer.kind=nsga2 --out run"));
    let cases = [
        ("data.kind=csv data.path=run/pareto.csv", "`data.path`"),
        ("data.kind=csv data.path=table.csv data.validation=run/metrics.csv", "`data.validation`"),
        ("model.init=run", "`model.init`"),
        ("model.init=run/checkpoints/step-00000002/state.safetensors", "`model.init`"),
    ];
    for (settings, key) in cases {
        let line = format!("{TRAIN} {settings} --out run --overwrite");
        assert_refused_untouched(&sandbox, &line, &[key, "would delete it"]);
    }
    sandbox.output(&format!("{COMPARE} --out all"));
    let line = format!("{COMPARE} model.init=all/ddp/seed-0 --out all --overwrite");
    assert_refused_untouched(&sandbox, &line, &["would delete it"]);
}

fn a_resume_keeps_files_that_were_added(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.output(&format!("{TRAIN} --stop-after 1 checkpoint.keep=1 --out run"));
    let added = ["run/best.safetensors", "run/pareto.csv", "run/checkpoints/step-5/notes.txt"];
    added.iter().for_each(|name| sandbox.write(name, "mine"));
    sandbox.output("resume run");
    assert_eq!(added.map(|name| sandbox.text(name)), ["mine"; 3]);
}
