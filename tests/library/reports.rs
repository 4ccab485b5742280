//! Run folders, sweeps and reports, from the library.

use std::fs;
use std::ops::ControlFlow;
use std::sync::atomic::AtomicBool;

use manynode::models::Mlp;
use manynode::prelude::*;
use manynode::{AllReduce, Observer, Probe, Record, Report, Result, RunFolder, Sweep, Weights};
use manynode_testkit::{Test, assert_close, tests};
use serde_json::Value;

use crate::contract::{entries, rough_cluster};
use crate::fixtures::{assert_refused, final_val_loss, mlp_config, regression, trainer};
use crate::reference::{list, number};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_run_that_is_timed_again_equals_a_fresh_one,
        a_sweep_ranks_its_cases_marks_a_diverged_one_and_continues,
        labels_stay_text,
        an_observer_adds_a_metric_and_stops_the_run,
        a_flag_interrupts_a_run_which_then_resumes,
        the_trace_adds_up_to_each_nodes_time,
    ]
}

fn a_run_that_is_timed_again_equals_a_fresh_one(device: &Device) {
    let change = |cluster: Cluster| {
        cluster
            .bandwidth(vec![900.0, 2e3, 500.0])
            .latency(0.3)
            .step_time(0.7)
            .all_reduce(AllReduce::Tree)
    };
    for entry in entries() {
        let folder = tempfile::tempdir().unwrap();
        let train = |name: &str, cluster: Cluster, stop| {
            let trainer = entry
                .on_regression(device)
                .validation(regression(60..70, device))
                .eval_every(3)
                .cluster(cluster);
            RunFolder::new(folder.path().join(name))
                .stop_after(stop)
                .train(entry.name, trainer, &mut [])
                .unwrap();
            Report::of(&[folder.path().join(name)]).unwrap()
        };
        train("first", rough_cluster(), 5);
        let retimed = train("first", rough_cluster(), 12).retime(change);
        if entry.strategy.is_asynchronous() {
            assert_refused(retimed, "it is asynchronous");
            continue;
        }
        assert_eq!(
            retimed.unwrap().standings(),
            train("fresh", change(rough_cluster()), 12).standings(),
            "{}",
            entry.name
        );
        assert_refused(
            train("first", rough_cluster(), 12).retime(|it| it.quorum(2)),
            "would change the losses",
        );
    }
}

fn case(strategy: impl Strategy + 'static, lr: f64, seed: u64) -> Result<Trainer<Mlp>> {
    let device = Device::flex();
    let trainer =
        Trainer::new(mlp_config().init(seed, &device)?, regression(0..60, &device), strategy);
    Ok(trainer
        .validation(regression(0..60, &device))
        .optimizer(Sgd::new(lr))
        .batch_size(4)
        .steps(40)
        .eval_every(10))
}

fn a_sweep_ranks_its_cases_marks_a_diverged_one_and_continues(_: &Device) {
    let [whole, broken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let sweep = |folder: &tempfile::TempDir| {
        Sweep::new(folder.path())
            .seeds(3)
            .case("explodes", |seed| case(Ddp::new(), 1e6, seed))
            .case("crawls", |seed| case(Diloco::new(10), 1e-4, seed))
            .case("learns", |seed| case(Ddp::new(), 0.1, seed))
    };
    let standings = sweep(&whole).run().unwrap().standings();
    let marks: Vec<_> =
        standings.iter().map(|it| (it.label.as_str(), it.status.as_str())).collect();
    assert_eq!(
        marks,
        [("learns", "finished"), ("crawls", "finished"), ("explodes", "diverged 3/3")]
    );

    let losses =
        [0, 1, 2].map(|seed| final_val_loss(case(Ddp::new(), 0.1, seed).unwrap().seed(seed)));
    let mean = losses.iter().sum::<f64>() / 3.0;
    let deviation = (losses.iter().map(|loss| (loss - mean).powi(2)).sum::<f64>() / 2.0).sqrt();
    assert_close(
        "loss",
        &[standings[0].loss.unwrap(), standings[0].loss_deviation.unwrap()],
        &[mean, deviation],
        1e-12,
    );
    let at_once = Report::of(&[whole.path()]).unwrap().target_loss(10.0).standings().remove(0);
    assert_close(
        "to the target",
        &[4.0 * at_once.bytes_to_target.unwrap()],
        &[at_once.bytes_sent.unwrap()],
        1e-6,
    );
    assert_eq!(
        Report::of(&[whole.path()]).unwrap().target_loss(0.0).standings()[0].seconds_to_target,
        None
    );

    assert_eq!(
        sweep(&broken).folders(|it| it.stop_after(15)).run().unwrap().standings()[0].status,
        "stopped 3/3"
    );
    assert_eq!(sweep(&broken).run().unwrap().standings(), standings);
    assert_refused(
        Sweep::new(whole.path())
            .case("learns", |seed| Ok(case(Ddp::new(), 0.1, seed)?.steps(50)))
            .run(),
        "`steps` has changed from 40 to 50",
    );
}

fn labels_stay_text(_: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let label = "=</text><script>a&\"b\"\u{7}/../x";
    Sweep::new(folder.path())
        .case(label, |seed| case(Ddp::new(), 0.1, seed))
        .folders(|it| it.setting("note", "<img src=x>"))
        .run()
        .unwrap();
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    for text in
        ["report.html", "report-files/loss-steps.svg", "report-files/time-bandwidth.svg"].map(read)
    {
        assert!(
            text.contains("&lt;script&gt;a&amp;")
                && !["<script", "<img", "\u{7}"].iter().any(|it| text.contains(it))
        );
    }
    assert!(read("report-files/table.csv").lines().nth(1).unwrap().starts_with("\"'=</text>"));
    assert_eq!(
        fs::read_dir(folder.path()).unwrap().count(),
        3,
        "the run's folder, the page and its files"
    );
}

/// Measures the first weight from step 4 on, and stops after step 6.
struct FirstWeight;

impl Observer for FirstWeight {
    fn measure(&mut self, record: &Record, probe: &Probe) -> Result<Vec<(String, f64)>> {
        let first =
            Weights::of(&probe.model::<Mlp>()?)?.tensors["layers.0.weight"].iter::<f64>().next();
        Ok(first
            .filter(|_| record.step >= 4)
            .map(|it| ("first, weight".into(), it))
            .into_iter()
            .collect())
    }

    fn observe(&mut self, record: &Record) -> Result<ControlFlow<()>> {
        Ok(if record.step == 6 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }
}

fn an_observer_adds_a_metric_and_stops_the_run(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let train = || {
        RunFolder::new(folder.path())
            .train("ddp", trainer(Ddp::new(), device).log_every(2), &mut [&mut FirstWeight])
            .unwrap()
    };
    let stopped = train();
    let finished = train();
    assert_eq!((stopped.status.as_str(), stopped.steps, finished.steps), ("stopped", 6, 12));
    let saved = Weights::read(folder.path().join("model.safetensors")).unwrap();
    assert_eq!(
        finished.metrics["first, weight"],
        saved.tensors["layers.0.weight"].iter::<f64>().next()
    );

    let metrics = fs::read_to_string(folder.path().join("metrics.csv")).unwrap();
    let lines: Vec<_> = metrics.lines().collect();
    assert!(
        lines.len() == 7 && lines[0].ends_with(",\"first, weight\"") && lines[1].ends_with(','),
        "{metrics}"
    );
    assert!(
        lines[3].ends_with(&stopped.metrics["first, weight"].unwrap().to_string()),
        "{metrics}"
    );
}

fn a_flag_interrupts_a_run_which_then_resumes(device: &Device) {
    static RAISED: AtomicBool = AtomicBool::new(true);
    let root = tempfile::tempdir().unwrap();
    let folder = |name| RunFolder::new(root.path().join(name));
    let train =
        |folder: RunFolder| folder.train("ddp", trainer(Ddp::new(), device), &mut []).unwrap();
    let cut = train(folder("cut").interrupt_on(&RAISED));
    let whole = train(folder("whole"));
    assert_eq!(cut.status, "interrupted");
    assert!(cut.steps < whole.steps);
    let resumed = train(folder("cut"));
    assert_eq!((resumed.steps, resumed.train_loss), (whole.steps, whole.train_loss));
}

fn the_trace_adds_up_to_each_nodes_time(device: &Device) {
    for cluster in [rough_cluster(), Cluster::default().step_time(vec![0.1, 0.3, 0.15]).quorum(2)] {
        let folder = tempfile::tempdir().unwrap();
        let summary = RunFolder::new(folder.path())
            .train("diloco", trainer(Diloco::new(4), device).cluster(cluster), &mut [])
            .unwrap();
        let trace: Value =
            serde_json::from_slice(&fs::read(folder.path().join("timeline.json")).unwrap())
                .unwrap();
        for (node, time) in summary.node_times.iter().enumerate() {
            let spans = |name: &str| {
                list(&trace["traceEvents"])
                    .iter()
                    .filter(|it| it["tid"] == node + 1 && it["name"] == name)
                    .map(|it| number(&it["dur"]) / 1e6)
                    .sum::<f64>()
            };
            assert_close(
                "seconds",
                &["computing", "communicating", "waiting", "down"].map(spans),
                &[time.computing, time.communicating, time.waiting, time.down],
                1e-4,
            );
        }
    }
}
