//! The identities of the newer methods, and their rules worked out by hand.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use manynode::prelude::*;
use manynode::strategies::{
    AsyncDiloco, Consistency, DesLoc, FedAdam, Gossip, MtDao, Noloco, OverlappedDiloco, PowerSgd,
    ServerSgd, Split, StreamingDiloco, Topology, muloco, sparse_loco,
};
use manynode::{Compression, Muon, Result, Span, Weights};
use manynode_testkit::{Test, assert_close, tests, values};

use crate::fixtures::{PARAMS, assert_refused, final_params, trainer};
use crate::models::{small_gpt, tokens};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: fedprox_without_a_pull_is_fedavg,
        streaming_with_one_fragment_is_diloco,
        dense_sparse_loco_is_diloco_without_momentum,
        async_diloco_on_one_node_is_diloco,
        mt_dao_with_adams_moment_is_des_loc,
        power_sgd_at_full_rank_is_ddp,
        power_sgd_recovers_a_mean_gradient_of_its_rank,
        gossip_keeps_the_mean,
        muon_leaves_a_resting_node_alone,
        an_all_reduce_can_round_its_result_for_the_way_back;
        Cpu: des_loc_whose_moments_stay_apart_is_fedavg,
        mt_dao_steps_along_the_gradient_and_each_moment,
        eager_updates_on_one_node_are_diloco,
        rules_match_a_worked_example, muon_steps_along_the_orthogonalised_momentum,
        power_sgd_is_ddp_until_it_starts,
        fragments_hold_whole_layers_in_runs_or_strided,
        the_rest_learns_when_muons_rate_is_zero,
        mulocos_muon_leaves_the_embeddings_of_a_gpt_to_the_rest,
    ]
}

#[track_caller]
pub(crate) fn assert_same(
    first: impl Strategy + 'static,
    second: impl Strategy + 'static,
    nodes: usize,
    device: &Device,
) {
    let first = final_params(trainer(first, device).nodes(nodes));
    assert_close("params", &first, &final_params(trainer(second, device).nodes(nodes)), 2e-6);
}

fn fedprox_without_a_pull_is_fedavg(device: &Device) {
    // Not quite zero, so that the proximal term is really computed.
    assert_same(FedAvg::new(5).proximal(1e-12), FedAvg::new(5), 3, device);
}

fn streaming_with_one_fragment_is_diloco(device: &Device) {
    assert_same(StreamingDiloco::new(5, 1), Diloco::new(5), 3, device);
}

fn dense_sparse_loco_is_diloco_without_momentum(device: &Device) {
    assert_same(
        sparse_loco(5, Compression::top_k(1.0, 64), 0.95, 0.8),
        Diloco::new(5).outer(Sgd::new(0.8)),
        3,
        device,
    );
}

fn async_diloco_on_one_node_is_diloco(device: &Device) {
    assert_same(AsyncDiloco::new(5), Diloco::new(5), 1, device);
}

fn des_loc_whose_moments_stay_apart_is_fedavg(device: &Device) {
    let des_loc = DesLoc::new(5).first_moment_every(99).second_moment_every(99);
    assert_same(des_loc, FedAvg::new(5), 3, device);
    let with_sgd = trainer(des_loc, device).optimizer(Sgd::new(0.1));
    assert_refused(with_sgd.start(), "`optimizer` must keep the moment `First`");
}

fn mt_dao_with_adams_moment_is_des_loc(device: &Device) {
    let des_loc = DesLoc::new(3).first_moment_every(4).second_moment_every(7);
    let mt_dao = MtDao::new(3).first_moment_every(vec![4]).second_moment_every(7);
    assert_same(mt_dao.clone().betas(vec![0.9]).weights(vec![1.0]), des_loc, 3, device);
    assert_same(mt_dao.betas(vec![0.9; 2]).weights(vec![0.3, 0.7]), des_loc, 3, device);
}

fn mt_dao_steps_along_the_gradient_and_each_moment(device: &Device) {
    let mt_dao = MtDao::new(9).betas(vec![0.5, 0.75]).weights(vec![0.25, 0.5]);
    let adam = Adam::new(1.0).betas([0.123, 0.0]);
    let gradients = |_, step| vec![if step == 1 { 1.0 } else { 8.0 }; PARAMS];
    let fallen = descent(mt_dao.clone(), gradients, [1, 2], |it| it.optimizer(adam), device);
    // The first step is 1. In the second, √v̂ is 8, and the corrected moments are 17/3 and 5.
    let second_step = (0.25 * 8.0 + 0.25 * 17.0 / 3.0 + 0.5 * 5.0) / 8.0;
    assert_close("descent", &fallen, &[1.0 + second_step; PARAMS], 1e-5);

    let start =
        |mt_dao: &MtDao, adam: Adam| trainer(mt_dao.clone(), device).optimizer(adam).start();
    assert_refused(start(&mt_dao, adam.weight_decay(0.1)), "must be AdamW");
    assert_refused(start(&mt_dao.clone().weights(vec![0.5]), adam), "as many as `strategy.betas`");
    assert_refused(start(&mt_dao.weights(vec![0.5, 0.6]), adam), "at most 1 in sum");
}

fn eager_updates_on_one_node_are_diloco(device: &Device) {
    let outer = Sgd::new(0.7).momentum(0.9).nesterov(true);
    assert_same(OverlappedDiloco::eager(3).outer(outer), Diloco::new(3), 1, device);
}

fn power_sgd_at_full_rank_is_ddp(device: &Device) {
    assert_same(PowerSgd::new(8), Ddp::new(), 3, device);
}

/// Replaces the gradients by those that a function gives for (node, step), and keeps the weights that
/// the run started from.
struct Given<S>(S, fn(usize, u64) -> Vec<f32>, Arc<Mutex<Vec<f32>>>);

impl<S: Strategy> Strategy for Given<S> {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        *self.2.lock().unwrap() = fleet.params.to_vec()?;
        self.0.start(fleet)
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        fleet.gradients.write(
            &fleet
                .local_nodes()
                .flat_map(|node| self.1(node, fleet.step_number()))
                .collect::<Vec<_>>(),
        )?;
        self.0.step(fleet, network)
    }

    fn asynchronous(&self) -> Option<&dyn manynode::Asynchronous> {
        self.0.asynchronous()
    }

    fn syncer(&self) -> Option<&dyn manynode::Syncer> {
        self.0.syncer()
    }
}

/// How far each parameter of each node has fallen, under SGD at a rate of 1 unless `change` says otherwise.
pub(crate) fn descent(
    strategy: impl Strategy + 'static,
    gradients: fn(usize, u64) -> Vec<f32>,
    [nodes, steps]: [usize; 2],
    change: impl Fn(Trainer<manynode::models::Mlp>) -> Trainer<manynode::models::Mlp>,
    device: &Device,
) -> Vec<f32> {
    let start = Arc::default();
    let trainer = trainer(Given(strategy, gradients, Arc::clone(&start)), device)
        .nodes(nodes)
        .steps(steps as u64);
    let end = final_params(change(trainer.optimizer(Sgd::new(1.0))));
    start.lock().unwrap().iter().zip(end).map(|(start, end)| start - end).collect()
}

fn power_sgd_recovers_a_mean_gradient_of_its_rank(device: &Device) {
    // Two nodes with matrices of rank one, whose mean has rank two. The first step's are zero, and the
    // second's leave one of the two columns idle.
    fn gradients(node: usize, step: u64) -> Vec<f32> {
        let seed = if step == 2 { 0 } else { 10 * node as u64 + 20 };
        let outer = |height, width| {
            values(seed, height)
                .into_iter()
                .flat_map(move |a| values(seed + 1, width).into_iter().map(move |b| a * b))
        };
        outer(6, 8)
            .chain(outer(8, 4))
            .chain(values(seed + 2, 12))
            .map(|it| if step == 1 { 0.0 } else { it })
            .collect()
    }
    let expected: Vec<_> = (0..PARAMS)
        .map(|at| gradients(0, 2)[at] + (gradients(0, 3)[at] + gradients(1, 3)[at]) / 2.0)
        .collect();
    assert_close(
        "descent",
        &descent(PowerSgd::new(2), gradients, [2, 3], |it| it, device),
        &expected.repeat(2),
        1e-5,
    );
}

fn gossip_keeps_the_mean(device: &Device) {
    let gradients = |node: usize, step: u64| values(100 * step + node as u64, PARAMS);
    let mean = |rows: &[f32]| {
        (0..PARAMS)
            .map(|at| rows[at..].iter().step_by(PARAMS).sum::<f32>() / 5.0)
            .collect::<Vec<_>>()
    };
    let alone = descent(FedAvg::new(99), gradients, [5, 4], |it| it, device);
    for topology in [Topology::Ring, Topology::Exponential, Topology::Pairs] {
        for compression in [Compression::default(), Compression::bits(4)] {
            let mixed = descent(
                Gossip::new(topology).compression(compression),
                gradients,
                [5, 4],
                |it| it,
                device,
            );
            assert_close("mean", &mean(&mixed), &mean(&alone), 2e-6);
            assert_ne!(mixed, alone);
        }
    }
}

fn rules_match_a_worked_example(device: &Device) {
    /// Node 0's gradient is always 1, and node 1's is 3. Checks each node's first and last parameter.
    #[track_caller]
    fn check(strategy: impl Strategy + 'static, steps: usize, expected: [f64; 4], device: &Device) {
        let fallen = descent(
            strategy,
            |node, _| vec![1.0 + 2.0 * node as f32; PARAMS],
            [2, steps],
            |it| it,
            device,
        );
        assert_close(
            "descent",
            &[0, PARAMS - 1, PARAMS, 2 * PARAMS - 1].map(|at| fallen[at]),
            &expected,
            1e-5,
        );
    }
    // The second step's gradients are 1 - 0.5 and 3 - 1.5.
    check(FedAvg::new(2).proximal(0.5), 2, [3.0; 4], device);
    // d = 2 twice: m is 0.2, then 0.38; v is 0.04, then 0.0796.
    check(FedAdam::new(1), 2, [0.01 * (0.2 / 0.201 + 0.38 / (0.0796f64.sqrt() + 1e-3)); 4], device);
    // δ is 0.7 · 2, then 0.5 · 1.4 + 1.4.
    check(Noloco::new(1), 2, [3.5; 4], device);
    // The first fragment's Δ = 2 is taken after step 1, and merged after step 2, where θ = 2 and the nodes
    // are at 2 and 6. The second fragment is not due yet.
    let streaming = StreamingDiloco::new(4, 2).delay(1).mix(0.25).outer(Sgd::new(1.0));
    check(streaming, 2, [2.0, 2.0, 3.0, 6.0], device);
    // Node 0's Δ = 1 moves θ by 0.35. Node 1's Δ = 3 adds 1.05, and then 0.7 · 0.9 · 2 of momentum.
    check(AsyncDiloco::new(1), 1, [0.35, 0.35, 2.66, 2.66], device);
    // The first round brings each node its own half, 0.5 and 1.5, and the second the first one's mean.
    check(OverlappedDiloco::eager(1).outer(Sgd::new(1.0)), 2, [2.5, 2.5, 3.5, 3.5], device);
    // Three rounds bring the means of two.
    check(OverlappedDiloco::delayed(1).outer(Sgd::new(1.0)), 3, [4.0; 4], device);
    // Naively, m is 1 and then 3.9.
    check(AsyncDiloco::new(1).buffer(1), 1, [1.33, 1.33, 5.887, 5.887], device);
}

fn muon_steps_along_the_orthogonalised_momentum(device: &Device) {
    // Both matrices are diagonal, with the singular values 3 and 4.
    fn gradients(_: usize, _: u64) -> Vec<f32> {
        let mut gradients = vec![0.0; PARAMS];
        [(0, 3.0), (9, 4.0), (48, 3.0), (53, -4.0), (PARAMS - 1, 5.0)]
            .into_iter()
            .for_each(|(at, value)| gradients[at] = value);
        gradients
    }
    let iterate = |start: f64| {
        0.1 * (0..5).fold(start, |x, _| 3.4445 * x - 4.775 * x.powi(3) + 2.0315 * x.powi(5))
    };
    // The first layer has 8 outputs for 6 inputs; AdamW's first step is its rate.
    let mut expected = vec![0.0; PARAMS];
    let aspect = (8.0f64 / 6.0).sqrt();
    expected[0] = aspect * iterate(0.6);
    expected[9] = aspect * iterate(0.8);
    expected[48] = iterate(0.6);
    expected[53] = -iterate(0.8);
    expected[PARAMS - 1] = 0.01;
    let fallen = descent(
        Ddp::new(),
        gradients,
        [1, 1],
        |it| it.optimizer(Muon::new(0.1).rest(Adam::new(0.01))),
        device,
    );
    assert_close("descent", &fallen, &expected, 1e-5);
}

fn mulocos_muon_leaves_the_embeddings_of_a_gpt_to_the_rest(device: &Device) {
    let (strategy, muon) = muloco(5);
    let trainer = Trainer::new(small_gpt().init(0, device).unwrap(), tokens(device), strategy);
    let mut run =
        trainer.nodes(1).batch_size(4).optimizer(muon.rest(Sgd::new(0.0))).start().unwrap();
    let before = run.fleet().params.to_vec().unwrap();
    run.step().unwrap();
    let after = run.fleet().params.to_vec().unwrap();
    for span in run.fleet().layout().spans() {
        let has_moved = before[span.columns.clone()] != after[span.columns.clone()];
        let is_hidden = span.name.starts_with("blocks.") && span.dims.len() == 2;
        assert_eq!(has_moved, is_hidden, "{}", span.name);
    }
}

fn the_rest_learns_when_muons_rate_is_zero(device: &Device) {
    let muon = Muon::new(0.0).rest(Sgd::new(0.5));
    let ones = |_, _| vec![1.0; PARAMS];
    let fallen = descent(Ddp::new(), ones, [1, 1], |it| it.optimizer(muon.clone()), device);
    assert_close("a matrix and a bias", &[fallen[0], fallen[PARAMS - 1]], &[0.0, 0.5], 1e-6);
}

fn power_sgd_is_ddp_until_it_starts(device: &Device) {
    let ddp = final_params(trainer(Ddp::new(), device));
    let starting_after = |steps| final_params(trainer(PowerSgd::new(1).start_after(steps), device));
    assert_eq!(starting_after(12), ddp);
    assert_ne!(starting_after(11), ddp);
}

fn fragments_hold_whole_layers_in_runs_or_strided(device: &Device) {
    let mut gpt = small_gpt();
    gpt.layers = 3;
    // After each of a round's two steps, the tensors that both nodes agree on.
    let fragments = |split| {
        let strategy = StreamingDiloco::new(2, 2).split(split);
        let trainer = Trainer::new(gpt.init(0, device).unwrap(), tokens(device), strategy);
        let mut run = trainer.nodes(2).batch_size(4).start().unwrap();
        [(); 2].map(|()| {
            run.step().unwrap();
            let [first, second] = [0..1, 1..2].map(|row| run.fleet().params.read(row).unwrap());
            let layout = run.fleet().layout();
            let is_merged =
                |span: &&Span| first[span.columns.clone()] == second[span.columns.clone()];
            Vec::from_iter(layout.spans().iter().filter(is_merged).map(|span| span.name.clone()))
        })
    };
    let all = fragments(Split::Strided).concat();
    let tensors_of = |modules: &[&str]| {
        let is_inside = |name: &&String| modules.iter().any(|module| name.starts_with(module));
        BTreeSet::from_iter(all.iter().filter(is_inside).cloned())
    };
    assert_eq!(all.len(), Weights::of(&gpt.init(0, device).unwrap()).unwrap().tensors.len());
    assert_eq!(
        fragments(Split::Sequential).map(BTreeSet::from_iter),
        [tensors_of(&["tokens", "positions"]), tensors_of(&["blocks", "final_norm"])]
    );
    assert_eq!(
        fragments(Split::Strided).map(BTreeSet::from_iter),
        [
            tensors_of(&["tokens", "blocks.0", "blocks.2", "final_norm"]),
            tensors_of(&["positions", "blocks.1"])
        ]
    );
}

fn an_all_reduce_can_round_its_result_for_the_way_back(device: &Device) {
    // With the levels 0, 1, 2 and 3, these travel exactly, but their mean of 4/3 does not.
    fn gradients(node: usize, _: u64) -> Vec<f32> {
        let mut gradients = vec![if node == 0 { 2.0 } else { 1.0 }; PARAMS];
        gradients[..2].copy_from_slice(&[0.0, 3.0]);
        gradients
    }
    for (rounds_result, mean) in [(false, 4.0 / 3.0), (true, 1.0)] {
        let int2 = Compression::bits(2).round_result(rounds_result);
        let strategies: [(Arc<dyn Strategy>, f64); 4] = [
            (Arc::new(Ddp::new().compression(int2)), mean),
            (Arc::new(FedAvg::new(1).compression(int2)), mean),
            (Arc::new(Diloco::new(1).outer(Sgd::new(1.0)).compression(int2)), mean),
            // A server sends whole values back.
            (Arc::new(ServerSgd::new(Consistency::Synchronous).compression(int2)), 4.0 / 3.0),
        ];
        for (strategy, expected) in strategies {
            let fallen = descent(strategy, gradients, [3, 1], |it| it, device);
            assert_close("descent", &[fallen[2], fallen[3 * PARAMS - 1]], &[expected; 2], 1e-5);
        }
    }
}

fn muon_leaves_a_resting_node_alone(device: &Device) {
    /// Never communicates, and lets node 1 rest after its first step.
    struct Resting;

    impl Strategy for Resting {
        fn step(&self, fleet: &mut Fleet, _: &mut dyn Collectives) -> Result<()> {
            fleet.local_step()?;
            fleet.set_working_nodes(&[0, 2]);
            Ok(())
        }
    }

    let muon = Muon::new(0.1).weight_decay(0.1);
    let mut run = trainer(Resting, device).optimizer(muon).start().unwrap();
    let [before, after] = [(); 2].map(|()| {
        run.step().unwrap();
        let velocity = run.fleet().state.get("inner.matrix_velocity").unwrap();
        let row = |node: usize| {
            [&run.fleet().params, velocity].map(|rows| rows.read(node..node + 1).unwrap())
        };
        [0, 1].map(row)
    });
    assert_ne!(before[0], after[0]);
    assert_eq!(before[1], after[1]);
}
