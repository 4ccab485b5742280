//! Going on with more or fewer nodes.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex};

use manynode::data::Table;
use manynode::models::Mlp;
use manynode::prelude::*;
use manynode::strategies::FedAdam;
use manynode::{
    Checkpoints, DataSource, Failure, Outcome, Partition, Placement, Record, Result, Run,
    RunFolder, Schedule, StateKind,
};
use manynode_testkit::{Test, assert_close, tests};

use crate::clusters::{free, slow};
use crate::contract::entries;
use crate::fixtures::{assert_refused, mlp_config, regression, trainer};
use crate::recordings::flat_params;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: descent_on_all_rows_is_the_same_on_any_nodes;
        Cpu: every_strategy_grows_shrinks_and_resumes_to_the_same_bits,
        a_node_joins_as_one_that_returns,
        state_follows_its_kind,
        each_epoch_has_every_example_once,
        a_length_in_epochs_keeps_its_work_and_its_schedule,
        time_never_falls,
        what_cannot_be_resized_is_refused,
    ]
}

fn resumed(trainer: Trainer<Mlp>, folder: &Path) -> Result<Run<Mlp>> {
    let mut run = trainer.log_every(1).start()?;
    run.resume_from(Checkpoints::open(folder)?.resizable())?;
    Ok(run)
}

fn stop_after(run: Run<Mlp>, step: u64) -> Outcome<Mlp> {
    let mut stopper = |record: &Record| {
        Ok(if record.step == step { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    };
    run.train(&mut [&mut stopper]).unwrap()
}

fn train_until(trainer: Trainer<Mlp>, folder: &Path, stop: u64) -> Outcome<Mlp> {
    stop_after(resumed(trainer, folder).unwrap(), stop)
}

/// Gives each trainer the run up to its step, or with 0 to the end.
fn in_turn(stages: impl IntoIterator<Item = (Trainer<Mlp>, u64)>) -> Outcome<Mlp> {
    let folder = tempfile::tempdir().unwrap();
    let outcomes =
        stages.into_iter().map(|(trainer, stop)| train_until(trainer, folder.path(), stop));
    outcomes.reduce(|_, later| later).unwrap()
}

fn descent_on_all_rows_is_the_same_on_any_nodes(device: &Device) {
    for placement in [Placement::Device, Placement::Sharded, Placement::Host] {
        let on = |nodes: usize| {
            let trainer = trainer(Ddp::new(), device).steps(8).optimizer_state(placement);
            trainer.nodes(nodes).batch_size(60 / nodes)
        };
        let expected = on(3).train().unwrap();
        let resized = in_turn([(on(3), 2), (on(5), 4), (on(1), 6), (on(3), 0)]);
        let [resized, expected] = [resized, expected].map(|it| flat_params(&it.model));
        assert_close(&format!("{placement:?}"), &resized, &expected, 1e-5);
    }
}

fn every_strategy_grows_shrinks_and_resumes_to_the_same_bits(device: &Device) {
    let check = |name: &str, trainer: &dyn Fn() -> Trainer<Mlp>, fewest| {
        let through = |stages: &[(usize, u64)]| {
            let cluster = Cluster::default().jitter(0.3);
            let on = |nodes| trainer().steps(16).nodes(nodes).cluster(cluster.clone());
            in_turn(stages.iter().map(|&(nodes, stop)| (on(nodes), stop)))
        };
        let direct = through(&[(3, 4), (5, 9), (fewest, 12), (4, 0)]);
        let broken = through(&[(3, 4), (5, 5), (5, 9), (fewest, 11), (fewest, 12), (4, 0)]);
        assert_eq!(format!("{:?}", direct.history), format!("{:?}", broken.history), "{name}");
        assert_eq!(flat_params(&direct.model), flat_params(&broken.model), "{name}");
        assert!(direct.history.is_sorted_by_key(|record| record.sim_seconds), "{name}");
        direct
    };
    for entry in entries() {
        let fewest = if entry.name == "islands" { 2 } else { 1 };
        let outcome = check(entry.name, &|| entry.on_regression(device), fewest);
        let live = [3, 4, 9, 12].map(|row| outcome.history[row].live_nodes);
        assert_eq!(live, [3, 5, fewest, 4], "{}", entry.name);
    }
    check("epochs", &|| trainer(FedAdam::default().local_epochs(1), device), 1);
    check("drawn", &|| trainer(FedAvg::new(5).clients_per_round(2), device), 2);
}

fn a_node_joins_as_one_that_returns(device: &Device) {
    // A node with data of its own reads the same whoever else is there.
    let own_data =
        |device: Device| move |node| regression(20 * node as u64..20 * (node as u64 + 1), &device);
    // The others draw nodes from all that there are, or count them.
    let counts_nodes = ["islands", "sampled-fedprox"];
    let is_alike = |name: &str| !counts_nodes.contains(&name);
    for entry in entries().iter().filter(|it| is_alike(it.name) && !it.strategy.is_asynchronous()) {
        let on = |nodes, cluster| {
            let model = mlp_config().init(0, device).unwrap();
            let trainer =
                Trainer::with_node_data(model, own_data(device.clone()), entry.strategy.clone());
            trainer
                .optimizer(entry.optimizer.clone())
                .steps(12)
                .batch_size(4)
                .nodes(nodes)
                .cluster(cluster)
        };
        let returned = on(3, slow().failure(Failure::new(2, 1).rejoin(8))).train().unwrap();
        let joined = in_turn([(on(2, slow()), 7), (on(3, slow()), 0)]);
        assert_eq!(flat_params(&joined.model), flat_params(&returned.model), "{}", entry.name);
        let cost = |it: &Outcome<Mlp>| [it.last.bytes_sent as f64, it.last.sim_seconds];
        assert_close(entry.name, &cost(&joined), &cost(&returned), 1e-9);
    }
}

/// Adds each node's number and one to its row of every buffer, and keeps one that is never declared.
struct Counter;

const KINDS: [(&str, StateKind); 3] =
    [("own", StateKind::PerNode), ("unsent", StateKind::Residual), ("table", StateKind::Shared)];

impl Strategy for Counter {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        for (name, kind) in KINDS {
            // The shared rows are as many as the first nodes.
            let rows = if kind == StateKind::Shared { 2 } else { fleet.nodes() };
            fleet.state.create(name, kind, fleet.params.zeros_shaped(rows, 1)?);
        }
        Ok(())
    }

    fn step(&self, fleet: &mut Fleet, _: &mut dyn Collectives) -> Result<()> {
        let like = fleet.params.zeros_shaped(fleet.nodes(), 1)?;
        fleet.state.scope("late").buffers(["sum"], &like)?;
        for name in ["own", "unsent", "table", "late.sum"] {
            let rows = fleet.state.get_mut(name)?;
            let values = (1..).zip(rows.to_vec()?).map(|(number, it)| it + number as f32);
            rows.write(&Vec::from_iter(values))?;
        }
        Ok(())
    }
}

fn state_follows_its_kind(device: &Device) {
    let state_on = |nodes| {
        let folder = tempfile::tempdir().unwrap();
        train_until(trainer(Counter, device).nodes(2), folder.path(), 10);
        let mut run = resumed(trainer(Counter, device).nodes(nodes), folder.path()).unwrap();
        run.step().unwrap();
        let state = &run.fleet().state;
        ["own", "unsent", "table", "late.sum"].map(|it| state.get(it).unwrap().to_vec().unwrap())
    };
    let copied = vec![11.0, 22.0, 13.0];
    assert_eq!(state_on(3), [copied.clone(), vec![11.0, 22.0, 3.0], vec![11.0, 22.0], copied]);
    assert_eq!(state_on(1), [vec![11.0], vec![11.0], vec![11.0, 22.0], vec![11.0]]);
}

/// Counts how often each of its rows is read.
struct Counted {
    rows: Table,
    sources: Vec<DataSource>,
    reads: Mutex<Vec<u32>>,
}

impl Dataset for Counted {
    type Batch = <Table as Dataset>::Batch;

    fn examples(&self) -> usize {
        self.rows.examples()
    }

    fn batch(&self, examples: &[usize], device: &Device) -> Self::Batch {
        let mut reads = self.reads.lock().unwrap();
        examples.iter().for_each(|&example| reads[example] += 1);
        self.rows.batch(examples, device)
    }

    fn sources(&self) -> &[DataSource] {
        &self.sources
    }
}

fn each_epoch_has_every_example_once(device: &Device) {
    let halves = |first: Vec<f64>, second| {
        vec![DataSource::new("a", 0..60, first), DataSource::new("b", 60..120, second)]
    };
    for (partition, is_mixed) in
        [(Partition::Iid, false), (Partition::Contiguous, false), (Partition::Iid, true)]
    {
        let folder = tempfile::tempdir().unwrap();
        let mut reads = vec![0; 120];
        // The first epoch has three fleets, and the second begins within the last of them.
        let stages = [
            (vec![4; 2], 3),
            (vec![2, 6, 4], 6),
            (vec![2; 5], 12),
            (vec![2; 5], 18),
            (vec![6; 2], 23),
        ];
        for (batches, stop) in stages {
            let sources = match (is_mixed, stop) {
                (false, _) => Vec::new(),
                (true, 3) => halves(vec![1.0, 0.0], vec![0.0, 1.0]),
                (true, _) => halves(vec![1.0], vec![1.0]),
            };
            let data = Arc::new(Counted {
                rows: regression(0..120, device),
                sources,
                reads: vec![0; 120].into(),
            });
            let trainer =
                Trainer::new(mlp_config().init(0, device).unwrap(), data.clone(), Ddp::new());
            let trainer = trainer.partition(partition).nodes(batches.len()).batch_sizes(batches);
            let run = resumed(trainer, folder.path()).unwrap();
            // Setting a run up reads one batch.
            *data.reads.lock().unwrap() = reads;
            stop_after(run, stop);
            reads = data.reads.lock().unwrap().clone();
            match stop {
                12 => assert_eq!(reads, [1; 120], "{partition:?}, {is_mixed}"),
                23 => assert_eq!(reads, [2; 120], "{partition:?}, {is_mixed}"),
                _ => {}
            }
        }
    }
}

fn a_length_in_epochs_keeps_its_work_and_its_schedule(device: &Device) {
    let on = |nodes| {
        trainer(Ddp::new(), device).epochs(4.0).schedule(Schedule::linear(0.0)).nodes(nodes)
    };
    for nodes in [1, 6] {
        // Half of the 240 examples are left, as they are halfway through a run on these nodes.
        let resized = in_turn([(on(3), 10), (on(nodes), 0)]);
        let plain = in_turn([(on(nodes), 0)]);
        let rates = |records: &[Record]| Vec::from_iter(records.iter().map(|record| record.lr));
        assert_eq!(rates(&resized.history[10..]), rates(&plain.history[30 / nodes..]));
    }
}

fn time_never_falls(device: &Device) {
    let on = |nodes, cluster| trainer(Diloco::new(6), device).nodes(nodes).cluster(cluster);
    let with_straggler = free().step_time(vec![1.0, 1.0, 10.0]).failure(Failure::new(0, 100));
    let outcome = in_turn([(on(3, with_straggler), 4), (on(2, free()), 0)]);
    assert_eq!(outcome.last.sim_seconds, 40.0 + 8.0);
}

fn what_cannot_be_resized_is_refused(device: &Device) {
    let on = |nodes| trainer(Ddp::new(), device).nodes(nodes);
    let [ended, failed, filed] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    train_until(on(3), ended.path(), 0);
    assert_refused(resumed(on(2), ended.path()), "cannot change after the run's last step, 12");
    assert_refused(resumed(on(2).seed(1), ended.path()), "`seed` has changed");
    train_until(on(3).cluster(free().failure(Failure::new(0, 1))), failed.path(), 5);
    assert_refused(resumed(on(1), failed.path()), "would stay are down");

    let folder = || RunFolder::new(filed.path());
    folder().stop_after(5).train("ddp", on(3), &mut []).unwrap();
    assert_refused(folder().train("ddp", on(2), &mut []), "`nodes` has changed");
    let other_batch = folder().resizable().train("ddp", on(3).batch_size(2), &mut []);
    assert_refused(other_batch, "`data.batch_size` has changed");
    let summary = folder().resizable().train("ddp", on(2), &mut []).unwrap();
    assert_eq!(summary.nodes_in_turn(), "3, 2 after step 5");
}
