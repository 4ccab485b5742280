use std::fs;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;

use burn::tensor::Device;
use manynode::{Checkpoints, Key, Weights};
use manynode_testkit::{Test, assert_close, tests};

use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    let mut tests = tests![
        Cpu: a_stopped_run_resumes_to_the_same_files,
        a_run_that_is_killed_at_random_moments_ends_the_same,
        changed_data_or_settings_are_refused,
        a_checkpoint_of_format_1_still_opens,
        so_do_those_of_evolution_rl_and_leagues,
        checkpoints_follow_the_steps_or_the_time;
        Gpu: a_gpu_saves_by_the_time_unless_steps_are_given,
    ];
    if cfg!(unix) {
        tests.extend(tests![
            Cpu: a_signal_saves_and_a_second_process_is_refused,
            the_hint_to_resume_can_be_pasted_into_a_shell,
        ]);
    }
    tests
}

const SETTINGS: &str =
    "--strategy sparta-diloco model.dropout=0.1 schedule.kind=cosine log.every=3";

fn a_stopped_run_resumes_to_the_same_files(_: &Device) {
    let sandbox = Sandbox::new();
    let whole = sandbox.json(&format!("train {SETTINGS} --steps 50 --out whole"));
    let stopped = sandbox.json(&format!("train {SETTINGS} --steps 50 --out parts --stop-after 13"));
    assert_eq!((&stopped["status"], &stopped["steps"]), (&"stopped".into(), &13.into()));
    sandbox.assert_fails("resume parts --stop-after 13", 2, &["above the 13 steps already taken"]);
    sandbox.output("resume parts --stop-after 31");

    sandbox.write("parts/checkpoints/step-00000031/state.safetensors", "spoiled");
    let output = sandbox.run("resume parts");
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        message.contains("step-00000031: is damaged") && message.contains("resuming after step 13"),
        "{message}"
    );
    sandbox.assert_same_run("whole", "parts");

    let again = sandbox.json("resume parts");
    sandbox.assert_same_run("whole", "parts");
    for key in ["status", "steps", "train_loss", "val_loss", "bytes_sent", "sim_seconds"] {
        assert_eq!(again[key], whole[key], "{key}");
    }
}

/// Starts a command, and returns once `run` has a checkpoint past step `past`, or the command ends.
fn start_and_wait(sandbox: &Sandbox, line: &str, past: u64) -> Child {
    let mut child =
        sandbox.command(line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while newest(sandbox) <= past && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
    child
}

fn newest(sandbox: &Sandbox) -> u64 {
    Checkpoints::steps_in(sandbox.path("run/checkpoints")).pop().unwrap_or(0)
}

fn a_run_that_is_killed_at_random_moments_ends_the_same(_: &Device) {
    // With a checkpoint after every step, most kills land in the middle of one.
    let sandbox = Sandbox::new();
    let train = format!("train {SETTINGS} --steps 1500 checkpoint.every=1");
    sandbox.output(&format!("{train} checkpoint.every=0 --out whole"));
    let mut kills = 0;
    for attempt in 0..25 {
        let line = if attempt == 0 { format!("{train} --out run") } else { "resume run".into() };
        // Every third attempt is killed while it is still starting up.
        let mut child = start_and_wait(
            &sandbox,
            &line,
            newest(&sandbox).saturating_sub(u64::from(attempt % 3 == 2)),
        );
        std::thread::sleep(Duration::from_secs_f64(0.02 * Key::new(attempt).uniform()));
        child.kill().unwrap();
        let status = child.wait().unwrap();
        assert!(!matches!(status.code(), Some(2)), "attempt {attempt} was refused");
        kills += u32::from(!status.success());
    }
    assert!(kills >= 3, "the run ended after {kills} kills");
    let output = sandbox.run("resume run checkpoint.every=0");
    assert!(
        output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("damaged")
    );
    sandbox.assert_same_run("whole", "run");
}

fn a_signal_saves_and_a_second_process_is_refused(_: &Device) {
    let sandbox = Sandbox::new();
    let train = format!("train {SETTINGS} --steps 10000000");
    for (signal, line) in [("-INT", format!("{train} --out run")), ("-TERM", "resume run".into())] {
        let mut child = start_and_wait(&sandbox, &line, newest(&sandbox));
        sandbox.assert_fails("resume run", 2, &["in use by another process"]);
        sandbox.assert_fails("train --out run --overwrite", 2, &["in use by another process"]);
        assert!(
            std::process::Command::new("kill")
                .args([signal, &child.id().to_string()])
                .status()
                .unwrap()
                .success()
        );
        assert_eq!(child.wait().unwrap().code(), Some(130));
        let summary: serde_json::Value =
            serde_json::from_slice(&sandbox.read("run/summary.json")).unwrap();
        assert_eq!(
            (&summary["status"], &summary["steps"]),
            (&"interrupted".into(), &newest(&sandbox).into())
        );
    }
    sandbox.output(&format!(
        "{train} --out whole checkpoint.every=0 --stop-after {}",
        newest(&sandbox)
    ));
    sandbox.assert_same_run("whole", "run");
}

fn changed_data_or_settings_are_refused(_: &Device) {
    let sandbox = Sandbox::new();
    let table = format!("a,b,label\n{}", "1,2,x\n3,4,y\n".repeat(10));
    sandbox.write("table.csv", &table);
    sandbox.output("train data.kind=csv data.path=table.csv --steps 9 --stop-after 4 --out run");
    sandbox.assert_fails(
        "resume run optimizer.lr=0.5",
        2,
        &["`optimizer.lr` has changed from 0.001 to 0.5"],
    );
    sandbox.assert_fails(
        "resume run optimizer.clip_norm=1",
        2,
        &["`optimizer.clip_norm` has changed from not set to 1.0"],
    );
    sandbox.write("table.csv", table.replacen('3', "5", 1));
    sandbox.assert_fails("resume run", 2, &["`checksum of the data` has changed"]);
    // The same values, moved and saved in another way, are the same data.
    sandbox.write("moved.csv", table.replace('\n', "\r\n"));
    assert_eq!(sandbox.json("resume run data.path=moved.csv")["steps"], 9);
}

pub(crate) fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &target)
        } else {
            fs::copy(entry.path(), target).map(drop).unwrap()
        }
    }
}

/// The fixture must never be regenerated: it stands for the runs that users have on their disks.
fn a_checkpoint_of_format_1_still_opens(_: &Device) {
    let sandbox = Sandbox::new();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1");
    copy_folder(&fixture.join("stopped"), &sandbox.path("run"));
    let summary = sandbox.json("resume run");
    let expected: serde_json::Value =
        serde_json::from_slice(&fs::read(fixture.join("summary.json")).unwrap()).unwrap();
    for key in ["steps", "bytes_sent", "sim_seconds", "train_loss", "val_loss"] {
        assert_close(
            key,
            &[summary[key].as_f64().unwrap()],
            &[expected[key].as_f64().unwrap()],
            1e-5,
        );
    }
    assert_eq!(sandbox.text("run/metrics.csv").lines().count(), 1 + 12);
    let actual = Weights::read(sandbox.path("run/model.safetensors")).unwrap();
    for (name, expected) in Weights::read(fixture.join("model.safetensors")).unwrap().tensors {
        assert_close(
            &name,
            actual.tensors[&name].as_slice::<f32>().unwrap(),
            expected.as_slice::<f32>().unwrap(),
            1e-5,
        );
    }
}

/// Like the one above, these fixtures must never be regenerated.
fn so_do_those_of_evolution_rl_and_leagues(_: &Device) {
    let sandbox = Sandbox::new();
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1");
    for command in ["evolve", "rl", "league"] {
        copy_folder(&fixtures.join(command), &sandbox.path(command));
        assert_eq!(sandbox.json(&format!("report {command}"))[0]["status"], "stopped");
        assert_eq!(sandbox.json(&format!("resume {command}"))["status"], "finished");
        let values = |path| {
            Vec::from_iter(
                Weights::read(path).unwrap().tensors.values().flat_map(|it| it.iter::<f64>()),
            )
        };
        let expected = values(fixtures.join(format!("{command}.safetensors")));
        assert_close(
            command,
            &values(sandbox.path(command).join("model.safetensors")),
            &expected,
            1e-5,
        );
    }
}

fn checkpoints_follow_the_steps_or_the_time(_: &Device) {
    let sandbox = Sandbox::new();
    let saved = |line: &str| {
        sandbox.output(&format!("{line} checkpoint.keep=999 --out run --overwrite"));
        Checkpoints::steps_in(sandbox.path("run/checkpoints"))
    };
    assert_eq!(saved("train --steps 201"), [100, 200, 201]);
    assert_eq!(saved("train --steps 201 checkpoint.interval=9999h"), [201]);
    assert_eq!(saved("train --steps 5 checkpoint.interval=9999h checkpoint.every=2"), [2, 4, 5]);
    assert_eq!(saved("evolve --steps 3 population=8 checkpoint.interval=0s"), [1, 2, 3]);
    assert_eq!(saved("train --steps 9 --stop-after 3 checkpoint.interval=0s"), [1, 2, 3]);
    sandbox.output("resume run checkpoint.every=0");
    assert_eq!(Checkpoints::steps_in(sandbox.path("run/checkpoints")), [1, 2, 3, 9]);
    sandbox.assert_fails("train checkpoint.interval=5", 2, &["`checkpoint.interval`", "a unit"]);
}

fn a_gpu_saves_by_the_time_unless_steps_are_given(_: &Device) {
    let sandbox = Sandbox::new();
    let settings = |given: &str| {
        sandbox.output(&format!("train --device wgpu --steps 2 {given} --out run --overwrite"));
        sandbox.json("inspect run")["settings"]["checkpoint"].take()
    };
    assert_eq!(settings(""), serde_json::json!({ "interval": "60 s", "keep": 2 }));
    assert_eq!(settings("checkpoint.every=1"), serde_json::json!({ "every": 1, "keep": 2 }));
}

fn the_hint_to_resume_can_be_pasted_into_a_shell(_: &Device) {
    let sandbox = Sandbox::new();
    for folder in ["my run", "Ann's $run (2)", "-run"] {
        let mut train = sandbox.command("train --steps 2 --stop-after 1");
        let stopped = train.arg(format!("--out={folder}")).output().unwrap();
        let text = String::from_utf8(stopped.stdout).unwrap();
        let (_, hint) = text.split_once("continue with: manynode").unwrap();
        let resumed = std::process::Command::new("sh")
            .args(["-c", &format!("\"$0\"{hint}"), env!("CARGO_BIN_EXE_manynode")])
            .current_dir(sandbox.path("."))
            .output()
            .unwrap();
        assert!(resumed.status.success(), "{hint}");
    }
}
