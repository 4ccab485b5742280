//! On a GPU the cost of a step is its launches and read-backs, and both can be counted.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use burn::cubecl::logging::{LaunchObservation, LaunchObserver};
use manynode::models::CnnConfig;
use manynode::prelude::*;
use manynode::{Result, data};
use manynode_testkit::{Test, tests};

use crate::fixtures::{mlp_config, regression, step_to_end, strategies, trainer};
use crate::models::{small_gpt, tokens};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Gpu: a_stacked_step_takes_no_more_launches_for_more_nodes,
        for_any_model_the_optimizer_and_the_communication_take_no_more_launches_for_more_nodes,
        a_step_reads_nothing_back,
    ]
}

#[derive(Default)]
struct Launches(Mutex<Vec<&'static str>>);

impl LaunchObserver for Launches {
    fn launched(&self, kernel: &'static str) {
        self.0.lock().unwrap().push(kernel);
    }
}

fn count_launches(work: impl FnOnce()) -> usize {
    let launches = Arc::new(Launches::default());
    let observation = LaunchObservation::new(launches.clone());
    work();
    drop(observation);
    launches.0.lock().unwrap().len()
}

/// The launches of a step that ends a round.
fn launches_of_a_step<M: Model>(trainer: Trainer<M>, nodes: usize) -> usize {
    let mut run = trainer.nodes(nodes).batch_size(4).clip_norm(1.0).start().unwrap();
    run.step().unwrap();
    count_launches(|| run.step().unwrap())
}

fn a_stacked_step_takes_no_more_launches_for_more_nodes(device: &Device) {
    let strategy = || Sparta::new(Selection::Random(0.5)).then(Diloco::new(2));
    let mlp = || {
        Trainer::new(mlp_config().init(0, device).unwrap(), regression(0..300, device), strategy())
    };
    let counts = [3, 16, 256].map(|nodes| launches_of_a_step(mlp(), nodes));
    assert!(counts[0] > 0 && counts.iter().all(|&count| count <= counts[0]), "mlp: {counts:?}");
    eprint!("mlp: {counts:?} ");

    let gpt = || Trainer::new(small_gpt().init(0, device).unwrap(), tokens(device), strategy());
    let counts = [3, 33].map(|nodes| launches_of_a_step(gpt(), nodes));
    assert!(counts[0] > 0 && counts[1] <= counts[0], "gpt: {counts:?}");
    eprint!("gpt: {counts:?} ");
}

/// Counts the launches of the strategy inside it, which takes the optimizer's step too.
struct Counted(Arc<dyn Strategy>, Arc<Mutex<usize>>);

impl Strategy for Counted {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.0.start(fleet)
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        *self.1.lock().unwrap() += count_launches(|| self.0.step(fleet, network).unwrap());
        Ok(())
    }
}

fn for_any_model_the_optimizer_and_the_communication_take_no_more_launches_for_more_nodes(
    device: &Device,
) {
    let (digits, mut config) =
        (data::digits(0.0, device).unwrap().train, CnnConfig::new([1, 8, 8], 10));
    (config.channels, config.hidden) = (vec![2], Vec::new());
    for (name, strategy) in strategies() {
        let [few, many] = [2, 5].map(|nodes| {
            let count = Arc::default();
            let trainer = Trainer::new(
                config.init(0, device).unwrap(),
                digits.clone(),
                Counted(strategy.clone(), Arc::clone(&count)),
            );
            trainer.nodes(nodes).batch_size(2).steps(5).clip_norm(1.0).train().unwrap();
            *count.lock().unwrap()
        });
        assert!(few > 0 && many == few, "{name}: {few} launches for 2 nodes, and {many} for 5");
    }
}

fn a_step_reads_nothing_back(device: &Device) {
    log::set_logger(&READ_BACKS).unwrap();
    log::set_max_level(log::LevelFilter::Trace);
    let read_backs = |work: &mut dyn FnMut()| {
        let before = READ_BACKS.0.load(Ordering::SeqCst);
        work();
        device.sync().unwrap();
        READ_BACKS.0.load(Ordering::SeqCst) - before
    };
    for (name, strategy) in strategies() {
        for skips in [false, true] {
            let mut run = trainer(strategy.clone(), device)
                .clip_norm(1.0)
                .skip_non_finite(skips)
                .start()
                .unwrap();
            assert_eq!(read_backs(&mut || step_to_end(&mut run).unwrap()), 0, "{name}");
            assert_eq!(
                read_backs(&mut || run.record().map(|_| ()).unwrap()),
                3,
                "{name}: the flag, the losses and the norms"
            );
        }
    }
    for entry in crate::contract::entries() {
        let mut run = entry.on_regression(device).start().unwrap();
        assert_eq!(read_backs(&mut || step_to_end(&mut run).unwrap()), 0, "{}", entry.name);
    }
    let mut run = Trainer::new(small_gpt().init(0, device).unwrap(), tokens(device), Ddp::new())
        .nodes(3)
        .batch_size(4)
        .start()
        .unwrap();
    assert_eq!(read_backs(&mut || run.step().unwrap()), 0, "gpt");
    log::set_max_level(log::LevelFilter::Off);
}

/// wgpu logs each buffer that it maps for the host to read.
struct ReadBacks(AtomicUsize);

static READ_BACKS: ReadBacks = ReadBacks(AtomicUsize::new(0));

impl log::Log for ReadBacks {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("wgpu_core")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata())
            && record.args().to_string().starts_with("Buffer::map_async")
        {
            self.0.fetch_add(1, Ordering::SeqCst);
        }
    }

    fn flush(&self) {}
}
