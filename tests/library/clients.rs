//! Federated clients: data that names them, cohorts, and local epochs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use manynode::data::{DataKind, DataRequest, Examples, Table};
use manynode::models::{Mlp, MlpConfig};
use manynode::prelude::*;
use manynode::settings::{Section, Settings, toml};
use manynode::strategies::{FedAdam, Islands};
use manynode::{
    Checkpoints, Compression, Failure, NodeTime, Partition, Plan, Precision, Report, RunFolder,
};
use manynode_data::kinds;
use manynode_testkit::{Test, assert_close, tests};

use crate::checkpoints::check_resume;
use crate::fixtures::{PARAMS, assert_refused, final_params, mlp_config, regression, trainer};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: one_batch_of_each_client_is_a_step_on_all_their_rows;
        Cpu: a_cohort_of_all_nodes_is_plain_fedavg,
        each_round_has_the_epochs_of_its_own_clients_and_all_get_turns,
        a_client_starts_each_round_with_a_fresh_optimizer,
        only_the_cohort_is_charged_and_a_plan_says_the_same,
        a_cohort_resumes_to_the_same_bits,
        the_spread_of_accuracy_matches_a_worked_example,
        a_window_has_the_text_of_one_client_however_short,
        what_a_cohort_cannot_do_is_refused,
    ]
}

/// The rows of each client.
const SIZES: [usize; 12] = [1, 2, 9, 3, 1, 5, 4, 2, 7, 1, 6, 2];
const ROWS: usize = 43;

/// Clients with numbers that are not in a row.
fn population(device: &Device) -> Table {
    let rows_of = |(client, &size): (u32, &usize)| vec![10 * client + 3; size];
    let clients = (0..).zip(&SIZES).flat_map(rows_of).collect();
    regression(0..ROWS as u64, device).with_clients(clients).unwrap()
}

/// Twelve steps with batches of four.
pub(crate) fn federation(strategy: impl Strategy + 'static, device: &Device) -> Trainer<Mlp> {
    let model = mlp_config().init(0, device).unwrap();
    Trainer::new(model, population(device), strategy).steps(12).batch_size(4)
}

fn one_batch_of_each_client_is_a_step_on_all_their_rows(device: &Device) {
    let descent = |trainer: Trainer<Mlp>| {
        final_params(trainer.optimizer(Sgd::new(0.3)).steps(3))[..PARAMS].to_vec()
    };
    let whole = federation(Ddp::new(), device).partition(Partition::Iid).nodes(1);
    let expected = descent(whole.batch_size(ROWS));
    let by_epochs = FedAvg::default().local_epochs(1);
    let cases = [
        ("ddp", federation(Ddp::new(), device)),
        ("steps", federation(FedAvg::new(1), device)),
        ("drawn", federation(by_epochs.clone().clients_per_round(12), device)),
        ("in parts", federation(by_epochs, device).micro_batches(3)),
    ];
    // A GPU compiles kernels for each length of batch.
    let cases = cases.into_iter().skip(if *device == Device::flex() { 0 } else { 3 });
    for (name, trainer) in cases {
        assert_close(name, &descent(trainer.batch_size(9)), &expected, 1e-5);
    }
}

fn a_cohort_of_all_nodes_is_plain_fedavg(device: &Device) {
    let [drawn, plain] = [FedAvg::new(3).clients_per_round(3), FedAvg::new(3)]
        .map(|strategy| final_params(trainer(strategy, device).optimizer(Sgd::new(0.1))));
    assert_eq!(drawn, plain);
}

/// Notes the examples of each batch that is made.
struct Watched {
    table: Table,
    seen: Arc<Mutex<Vec<usize>>>,
}

impl Dataset for Watched {
    type Batch = Examples;

    fn examples(&self) -> usize {
        self.table.examples()
    }

    fn batch(&self, examples: &[usize], device: &Device) -> Examples {
        self.seen.lock().unwrap().extend(examples);
        self.table.batch(examples, device)
    }

    fn client(&self, example: usize) -> Option<usize> {
        self.table.client(example)
    }
}

fn each_round_has_the_epochs_of_its_own_clients_and_all_get_turns(device: &Device) {
    let table = population(device);
    let seen = Arc::new(Mutex::new(Vec::new()));
    let data = Watched { table: table.clone(), seen: seen.clone() };
    let strategy = FedAvg::default().clients_per_round(3).local_epochs(2);
    let model = mlp_config().init(0, device).unwrap();
    let mut run = Trainer::new(model, data, strategy).batch_size(4).start().unwrap();
    assert_eq!(run.fleet().params.rows(), 3);

    let mut turns = BTreeMap::<_, usize>::new();
    for _ in 0..400 {
        seen.lock().unwrap().clear();
        run.step().unwrap();
        let mut rows = seen.lock().unwrap().clone();
        rows.sort_unstable();
        let mut cohort = Vec::from_iter(rows.iter().map(|&row| table.client(row)));
        cohort.dedup();
        let own_rows = (0..ROWS).filter(|&row| cohort.contains(&table.client(row)));
        assert_eq!(rows, Vec::from_iter(own_rows.flat_map(|row| [row, row])));
        assert_eq!(cohort.len(), 3);
        cohort.into_iter().for_each(|client| *turns.entry(client).or_default() += 1);
    }
    // The mean is 100, and the deviation 8.7.
    assert!(turns.len() == 12 && turns.values().all(|it| (70..130).contains(it)), "{turns:?}");
}

fn a_client_starts_each_round_with_a_fresh_optimizer(device: &Device) {
    let train = |model: Mlp, strategy: FedAvg, steps| {
        let trainer = Trainer::new(model, regression(0..4, device), strategy);
        trainer.nodes(1).batch_size(4).shuffle(false).optimizer(Adam::new(0.05)).steps(steps)
    };
    let initial = || mlp_config().init(0, device).unwrap();
    let after_one_round = train(initial(), FedAvg::new(3), 3).train().unwrap().model;
    assert_eq!(
        final_params(train(initial(), FedAvg::new(3).clients_per_round(1), 6)),
        final_params(train(after_one_round, FedAvg::new(3), 3))
    );
}

fn only_the_cohort_is_charged_and_a_plan_says_the_same(device: &Device) {
    let steady = Cluster::default().step_time(1.0).latency(0.0).bandwidth(f64::INFINITY);
    for size in [1, 5] {
        let strategy = FedAvg::new(3).clients_per_round(size);
        let outcome = federation(strategy, device).cluster(steady.clone()).train().unwrap();
        assert_eq!(outcome.last.bytes_sent, (4 * size * 2 * 4 * PARAMS) as u64);
        assert_eq!(outcome.last.sim_seconds, 12.0);
        assert_eq!(NodeTime::utilisation(&outcome.node_times), Some(1.0));
    }
    // The largest client takes three steps for each epoch.
    let everyone = federation(FedAvg::default().local_epochs(2), device).cluster(steady);
    assert_eq!(everyone.train().unwrap().last.sim_seconds, 12.0 * 6.0);

    let rough = Cluster::default().jitter(0.3);
    let by_epochs = FedAvg::default().clients_per_round(5).local_epochs(2);
    for (strategy, cluster) in [
        (FedAvg::new(3).clients_per_round(1), rough.clone()),
        (FedAvg::new(3).clients_per_round(5), rough.clone().failure_rate(0.1, 50)),
        (by_epochs.clone(), Cluster::default()),
        (by_epochs.clone(), rough.clone().quorum(3)),
        (by_epochs, rough.clone().failure_rate(0.2, 0)),
    ] {
        let last =
            federation(strategy.clone(), device).cluster(cluster.clone()).train().unwrap().last;
        let plan = Plan::new(&[vec![PARAMS]], SIZES.len(), 12, cluster).shards(SIZES.into(), 4);
        let estimate = plan.estimate(&strategy).unwrap();
        assert_eq!(estimate.bytes_sent, last.bytes_sent as f64);
        assert_close("seconds", &[estimate.sim_seconds], &[last.sim_seconds], 1e-9);
    }

    let report = |cluster| {
        let folder = tempfile::tempdir().unwrap();
        let lone = federation(FedAvg::new(3).clients_per_round(1), device).cluster(cluster);
        RunFolder::new(folder.path()).train("lone", lone, &mut []).unwrap();
        Report::of(&[folder.path().to_owned()]).unwrap().retime(|it| it.latency(0.5)).unwrap()
    };
    let seconds =
        report(Cluster::default().bandwidth(f64::INFINITY)).standings()[0].sim_seconds.unwrap();
    assert_close("timed again", &[seconds], &[12.0 * 0.1 + 4.0 * 2.0 * 0.5], 1e-9);
}

fn a_cohort_resumes_to_the_same_bits(device: &Device) {
    let drawn = || FedAvg::new(5).clients_per_round(4);
    let prox = || drawn().proximal(0.1).compression(Compression::bits(8));
    let dropouts = || Cluster::default().jitter(0.3).failure_rate(0.05, 50).quorum(3);
    let by_epochs = || FedAdam::default().clients_per_round(4).local_epochs(2);
    let stops = [2, 5, 7];
    check_resume("steps", || federation(prox(), device).cluster(dropouts()), stops);
    check_resume("epochs", || federation(by_epochs(), device).cluster(dropouts()), stops);
    check_resume("f16", || federation(drawn(), device).precision(Precision::F16), stops);

    let folder = tempfile::tempdir().unwrap();
    let checkpoints = || Checkpoints::open(folder.path()).unwrap();
    let mut run = federation(FedAvg::new(5), device).start().unwrap();
    run.checkpoint_to(checkpoints()).unwrap();
    run.train(&mut []).unwrap();
    let mut run = federation(drawn(), device).start().unwrap();
    assert_refused(run.resume_from(checkpoints()), "had no `strategy.clients_per_round`");
}

fn the_spread_of_accuracy_matches_a_worked_example(device: &Device) {
    let model = MlpConfig::new(1, &[2], 2).init(0, device).unwrap();
    let outputs = model.forward(Tensor::zeros([1, 1], device), &Pass::inference());
    let guess = outputs.argmax(1).into_data().iter::<i64>().next().unwrap() as u32;
    // The model is right on 3 of 4, none of 1, 1 of 2, and 1 of 1.
    let rows =
        [(0, true), (1, false), (0, true), (2, true), (0, false), (3, true), (2, false), (0, true)];
    let classes = rows.map(|(_, is_right)| if is_right { guess } else { 1 - guess });
    let table = Table::of_classes(vec![0.0; 8], classes.into(), device).unwrap();
    let table = table.with_clients(rows.map(|(client, _)| client).into()).unwrap();
    let run = Trainer::new(model, table.clone(), Ddp::new()).validation(table).start().unwrap();

    let evaluation = run.evaluate().unwrap();
    let spread = evaluation.client_accuracy.unwrap();
    assert_eq!(evaluation.val_accuracy, Some(0.625));
    assert_close(
        "spread",
        &[spread.mean, spread.std, spread.p10, spread.median, spread.p90],
        &[0.5625, (35.0_f64 / 256.0).sqrt(), 0.15, 0.625, 0.925],
        1e-12,
    );
}

fn a_window_has_the_text_of_one_client_however_short(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("posts.jsonl");
    let lines = [
        r#"{"user": "ann", "text": "abc"}"#,
        r#"{"user": "nobody", "text": null}"#,
        r#"{"user": 7, "text": "x"}"#,
        r#"{"user": "ann", "text": "de"}"#,
    ];
    std::fs::write(&path, lines.join("\n")).unwrap();
    let mut given: toml::Table =
        "client = 'user'\ntokenizer = 'bytes'\nvalidation = 0".parse().unwrap();
    given.insert("path".into(), path.to_str().unwrap().into());
    let kind = Section::read(given, |section| kinds::Text::default().read_settings(section)).value;
    let windows = kind.load_for(&DataRequest::new(device, Some(4), 1)).unwrap().train;

    let window = |example| {
        let batch = windows.batch(&[example], device);
        let tokens = Tensor::cat(vec![batch.inputs.narrow(1, 0, 1), batch.targets], 1).into_data();
        let text = String::from_iter(tokens.iter::<i64>().map(|token| char::from(token as u8)));
        format!("{}: {text}", windows.client(example).unwrap())
    };
    let all = Vec::from_iter((0..windows.examples()).map(window));
    assert_eq!(all, ["0: abc\nd", "0: de\nab", "1: x\nx\nx"]);
}

fn what_a_cohort_cannot_do_is_refused(device: &Device) {
    let drawn = || FedAvg::new(3).clients_per_round(4);
    for (strategy, expected) in [
        (FedAvg::new(3).clients_per_round(13), "from 1 to 12"),
        (FedAvg::new(3).clients_per_round(0), "from 1 to 12"),
        (FedAvg::new(3).local_epochs(0), "`strategy.local_epochs`"),
        (drawn().participation(0.5), "`strategy.participation`"),
        (drawn().grouping(Islands::of(2)), "islands"),
        (drawn().compression(Compression::bits(8).error_feedback(1.0)), "error_feedback"),
    ] {
        assert_refused(federation(strategy, device).start(), expected);
    }
    for (cluster, expected) in [
        (Cluster::default().step_time(vec![1.0; 4]), "`cluster.step_time` cannot tell nodes apart"),
        (Cluster::default().failure(Failure::new(0, 2)), "`cluster.failures` cannot tell"),
        (Cluster::default().quorum(5), "from 1 to 4"),
    ] {
        assert_refused(federation(drawn(), device).cluster(cluster).start(), expected);
    }
    assert_refused(federation(drawn(), device).nodes(5).start(), "clients in the data, 12");
    assert_refused(
        trainer(Ddp::new(), device).partition(Partition::Clients).start(),
        "with clients",
    );
}
