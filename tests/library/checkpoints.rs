//! Stopping and resuming.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use manynode::models::CnnConfig;
use manynode::prelude::*;
use manynode::strategies::{Gossip, Topology};
use manynode::{Checkpoints, Outcome, Partition, Precision, Record, Result, Resumed, data};
use manynode_testkit::{Test, assert_close, tests};

use crate::fixtures::{assert_refused, mlp_config, regression, strategies, trainer};
use crate::recordings::flat_params;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: every_strategy_resumes_to_the_same_bits;
        Cpu: statistics_dropout_and_the_loss_scale_resume_to_the_same_bits,
        a_damaged_checkpoint_is_named_and_the_one_before_is_used,
        a_checkpoint_of_another_run_or_a_newer_format_is_refused,
        a_failed_save_leaves_the_last_checkpoint_whole,
        a_late_checkpoint_writes_no_more_than_an_early_one,
        a_run_resumes_from_any_part_of_a_journal;
        Gpu: a_checkpoint_moves_between_devices,
    ]
}

/// Resumes from `folder`, and trains until after step `stop`.
fn train_until<M: Model>(
    trainer: Trainer<M>,
    folder: &Path,
    stop: u64,
) -> Result<(Outcome<M>, Resumed)> {
    let mut run = trainer.log_every(1).eval_every(4).start()?;
    let resumed = run.resume_from(Checkpoints::open(folder)?.every(3))?;
    let mut stopper = |record: &Record| {
        Ok(if record.step == stop { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    };
    Ok((run.train(&mut [&mut stopper])?, resumed))
}

/// Checks that a run which stops after each of `stops` ends as one that never does.
pub(crate) fn check_resume<M: Model>(
    name: &str,
    trainer: impl Fn() -> Trainer<M>,
    stops: impl IntoIterator<Item = u64>,
) {
    let [whole, broken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let expected = train_until(trainer(), whole.path(), 0).unwrap().0;
    let mut reached = 0;
    for stop in stops {
        assert_eq!(train_until(trainer(), broken.path(), stop).unwrap().1.step, reached, "{name}");
        reached = stop;
    }
    // The second time, nothing is left to train.
    for _ in 0..2 {
        let actual = train_until(trainer(), broken.path(), 0).unwrap().0;
        // As text, every digit still counts, and the NaN norm of a skipped step equals itself.
        let records = |outcome: &Outcome<M>| format!("{:?} {:?}", outcome.history, outcome.last);
        assert_eq!(records(&actual), records(&expected), "{name}");
        assert_eq!(flat_params(&actual.model), flat_params(&expected.model), "{name}");
        assert_eq!(actual.node_times, expected.node_times, "{name}");
    }
}

fn every_strategy_resumes_to_the_same_bits(device: &Device) {
    let stops = if *device == Device::flex() { Vec::from_iter(1..12) } else { vec![7] };
    for (name, strategy) in strategies() {
        let trainer = || {
            let trainer = trainer(strategy.clone(), device).validation(regression(60..70, device));
            trainer.schedule(Schedule::cosine(0.1).warmup_steps(3)).clip_norm(0.5)
        };
        check_resume(name, trainer, stops.clone());
    }
}

fn statistics_dropout_and_the_loss_scale_resume_to_the_same_bits(device: &Device) {
    let digits = data::digits(0.05, device).unwrap();
    let mut config = CnnConfig::new([1, 8, 8], 10);
    config.dropout = 0.2;
    let trainer = || {
        let trainer =
            Trainer::new(config.init(0, device).unwrap(), digits.train.clone(), Diloco::new(4));
        let trainer = trainer
            .validation(digits.validation.clone().unwrap())
            .partition(Partition::Dirichlet(0.3));
        trainer.nodes(2).batch_size(2).steps(9).precision(Precision::F16).optimizer(Adam::new(0.3))
    };
    assert!(trainer().train().unwrap().last.skipped_steps > 0, "the loss scale must move");
    check_resume("cnn", trainer, 1..9);
}

fn a_checkpoint_moves_between_devices(device: &Device) {
    let cpu = &Device::flex();
    let expected = trainer(Diloco::new(5), cpu).train().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let legs = [(cpu, 4), (device, 8), (cpu, 0)];
    let [.., last] = legs.map(|(device, stop)| {
        train_until(trainer(Diloco::new(5), device), folder.path(), stop).unwrap()
    });
    assert_eq!((last.1.step, last.0.last.bytes_sent), (8, expected.last.bytes_sent));
    assert_close("params", &flat_params(&last.0.model), &flat_params(&expected.model), 1e-5);
}

/// A folder with the checkpoints of steps 6 and 7.
fn two_checkpoints(device: &Device) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    train_until(trainer(Diloco::new(5), device), folder.path(), 7).unwrap();
    assert_eq!(Checkpoints::steps_in(folder.path()), [6, 7]);
    folder
}

fn change(path: &Path, edit: fn(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    edit(&mut bytes);
    fs::write(path, bytes).unwrap();
}

fn replace(bytes: &mut Vec<u8>, from: &str, to: &str) {
    *bytes = String::from_utf8_lossy(bytes).replacen(from, to, 1).into();
}

fn a_damaged_checkpoint_is_named_and_the_one_before_is_used(device: &Device) {
    type Edit = fn(&mut Vec<u8>);
    let expected = flat_params(&trainer(Diloco::new(5), device).train().unwrap().model);
    let damages: [(&str, Edit); 5] = [
        ("state.safetensors", |bytes| *bytes.last_mut().unwrap() ^= 1),
        ("state.safetensors", |bytes| bytes.truncate(100)),
        ("state.safetensors", Vec::clear),
        ("manifest.json", |bytes| replace(bytes, "\"step\": 7", "\"step\": 8")),
        ("manifest.json", |bytes| bytes.truncate(100)),
    ];
    for (file, damage) in damages {
        let folder = two_checkpoints(device);
        change(&folder.path().join("step-00000007").join(file), damage);
        let (outcome, resumed) =
            train_until(trainer(Diloco::new(5), device), folder.path(), 0).unwrap();
        assert_eq!((resumed.step, flat_params(&outcome.model)), (6, expected.clone()));
        assert!(
            resumed.damaged[0].to_string().contains(&format!("step-00000007: is damaged: {file}"))
        );
    }
    let folder = two_checkpoints(device);
    for step in ["step-00000006", "step-00000007"] {
        fs::remove_file(folder.path().join(step).join("manifest.json")).unwrap();
    }
    assert_refused(
        train_until(trainer(Diloco::new(5), device), folder.path(), 0),
        "holds no whole checkpoint",
    );
}

fn a_checkpoint_of_another_run_or_a_newer_format_is_refused(device: &Device) {
    let folder = two_checkpoints(device);
    let same = || trainer(Diloco::new(5), device);
    assert_refused(train_until(same().seed(1), folder.path(), 0), "`seed` has changed from 0 to 1");
    let more_data = Trainer::new(
        mlp_config().init(0, device).unwrap(),
        regression(0..61, device),
        Diloco::new(5),
    );
    assert_refused(
        train_until(more_data.nodes(3).steps(12).batch_size(4), folder.path(), 0),
        "data's shard sizes",
    );

    let held = Checkpoints::open(folder.path()).unwrap();
    assert_refused(Checkpoints::open(folder.path()), "in use by another process");
    assert_refused(same().start().unwrap().checkpoint_to(held), "holds checkpoints already");

    change(&folder.path().join("step-00000007/manifest.json"), |bytes| {
        replace(bytes, "\"format\": 1", "\"format\": 99")
    });
    assert_refused(train_until(same(), folder.path(), 0), "has the newer format 99");
}

fn a_failed_save_leaves_the_last_checkpoint_whole(device: &Device) {
    let folder = two_checkpoints(device);
    // A file where the next checkpoint is put together makes the save fail, as a full disk would.
    fs::write(folder.path().join("unfinished"), "").unwrap();
    assert_refused(train_until(trainer(Diloco::new(5), device), folder.path(), 0), "cannot write");
    fs::remove_file(folder.path().join("unfinished")).unwrap();
    assert_eq!(train_until(trainer(Diloco::new(5), device), folder.path(), 0).unwrap().1.step, 7);
}

/// Its history, timeline and ledger all grow with every step.
fn growing(device: &Device) -> Trainer<manynode::models::Mlp> {
    trainer(Gossip::new(Topology::Pairs), device).nodes(8).steps(400).log_every(1).eval_every(4)
}

fn keep_all_checkpoints(folder: &Path, device: &Device) -> Outcome<manynode::models::Mlp> {
    let mut run = growing(device).start().unwrap();
    run.checkpoint_to(Checkpoints::open(folder).unwrap().every(20).keep(99)).unwrap();
    run.train(&mut []).unwrap()
}

fn a_late_checkpoint_writes_no_more_than_an_early_one(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    keep_all_checkpoints(folder.path(), device);
    let manifest = |step: u64| -> serde_json::Value {
        let path = folder.path().join(format!("step-{step:08}/manifest.json"));
        serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
    };
    let journal = |step| manifest(step)["journal"]["bytes"].as_u64().unwrap();
    let written =
        |step| manifest(step)["state_bytes"].as_u64().unwrap() + journal(step) - journal(step - 40);
    assert!(written(380) <= written(60), "{} against {}", written(380), written(60));
    // The first checkpoint's file has grown with every second one, so those all are one.
    let shared = folder.path().join("step-00000020/journal").metadata().unwrap();
    assert_eq!(shared.len(), journal(380));
    assert_eq!(manifest(400)["format"], 1);
}

fn a_run_resumes_from_any_part_of_a_journal(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let expected = keep_all_checkpoints(folder.path(), device);
    let last = folder.path().join("step-00000400/state.safetensors");
    let expected_state = fs::read(&last).unwrap();
    change(&last, Vec::clear);
    change(&folder.path().join("step-00000380/journal"), |bytes| *bytes.last_mut().unwrap() ^= 1);

    let (actual, resumed) = train_until(growing(device), folder.path(), 0).unwrap();
    assert_eq!(resumed.step, 360);
    assert!(resumed.damaged[1].to_string().contains("step-00000380: is damaged: journal"));
    assert_eq!(actual.history, expected.history);
    assert!(fs::read(&last).unwrap() == expected_state);
}
