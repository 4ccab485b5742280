//! The binary under `mpirun`.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Duration;

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::Value;

use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: rank_0_speaks_and_writes_for_all,
        ranks_change_their_nodes_as_one_process_does,
        compressed_exchanges_travel_compact,
        what_cannot_be_shared_out_is_refused_once,
        ranks_that_differ_or_fail_end_all,
        ranks_agree_on_the_time_to_save,
        the_death_of_a_rank_ends_all_and_the_run_resumes,
    ]
}

fn json(sandbox: &Sandbox, ranks: usize, line: &str) -> Value {
    let output = sandbox.on_ranks(ranks, &format!("{line} --json")).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_ends(mut command: Command, status: i32, expected: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(status) && message.matches(expected).count() == 1,
        "{:?}: {message}",
        output.status
    );
}

fn rank_0_speaks_and_writes_for_all(_: &Device) {
    let sandbox = Sandbox::new();
    let stopped = json(&sandbox, 3, "train --steps 60 --stop-after 25");
    let spread = json(&sandbox, 2, "resume runs/diloco-001");
    let alone = sandbox.json("train --steps 60");
    assert_eq!(
        (&stopped["ranks"], &spread["ranks"], &alone["folder"]),
        (&3.into(), &2.into(), &"runs/diloco-002".into())
    );
    assert_close(
        "loss",
        &[spread["val_loss"].as_f64().unwrap()],
        &[alone["val_loss"].as_f64().unwrap()],
        1e-5,
    );
    assert!(
        spread["measured_communication_seconds"].as_f64().unwrap() > 0.0
            && alone["measured_communication_seconds"].is_null()
    );

    json(&sandbox, 3, "evolve generations=5 --out spread");
    sandbox.output("evolve generations=5 --out alone");
    sandbox.assert_same_run("spread", "alone");
    assert_eq!(json(&sandbox, 2, "rl --nodes 4 env_steps=2048")["env_steps"], 2048);
}

fn compressed_exchanges_travel_compact(_: &Device) {
    let sandbox = Sandbox::new();
    for settings in [
        "strategy.compression.kind=none",
        "strategy.compression.kind=int4",
        "--strategy sparse-loco strategy.rule=flat",
        // This rule is charged for statistics of each tensor, which weigh much in a tiny model.
        "--strategy sparse-loco model.hidden=[512]",
        "--strategy demo",
        "--strategy sparta",
        "--strategy streaming-diloco strategy.delay=2",
        "--strategy ddp optimizer.state=sharded optimizer.clip_norm=1",
        "--strategy ddp optimizer.state=sharded strategy.compression.kind=int8",
    ] {
        let summary = json(&sandbox, 2, &format!("train --nodes 2 --steps 20 {settings}"));
        let share = 2.0 * summary["measured_bytes"].as_f64().unwrap()
            / summary["bytes_sent"].as_f64().unwrap();
        assert!((0.9..1.1).contains(&share), "{settings}: {share}");
    }
}

fn what_cannot_be_shared_out_is_refused_once(_: &Device) {
    let sandbox = Sandbox::new();
    let cases = [
        ("train --strategy async-diloco", "it is asynchronous"),
        ("train --nodes 1", "at least the number of ranks"),
        ("compare", "cannot run across MPI ranks"),
        ("train nodez=1", "did you mean"),
    ];
    cases
        .into_iter()
        .for_each(|(line, expected)| assert_ends(sandbox.on_ranks(2, line), 2, expected));
    assert!(!sandbox.path("runs").exists());
}

fn ranks_that_differ_or_fail_end_all(_: &Device) {
    let sandbox = Sandbox::new();
    let table = format!("a,b,label\n{}", "1,2,x\n3,4,y\n".repeat(10));
    sandbox.write("first.csv", &table);
    sandbox.write("second.csv", table.replacen('3', "5", 1));
    let apart = |first: &str, second: &str| {
        let mut command = sandbox.on_ranks(1, first);
        let second = sandbox.command(second);
        command.args([":", "-n", "1"]).arg(second.get_program()).args(second.get_args());
        command
    };
    let on = |file: &str| format!("train data.kind=csv data.path={file}");
    assert_ends(
        apart("train", "train optimizer.lr=0.5"),
        2,
        "`optimizer.lr` must be the same on all ranks, and is 0.001 on rank 0 but 0.5 on rank 1",
    );
    assert_ends(
        apart(&on("first.csv"), &on("second.csv")),
        2,
        "`checksum of the data` must be the same",
    );
    assert_ends(
        apart("train", "train checkpoint.every=7"),
        2,
        "`checkpoint.every` must be the same",
    );
    assert_ends(apart("train", "train --stop-after 7"), 2, "`--stop-after` must be the same");
    assert_ends(apart(&on("first.csv"), &on("absent.csv")), 2, "error on rank 1");
    assert_ends(
        sandbox.on_ranks(2, "train optimizer.kind=sgd optimizer.lr=1e30"),
        1,
        "training diverged",
    );
}

fn ranks_agree_on_the_time_to_save(_: &Device) {
    let sandbox = Sandbox::new();
    let saved = |interval: &str| {
        let settings = format!("checkpoint.interval={interval} checkpoint.keep=9");
        json(&sandbox, 2, &format!("train --steps 25 {settings} --out run --overwrite"));
        manynode::Checkpoints::steps_in(sandbox.path("run/checkpoints"))
    };
    assert_eq!(saved("0s"), [10, 20, 25]);
    assert_eq!(saved("9999h"), [25]);
}

fn the_death_of_a_rank_ends_all_and_the_run_resumes(_: &Device) {
    let sandbox = Sandbox::new();
    let mut launcher = sandbox
        .on_ranks(2, "train --steps 1000000 --out run")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    while manynode::Checkpoints::steps_in(sandbox.path("run/checkpoints")).is_empty() {
        assert!(launcher.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(20));
    }
    assert!(
        Command::new("pkill")
            .args(["-KILL", "--newest", "--parent", &launcher.id().to_string()])
            .status()
            .unwrap()
            .success()
    );
    let mut message = String::new();
    launcher.stderr.take().unwrap().read_to_string(&mut message).unwrap();
    assert!(!launcher.wait().unwrap().success() && message.contains("signal 9"), "{message}");
    let stop = manynode::Checkpoints::steps_in(sandbox.path("run/checkpoints")).last().unwrap() + 1;
    assert_eq!(sandbox.json(&format!("resume run --stop-after {stop}"))["steps"], stop);
}

fn ranks_change_their_nodes_as_one_process_does(_: &Device) {
    let strategies = [
        "--strategy eager-diloco strategy.sync_every=3",
        "--strategy ddp optimizer.state=sharded",
        "--strategy power-sgd",
    ];
    for strategy in strategies {
        let sandbox = Sandbox::new();
        let lines = |run: &str| {
            [
                format!("train {strategy} --nodes 2 --steps 12 --stop-after 4 --out {run}"),
                format!("resume {run} --nodes 7 --stop-after 8"),
                format!("resume {run} --nodes 3"),
            ]
        };
        let [.., alone] = lines("alone").map(|line| sandbox.json(&line));
        let [first, second, third] = lines("spread");
        let [.., spread] =
            [(2, first), (3, second), (2, third)].map(|(ranks, line)| json(&sandbox, ranks, &line));
        let figures = |it: &Value| {
            ["val_loss", "train_loss", "sim_seconds"].map(|key| it[key].as_f64().unwrap())
        };
        assert_close(strategy, &figures(&spread), &figures(&alone), 1e-5);
        assert_eq!(spread["resizes"], alone["resizes"]);
    }
}
