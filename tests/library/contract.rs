//! What every strategy must do. A new one joins with a line in [`entries`].

use std::sync::Arc;

use manynode::data::{self, Table};
use manynode::models::{CnnConfig, Mlp, MlpConfig};
use manynode::prelude::*;
use manynode::strategies::{
    AsyncDiloco, Consistency, DecoupledDiloco, Demo, DesLoc, FedAdam, Gossip, Islands, MtDao,
    Noloco, OverlappedDiloco, PowerSgd, Selector, ServerSgd, Split, StreamingDiloco, Topology,
    muloco, sparse_loco,
};
use manynode::{Aggregation, Compression, Failure, Optimizer};
use manynode_testkit::{On, Test, assert_close};

use crate::checkpoints::check_resume;
use crate::fixtures::{final_params, final_val_loss, regression, step_to_end, trainer};
use crate::recordings::flat_params;

/// The bytes of the 64-64-10 model.
const S: u64 = 4 * 4810;

pub(crate) struct Entry {
    pub(crate) name: &'static str,
    pub(crate) strategy: Arc<dyn Strategy>,
    pub(crate) optimizer: Arc<dyn Optimizer>,
    /// What 20 steps of that model send on `n` nodes, if there are several.
    bytes: fn(u64, &Fleet) -> u64,
    /// By how much a weight may differ from the CPU's on a GPU, and from one process's on several ranks.
    gpu_tolerance: f64,
    #[cfg_attr(not(feature = "mpi"), expect(dead_code))]
    pub(crate) rank_tolerance: f64,
}

/// For sums that are taken in another order.
pub(crate) const REORDERED: f64 = 1e-5;
/// A value on the edge between two levels may fall either way, which moves it by one level.
pub(crate) const ROUNDED: f64 = 1e-3;

fn rounded(entry: Entry) -> Entry {
    Entry { gpu_tolerance: ROUNDED, rank_tolerance: ROUNDED, ..entry }
}

fn entry(
    name: &'static str,
    strategy: impl Strategy + 'static,
    bytes: fn(u64, &Fleet) -> u64,
) -> Entry {
    Entry {
        name,
        strategy: Arc::new(strategy),
        optimizer: Arc::new(Adam::decoupled(3e-3)),
        bytes,
        gpu_tolerance: REORDERED,
        rank_tolerance: REORDERED,
    }
}

fn ring(n: u64, payload: u64) -> u64 {
    2 * (n - 1) * payload
}

fn gather(n: u64, payload: u64) -> u64 {
    n * (n - 1) * payload
}

fn masked(n: u64, fleet: &Fleet) -> u64 {
    let count =
        |step| Selection::Random(0.1).mask(step, fleet.key("sparta")).positions(4810).len() as u64;
    ring(n, 4 * (0..20).map(count).sum::<u64>())
}

#[rustfmt::skip]
pub(crate) fn entries() -> Vec<Entry> {
    let sparta = || Sparta::new(Selection::Random(0.1));
    let top_k = Compression::top_k(0.1, 4096);
    let (muloco, muon) = muloco(5);
    vec![
        entry("ddp", Ddp::new(), |n, _| 20 * ring(n, S)),
        rounded(entry("ddp-int2", Ddp::new().compression(Compression::bits(2).error_feedback(1.0)), |n, _| 20 * ring(n, 1203 + 19 * 8))),
        entry("ddp-top-k", Ddp::new().compression(top_k.error_feedback(1.0)), |n, _| 20 * gather(n, 4 * 482 + 615 + 90)),
        entry("fedavg", FedAvg::new(5), |n, _| 4 * ring(n, S)),
        rounded(entry("fedavg-int8", FedAvg::new(5).compression(Compression::bits(8)), |n, _| 4 * ring(n, 4810 + 19 * 8))),
        entry("islands", FedAvg::new(5).grouping(Islands::of(2)), |n, _| 4 * (n / 2) * ring(2, S)),
        entry("sampled-fedprox", FedAvg::new(5).participation(0.5).proximal(0.01), |n, _| 4 * 2 * n.div_ceil(2) * S),
        entry("fedadam", FedAdam::new(5), |n, _| 4 * ring(n, S)),
        entry("diloco", Diloco::new(5), |n, _| 4 * ring(n, S)),
        rounded(entry("diloco-bf16", Diloco::new(5).compression(Compression::bf16()), |n, _| 4 * ring(n, S / 2))),
        Entry { gpu_tolerance: ROUNDED, ..entry("diloco-fp4", Diloco::new(5).compression(Compression::fp4().error_feedback(1.0)), |n, _| 4 * ring(n, 2405 + 151)) },
        Entry { gpu_tolerance: ROUNDED, ..entry("ddp-sign", Ddp::new().compression(Compression::sign().error_feedback(1.0)), |n, _| 20 * ring(n, 602 + 19 * 4)) },
        entry("diloco-median", Diloco::new(5).aggregation(Aggregation::Median), |n, _| 4 * gather(n, S)),
        entry("ddp-clipped", Ddp::new().aggregation(Aggregation::ClippedMean(None)), |n, _| 20 * gather(n, S)),
        entry("sparta", sparta(), masked),
        entry("sparta-diloco", sparta().then(Diloco::new(5)), |n, fleet| masked(n, fleet) + 4 * ring(n, S)),
        entry("streaming-diloco", StreamingDiloco::new(10, 2).delay(2).mix(0.5), |n, _| 4 * ring(n, S / 2)),
        entry("streaming-by-layers", StreamingDiloco::new(4, 2).split(Split::Strided).delay(1), |n, _| 5 * ring(n, S)),
        rounded(entry("sparse-loco", sparse_loco(5, top_k.value_bits(2), 0.95, 1.0), |n, _| 4 * gather(n, (103 + 20 + 615) + (16 + 20 + 80) + (2 + 20 + 5) + (1 + 20 + 1)))),
        Entry { optimizer: Arc::new(muon), ..entry("muloco", muloco, |n, _| 4 * ring(n, S)) },
        entry("demo", Demo::new(), |n, _| 20 * gather(n, (128 + 48) + (128 + 40) + (128 + 24) + 40)),
        entry("power-sgd", PowerSgd::new(2), |n, _| 20 * ring(n, 4 * (2 * (128 + 74) + 74))),
        entry("power-sgd-late", PowerSgd::new(2).start_after(7), |n, _| 7 * ring(n, S) + 13 * ring(n, 4 * (2 * (128 + 74) + 74))),
        entry("gossip-ring", Gossip::new(Topology::Ring), |n, _| 20 * n * 2 * S),
        rounded(entry("gossip-exponential", Gossip::new(Topology::Exponential).compression(Compression::f16()), |n, _| 20 * n * S / 2)),
        entry("gossip-pairs", Gossip::new(Topology::Pairs).sync_every(2), |n, _| 10 * 2 * (n / 2) * S),
        entry("noloco", Noloco::new(5), |n, _| 4 * 2 * (n / 2) * S),
        entry("async-diloco", AsyncDiloco::new(5), |n, _| 4 * n * 2 * S),
        entry("des-loc", DesLoc::new(3).first_moment_every(8).second_moment_every(4), |n, _| (6 + 2 + 5) * ring(n, S)),
        entry("mt-dao", MtDao::new(5).betas(vec![0.99, 0.8]).weights(vec![0.5, 0.4]).first_moment_every(vec![12, 4]), |n, _| (4 + 1 + 5 + 5) * ring(n, S)),
        entry("eager-diloco", OverlappedDiloco::eager(5), |n, _| 4 * ring(n, S)),
        entry("delayed-diloco", OverlappedDiloco::delayed(4), |n, _| 5 * ring(n, S)),
        // The last of the four calls is answered, but the run ends before its merge.
        entry("decoupled-diloco", DecoupledDiloco::new(10, 2), |n, _| (4 + 3) * n * S / 2),
        entry("server-sync", ServerSgd::new(Consistency::Synchronous), |n, _| 20 * n * 2 * S),
        entry("server-async", ServerSgd::new(Consistency::Asynchronous), |n, _| 20 * n * 2 * S),
        entry("server-stale", ServerSgd::new(Consistency::Stale(1)), |n, _| 20 * n * 2 * S),
    ]
}

pub(crate) fn tests() -> Vec<Test> {
    type Check = fn(&Entry, &Device);
    let checks: [(&str, On, Check); 6] = [
        ("learns_the_digits", On::Cpu, learns_the_digits),
        ("repeats_and_resumes_exactly", On::Cpu, repeats_and_resumes_exactly),
        ("sends_the_bytes_of_its_closed_form", On::Cpu, sends_the_bytes_of_its_closed_form),
        ("survives_lost_nodes", On::Cpu, survives_lost_nodes),
        ("trains_a_cnn", On::Cpu, trains_a_cnn),
        ("matches_the_cpu", On::Gpu, matches_the_cpu),
    ];
    let tests_of = |entry: Arc<Entry>| {
        checks.map(|(check_name, on, check)| {
            let name = format!("{}::{}::{check_name}", module_path!(), entry.name);
            let entry = entry.clone();
            Test { name, on, body: Arc::new(move |device| check(&entry, device)) }
        })
    };
    entries().into_iter().map(Arc::new).flat_map(tests_of).collect()
}

impl Entry {
    pub(crate) fn on_digits(&self, device: &Device) -> Trainer<Mlp> {
        let digits = data::digits(0.2, device).unwrap();
        let model = MlpConfig::new(64, &[64], 10).init(0, device).unwrap();
        let validation: Table = digits.validation.unwrap();
        Trainer::new(model, digits.train, self.strategy.clone())
            .validation(validation)
            .optimizer(self.optimizer.clone())
    }

    pub(crate) fn on_regression(&self, device: &Device) -> Trainer<Mlp> {
        trainer(self.strategy.clone(), device).optimizer(self.optimizer.clone())
    }
}

fn accuracy(trainer: Trainer<Mlp>) -> f64 {
    trainer.train().unwrap().last.evaluation.unwrap().val_accuracy.unwrap()
}

fn learns_the_digits(entry: &Entry, device: &Device) {
    let accuracy = accuracy(entry.on_digits(device));
    assert!(accuracy >= 0.94, "{accuracy}");
}

/// Uneven, jittery nodes, of which one fails and returns and another is lost.
pub(crate) fn rough_cluster() -> Cluster {
    let cluster =
        Cluster::default().step_time(vec![0.1, 0.3, 0.15]).jitter(0.3).stragglers(0.1, 4.0);
    cluster.failure(Failure::new(0, 3).rejoin(7)).failure(Failure::new(2, 9))
}

fn repeats_and_resumes_exactly(entry: &Entry, device: &Device) {
    let trainer = || {
        entry.on_regression(device).validation(regression(60..70, device)).cluster(rough_cluster())
    };
    check_resume(entry.name, trainer, 1..12);
    assert_ne!(final_params(trainer()), final_params(trainer().seed(1)));
}

fn sends_the_bytes_of_its_closed_form(entry: &Entry, device: &Device) {
    for nodes in [1, 3, 16] {
        let mut run = match entry.on_digits(device).nodes(nodes).steps(200).start() {
            Err(refusal) if nodes == 1 && refusal.to_string().contains("island_size") => continue,
            started => started.unwrap(),
        };
        (0..20).for_each(|_| run.step().unwrap());
        let expected = if nodes == 1 { 0 } else { (entry.bytes)(nodes as u64, run.fleet()) };
        assert_eq!(run.record().unwrap().bytes_sent, expected, "{nodes} nodes");

        // Guessing gives 0.1. An outer momentum still swings in rounds this short, most of all in the loss.
        step_to_end(&mut run).unwrap();
        let accuracy = run.evaluate().unwrap().val_accuracy.unwrap();
        assert!(accuracy > 0.6, "{accuracy} on {nodes} nodes");
    }
}

fn survives_lost_nodes(entry: &Entry, device: &Device) {
    let cluster =
        Cluster::default().failure(Failure::new(0, 13)).failure(Failure::new(2, 28).rejoin(304));
    let accuracy = accuracy(entry.on_digits(device).cluster(cluster));
    assert!(accuracy >= 0.9, "{accuracy}");
}

/// Its tensors have four dimensions and awkward sizes, and it has running statistics.
fn trains_a_cnn(entry: &Entry, device: &Device) {
    let digits = data::digits(0.2, device).unwrap();
    let mut config = CnnConfig::new([1, 8, 8], 10);
    config.channels = vec![7, 6];
    config.hidden = vec![67];
    let trainer =
        Trainer::new(config.init(0, device).unwrap(), digits.train, entry.strategy.clone());
    let trainer = trainer.validation(digits.validation.unwrap()).optimizer(entry.optimizer.clone());
    let loss = final_val_loss(trainer.nodes(2).steps(60).batch_size(16));
    assert!(loss < 2.0, "{loss}");
}

fn matches_the_cpu(entry: &Entry, device: &Device) {
    let [gpu, cpu] = [device, &Device::flex()]
        .map(|device| entry.on_regression(device).cluster(rough_cluster()).train().unwrap());
    assert_eq!(
        (gpu.last.bytes_sent, gpu.last.sim_seconds),
        (cpu.last.bytes_sent, cpu.last.sim_seconds)
    );
    assert_close("params", &flat_params(&gpu.model), &flat_params(&cpu.model), entry.gpu_tolerance);
}
