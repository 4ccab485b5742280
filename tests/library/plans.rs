//! A plan against the simulator.

use manynode::data::{self, Sequences};
use manynode::models::{CnnConfig, GptConfig, LlamaConfig, Lora, MlpConfig, ModelKind};
use manynode::prelude::*;
use manynode::strategies::{AsyncDiloco, Consistency, PowerSgd, Selector, ServerSgd};
use manynode::{AllReduce, Failure, Key, Mask, NodeTime, Outcome, Placement, Plan, Result};
use manynode_testkit::{Test, assert_close, tests};

use crate::contract::entries;
use crate::fixtures::assert_refused;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_plan_agrees_with_training_under_every_strategy,
        a_plan_counts_running_statistics,
        a_language_model_lists_the_tensors_that_it_is_built_with,
        the_start_of_a_long_run_with_failures_stands_for_it,
        an_own_selector_chained_with_diloco_is_planned_by_its_share,
        a_large_plan_that_needs_values_is_refused,
        a_plan_that_is_scaled_up_agrees_with_one_that_is_played,
        a_large_plan_follows_the_formulas,
        a_long_plan_counts_the_dense_steps_before_power_sgd_starts,
    ]
}

#[track_caller]
fn assert_agrees<M>(name: &str, plan: Plan, strategy: &dyn Strategy, trained: &Outcome<M>) {
    let planned = plan.estimate(strategy).unwrap();
    let ratios = [
        planned.bytes_sent / trained.last.bytes_sent as f64,
        planned.total_bytes() / (trained.last.bytes_sent + trained.last.collection_bytes) as f64,
        planned.sim_seconds / trained.last.sim_seconds,
        planned.utilisation.unwrap() / NodeTime::utilisation(&trained.node_times).unwrap(),
    ];
    assert_close(name, &ratios, &[1.0; 4], 1e-9);
}

fn a_plan_agrees_with_training_under_every_strategy(device: &Device) {
    let shapes = [vec![64, 64], vec![64], vec![64, 10], vec![10]];
    let slow = Cluster::default().bandwidth(1e5);
    let sites = slow
        .clone()
        .sites(vec![0, 0, 0, 1, 1, 1], 1e7, 1e-4)
        .all_reduce(AllReduce::TwoLevel)
        .step_time(vec![0.1, 0.2, 0.1, 0.1, 0.3, 0.1]);
    let failing = slow.clone().failure(Failure::new(1, 9).rejoin(30)).failure_rate(0.01, 7);
    for entry in entries() {
        for cluster in [&slow, &sites, &failing] {
            let trainer = entry.on_digits(device).nodes(6).steps(63).cluster(cluster.clone());
            let run = trainer.start().unwrap();
            let plan = Plan::new(&shapes, 6, 63, cluster.clone())
                .layout(&run.fleet().layout())
                .optimizer(entry.optimizer.clone(), Placement::Device);
            assert_agrees(entry.name, plan, &entry.strategy, &run.train(&mut []).unwrap());
        }
    }
}

fn a_plan_counts_running_statistics(device: &Device) {
    let digits = data::digits(0.0, device).unwrap().train;
    let mut config = CnnConfig::new([1, 8, 8], 10);
    config.channels = vec![3];
    config.hidden = vec![4];
    for entry in entries() {
        let trainer =
            Trainer::new(config.init(0, device).unwrap(), digits.clone(), entry.strategy.clone());
        let run = trainer.nodes(3).steps(10).batch_size(2).start().unwrap();
        let layout = run.fleet().layout();
        let shapes: Vec<_> = layout.spans().iter().map(|span| span.dims.clone()).collect();
        // Each channel has a mean and a variance.
        let plan = Plan::new(&shapes, 3, 10, Cluster::default()).layout(&layout).buffers(2 * 3);
        assert_agrees(entry.name, plan, &entry.strategy, &run.train(&mut []).unwrap());
    }
}

fn a_language_model_lists_the_tensors_that_it_is_built_with(device: &Device) {
    fn check<Kind: ModelKind<Model: Model<Batch = Sequences>>>(kind: &Kind, device: &Device) {
        let data = data::synthetic_tokens(4, 11, kind.context().unwrap(), 0.0, device).unwrap();
        let model = kind.build(&data.schema, 0, device).unwrap();
        let size = manynode_models::decoder::model_size(kind.family().unwrap(), 11).unwrap();
        assert_eq!(size.layout.width() + size.frozen_values, model.num_params());
        let run =
            Trainer::new(model, data.train, Ddp::new()).nodes(1).batch_size(1).start().unwrap();
        assert_eq!(size.layout.spans(), run.fleet().layout().spans());
    }

    let all = Lora::default().rank(2).targets(vec!["all-linear".into()]);
    for (has_extras, lora) in
        [(false, None), (true, None), (false, Some(Lora::default())), (true, Some(all))]
    {
        let mut gpt = GptConfig::new(0);
        gpt.context = 4;
        gpt.bias = has_extras;
        gpt.lora = lora.clone();
        check(&gpt, device);

        let mut llama = LlamaConfig::new(0);
        llama.context = 4;
        llama.kv_heads = 2;
        llama.qkv_bias = has_extras;
        llama.tie_embeddings = !has_extras;
        llama.lora = lora;
        check(&llama, device);
    }
}

fn the_start_of_a_long_run_with_failures_stands_for_it(_: &Device) {
    // A node is up for 500 steps on average, and then down for 100. Exchanges take no time.
    let cluster = Cluster::default().bandwidth(f64::INFINITY).latency(0.0).failure_rate(0.002, 100);
    let plan =
        |cluster| Plan::new(&[vec![10]], 32, 1_000_000_000, cluster).estimate(&FedAvg::new(4));
    let estimate = plan(cluster.clone()).unwrap();
    assert_close("utilisation", &[estimate.utilisation.unwrap()], &[5.0 / 6.0], 0.02);
    assert_close("time", &[estimate.sim_seconds / 1e8], &[1.0], 1e-6);
    assert_refused(plan(cluster.failure(Failure::new(0, 5))), "at most 2097152");
}

fn an_own_selector_chained_with_diloco_is_planned_by_its_share(device: &Device) {
    /// Lists every tenth of so many positions.
    struct EveryTenth(usize);

    impl Selector for EveryTenth {
        fn mask(&self, step: u64, _: Key) -> Mask {
            Mask::listed((step as usize % 10..self.0).step_by(10))
        }

        fn share(&self) -> Option<f64> {
            Some(0.1)
        }
    }

    let strategy = |params| Sparta::new(EveryTenth(params)).then(Diloco::new(5));
    let model = MlpConfig::new(64, &[64], 10).init(0, device).unwrap();
    let trainer = Trainer::new(model, data::digits(0.0, device).unwrap().train, strategy(4810));
    let plan = Plan::new(&[vec![4810]], 4, 12, Cluster::default());
    assert_agrees("small", plan, &strategy(4810), &trainer.steps(12).train().unwrap());

    // One mask of this model would take 4 GB.
    let params = 10_000_000_000;
    let plan = Plan::new(&Plan::transformer_shapes(params), 8, 100_000, Cluster::default());
    let values = (100_000.0 * 0.1 + 20_000.0) * params as f64;
    let bytes = plan.estimate(&strategy(params)).unwrap().bytes_sent;
    assert_close("large", &[bytes / (2.0 * 7.0 * 4.0 * values)], &[1.0], 1e-9);
}

fn a_large_plan_that_needs_values_is_refused(_: &Device) {
    /// Sends only the gradients that are not zero.
    struct NonZero;

    impl Strategy for NonZero {
        fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
            let sent = fleet.gradients.to_vec()?.iter().filter(|it| **it != 0.0).count();
            network.all_reduce(&mut fleet.gradients, &Exchange::everyone().payload_bytes(sent))
        }
    }

    let shapes = Plan::transformer_shapes(10_000_000_007);
    let short = Plan::new(&shapes, 8, 20, Cluster::default());
    assert_refused(short.estimate(&NonZero), "reads values");
    assert_refused(
        Plan::new(&[vec![9]], 2, 5, Cluster::default()).estimate(&NonZero),
        "depend on values",
    );
}

fn a_plan_that_is_scaled_up_agrees_with_one_that_is_played(_: &Device) {
    const NODES: usize = 64;
    // The first is played in full, and of the second only a twelfth.
    const STEPS: [u64; 2] = [4_000, 250_000];
    let step_times = (0..NODES).map(|node| if node % 8 == 0 { 0.3 } else { 0.1 });
    let cluster = Cluster::default().step_time(Vec::from_iter(step_times)).jitter(0.5);
    let strategies: [&dyn Strategy; 3] = [
        &FedAvg::new(2).participation(0.25),
        &ServerSgd::new(Consistency::Stale(1)),
        &AsyncDiloco::new(5),
    ];
    for strategy in strategies {
        let [played, scaled] = STEPS.map(|steps| {
            let plan = Plan::new(&[vec![100]], NODES, steps, cluster.clone());
            let estimate = plan.estimate(strategy).unwrap();
            [estimate.bytes_sent, estimate.sim_seconds].map(|total| total / steps as f64)
        });
        let ratios = [scaled[0] / played[0], scaled[1] / played[1]];
        assert_close("cost of a step", &ratios, &[1.0; 2], 0.05);
    }
}

fn a_large_plan_follows_the_formulas(_: &Device) {
    let shapes = Plan::transformer_shapes(10_000_000_007);
    let cluster = Cluster::default().bandwidth(125e6).latency(0.05).step_time(4.0);
    assert_eq!(
        shapes.iter().map(|dims| dims.iter().product::<usize>()).sum::<usize>(),
        10_000_000_007
    );
    let plan = Plan::new(&shapes, 1000, 100_250, cluster);
    let estimate = plan.estimate(&Diloco::new(500)).unwrap();
    let payload = 4.0 * 10_000_000_007.0;
    let seconds = 100_250.0 * 4.0 + 200.0 * 2.0 * 999.0 * (0.05 + payload / 1000.0 / 125e6);
    let ratios = [
        estimate.bytes_sent / (200.0 * 2.0 * 999.0 * payload),
        estimate.sim_seconds / seconds,
        estimate.memory_per_node_bytes as f64 / (6.0 * payload),
    ];
    assert_close("DiLoCo", &ratios, &[1.0; 3], 1e-9);
    assert_close(
        "DDP",
        &[plan.estimate(&Ddp::new()).unwrap().bytes_sent / (100_250.0 * 2.0 * 999.0 * payload)],
        &[1.0],
        1e-9,
    );
    assert_refused(plan.estimate(&Diloco::new(0)), "`strategy.sync_every` must be 1 or more");
}

fn a_long_plan_counts_the_dense_steps_before_power_sgd_starts(_: &Device) {
    let plan = Plan::new(&[vec![100, 100]], 100, 1_000_000, Cluster::default());
    let estimate = plan.estimate(&PowerSgd::new(1).start_after(300_007)).unwrap();
    let values = 300_007.0 * 10_000.0 + 699_993.0 * 200.0;
    assert_close("bytes", &[estimate.bytes_sent / (2.0 * 99.0 * 4.0 * values)], &[1.0], 1e-9);
}
