//! The same configuration gives the same bits.

use burn::nn::{Dropout, DropoutConfig, Linear, LinearConfig};
use manynode::data::{self, Examples};
use manynode::models::{CnnConfig, GptConfig, MlpConfig};
use manynode::prelude::*;
use manynode_testkit::{Test, assert_close, tests};
use rayon::prelude::*;

use crate::fixtures::{INPUTS, OUTPUTS, final_params, mlp_config, regression};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: built_in_models_with_dropout_give_the_same_bits_for_any_number_of_threads,
        burns_dropout_repeats_too_even_when_runs_share_a_thread_pool,
        nodes_and_steps_have_their_own_dropout_masks;
        Gpu: a_run_with_dropout_repeats_and_matches_the_cpu,
    ]
}

fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}

/// The parameters and the history of a short run with the given seed.
fn outcome<M: Model>(trainer: Trainer<M>, seed: u64) -> (Vec<f32>, Vec<manynode::Record>) {
    let outcome =
        trainer.nodes(5).steps(4).seed(seed).clip_norm(1.0).eval_every(2).train().unwrap();
    (crate::recordings::flat_params(&outcome.model), outcome.history)
}

fn built_in_models_with_dropout_give_the_same_bits_for_any_number_of_threads(device: &Device) {
    let strategy = || Sparta::new(Selection::Random(0.1)).then(Diloco::new(3));
    let train_all = |seed| {
        let digits = data::digits(0.2, device).unwrap();
        let tokens = data::synthetic_tokens(99, 30, 32, 0.1, device).unwrap();
        let mut mlp = MlpConfig::new(64, &[700, 300], 10);
        let mut cnn = CnnConfig::new([1, 8, 8], 10);
        let mut gpt = GptConfig::new(30);
        mlp.dropout = 0.2;
        cnn.dropout = 0.2;
        gpt.dropout = 0.2;
        gpt.context = 32;
        let validation = digits.validation.unwrap();
        [
            outcome(
                Trainer::new(mlp.init(0, device).unwrap(), digits.train.clone(), strategy())
                    .validation(validation.clone())
                    .batch_size(256),
                seed,
            ),
            outcome(
                Trainer::new(cnn.init(0, device).unwrap(), digits.train, strategy())
                    .validation(validation),
                seed,
            ),
            outcome(
                Trainer::new(gpt.init(0, device).unwrap(), tokens.train, strategy())
                    .validation(tokens.validation.unwrap()),
                seed,
            ),
        ]
    };
    let alone = on_threads(1, || train_all(0));
    assert!(alone == on_threads(2, || train_all(0)) && alone == on_threads(7, || train_all(0)));
    assert!(alone.iter().zip(train_all(1)).all(|(first, other)| first.0 != other.0));
}

#[derive(Module, Debug)]
struct Dropping {
    dropout: Dropout,
    layer: Linear,
}

impl Model for Dropping {
    type Batch = Examples;

    fn loss(&self, batch: Examples, _: &Pass) -> Tensor<1> {
        batch.targets.loss(self.layer.forward(self.dropout.forward(batch.inputs)), 1)
    }
}

fn dropping(device: &Device) -> Dropping {
    Dropping {
        dropout: DropoutConfig::new(0.5).init(),
        layer: LinearConfig::new(INPUTS, OUTPUTS).init(device),
    }
}

fn burns_dropout_repeats_too_even_when_runs_share_a_thread_pool(device: &Device) {
    let train = |seed| {
        outcome(Trainer::new(dropping(device), regression(0..60, device), Diloco::new(3)), seed)
    };
    let in_turn = [0, 1, 2, 3, 0].map(train);
    assert!(in_turn[0] == in_turn[4] && in_turn[0].0 != in_turn[1].0);
    assert!(
        on_threads(3, || (0..4).into_par_iter().map(train).collect::<Vec<_>>()) == in_turn[..4]
    );
}

fn nodes_and_steps_have_their_own_dropout_masks(device: &Device) {
    /// The losses of two nodes in two steps that have the same weights and batch.
    fn losses<M: Model<Batch = Examples>>(model: M, device: &Device) -> Vec<u32> {
        let trainer = Trainer::new(model, regression([1; 16], device), Ddp::new());
        let mut run = trainer.nodes(2).batch_size(8).optimizer(Sgd::new(0.0)).start().unwrap();
        let step = |_| run.step().and_then(|()| run.fleet().losses()).unwrap();
        let mut losses: Vec<_> = (0..2).flat_map(step).map(f32::to_bits).collect();
        losses.sort_unstable();
        losses.dedup();
        losses
    }
    let mut config = mlp_config();
    assert_eq!(losses(config.init(0, device).unwrap(), device).len(), 1);
    config.dropout = 0.5;
    assert_eq!(losses(config.init(0, device).unwrap(), device).len(), 4);
    assert_eq!(losses(dropping(device), device).len(), 4);
}

fn a_run_with_dropout_repeats_and_matches_the_cpu(device: &Device) {
    let train = |device: &Device| {
        let mut config = mlp_config();
        config.dropout = 0.3;
        let strategy = Sparta::new(Selection::Partitioned(0.2)).then(Diloco::new(5));
        let trainer =
            Trainer::new(config.init(0, device).unwrap(), regression(0..60, device), strategy);
        final_params(trainer.nodes(3).batch_size(4).steps(12))
    };
    let first = train(device);
    assert_eq!(first, train(device));
    assert_close("params", &first, &train(&Device::flex()), 1e-5);
}
