//! Nodes that work a group at a time, while the others wait, give what they give together.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use manynode::data::{self, Table};
use manynode::models::{CnnConfig, Mlp, MlpConfig};
use manynode::prelude::*;
use manynode::strategies::{muloco, sparse_loco};
use manynode::{
    Checkpoints, Compression, Error, Exchange, Optimizer, Order, Outcome, Placement, Precision,
};
use manynode_kernels::Storage;
use manynode_testkit::{On, Test, assert_close, peak_device_bytes, tests, values};

use crate::contract::{Entry, entries, rough_cluster};
use crate::fixtures::{INPUTS, OUTPUTS, assert_refused, in_order, regression};
use crate::recordings::flat_params;

const NODES: usize = 5;

pub(crate) fn tests() -> Vec<Test> {
    let mut tests = tests![
        Both: a_step_that_one_node_spoils_is_skipped_on_all;
        Cpu: the_first_nan_is_named_whichever_group_meets_it,
        the_loss_scale_and_running_statistics_move_as_they_do_together,
        clients_with_local_epochs_give_the_same_bits,
        a_run_that_is_killed_in_mid_round_resumes_in_any_memory,
        only_a_plain_mean_lets_the_nodes_share_a_replica,
        an_exchange_that_reads_the_gradients_keeps_them,
        nodes_join_and_leave_as_they_do_together,
        groups_in_the_cache_give_the_bits_of_single_steps,
        no_more_waits_than_was_announced,
        what_cannot_wait_either_is_refused_with_a_size_that_fits;
        Gpu: a_gpu_gives_what_it_gives_with_all_nodes_on_it,
    ];
    tests.extend(entries().into_iter().map(|entry| Test {
        name: format!("{}::{}::gives_the_same_bits", module_path!(), entry.name),
        on: On::Cpu,
        body: Arc::new(move |device| gives_the_same_bits(&entry, device)),
    }));
    tests
}

/// They count the memory of the whole process.
pub(crate) fn lone_tests() -> Vec<Test> {
    tests![Gpu: the_devices_memory_does_not_grow_with_the_nodes]
}

fn model(hidden: &[usize], device: &Device) -> Mlp {
    MlpConfig::new(INPUTS, hidden, OUTPUTS).init(0, device).unwrap()
}

/// Its logs and evaluations fall both inside rounds of five steps and on their ends.
fn trainer_on(data: Table, strategy: impl Strategy + 'static, device: &Device) -> Trainer<Mlp> {
    let trainer = Trainer::new(model(&[200], device), data, strategy);
    let trainer = trainer.validation(regression(900..910, device)).log_every(10).eval_every(14);
    let trainer = trainer.schedule(Schedule::cosine(0.1).warmup_steps(3));
    trainer.nodes(NODES).steps(16).batch_size(4).optimizer(Adam::decoupled(0.02))
}

fn trainer(strategy: impl Strategy + 'static, device: &Device) -> Trainer<Mlp> {
    trainer_on(regression(0..100, device), strategy, device)
}

/// The trainer with a little less memory than its nodes need together.
fn cramped<M: Model>(trainer: &impl Fn() -> Trainer<M>, folder: &Path) -> Trainer<M> {
    let within = |bytes| trainer().memory(bytes).spill_folder(folder);
    let mut bytes = u64::MAX;
    // A GPU first tries smaller passes.
    loop {
        let arrangement = within(bytes).start().unwrap().arrangement().clone();
        if arrangement.overflow.is_some() {
            return within(bytes);
        }
        bytes = arrangement.device_bytes - 1;
    }
}

/// Every figure that a run logs, to the last digit.
fn records<M>(outcome: &Outcome<M>) -> String {
    format!("{:#?} {:#?} {:?}", outcome.history, outcome.last, outcome.node_times)
}

/// Returns the order in which the nodes worked, and what came of it.
#[track_caller]
fn assert_same_when_cramped<M: Model>(trainer: impl Fn() -> Trainer<M>) -> (Order, Outcome<M>) {
    let folder = tempfile::tempdir().unwrap();
    let run = cramped(&trainer, folder.path()).start().unwrap();
    let arrangement = run.arrangement().clone();
    assert!(arrangement.overflow.is_some() && arrangement.group_nodes < run.fleet().nodes());
    let actual = run.train(&mut []).unwrap();
    let expected = trainer().train().unwrap();
    for (actual, expected) in records(&actual).lines().zip(records(&expected).lines()) {
        assert_eq!(actual, expected, "{arrangement}");
    }
    assert!(flat_params(&actual.model) == flat_params(&expected.model), "{arrangement}");
    (arrangement.order, actual)
}

fn gives_the_same_bits(entry: &Entry, device: &Device) {
    let healthy = || trainer(entry.strategy.clone(), device).optimizer(entry.optimizer.clone());
    let (order, _) = assert_same_when_cramped(healthy);
    assert_eq!(order == Order::Rounds, entry.strategy.communication().is_some());
    let rough = || rough_cluster().step_time(vec![0.1, 0.3, 0.15, 0.1, 0.2]);
    assert_same_when_cramped(|| healthy().clip_norm(0.5).cluster(rough()));
}

/// As one of several ranks: whether its own nodes wait, or those of others, changes no bit.
#[cfg(feature = "mpi")]
pub(crate) fn compare_as_rank(rank: usize) {
    let device = &Device::flex();
    let folder = tempfile::tempdir().unwrap();
    let compare = |name: &str, trainer: &dyn Fn() -> Trainer<Mlp>| {
        let result = |outcome: Outcome<Mlp>| (records(&outcome), flat_params(&outcome.model));
        let expected = result(trainer().train().unwrap());
        for is_cramped in [true, rank == 1] {
            let cramped = cramped(&trainer, folder.path());
            let actual = if is_cramped { cramped } else { trainer() }.train().unwrap();
            assert!(result(actual) == expected, "{name}");
        }
    };
    for entry in entries().into_iter().filter(|entry| !entry.strategy.is_asynchronous()) {
        let healthy = || trainer(entry.strategy.clone(), device).optimizer(entry.optimizer.clone());
        let rough = || rough_cluster().step_time(vec![0.1, 0.3, 0.15, 0.1, 0.2]);
        compare(entry.name, &|| healthy().clip_norm(0.5).cluster(rough()));
    }
    for (order, strategy) in one_strategy_for_each_order() {
        let skipping =
            || spoiled(&[(4, 2), (0, 3)], strategy.clone(), device).skip_non_finite(true);
        compare(&format!("skipping under {order:?}"), &skipping);
    }
}

/// Each node reads sixteen batches in order, of which the `spoiled` ones, by node and step, have a NaN.
fn spoiled(
    spoiled: &[(usize, usize)],
    strategy: Arc<dyn Strategy>,
    device: &Device,
) -> Trainer<Mlp> {
    let examples = NODES * 16 * 4;
    let mut inputs = values(1, examples * INPUTS);
    for &(node, step) in spoiled {
        inputs[(node * 16 + step - 1) * 4 * INPUTS] = f32::NAN;
    }
    let data = Table::of_values(examples, inputs, values(2, examples * OUTPUTS), device).unwrap();
    in_order(trainer_on(data, strategy, device))
}

fn one_strategy_for_each_order() -> [(Order, Arc<dyn Strategy>); 3] {
    let compressed = Ddp::new().compression(Compression::bits(8).error_feedback(1.0));
    [
        (Order::Rounds, Arc::new(Diloco::new(5))),
        (Order::OneReplica, Arc::new(Ddp::new())),
        (Order::Steps, Arc::new(compressed)),
    ]
}

fn a_step_that_one_node_spoils_is_skipped_on_all(device: &Device) {
    for (order, strategy) in one_strategy_for_each_order() {
        let trainer = || {
            let trainer = spoiled(&[(4, 2), (0, 3), (2, 3), (1, 10)], strategy.clone(), device);
            trainer.skip_non_finite(true).clip_norm(0.5)
        };
        if *device == Device::flex() {
            assert_eq!(assert_same_when_cramped(trainer).0, order);
        }
        let folder = tempfile::tempdir().unwrap();
        let actual = cramped(&trainer, folder.path()).train().unwrap();
        let expected = flat_params(&trainer().train().unwrap().model);
        assert_eq!(actual.last.skipped_steps, 3);
        assert_close("params", &flat_params(&actual.model), &expected, crate::contract::ROUNDED);
    }
}

fn the_first_nan_is_named_whichever_group_meets_it(device: &Device) {
    for (_, strategy) in one_strategy_for_each_order() {
        let trainer = || spoiled(&[(0, 4), (4, 3), (3, 3), (1, 7)], strategy.clone(), device);
        let folder = tempfile::tempdir().unwrap();
        let error = cramped(&trainer, folder.path()).train().unwrap_err();
        assert!(matches!(error, Error::Diverged { node: 3, step: 3, .. }), "{error}");
    }
}

fn the_loss_scale_and_running_statistics_move_as_they_do_together(device: &Device) {
    let digits = data::digits(0.02, device).unwrap();
    let mut config = CnnConfig::new([1, 8, 8], 10);
    config.dropout = 0.2;
    let strategies: [Arc<dyn Strategy>; 2] = [Arc::new(Diloco::new(4)), Arc::new(Ddp::new())];
    for strategy in strategies {
        let (_, outcome) = assert_same_when_cramped(|| {
            let model = config.init(0, device).unwrap();
            let trainer = Trainer::new(model, digits.train.clone(), strategy.clone());
            let trainer = trainer.validation(digits.validation.clone().unwrap());
            trainer
                .nodes(3)
                .batch_size(2)
                .steps(9)
                .precision(Precision::F16)
                .optimizer(Adam::new(0.3))
        });
        assert!(outcome.last.skipped_steps > 0, "the loss scale must move");
    }
    let (order, outcome) = assert_same_when_cramped(|| {
        trainer(Ddp::new(), device).precision(Precision::F16).optimizer(Adam::new(0.3))
    });
    assert!(order == Order::OneReplica && outcome.last.skipped_steps > 0);
}

fn clients_with_local_epochs_give_the_same_bits(device: &Device) {
    let strategy = || FedAvg::new(1).local_epochs(2_u64).clients_per_round(NODES).proximal(0.1);
    assert_same_when_cramped(|| {
        trainer_on(regression(0..100, device), strategy(), device).nodes(8).batch_size(3).steps(4)
    });
}

fn a_run_that_is_killed_in_mid_round_resumes_in_any_memory(device: &Device) {
    let sparse = sparse_loco(5, Compression::top_k(0.1, 4096).value_bits(2), 0.95, 1.0);
    let strategies = one_strategy_for_each_order().map(|(_, strategy)| strategy);
    for strategy in strategies.into_iter().chain([Arc::new(sparse) as Arc<dyn Strategy>]) {
        let trainer = || trainer(strategy.clone(), device);
        let expected = trainer().train().unwrap();
        let [spill, folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        // Each leg dies at its first log after a checkpoint, and loses the steps since that.
        let leg = |trainer: Trainer<Mlp>, death: u64| {
            let mut run = trainer.start().unwrap();
            let resumed = run.resume_from(Checkpoints::open(folder.path()).unwrap().every(4));
            let mut killer = |record: &manynode::Record| match record.step == death {
                true => Err(Error::Contract("killed".into())),
                false => Ok(ControlFlow::Continue(())),
            };
            (resumed.unwrap().step, run.train(&mut [&mut killer]))
        };
        assert!(leg(cramped(&trainer, spill.path()), 10).1.is_err());
        assert!(matches!(leg(trainer(), 14), (8, Err(_))));
        let (step, actual) = leg(cramped(&trainer, spill.path()), 0);
        let actual = actual.unwrap();
        assert_eq!((step, records(&actual)), (12, records(&expected)));
        assert!(flat_params(&actual.model) == flat_params(&expected.model));
    }
}

/// Steps with the mean of the gradients' signs, and hides that from the exchange.
struct Signs;

impl Strategy for Signs {
    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> manynode::Result<()> {
        if fleet.gradients.has_values() {
            fleet.gradients.map(|gradients| gradients.sign())?;
        }
        fleet.step_with_mean(network, &Exchange::everyone())
    }

    fn steps_with_mean(&self) -> bool {
        true
    }
}

fn only_a_plain_mean_lets_the_nodes_share_a_replica(device: &Device) {
    assert_eq!(assert_same_when_cramped(|| trainer(Signs, device)).0, Order::Steps);
    let uneven = || trainer(Ddp::new(), device).batch_sizes(vec![4, 1, 2, 4, 3]);
    assert_eq!(assert_same_when_cramped(uneven).0, Order::OneReplica);
}

/// Averages the weights after a further step along the last gradient.
struct LookAhead;

impl Communication for LookAhead {
    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(5)
    }

    fn communicate(
        &self,
        fleet: &mut Fleet,
        network: &mut dyn Collectives,
    ) -> manynode::Result<()> {
        fleet.params.combine(1.0, -0.1, &fleet.gradients)?;
        network.all_reduce(&mut fleet.params, &Exchange::everyone())
    }
}

fn an_exchange_that_reads_the_gradients_keeps_them(device: &Device) {
    assert_eq!(assert_same_when_cramped(|| trainer(LookAhead, device)).0, Order::Steps);
}

fn nodes_join_and_leave_as_they_do_together(device: &Device) {
    for (_, strategy) in one_strategy_for_each_order() {
        let [actual, expected] = [true, false].map(|is_cramped| {
            let [spill, folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
            let [.., last] = [(4, 7), (6, 12), (3, 16)].map(|(nodes, steps)| {
                let trainer = || trainer(strategy.clone(), device).nodes(nodes).steps(steps);
                let trainer = if is_cramped { cramped(&trainer, spill.path()) } else { trainer() };
                let mut run = trainer.start().unwrap();
                run.resume_from(Checkpoints::open(folder.path()).unwrap().resizable()).unwrap();
                run.train(&mut []).unwrap()
            });
            (records(&last), flat_params(&last.model))
        });
        assert!(actual == expected);
    }
}

fn groups_in_the_cache_give_the_bits_of_single_steps(device: &Device) {
    let start = || {
        let model = model(&[256, 256], device);
        let trainer = Trainer::new(model, regression(0..90, device), FedAvg::new(16).proximal(0.1));
        let cluster = rough_cluster().step_time(0.1);
        trainer
            .nodes(9)
            .batch_size(2)
            .steps(17)
            .log_every(20)
            .clip_norm(0.5)
            .cluster(cluster)
            .start()
    };
    let in_groups = start().unwrap();
    let arrangement = in_groups.arrangement();
    assert!(arrangement.order == Order::Rounds && arrangement.overflow.is_none());
    // With more threads, rounds as short as these would not be taken in groups.
    let threads = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    let actual = threads.install(|| in_groups.train(&mut [])).unwrap();
    // A single step is taken by all nodes together.
    let mut stepped = start().unwrap();
    (0..17).for_each(|_| stepped.step().unwrap());
    let expected = stepped.train(&mut []).unwrap();
    assert_eq!(actual.last.train_loss, expected.last.train_loss);
    assert_eq!(actual.last.grad_norm, expected.last.grad_norm);
    assert!(flat_params(&actual.model) == flat_params(&expected.model));
}

/// The model is just large enough for its strategy to be rehearsed.
fn no_more_waits_than_was_announced(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let mut excesses = Vec::new();
    for entry in entries() {
        let trainer = || {
            let data = regression(0..100, device);
            let trainer = Trainer::new(model(&[460, 460], device), data, entry.strategy.clone());
            trainer.optimizer(entry.optimizer.clone()).nodes(NODES).steps(11).batch_size(1)
        };
        let mut run = cramped(&trainer, folder.path()).start().unwrap();
        let checkpoints = tempfile::tempdir().unwrap();
        run.checkpoint_to(Checkpoints::open(checkpoints.path()).unwrap()).unwrap();
        let overflow = run.arrangement().overflow.clone().unwrap();
        let waiting = run.fleet().params.waiting().unwrap().clone();
        run.train(&mut []).unwrap();
        let announced = overflow.host_bytes + overflow.file_bytes;
        let share = waiting.usage().peak as f64 / announced as f64;
        excesses.extend((share > 1.0).then_some((entry.name, share)));
    }
    assert_eq!(excesses, []);
}

fn what_cannot_wait_either_is_refused_with_a_size_that_fits(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let sized = |hidden: usize| {
        let data = regression(0..1000, device);
        let trainer = Trainer::new(model(&[hidden], device), data, Diloco::new(5)).batch_size(1);
        trainer.memory(1_000_000).spill_folder(folder.path())
    };
    let number_after = |words: &str, trainer: Trainer<Mlp>| -> usize {
        let refusal = trainer.start().err().unwrap().to_string();
        let rest = refusal.split_once(words).unwrap_or_else(|| panic!("{refusal}")).1;
        rest.split([' ', '`']).next().unwrap().parse().unwrap()
    };
    let hidden = number_after("A model of ", sized(10_000)) / (INPUTS + 1 + OUTPUTS) - 1;
    assert!(sized(hidden).start().is_ok() && sized(2 * hidden).start().is_err());

    for placement in [Placement::Device, Placement::Host] {
        let on = |nodes| sized(50).nodes(nodes).optimizer_state(placement);
        let nodes = number_after("`nodes = ", on(1000));
        assert!(on(nodes).start().is_ok() && on(nodes + 1).start().is_err());
    }
    let on_host = sized(50).nodes(100).optimizer_state(Placement::Host);
    assert_refused(on_host.start(), "by taking turns");

    let file = folder.path().join("file");
    std::fs::write(&file, "").unwrap();
    assert_refused(sized(50).spill_folder(file.join("below")).start(), "must be a folder");
}

/// The strategies that large models are usually trained with.
fn usual_entries() -> impl Iterator<Item = Entry> {
    let usual = ["diloco", "sparse-loco", "muloco", "fedavg", "ddp"];
    entries().into_iter().filter(move |entry| usual.contains(&entry.name))
}

fn a_gpu_gives_what_it_gives_with_all_nodes_on_it(device: &Device) {
    for Entry { name, strategy, optimizer, .. } in usual_entries() {
        let trainer = || trainer(strategy.clone(), device).optimizer(optimizer.clone()).steps(6);
        let folder = tempfile::tempdir().unwrap();
        let run = cramped(&trainer, folder.path()).start().unwrap();
        let [actual, expected] = [run.train(&mut []), trainer().train()].map(Result::unwrap);
        assert_eq!(actual.last.bytes_sent, expected.last.bytes_sent, "{name}");
        assert_close(name, &flat_params(&actual.model), &flat_params(&expected.model), 1e-5);
    }
}

fn the_devices_memory_does_not_grow_with_the_nodes(device: &Device) {
    let sparse = sparse_loco(1, Compression::top_k(0.1, 4096).value_bits(2), 0.95, 1.0);
    let (muloco, muon) = muloco(1);
    let adam = || Arc::new(Adam::decoupled(0.02));
    assert_same_peak("diloco", Arc::new(Diloco::new(1)), adam(), device);
    assert_same_peak("sparse-loco", Arc::new(sparse), adam(), device);
    assert_same_peak("muloco", Arc::new(muloco), Arc::new(muon), device);
    assert_same_peak("fedavg", Arc::new(FedAvg::new(1)), adam(), device);
    assert_same_peak("ddp", Arc::new(Ddp::new()), adam(), device);
}

fn assert_same_peak(
    name: &str,
    strategy: Arc<dyn Strategy>,
    optimizer: Arc<dyn Optimizer>,
    device: &Device,
) {
    let folder = tempfile::tempdir().unwrap();
    let trainer = || {
        let trainer =
            Trainer::new(model(&[16, 8192], device), regression(0..100, device), strategy.clone());
        trainer.optimizer(optimizer.clone()).nodes(3).batch_size(1).steps(2)
    };
    let [few, many] = [3, 24].map(|nodes| {
        let trainer = cramped(&trainer, folder.path()).nodes(nodes);
        peak_device_bytes(device, || drop(trainer.train().unwrap()))
    });
    // A node's weights, gradients and moments take 2.8 MB.
    assert!(few > 2_000_000 && many * 10 <= few * 12, "{name}: {few} bytes, and then {many}");
}
