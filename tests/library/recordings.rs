//! Replays the runs in `tests/reference`.

use std::sync::{Arc, Mutex};

use burn::module::Param;
use manynode::data::Table;
use manynode::models::{Activation, Mlp, MlpConfig};
use manynode::prelude::*;
use manynode::strategies::{Demo, Grouping, Selector};
use manynode::{Key, Mask, Optimizer, Result};
use manynode_testkit::{On, Test, assert_close};
use serde_json::Value;

use crate::fixtures::in_order;
use crate::reference::{self, number, numbers};

const TOLERANCE: f64 = 1e-5;
const NAMES: [&str; 14] = [
    "ddp_accumulation",
    "ddp_adamw_clip",
    "ddp_adamw_schedule",
    "ddp_sgd",
    "ddp_sgd_momentum",
    "demo",
    "demo_schedule",
    "diloco-paper",
    "diloco_clip_schedule-paper",
    "diloco_one_node-paper",
    "fedavg-paper",
    "fedavg_islands-paper",
    "sparta",
    "sparta_diloco-paper",
];

pub(crate) fn tests() -> Vec<Test> {
    let test = |name: &'static str| Test {
        name: format!("{}::{name}", module_path!()),
        on: On::Both,
        body: Arc::new(move |device| replay(&Recording::read(name), device)),
    };
    NAMES.map(test).into()
}

/// Replays those that have a node for each of `ranks` processes.
#[cfg(feature = "mpi")]
pub(crate) fn replay_all(ranks: usize) {
    let recordings = NAMES.map(Recording::read);
    recordings
        .iter()
        .filter(|it| count(&it.0["nodes"]) >= ranks)
        .for_each(|it| replay(it, &Device::flex()));
}

struct Recording(Value);

/// All numbers in nested lists.
fn counts(value: &Value) -> Vec<usize> {
    numbers(value).into_iter().map(|number| number as usize).collect()
}

fn count(value: &Value) -> usize {
    number(value) as usize
}

impl Recording {
    fn read(name: &str) -> Self {
        Self(reference::read(name))
    }

    fn sizes(&self) -> [usize; 3] {
        counts(&self.0["model"]["sizes"]).try_into().unwrap()
    }

    /// For each column of our rows, which hold `w1`, `w2`, `b1`, `b2`, its place in a recorded vector.
    fn places(&self) -> Vec<usize> {
        let span = |at: usize| {
            let tensor = &self.0["model"]["tensors"][at];
            let start = count(&tensor["offset"]);
            start..start + counts(&tensor["shape"]).iter().product::<usize>()
        };
        [0, 2, 1, 3].into_iter().flat_map(span).collect()
    }

    /// Recorded vectors in the order of our rows.
    fn as_rows(&self, vectors: &Value) -> Vec<f64> {
        let places = self.places();
        numbers(vectors)
            .chunks(places.len())
            .flat_map(|vector| places.iter().map(|&at| vector[at]))
            .collect()
    }

    fn model(&self, device: &Device) -> Mlp {
        struct Fill(std::vec::IntoIter<f64>);

        impl burn::module::ModuleMapper for Fill {
            fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
                let values = self
                    .0
                    .by_ref()
                    .take(param.shape().num_elements())
                    .map(|it| it as f32)
                    .collect();
                param.map(|old| {
                    Tensor::from_data(TensorData::new(values, old.shape()), &old.device())
                })
            }
        }

        let [inputs, hidden, outputs] = self.sizes();
        let mut config = MlpConfig::new(inputs, &[hidden], outputs);
        config.activation = Activation::Tanh;
        config
            .init(0, device)
            .unwrap()
            .map(&mut Fill(numbers(&self.0["initial_params"]).into_iter()))
    }

    /// All of node 0's batches, then node 1's, and so on.
    fn data(&self, device: &Device) -> Table {
        let steps = self.0["batches"].as_array().unwrap();
        let nodes = count(&self.0["nodes"]);
        let column = |name: &str| -> Vec<f32> {
            let batches = (0..nodes)
                .flat_map(|node| steps.iter().flat_map(move |step| numbers(&step[node][name])));
            batches.map(|value| value as f32).collect()
        };
        Table::of_values(
            nodes * steps.len() * count(&self.0["batch_size"]),
            column("x"),
            column("y"),
            device,
        )
        .unwrap()
    }

    fn strategy(&self) -> Arc<dyn Strategy> {
        let settings = &self.0["strategy"];
        let sync_every = || count(&settings["H"]) as u64;
        let diloco = || Diloco::new(sync_every()).outer(optimizer(&settings["outer_optimizer"]));
        let sparta =
            || Sparta::new(RecordedMasks { masks: self.0["masks"].clone(), places: self.places() });
        match settings["kind"].as_str().unwrap() {
            "ddp" => Arc::new(Ddp::new()),
            "fedavg" if settings["island_size"].is_null() => Arc::new(FedAvg::new(sync_every())),
            "fedavg" => Arc::new(
                FedAvg::new(sync_every()).grouping(RecordedIslands(self.0["islands"].clone())),
            ),
            "demo" => {
                let demo = Demo::new()
                    .decay(number(&settings["decay"]))
                    .top_k(count(&settings["top_k"]))
                    .chunk(count(&settings["chunk"]));
                Arc::new(demo.weight_decay(number(&self.0["optimizer"]["weight_decay"])))
            }
            "diloco" => Arc::new(diloco()),
            "sparta" => Arc::new(sparta()),
            "sparta_diloco" => Arc::new(sparta().then(diloco())),
            kind => panic!("unknown strategy {kind}"),
        }
    }
}

fn optimizer(settings: &Value) -> Arc<dyn Optimizer> {
    let [lr, weight_decay] = ["lr", "weight_decay"].map(|key| number(&settings[key]));
    if settings["kind"] == "adamw" {
        let adam = Adam::decoupled(lr).betas(["beta1", "beta2"].map(|key| number(&settings[key])));
        return Arc::new(adam.eps(number(&settings["eps"])).weight_decay(weight_decay));
    }
    let sgd = Sgd::new(lr).momentum(settings["momentum"].as_f64().unwrap_or(0.0));
    Arc::new(sgd.nesterov(settings["nesterov"] == true).weight_decay(weight_decay))
}

struct RecordedMasks {
    masks: Value,
    places: Vec<usize>,
}

impl Selector for RecordedMasks {
    fn mask(&self, step: u64, _: Key) -> Mask {
        let recorded = counts(&self.masks[step as usize]);
        Mask::listed(
            (0..self.places.len()).filter(|&column| recorded.contains(&self.places[column])),
        )
    }
}

struct RecordedIslands(Value);

impl Grouping for RecordedIslands {
    fn groups(&self, _: usize, round: u64, _: Key) -> Vec<Vec<usize>> {
        let mut rounds = self.0.as_array().unwrap().iter().filter_map(Value::as_array);
        rounds.nth(round as usize).unwrap().iter().map(counts).collect()
    }
}

/// Keeps the nodes' own gradients of the first step, before the strategy touches them.
struct FirstGradients(Arc<dyn Strategy>, Arc<Mutex<Vec<f32>>>);

impl Strategy for FirstGradients {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.0.start(fleet)
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        if fleet.step_number() == 1 {
            *self.1.lock().unwrap() = fleet.gradients.to_vec()?;
        }
        self.0.step(fleet, network)
    }
}

fn replay(recording: &Recording, device: &Device) {
    let recorded = &recording.0;
    let first_gradients = Arc::default();
    let schedule = match &recorded["schedule"] {
        it if it["kind"] == "constant" => Schedule::constant(),
        it => Schedule::cosine(number(&it["min_factor"]))
            .warmup_steps(count(&it["warmup_steps"]) as u64),
    };
    let strategy = FirstGradients(recording.strategy(), Arc::clone(&first_gradients));
    let trainer = in_order(Trainer::new(recording.model(device), recording.data(device), strategy))
        .nodes(count(&recorded["nodes"]))
        .steps(count(&recorded["steps"]) as u64)
        .batch_size(count(&recorded["batch_size"]))
        .micro_batches(count(&recorded["micro_batches"]))
        .optimizer(optimizer(&recorded["optimizer"]))
        .schedule(schedule);
    let clip_norm = recorded["clip_max_norm"].as_f64();
    let mut run = clip_norm.into_iter().fold(trainer, Trainer::clip_norm).start().unwrap();

    let nodes = run.fleet().nodes();
    let local = run.fleet().local_nodes();
    let own = |all: Vec<f64>| {
        all[local.start * all.len() / nodes..local.end * all.len() / nodes].to_vec()
    };

    for step in 0..run.steps() as usize {
        run.step().unwrap();
        let fleet = run.fleet();
        let check = |what: &str, actual: Vec<f32>, expected: Vec<f64>| {
            assert_close(&format!("step {step}: {what}"), &actual, &own(expected), TOLERANCE);
        };
        check("losses", fleet.losses().unwrap(), numbers(&recorded["loss"][step]));
        check(
            "parameters",
            fleet.params.to_vec().unwrap(),
            recording.as_rows(&recorded["params"][step]),
        );
        assert_close(
            "learning rate",
            &[fleet.learning_rate()],
            &numbers(&recorded["lr"][step]),
            1e-12,
        );
        if clip_norm.is_some() {
            check("norms", fleet.gradient_norms().unwrap(), numbers(&recorded["grad_norm"][step]));
        }
    }
    let expected = own(recording.as_rows(&recorded["first_step_grads"]));
    assert_close("first gradients", &first_gradients.lock().unwrap(), &expected, TOLERANCE);
    assert_close(
        "mean",
        &flat_params(&run.mean_model().unwrap()),
        &numbers(&recorded["final_mean_params"]),
        TOLERANCE,
    );
}

/// A module's float tensors end to end, in its own order.
pub(crate) fn flat_params(module: &impl Module) -> Vec<f32> {
    struct Collect(Vec<f32>);

    impl burn::module::ModuleVisitor for Collect {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(param.val().into_data().iter::<f32>());
        }
    }

    let mut collect = Collect(Vec::new());
    module.visit(&mut collect);
    collect.0
}
