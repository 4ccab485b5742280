//! On a GPU the cost of a step is its launches and read-backs, and both can be counted.

use std::sync::{Arc, Mutex};

use burn::cubecl::logging::{LaunchObservation, LaunchObserver};
use manynode::models::CnnConfig;
use manynode::prelude::*;
use manynode::{Precision, Result, data, layers};
use manynode_kernels::KernelFamily;
use manynode_testkit::{Test, tests};

use crate::fixtures::{mlp_config, regression, step_to_end, strategies, trainer};
use crate::language_models::{llama_trainer, small_llama};
use crate::models::{small_gpt, tokens};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Gpu: a_stacked_step_takes_no_more_launches_for_more_nodes,
        for_any_model_the_optimizer_and_the_communication_take_no_more_launches_for_more_nodes,
        half_precision_products_run_on_tensor_cores_if_there_are_any;
        Wgpu: a_step_reads_nothing_back,
        a_transformers_step_takes_at_most_25_launches_and_30_for_each_layer,
        a_transformers_step_uploads_only_its_indices,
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
    launched(work).len()
}

fn launched(work: impl FnOnce()) -> Vec<&'static str> {
    let launches = Arc::new(Launches::default());
    let observation = LaunchObservation::new(launches.clone());
    work();
    drop(observation);
    launches.0.lock().unwrap().clone()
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

    let digits = data::digits(0.0, device).unwrap().train;
    let cnn = || {
        Trainer::new(
            CnnConfig::new([1, 8, 8], 10).init(0, device).unwrap(),
            digits.clone(),
            strategy(),
        )
    };
    let counts = [3, 33].map(|nodes| launches_of_a_step(cnn(), nodes));
    assert!(counts[0] > 0 && counts[1] <= counts[0], "cnn: {counts:?}");
    eprint!("cnn: {counts:?} ");
}

/// Calls `measure` on a step between exchanges of each kind of transformer, and returns its results.
fn for_each_transformer(
    layers: usize,
    dropout: f64,
    device: &Device,
    measure: impl Fn(&mut dyn FnMut()) -> usize,
) -> [usize; 2] {
    fn third_step<M: Model>(
        trainer: Trainer<M>,
        measure: impl Fn(&mut dyn FnMut()) -> usize,
    ) -> usize {
        let mut run = trainer.nodes(2).batch_size(2).clip_norm(1.0).start().unwrap();
        (0..2).for_each(|_| run.step().unwrap());
        measure(&mut || run.step().unwrap())
    }

    let mut gpt = small_gpt();
    gpt.layers = layers;
    gpt.dropout = dropout;
    let mut llama = small_llama();
    llama.layers = layers;
    llama.dropout = dropout;
    llama.tie_embeddings = false;
    let gpt = Trainer::new(gpt.init(0, device).unwrap(), tokens(device), Diloco::new(2));
    [third_step(gpt, &measure), third_step(llama_trainer(&llama, device), &measure)]
}

fn a_transformers_step_takes_at_most_25_launches_and_30_for_each_layer(device: &Device) {
    for (layers, dropout) in [(1, 0.0), (1, 0.2), (4, 0.0), (4, 0.2)] {
        let counts = for_each_transformer(layers, dropout, device, |step| count_launches(step));
        eprint!("{layers} layers, dropout {dropout}: {counts:?} ");
        assert!(counts.iter().all(|count| (10 * layers..=25 + 30 * layers).contains(count)));
    }
}

fn half_precision_products_run_on_tensor_cores_if_there_are_any(device: &Device) {
    for precision in Precision::ALL.iter().copied().filter(|it| it.is_on(device)) {
        for side in [32, 256] {
            let ones = precision.cast(Tensor::<2>::ones([side, side], device));
            let weight = layers::Weight::from(ones.clone()).at(precision);
            // The first product of its kind is proved on a small case.
            let mut product = layers::linear(ones.clone(), weight.clone(), None);
            let kernels = launched(|| product = layers::linear(ones, weight, None));
            let expected = match KernelFamily::for_products(device, precision) {
                Some(KernelFamily::Hopper) => "::HopperProductKernel",
                Some(KernelFamily::Mma) => "::MmaProductKernel",
                Some(KernelFamily::Fragments) => "::FragmentsProductKernel",
                _ => "::ProductKernel",
            };
            assert!(kernels.len() == 1 && kernels[0].ends_with(expected), "{kernels:?}");
            assert!(product.try_into_vec_as::<f32>().unwrap().iter().all(|&it| it == side as f32));
        }
    }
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
    let digits = data::digits(0.0, device).unwrap().train;
    let mut config = CnnConfig::new([1, 8, 8], 10);
    config.channels = vec![2];
    config.hidden = Vec::new();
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
    let read_backs = |work: &mut dyn FnMut()| wgpu_calls("Buffer::map_async", device, work);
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
    assert_eq!(for_each_transformer(1, 0.2, device, read_backs), [0, 0]);
}

fn a_transformers_step_uploads_only_its_indices(device: &Device) {
    let uploads = |work: &mut dyn FnMut()| wgpu_calls("Queue::write_buffer", device, work);
    assert_eq!(uploads(&mut || drop(Tensor::<1>::from_floats([1.0, 2.0], device))), 1);
    // A kernel's scalars are written in the same way, unless an earlier launch had the same ones.
    // Dropout's keys are such scalars, and the log cannot tell them from uploads, so there is none.
    for_each_transformer(4, 0.0, device, uploads);
    assert_eq!(for_each_transformer(4, 0.0, device, uploads), [1, 1]);
}

/// How often `work` makes this call, going by wgpu's log.
fn wgpu_calls(call: &'static str, device: &Device, work: &mut dyn FnMut()) -> usize {
    static LOG: CallLog = CallLog(Mutex::new(Vec::new()));
    // A second test finds the logger set already.
    let _ = log::set_logger(&LOG);
    device.sync().unwrap();
    log::set_max_level(log::LevelFilter::Trace);
    work();
    device.sync().unwrap();
    log::set_max_level(log::LevelFilter::Off);
    let lines = std::mem::take(&mut *LOG.0.lock().unwrap());
    lines.iter().filter(|line| line.starts_with(call)).count()
}

struct CallLog(Mutex<Vec<String>>);

impl log::Log for CallLog {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("wgpu_core")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            self.0.lock().unwrap().push(record.args().to_string());
        }
    }

    fn flush(&self) {}
}
