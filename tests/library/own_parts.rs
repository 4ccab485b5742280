//! A user's own module, data set, optimizer and state.

use std::sync::{Arc, Mutex};

use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use manynode::data::Examples;
use manynode::models::MlpConfig;
use manynode::prelude::*;
use manynode::{
    Checkpoints, Experiment, Failure, Muon, Optimizer, Plan, Registry, Result, StateKind, Update,
    Weights,
};
use manynode_testkit::{Test, assert_close, tests};

use crate::fixtures::{
    INPUTS, OUTPUTS, assert_refused, final_params, in_order, regression, trainer,
};
use crate::recordings::flat_params;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: tied_weights_count_once_and_frozen_ones_stay_put,
        replicas_keep_their_own_running_statistics,
        an_own_optimizer_serves_inside_and_outside,
        ddp_equals_one_large_batch_when_nodes_have_unequal_terms,
        unequal_examples_are_weighed_by_their_terms;
        Cpu: every_validation_example_counts_once,
        epochs_are_turned_into_steps,
        a_returning_node_gets_each_buffer_by_its_declared_kind,
        a_resume_does_not_change_what_a_returning_node_gets,
        an_own_strategy_is_charged_for_its_state_and_its_copies,
        an_own_strategy_can_ask_for_muon,
        a_model_that_breaks_its_contract_is_told_so,
    ]
}

#[derive(Module, Debug)]
struct Tied {
    first: Linear,
    second: Linear,
    frozen: Linear,
    counts: Param<Tensor<1, Int>>,
}

impl Tied {
    fn new(device: &Device) -> Self {
        device.seed(1);
        let first = LinearConfig::new(INPUTS, INPUTS).with_bias(false).init(device);
        let counts =
            Param::initialized(Default::default(), Tensor::from_ints([7, 16_777_217], device));
        let model = Self {
            second: first.clone(),
            first,
            frozen: LinearConfig::new(INPUTS, OUTPUTS).init(device).no_grad(),
            counts,
        };
        flat_params(&model);
        model
    }
}

impl Model for Tied {
    type Batch = Examples;

    fn loss(&self, batch: Examples, _: &Pass) -> Tensor<1> {
        batch.targets.loss(
            self.frozen.forward(self.second.forward(self.first.forward(batch.inputs).tanh())),
            1,
        )
    }
}

fn tied_weights_count_once_and_frozen_ones_stay_put(device: &Device) {
    let model = Tied::new(device);
    let data = regression(0..8, device);
    let before = flat_params(&model);
    let plain = model.clone().train();
    let shared = plain.first.weight.clone();
    let plain = Tied { second: Linear { weight: shared.clone(), bias: None }, ..plain };
    let gradients = plain
        .loss(data.batch(&Vec::from_iter(0..8), &device.clone().autodiff()), &Pass::inference())
        .backward();
    let stepped = shared.val().without_autodiff() * 0.95 - shared.grad(&gradients).unwrap() * 0.5;
    let stepped: Vec<f32> = stepped.try_into_vec_as().unwrap();

    let trainer = Trainer::new(model, data, Ddp::new()).nodes(2).batch_size(4).steps(1);
    let outcome = trainer.optimizer(Sgd::new(0.5).weight_decay(0.1)).train().unwrap();
    assert_eq!((outcome.params, outcome.last.bytes_sent), (36, 2 * 4 * 36));
    let after = flat_params(&outcome.model);
    assert_close("both uses", &after[..72], &stepped.repeat(2), 1e-6);
    assert_eq!(after[72..], before[72..]);

    let saved = Weights::of(&outcome.model).unwrap();
    assert!(saved.tensors.keys().eq(["counts", "first.weight", "frozen.bias", "frozen.weight"]));
    assert!(saved.tensors["counts"].iter::<i64>().eq([7, 16_777_217]));
    assert_eq!(flat_params(&saved.load_into(Tied::new(device)).unwrap()), after);
}

#[derive(Module, Debug)]
struct Normed {
    norm: BatchNorm,
    layer: Linear,
}

impl Model for Normed {
    type Batch = Examples;

    fn loss(&self, batch: Examples, _: &Pass) -> Tensor<1> {
        batch.targets.loss(self.layer.forward(self.norm.forward(batch.inputs)), 1)
    }
}

fn replicas_keep_their_own_running_statistics(device: &Device) {
    let data = regression(0..8, device);
    let train = |sync_every| {
        let model = Normed {
            norm: BatchNormConfig::new(INPUTS).init(device),
            layer: LinearConfig::new(INPUTS, OUTPUTS).init(device),
        };
        let trainer = in_order(Trainer::new(model, data.clone(), FedAvg::new(sync_every)))
            .validation(data.clone());
        // With no rate, the replicas differ in their statistics alone.
        trainer
            .nodes(2)
            .batch_size(4)
            .steps(3)
            .eval_every(1)
            .optimizer(Adam::decoupled(0.0))
            .train()
            .unwrap()
    };
    let apart = train(100);
    let joined = train(3);

    // Each of three steps moves the statistics a tenth of the way, evaluations or not.
    let means =
        data.batch(&Vec::from_iter(0..8), device).inputs.mean_dim(0) * (1.0 - 0.9f64.powi(3));
    for outcome in [&apart, &joined] {
        let running: Vec<f32> = outcome.model.norm.running_mean.value().try_into_vec_as().unwrap();
        assert_close(
            "running mean",
            &running,
            &means.clone().try_into_vec_as::<f32>().unwrap(),
            1e-6,
        );
    }
    let [apart_losses, joined_losses] =
        [&apart, &joined].map(|it| it.last.evaluation.clone().unwrap());
    assert_ne!(apart_losses.local_val_loss, apart_losses.val_loss);
    assert_eq!(joined_losses.local_val_loss, joined_losses.val_loss);
    assert_eq!(
        (apart.params, apart.last.bytes_sent, joined.last.bytes_sent),
        (40, 0, 2 * 4 * (40 + 12))
    );
}

/// SGD with momentum 0.9, from the public parts.
pub(crate) struct OwnMomentum(pub(crate) f64);

impl Optimizer for OwnMomentum {
    fn learning_rate(&self) -> f64 {
        self.0
    }

    fn update(&self, mut update: Update) -> Result<()> {
        let [velocity] = update.state.buffers(["velocity"], update.params)?;
        velocity.combine(0.9, 1.0, update.gradients)?;
        Ok(update.params.combine(1.0, -update.lr as f32, velocity)?)
    }
}

fn an_own_optimizer_serves_inside_and_outside(device: &Device) {
    let settings =
        |trainer: Trainer<_>| final_params(trainer.clip_norm(0.3).schedule(Schedule::linear(0.1)));
    let own = settings(
        trainer(Diloco::new(4).outer(OwnMomentum(0.7)), device).optimizer(OwnMomentum(0.1)),
    );
    let [outer, inner] = [0.7, 0.1].map(|lr| Sgd::new(lr).momentum(0.9));
    assert_close(
        "params",
        &own,
        &settings(trainer(Diloco::new(4).outer(outer), device).optimizer(inner)),
        2e-6,
    );
}

/// Example `i` is the value `i`, repeated `i + 1` times. It notes which examples it is asked for.
#[derive(Clone, Default)]
struct Ragged(usize, Arc<Mutex<Vec<usize>>>);

impl Dataset for Ragged {
    type Batch = Tensor<1>;

    fn examples(&self) -> usize {
        self.0
    }

    fn batch(&self, examples: &[usize], device: &Device) -> Tensor<1> {
        self.1.lock().unwrap().extend(examples);
        let values: Vec<_> =
            examples.iter().flat_map(|&example| vec![example as f32; example + 1]).collect();
        Tensor::from_data(values.as_slice(), device)
    }

    fn terms(&self, examples: &[usize]) -> usize {
        examples.iter().map(|example| example + 1).sum()
    }
}

/// Its loss is `mean(values) * factor`, or some broken variation.
#[derive(Module, Debug)]
struct Scaled {
    factor: Param<Tensor<1>>,
    fault: usize,
}

impl Scaled {
    fn new(fault: usize, device: &Device) -> Self {
        Self { factor: Param::from_tensor(Tensor::ones([1], device)), fault }
    }
}

impl Model for Scaled {
    type Batch = Tensor<1>;

    fn loss(&self, values: Tensor<1>, _: &Pass) -> Tensor<1> {
        match self.fault {
            1 => values * self.factor.val(),
            2 => values.mean(),
            _ => values.mean() * self.factor.val(),
        }
    }

    fn stacked_activations(&self) -> Option<usize> {
        (self.fault == 3).then_some(1)
    }
}

fn ragged_trainer(fault: usize, examples: usize, device: &Device) -> Trainer<Scaled> {
    Trainer::new(Scaled::new(fault, device), Ragged(examples, Arc::default()), Ddp::new())
        .nodes(1)
        .batch_size(4)
}

fn ddp_equals_one_large_batch_when_nodes_have_unequal_terms(device: &Device) {
    for micro_batches in [1, 2] {
        let trainer = in_order(ragged_trainer(0, 4, device)).nodes(2).batch_size(2);
        let trainer = trainer.micro_batches(micro_batches).steps(2).optimizer(Sgd::new(0.125));
        // The nodes have 3 and 7 of ten values, whose mean is 2. The mean of their means is 1.62.
        assert_close("factor", &flat_params(&trainer.train().unwrap().model), &[0.5], 1e-6);
    }
}

fn unequal_examples_are_weighed_by_their_terms(device: &Device) {
    let trainer =
        in_order(ragged_trainer(0, 4, device)).micro_batches(2).steps(2).optimizer(Sgd::new(0.125));
    let outcome = trainer.validation(Ragged(7, Arc::default())).train().unwrap();
    // The ten training values have the mean 2, and the 28 validation values the mean 4.
    assert_close("factor", &flat_params(&outcome.model), &[0.5], 1e-6);
    assert_close(
        "losses",
        &[outcome.last.train_loss, outcome.last.evaluation.unwrap().val_loss.unwrap()],
        &[1.5, 2.0],
        1e-6,
    );
}

fn every_validation_example_counts_once(device: &Device) {
    let validation = Ragged(11, Arc::default());
    ragged_trainer(0, 4, device)
        .validation(validation.clone())
        .start()
        .unwrap()
        .evaluate()
        .unwrap();
    let mut seen = validation.1.lock().unwrap().clone();
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..11));
}

fn epochs_are_turned_into_steps(device: &Device) {
    let steps =
        |epochs| ragged_trainer(0, 100, device).nodes(3).epochs(epochs).start().unwrap().steps();
    assert_eq!([steps(3.0), steps(1.0), steps(0.001)], [25, 9, 1]);
}

fn a_model_that_breaks_its_contract_is_told_so(device: &Device) {
    let cases = [
        (1, "10 losses for 1 nodes"),
        (2, "no trainable parameter affects"),
        (3, "did not take `factor`"),
    ];
    for (fault, expected) in cases {
        assert_refused(ragged_trainer(fault, 4, device).start(), expected);
    }
    let frozen =
        Trainer::new(Scaled::new(0, device).no_grad(), Ragged(4, Arc::default()), Ddp::new());
    assert_refused(frozen.start(), "trainable parameters");
}

/// Keeps a buffer of each kind, named and shaped so that neither gives the kind away. It exchanges nothing,
/// but holds a copy of the weights for a moment.
struct Keeper;

impl Communication for Keeper {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        let rows = fleet.params.zeros_shaped(2, 1)?;
        for (name, kind) in [
            ("owed", StateKind::Residual),
            ("own.residual", StateKind::PerNode),
            ("table", StateKind::Shared),
        ] {
            fleet.state.create(name, kind, rows.clone());
            fleet.state.get_mut(name)?.write(&[1.0, 2.0])?;
        }
        Ok(())
    }

    fn is_due(&self, _: u64) -> bool {
        true
    }

    fn communicate(&self, fleet: &mut Fleet, _: &mut dyn Collectives) -> Result<()> {
        let before = fleet.params.clone();
        Ok(fleet.params.copy_from(&before)?)
    }
}

fn a_returning_node_gets_each_buffer_by_its_declared_kind(device: &Device) {
    let cluster = Cluster::default().failure(Failure::new(1, 1).rejoin(2));
    let mut run = trainer(Keeper, device).nodes(2).cluster(cluster).start().unwrap();
    (0..3).for_each(|_| run.step().unwrap());
    let values = |name| run.fleet().state.get(name).unwrap().to_vec().unwrap();
    assert_eq!(["owed", "own.residual", "table"].map(values), [[1., 0.], [1., 1.], [1., 2.]]);
}

/// Makes two buffers named `residual` in its first step, of which it has declared one to be something else.
struct LateKeeper;

impl Communication for LateKeeper {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        fleet.state.declare("declared.residual", StateKind::PerNode);
        Ok(())
    }

    fn is_due(&self, step: u64) -> bool {
        step == 1
    }

    fn communicate(&self, fleet: &mut Fleet, _: &mut dyn Collectives) -> Result<()> {
        for name in ["declared.residual", "undeclared.residual"] {
            fleet.state.put(name, fleet.params.zeros_shaped(2, 1)?);
            fleet.state.get_mut(name)?.write(&[1.0, 2.0])?;
        }
        Ok(())
    }
}

fn a_resume_does_not_change_what_a_returning_node_gets(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let checkpoints = || Checkpoints::open(folder.path()).unwrap().extendable();
    let start = |steps| {
        let cluster = Cluster::default().failure(Failure::new(1, 3).rejoin(4));
        trainer(LateKeeper, device).nodes(2).steps(steps).cluster(cluster).start().unwrap()
    };
    let mut first = start(2);
    first.checkpoint_to(checkpoints()).unwrap();
    first.train(&mut []).unwrap();
    let mut resumed = start(6);
    assert_eq!(resumed.resume_from(checkpoints()).unwrap().step, 2);

    for mut run in [start(6), resumed] {
        while run.fleet().step_number() < 6 {
            run.step().unwrap();
        }
        let values = |name| run.fleet().state.get(name).unwrap().to_vec().unwrap();
        assert_eq!(["declared.residual", "undeclared.residual"].map(values), [[1., 1.], [1., 0.]]);
    }
}

fn an_own_strategy_is_charged_for_its_state_and_its_copies(device: &Device) {
    let plan = Plan::new(&[vec![1000]], 2, 5, Cluster::default());
    let bytes = |strategy: &dyn Strategy| plan.estimate(strategy).unwrap().memory_per_node_bytes;
    assert_eq!(bytes(&Keeper) - bytes(&Ddp::new()), 4 * (1 + 1 + 2 + 1000));

    // The copy takes 4.8 MB.
    let planned = |strategy: Arc<dyn Strategy>| {
        let model = MlpConfig::new(INPUTS, &[770, 770], OUTPUTS).init(0, device).unwrap();
        let run = Trainer::new(model, regression(0..8, device), strategy).nodes(2).start().unwrap();
        run.arrangement().device_bytes
    };
    let more = planned(Arc::new(Keeper)) - planned(Arc::new(Ddp::new()));
    assert_eq!(more / 100_000, 48, "{more}");
}

fn an_own_strategy_can_ask_for_muon(_: &Device) {
    let (diloco, muon): (Diloco, Muon) = manynode::strategies::muloco(30);
    let registry = Registry::default()
        .strategy_with_muon("mine", diloco.clone(), muon)
        .strategy("plain", diloco);
    let loss = |kind: &str| {
        let text = format!("device = 'cpu'\nsteps = 4\nstrategy.kind = '{kind}'");
        let folder = tempfile::tempdir().unwrap();
        let experiment = Experiment::from_toml_with(&text, &registry).unwrap();
        experiment.run_in(folder.path().join("run")).unwrap().val_loss
    };
    assert_eq!(loss("mine"), loss("muloco"));
    assert_ne!(loss("plain"), loss("muloco"));
}
