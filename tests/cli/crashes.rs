//! A kill or a full disk at any moment loses nothing. `strace` brings them about.

use std::collections::BTreeMap;
use std::fs;

use burn::tensor::Device;
use manynode::Checkpoints;
use manynode_testkit::{Test, tests};

use crate::resuming::copy_folder;
use crate::sandbox::{Sandbox, TINY_GPT};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_failed_extension_keeps_the_finished_run;
        Strace: an_export_is_the_old_one_or_the_new,
        an_export_beside_other_files_never_mixes_two_models,
        an_extension_always_has_a_finished_model,
        a_change_of_nodes_is_made_whole_or_not_at_all,
        one_damaged_file_never_ruins_both_checkpoints,
    ]
}

/// The system calls that fail, and how.
const FAULTS: [(&str, &str); 3] =
    [("/rename", "signal=KILL"), ("/unlink", "signal=KILL"), ("write", "error=ENOSPC")];

/// Runs `line` with a fault at each of its calls in turn, on a copy of the folder `before` as `out`.
fn at_every_moment(sandbox: &Sandbox, before: &str, line: &str, check: impl Fn(&str)) {
    let mut faults = 0;
    for (calls, fault) in FAULTS {
        for number in 1.. {
            let _ = fs::remove_dir_all(sandbox.path("out"));
            copy_folder(&sandbox.path(before), &sandbox.path("out"));
            let trace = format!("--trace={calls}");
            let inject = format!("--inject={calls}:{fault}:when={number}");
            let output =
                sandbox.under(&["strace", "--output=/dev/null", &trace, &inject], line).output();
            let output = output.expect("strace must be installed");
            if output.status.success() {
                break;
            }
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(!message.contains("strace:") && !message.contains("internal"), "{message}");
            faults += 1;
            check(&inject);
        }
    }
    assert!(faults > 10, "only {faults} faults came about");
}

/// The files of a folder that are not hidden.
fn files(sandbox: &Sandbox, folder: &str) -> BTreeMap<String, Vec<u8>> {
    let names = fs::read_dir(sandbox.path(folder)).unwrap();
    let names = names.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let with_content = |name: String| (name.clone(), sandbox.read(&format!("{folder}/{name}")));
    names.filter(|name| !name.starts_with('.')).map(with_content).collect()
}

/// The runs `a` and `b` have other characters, and are exported as `old` and `new`.
fn with_two_exports() -> Sandbox {
    let sandbox = Sandbox::new();
    for (run, text, out) in [("a", "abcdefgh ", "old"), ("b", "zyx wvuts ", "new")] {
        sandbox.write("text.txt", text.repeat(50));
        sandbox.output(&format!(
            "train {TINY_GPT} data.path=text.txt --nodes 1 --steps 1 --out {run}"
        ));
        sandbox.output(&format!("export {run} --out {out}"));
    }
    sandbox
}

fn an_export_is_the_old_one_or_the_new(_: &Device) {
    let sandbox = with_two_exports();
    fs::create_dir(sandbox.path("empty")).unwrap();
    for (before, line) in
        [("old", "export b --out out --overwrite"), ("empty", "export b --out out")]
    {
        at_every_moment(&sandbox, before, line, |moment| {
            let left = files(&sandbox, "out");
            assert!(left == files(&sandbox, before) || left == files(&sandbox, "new"), "{moment}");
            sandbox.output(line);
            assert!(files(&sandbox, "out") == files(&sandbox, "new"), "{moment}");
            assert!(!sandbox.path(".out.manynode-partial").exists(), "{moment}");
        });
    }
}

fn an_export_beside_other_files_never_mixes_two_models(_: &Device) {
    let sandbox = with_two_exports();
    for folder in ["old", "new"] {
        sandbox.write(&format!("{folder}/README.md"), "mine");
    }
    let line = "export b --out out --overwrite";
    at_every_moment(&sandbox, "old", line, |moment| {
        let left = files(&sandbox, "out");
        let is_whole = left == files(&sandbox, "old") || left == files(&sandbox, "new");
        assert!(is_whole || !left.contains_key("config.json"), "{moment}");
        sandbox.output(line);
        assert!(files(&sandbox, "out") == files(&sandbox, "new"), "{moment}");
    });
}

fn an_extension_always_has_a_finished_model(_: &Device) {
    let sandbox = Sandbox::new();
    let train = "train data.kind=synthetic data.features=2 model.hidden=[2] --nodes 1 checkpoint.every=2 checkpoint.keep=1";
    sandbox.output(&format!("{train} --steps 2 --out old"));
    copy_folder(&sandbox.path("old"), &sandbox.path("new"));
    sandbox.output("resume new --steps 5");
    let model = |run: &str| sandbox.read(&format!("{run}/model.safetensors"));
    let line = "resume out --steps 5";
    at_every_moment(&sandbox, "old", line, |moment| {
        assert!(model("out") == model("old") || model("out") == model("new"), "{moment}");
        assert_eq!(sandbox.read_json("out/summary.json")["status"], "finished", "{moment}");
        assert!(
            sandbox.read("out/metrics.csv").starts_with(&sandbox.read("old/metrics.csv")),
            "{moment}"
        );
        // Whichever length the folder has now, it must go on to that.
        let _ = fs::remove_dir_all(sandbox.path("copy"));
        copy_folder(&sandbox.path("out"), &sandbox.path("copy"));
        sandbox.output("resume copy");

        assert_eq!(sandbox.json(line)["steps"], 5, "{moment}");
        sandbox.assert_same_run("out", "new");
    });
}

fn a_failed_extension_keeps_the_finished_run(_: &Device) {
    let sandbox = Sandbox::new();
    let failing = "cluster.failure_rate=0.005 cluster.downtime=0 checkpoint.every=20";
    sandbox.output(&format!("train --steps 100 {failing} --out run"));
    let results =
        || ["model.safetensors", "summary.json"].map(|it| sandbox.read(&format!("run/{it}")));
    let before = results();
    sandbox.assert_fails("resume run --steps 5000", 1, &["no node is left"]);
    assert!(results() == before);
    let steps = Checkpoints::steps_in(sandbox.path("run/checkpoints"));
    assert!(steps.len() == 3 && steps[0] == 100, "{steps:?}");
    sandbox.output("eval run");
    assert_eq!(sandbox.json("report run")[0]["status"], "finished");
}

fn one_damaged_file_never_ruins_both_checkpoints(_: &Device) {
    let sandbox = Sandbox::new();
    let train = "train model.hidden=[4] checkpoint.every=20 log.every=1 --steps 200";
    sandbox.output(&format!("{train} --out whole"));
    for number in 0..6 {
        // It is killed as it publishes its seventh checkpoint, and so leaves two that have journals.
        let only = "--trace-path=run/checkpoints/step-00000140";
        let kill = ["strace", "--output=/dev/null", only, "--inject=all:signal=KILL"];
        let killed = sandbox.under(&kill, &format!("{train} --out run")).output().unwrap();
        assert!(!killed.status.success());
        let steps = Checkpoints::steps_in(sandbox.path("run/checkpoints"));
        assert_eq!(steps, [100, 120]);

        let name = ["journal", "manifest.json", "state.safetensors"][number % 3];
        let file = format!("run/checkpoints/step-{:08}/{name}", steps[number / 3]);
        let mut bytes = sandbox.read(&file);
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        sandbox.write(&file, bytes);
        sandbox.output("resume run");
        sandbox.assert_same_run("whole", "run");
        fs::remove_dir_all(sandbox.path("run")).unwrap();
    }
}

fn a_change_of_nodes_is_made_whole_or_not_at_all(_: &Device) {
    let sandbox = Sandbox::new();
    let train = "train --nodes 2 --steps 4 strategy.sync_every=3 cluster.step_time=[1s,2s]";
    let resize = "--nodes 3 cluster.step_time=[1s,2s,3s]";
    sandbox.output(&format!("{train} --out kept"));
    sandbox.output(&format!("{train} --stop-after 2 --out before"));
    copy_folder(&sandbox.path("before"), &sandbox.path("grown"));
    sandbox.output(&format!("resume grown {resize}"));
    at_every_moment(&sandbox, "before", &format!("resume out {resize}"), |_| {
        let has_grown = sandbox.json("resume out")["nodes"] == 3;
        sandbox.assert_same_run(if has_grown { "grown" } else { "kept" }, "out");
    });
}
