//! Small problems that several tests train on.

use std::sync::Arc;

use manynode::data::Table;
use manynode::models::{Activation, Mlp, MlpConfig};
use manynode::prelude::*;
use manynode::strategies::Islands;
use manynode::{Partition, Result, Run};
use manynode_testkit::values;

pub(crate) const INPUTS: usize = 6;
pub(crate) const OUTPUTS: usize = 4;

/// The given rows of a random regression problem.
pub(crate) fn regression(rows: impl IntoIterator<Item = u64> + Clone, device: &Device) -> Table {
    let columns = |salt, width| {
        rows.clone().into_iter().flat_map(|row| values(2 * row + salt, width)).collect()
    };
    Table::of_values(
        rows.clone().into_iter().count(),
        columns(0, INPUTS),
        columns(1, OUTPUTS),
        device,
    )
    .unwrap()
}

/// It has the sizes of the recordings, so that a GPU compiles its kernels once.
pub(crate) fn mlp_config() -> MlpConfig {
    let mut config = MlpConfig::new(INPUTS, &[8], OUTPUTS);
    config.activation = Activation::Tanh;
    config
}

pub(crate) const PARAMS: usize = (INPUTS + 1) * 8 + 9 * OUTPUTS;

/// Twelve steps of three nodes on batches of four.
pub(crate) fn trainer(strategy: impl Strategy + 'static, device: &Device) -> Trainer<Mlp> {
    let trainer =
        Trainer::new(mlp_config().init(0, device).unwrap(), regression(0..60, device), strategy);
    trainer.nodes(3).steps(12).batch_size(4).optimizer(Adam::decoupled(0.02))
}

/// The same, with each node reading its run of the rows in order.
pub(crate) fn in_order<M: Model>(trainer: Trainer<M>) -> Trainer<M> {
    trainer.partition(Partition::Contiguous).shuffle(false)
}

/// Every node's parameters after the last step.
pub(crate) fn final_params<M: Model>(trainer: Trainer<M>) -> Vec<f32> {
    let mut run = trainer.start().unwrap();
    step_to_end(&mut run).unwrap();
    run.fleet().params.to_vec().unwrap()
}

pub(crate) fn final_val_loss<M: Model>(trainer: Trainer<M>) -> f64 {
    trainer.train().unwrap().last.evaluation.unwrap().val_loss.unwrap()
}

pub(crate) fn step_to_end<M: Model>(run: &mut Run<M>) -> Result<()> {
    (run.fleet().step_number()..run.steps()).try_for_each(|_| run.step())
}

/// Every built-in strategy, with rounds of five steps.
pub(crate) fn strategies() -> Vec<(&'static str, Arc<dyn Strategy>)> {
    vec![
        ("ddp", Arc::new(Ddp::new())),
        ("fedavg", Arc::new(FedAvg::new(5))),
        ("islands", Arc::new(FedAvg::new(5).grouping(Islands::of(2)))),
        ("diloco", Arc::new(Diloco::new(5))),
        ("diloco with adam outside", Arc::new(Diloco::new(5).outer(Adam::new(0.01)))),
        ("sparta", Arc::new(Sparta::new(Selection::Random(0.2)))),
        ("shuffled sparta", Arc::new(Sparta::new(Selection::Shuffled(0.3)))),
        ("partitioned sparta", Arc::new(Sparta::new(Selection::Partitioned(0.3)))),
        ("sparta-diloco", Arc::new(Sparta::new(Selection::Random(0.2)).then(Diloco::new(5)))),
    ]
}

#[track_caller]
pub(crate) fn assert_refused<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("no error; expected one with {expected:?}") };
    assert!(error.to_string().contains(expected), "{expected:?} is not in: {error}");
}
