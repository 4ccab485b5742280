//! What must hold for any strategy on any cluster, tried on cases that are drawn from a seed.

use std::sync::Arc;

use manynode::models::Mlp;
use manynode::prelude::*;
use manynode::strategies::{
    AsyncDiloco, Consistency, DecoupledDiloco, Demo, DesLoc, FedAdam, Gossip, Islands, Noloco,
    OverlappedDiloco, PowerSgd, ServerSgd, StreamingDiloco, Topology,
};
use manynode::{
    AllGather, AllReduce, Compression, Failure, NodeTime, Outcome, Overheads, Placement, Plan,
};
use manynode_testkit::{Test, assert_close, tests};
use manynode_train::internals::network;
use manynode_train::workflow::{Supervision, Workflow};

use crate::dice::Dice;
use crate::fixtures::{INPUTS, OUTPUTS, step_to_end, trainer};

pub(crate) fn tests() -> Vec<Test> {
    tests![Cpu: time_never_falls, a_plan_equals_training, timing_again_equals_training]
}

const CASES: u64 = 100;

/// A run, without its cluster.
struct Case {
    strategy: Arc<dyn Strategy>,
    takes_deadline: bool,
    placement: Placement,
    clips: bool,
    nodes: usize,
    steps: u64,
    seed: u64,
}

impl Case {
    fn draw(dice: &Dice) -> Self {
        let nodes = 2 + dice.below(5) as usize;
        let takes_deadline = dice.one_in(2);
        let strategy =
            if takes_deadline { one_mean_strategy(dice) } else { other_strategy(dice, nodes) };
        let is_sharded = strategy.steps_with_mean() && dice.one_in(2);
        Self {
            strategy,
            takes_deadline: takes_deadline && !is_sharded,
            placement: if is_sharded { Placement::Sharded } else { Placement::Device },
            clips: dice.one_in(2),
            nodes,
            steps: 1 + dice.below(24),
            seed: dice.below(1000),
        }
    }

    fn trainer(&self, cluster: &Cluster, device: &Device) -> Trainer<Mlp> {
        let trainer = trainer(self.strategy.clone(), device)
            .nodes(self.nodes)
            .steps(self.steps)
            .seed(self.seed)
            .optimizer_state(self.placement)
            .cluster(cluster.clone())
            .log_every(1);
        if self.clips { trainer.clip_norm(1.0) } else { trainer }
    }

    /// Sometimes gives the cluster a deadline or a quorum.
    fn with_closing(&self, mut cluster: Cluster, dice: &Dice) -> Cluster {
        if self.takes_deadline && dice.one_in(2) {
            cluster = cluster.quorum(1 + dice.below(self.nodes as u64) as usize);
        }
        if self.takes_deadline && dice.one_in(3) {
            cluster = cluster.deadline(dice.pick(&[0.0, 0.2, 3.0]));
        }
        if self.takes_deadline && dice.one_in(3) {
            cluster = cluster.adaptive_deadline(dice.pick(&[1.1, 2.0]));
        }
        cluster
    }

    /// Sometimes lets nodes fail. One node never does, so that the run ends.
    fn failures(&self, dice: &Dice) -> Vec<Failure> {
        let spared = dice.below(self.nodes as u64) as usize;
        let failure = |_| {
            let node = (spared + 1 + dice.below(self.nodes as u64 - 1) as usize) % self.nodes;
            let step = 1 + dice.below(self.steps + 2);
            Failure::new(node, step).rejoin(step + dice.pick(&[1, 3, 8, 99]))
        };
        let count = if self.placement == Placement::Sharded { 0 } else { dice.below(4) };
        (0..count).map(failure).collect()
    }
}

fn compression(dice: &Dice) -> Compression {
    let none = Compression::default();
    dice.pick(&[none, none, Compression::bits(4), Compression::top_k(0.2, 64)])
}

/// A strategy in whose rounds all nodes wait for one mean.
fn one_mean_strategy(dice: &Dice) -> Arc<dyn Strategy> {
    let every = 1 + dice.below(6);
    let share = dice.pick(&[0.25, 0.6, 1.0]);
    let compression = compression(dice);
    match dice.below(7) {
        0 => Arc::new(Ddp::new().compression(compression)),
        1 => Arc::new(FedAvg::new(every).participation(share).compression(compression)),
        2 => Arc::new(FedAdam::new(every).participation(share).compression(compression)),
        3 => Arc::new(Diloco::new(every).compression(compression)),
        4 => Arc::new(ServerSgd::new(Consistency::Synchronous).compression(compression)),
        5 => Arc::new(PowerSgd::new(1)),
        _ => Arc::new(Demo::new()),
    }
}

fn other_strategy(dice: &Dice, nodes: usize) -> Arc<dyn Strategy> {
    let every = 1 + dice.below(6);
    let compression = compression(dice);
    let topology = dice.pick(&[Topology::Ring, Topology::Exponential, Topology::Pairs]);
    let selection =
        dice.pick(&[Selection::Random(0.1), Selection::Shuffled(0.3), Selection::Partitioned(0.2)]);
    let islands = Islands::of(1 + dice.below(nodes as u64) as usize);
    let consistency = dice.pick(&[Consistency::Asynchronous, Consistency::Stale(every - 1)]);
    match dice.below(12) {
        0 => Arc::new(FedAvg::new(every).grouping(islands).compression(compression)),
        1 => Arc::new(Gossip::new(topology).sync_every(every).compression(compression)),
        2 => Arc::new(Noloco::new(every).compression(compression)),
        3 => Arc::new(Sparta::new(selection)),
        4 => Arc::new(Sparta::new(selection).then(FedAvg::new(every).participation(0.5))),
        5 => Arc::new(StreamingDiloco::new(3 * every, 3).delay(dice.below(every))),
        6 => Arc::new(AsyncDiloco::new(every).scale_steps(dice.one_in(2))),
        7 => Arc::new(DesLoc::new(every).first_moment_every(1 + dice.below(6))),
        8 => Arc::new(OverlappedDiloco::eager(every).compression(compression)),
        9 | 10 => {
            let decoupled = DecoupledDiloco::new(2 * every, 2).grace(dice.pick(&[0.0, 1.5]));
            Arc::new(
                decoupled.quorum(1 + dice.below(nodes as u64) as usize).compression(compression),
            )
        }
        _ => Arc::new(ServerSgd::new(consistency).compression(compression)),
    }
}

/// A cluster in which every node always takes part.
fn cluster(dice: &Dice, nodes: usize) -> Cluster {
    let cluster = Cluster::default()
        .bandwidth(dice.per_node(nodes, &[1e3, 1e5, 1e8]))
        .latency(dice.per_node(nodes, &[0.0, 0.02, 0.3]))
        .step_time(dice.per_node(nodes, &[0.1, 0.1, 0.25, 10.0]))
        .jitter(dice.pick(&[0.0, 0.0, 0.5]))
        .stragglers(dice.pick(&[0.0, 0.0, 0.2]), 5.0)
        .all_reduce(dice.pick(&[AllReduce::Ring, AllReduce::Tree]));
    let mut cluster = cluster.object_store(dice.one_in(5));
    if dice.one_in(3) {
        let mut overheads = Overheads::default();
        overheads.seconds = 0.01;
        overheads.congestion = 1e4;
        let download = dice.per_node(nodes, &[1e4, 1e7]);
        cluster =
            cluster.overheads(overheads).download_bandwidth(download).backward_overlap(0.6, 50.0);
    }
    if dice.one_in(2) {
        return cluster;
    }
    if dice.one_in(2) {
        let link = |from: usize, to: usize| [3e4 * (1 + from + 2 * to) as f64, 0.01 * to as f64];
        cluster = cluster.site_links(3, link).all_gather(AllGather::TwoLevel);
    }
    let sites = (0..nodes).map(|_| dice.below(3) as usize).collect();
    cluster.sites(sites, 1e7, 1e-4).all_reduce(dice.pick(&[AllReduce::Ring, AllReduce::TwoLevel]))
}

fn with_failures(cluster: Cluster, failures: &[Failure]) -> Cluster {
    failures.iter().copied().fold(cluster, Cluster::failure)
}

fn times<M>(outcome: &Outcome<M>) -> Vec<f64> {
    outcome.history.iter().map(|record| record.sim_seconds).collect()
}

fn time_never_falls(device: &Device) {
    for number in 0..CASES {
        let dice = &Dice::new("time", number);
        let mut case = Case::draw(dice);
        let cluster = case.with_closing(cluster(dice, case.nodes), dice);
        let cluster = with_failures(cluster, &case.failures(dice));
        let whole = times(&case.trainer(&cluster, device).train().unwrap());
        assert!(whole.is_sorted(), "case {number}: {whole:?}");

        case.steps = 1 + dice.below(case.steps);
        let mut shorter = case.trainer(&cluster, device).start().unwrap();
        step_to_end(&mut shorter).unwrap();
        let before_ending = shorter.record().unwrap().sim_seconds;
        if (case.steps as usize) < whole.len() {
            assert_eq!(before_ending, whole[case.steps as usize - 1], "case {number}");
        }
        assert!(shorter.train(&mut []).unwrap().last.sim_seconds >= before_ending, "case {number}");
    }
}

fn a_plan_equals_training(device: &Device) {
    let shapes = [vec![INPUTS, 8], vec![8], vec![8, OUTPUTS], vec![OUTPUTS]];
    for number in 0..CASES {
        let dice = &Dice::new("plan", number);
        let case = Case::draw(dice);
        let cluster = case.with_closing(cluster(dice, case.nodes), dice);
        let cluster = with_failures(cluster, &case.failures(dice));
        let trained = case.trainer(&cluster, device).train().unwrap();
        let plan = Plan::new(&shapes, case.nodes, case.steps, cluster)
            .optimizer(Adam::new(0.02), case.placement)
            .clipping(case.clips)
            .seed(case.seed);
        let planned = plan.estimate(&case.strategy).unwrap();

        let name = format!("case {number}: {:?}", case.strategy.describe().values());
        assert_eq!(planned.bytes_sent, trained.last.bytes_sent as f64, "{name}");
        assert_eq!(planned.collection_bytes, trained.last.collection_bytes as f64, "{name}");
        assert_eq!(planned.collection_seconds, trained.last.collection_seconds, "{name}");
        let cross_site_bytes = trained.cross_site_bytes.unwrap_or(trained.last.bytes_sent);
        assert_eq!(planned.cross_site_bytes, cross_site_bytes as f64, "{name}");
        assert_close(&name, &[planned.sim_seconds], &[trained.last.sim_seconds], 1e-9);
        let utilisation = NodeTime::utilisation(&trained.node_times);
        assert_close(&name, planned.utilisation.as_slice(), utilisation.as_slice(), 1e-9);
    }
}

fn timing_again_equals_training(device: &Device) {
    for number in 0..CASES {
        let dice = &Dice::new("timing again", number);
        let case = Case::draw(dice);
        let failures = case.failures(dice);
        let first = with_failures(cluster(dice, case.nodes), &failures);
        let second = with_failures(cluster(dice, case.nodes), &failures);
        let mut run = case.trainer(&first, device).start().unwrap();
        let watch = &mut |_, _: &_| Ok(false);
        run.advance(Supervision { checkpoints: None, observers: &mut [], watch }).unwrap();
        let retimed = network(&run).timing.ledger.retime(&second, &Vec::from_iter(1..=case.steps));
        if case.strategy.is_asynchronous() {
            assert!(retimed.is_err(), "case {number}");
            continue;
        }
        let retimed = retimed.unwrap();
        let trained = case.trainer(&second, device).train().unwrap();
        let totals = trained.history.iter().map(|record| (record.sim_seconds, record.bytes_sent));
        assert_eq!(retimed.totals, Vec::from_iter(totals), "case {number}");
        assert_eq!(retimed.node_times, trained.node_times, "case {number}");
    }
}
