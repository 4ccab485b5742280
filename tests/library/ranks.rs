//! Runs across MPI ranks against the same in one process. This program starts itself under `mpirun`.

use std::fs;
use std::path::{Path, PathBuf};

use manynode::environments::SimpleSpread;
use manynode::models::{CnnConfig, Mlp};
use manynode::prelude::*;
use manynode::strategies::{FedAdam, OverlappedDiloco, StreamingDiloco};
use manynode::{
    Compression, Placement, Precision, Ranks, Result, RunFolder, Summary, Weights, data,
};
use manynode_testkit::{Test, assert_close, mpirun, tests};

use crate::clients::federation;
use crate::contract::{REORDERED, ROUNDED, entries, rough_cluster};
use crate::fixtures::{assert_refused, regression, trainer};
use crate::{evolution, recordings, rl, rounds};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: the_recordings_are_reproduced,
        every_run_matches_one_process_and_resumes_on_any_number_of_ranks,
        nodes_that_wait_on_one_rank_or_on_all_give_the_same_bits,
        a_rank_goes_on_while_its_reduction_waits_and_a_reduce_scatter_brings_its_share,
    ]
}

fn spread(ranks: usize, folder: &Path, task: &str) {
    let mut command = mpirun(ranks, std::env::current_exe().unwrap());
    // Messages of more than 100 values take the path of those that are too long for MPI to count.
    let output =
        command.arg(folder).arg(task).env("MANYNODE_MPI_LONGEST_MESSAGE", "100").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// If this process is one of several ranks, does what its arguments say.
pub(crate) fn serve_as_rank() -> bool {
    let ranks = Ranks::join().unwrap();
    if ranks.count() == 1 {
        return false;
    }
    let arguments: Vec<_> = std::env::args().collect();
    match arguments[2].parse() {
        Ok(part) => drop(advance_all(Path::new(&arguments[1]), part)),
        Err(_) if arguments[2] == "probe" => {
            let probe = Probe { started: Path::new(&arguments[1]).join("started") };
            trainer(probe, &Device::flex()).nodes(4).steps(2).log_every(1).train().unwrap();
        }
        Err(_) if arguments[2] == "waiting" => rounds::compare_as_rank(ranks.rank()),
        Err(_) => {
            recordings::replay_all(ranks.count());
            let asynchronous =
                entries().into_iter().filter(|entry| entry.strategy.is_asynchronous());
            asynchronous.for_each(|entry| {
                assert_refused(
                    entry.on_regression(&Device::flex()).start(),
                    "cannot run across MPI ranks",
                )
            });
        }
    }
    ranks.finish();
    true
}

fn the_recordings_are_reproduced(_: &Device) {
    [2, 3].into_iter().for_each(|ranks| spread(ranks, Path::new("."), "recordings"));
}

fn nodes_that_wait_on_one_rank_or_on_all_give_the_same_bits(_: &Device) {
    spread(2, Path::new("."), "waiting");
}

/// Checks two collectives from inside a run of four nodes.
struct Probe {
    /// The file by which node 0 says that it has started its reduction and gone on.
    started: PathBuf,
}

impl Strategy for Probe {
    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        const WIDTH: usize = 250;
        let local = fleet.local_nodes();
        let mut rows = fleet.params.zeros_shaped(local.len(), WIDTH)?;
        let row = |node: usize| (0..WIDTH).map(move |column| (1000 * node + column) as f32);
        rows.write(&Vec::from_iter(local.clone().flat_map(row)))?;
        let mean = Vec::from_iter((1500..1500 + WIDTH).map(|value| value as f32));

        if fleet.step_number() == 1 {
            // If the first rank waited for the others, as they wait for it, none would ever go on.
            while local.start > 0 && !self.started.exists() {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            network.start_reduced("mean", &rows, &Exchange::everyone(), &mut fleet.state)?;
            fs::write(&self.started, "").unwrap();
            return Ok(());
        }
        network.reduce_scatter(&mut rows, &Exchange::everyone())?;
        for (node, row) in local.zip(rows.to_vec()?.chunks(WIDTH)) {
            let share = node * WIDTH / 4..(node + 1) * WIDTH / 4;
            assert_eq!(row[share.clone()], mean[share]);
        }
        assert_eq!(network.finish_reduced("mean", &mut fleet.state)?.to_vec()?, mean);
        Ok(())
    }
}

fn a_rank_goes_on_while_its_reduction_waits_and_a_reduce_scatter_brings_its_share(_: &Device) {
    spread(3, tempfile::tempdir().unwrap().path(), "probe");
}

struct Case {
    name: String,
    trainer: Trainer<Mlp>,
    tolerance: f64,
}

/// A run's folder, and by how much its weights may differ. Without a tolerance, its files are the same.
struct Filed {
    folder: PathBuf,
    tolerance: Option<f64>,
}

fn cases(device: &Device) -> Vec<Case> {
    let synchronous = || entries().into_iter().filter(|entry| !entry.strategy.is_asynchronous());
    let rough = synchronous().map(|entry| Case {
        name: entry.name.into(),
        trainer: entry.on_regression(device).cluster(rough_cluster()),
        tolerance: entry.rank_tolerance,
    });
    let wide = synchronous().map(|entry| Case {
        name: format!("{}-of-seven", entry.name),
        trainer: entry.on_regression(device).nodes(7),
        tolerance: entry.rank_tolerance,
    });
    let case = |name: &str, tolerance, trainer| Case { name: name.into(), trainer, tolerance };
    let special = [
        case(
            "sharded",
            REORDERED,
            trainer(Ddp::new(), device).optimizer_state(Placement::Sharded).clip_norm(0.3),
        ),
        case(
            "sharded-int8",
            ROUNDED,
            trainer(Ddp::new().compression(Compression::bits(8)), device)
                .optimizer_state(Placement::Sharded)
                .nodes(7),
        ),
        case(
            "streaming-int8",
            ROUNDED,
            trainer(StreamingDiloco::new(6, 2).delay(2).compression(Compression::bits(8)), device),
        ),
        case(
            "cohort",
            REORDERED,
            federation(FedAvg::new(3).clients_per_round(5), device)
                .cluster(Cluster::default().failure_rate(0.1, 50)),
        ),
        case(
            "epochs",
            REORDERED,
            federation(FedAdam::default().clients_per_round(3).local_epochs(2), device),
        ),
        case("mixed", REORDERED, trainer(Diloco::new(3), device).batch_sizes(vec![6, 1, 3])),
        case(
            "mixed-eager",
            REORDERED,
            trainer(OverlappedDiloco::eager(3), device).batch_sizes(vec![6, 1, 3]),
        ),
        case(
            "quorum",
            REORDERED,
            trainer(Diloco::new(3), device).cluster(Cluster::default().jitter(0.5).quorum(2)),
        ),
        case(
            "overflowing",
            REORDERED,
            trainer(FedAvg::new(12), device).precision(Precision::F16).optimizer(Sgd::new(3.0)),
        ),
    ];
    rough.chain(wide).chain(special).collect()
}

/// Takes every kind of run to the end of its `part`-th quarter, and returns their folders.
fn advance_all(root: &Path, part: u64) -> Vec<Filed> {
    let device = Device::flex();
    let mut folders = Vec::new();
    let mut folder = |name: &str, stops: [u64; 4], tolerance| {
        folders.push(Filed { folder: root.join(name), tolerance });
        RunFolder::new(root.join(name)).stop_after(stops[part as usize - 1])
    };
    for Case { name, trainer, tolerance } in cases(&device) {
        folder(&name, [2, 4, 8, 12], Some(tolerance))
            .train(&name, trainer.validation(regression(60..70, &device)).eval_every(3), &mut [])
            .unwrap();
    }
    let cnn = Trainer::new(
        CnnConfig::new([1, 8, 8], 10).init(0, &device).unwrap(),
        data::digits(0.0, &device).unwrap().train,
        Diloco::new(3),
    );
    folder("statistics", [1, 2, 4, 5], Some(REORDERED))
        .train("cnn", cnn.nodes(3).steps(5).optimizer(Sgd::new(0.01)), &mut [])
        .unwrap();
    folder("rl", [1, 2, 3, 4], Some(REORDERED))
        .run(&mut rl::small(SimpleSpread).start().unwrap())
        .unwrap();
    for (at, search) in evolution::searches().iter().enumerate() {
        folder(&format!("evolution-{at}"), [1, 3, 5, 6], None)
            .run(&mut evolution::small(search).nodes(8).start().unwrap())
            .unwrap();
    }
    folders
}

fn every_run_matches_one_process_and_resumes_on_any_number_of_ranks(_: &Device) {
    let [alone, on_two, on_three, mixed] = [(); 4].map(|()| tempfile::tempdir().unwrap());
    let expected = advance_all(alone.path(), 4);
    spread(2, on_two.path(), "4");
    spread(3, on_three.path(), "4");
    spread(3, mixed.path(), "1");
    spread(2, mixed.path(), "2");
    spread(3, mixed.path(), "3");
    advance_all(mixed.path(), 4);

    for (Filed { folder: expected, tolerance }, root) in
        expected.iter().flat_map(|it| [&on_two, &on_three, &mixed].map(|root| (it, root)))
    {
        let name = expected.file_name().unwrap().to_str().unwrap();
        let read = |file: &str| {
            [expected, &root.path().join(name)].map(|folder| fs::read(folder.join(file)).unwrap())
        };
        let Some(tolerance) = *tolerance else {
            assert!(
                ["model.safetensors", "best.safetensors", "metrics.csv"]
                    .map(read)
                    .iter()
                    .all(|[a, b]| a == b),
                "{name}"
            );
            continue;
        };
        let values = |folder: &Path| {
            Vec::from_iter(
                Weights::read(folder.join("model.safetensors"))
                    .unwrap()
                    .tensors
                    .values()
                    .flat_map(|it| it.iter::<f64>()),
            )
        };
        assert_close(name, &values(&root.path().join(name)), &values(expected), tolerance);
        let [one, many] =
            read("summary.json").map(|json| serde_json::from_slice::<Summary>(&json).unwrap());
        assert_eq!(
            (one.bytes_sent, one.sim_seconds, one.skipped_steps),
            (many.bytes_sent, many.sim_seconds, many.skipped_steps),
            "{name}"
        );
        assert!(name != "overflowing" || one.skipped_steps > 0);
        let figures = |it: &Summary| {
            [it.train_loss, it.val_loss, it.local_val_loss, it.consensus_distance, it.correlation]
                .map(|it| it.unwrap_or(0.0).asinh())
        };
        assert_close(name, &figures(&many), &figures(&one), 10.0 * tolerance);
    }
}
