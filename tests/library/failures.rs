//! Losses that are not finite, and runs that do not fit.

use std::sync::Arc;

use manynode::data::{self, Table};
use manynode::models::{CnnConfig, Mlp};
use manynode::prelude::*;
use manynode::{Checkpoints, Error, Optimizer};
use manynode_testkit::{Test, assert_close, tests, values};

use crate::fixtures::{
    INPUTS, OUTPUTS, assert_refused, final_params, in_order, mlp_config, step_to_end, strategies,
};
use crate::own_parts::OwnMomentum;
use crate::recordings::flat_params;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: a_nan_stops_the_run_names_its_place_and_reaches_no_weight,
        a_skipped_step_is_as_if_its_batch_had_not_been_there;
        Cpu: a_skipped_step_leaves_the_running_statistics_alone,
        a_run_that_does_not_fit_is_refused_or_split,
    ]
}

/// Three nodes read the given batches of four in order. In batch 6, node 1 has a NaN.
fn trainer_on(batches: &[u64], strategy: Arc<dyn Strategy>, device: &Device) -> Trainer<Mlp> {
    let column = |width: usize| -> Vec<f32> {
        let batch = |(node, batch): (u64, u64)| {
            let mut values = values(100 * node + batch + 1000 * width as u64, 4 * width);
            values[0] = if (node, batch) == (1, 6) { f32::NAN } else { values[0] };
            values
        };
        (0..3).flat_map(|node| batches.iter().map(move |&it| (node, it))).flat_map(batch).collect()
    };
    let data =
        Table::of_values(12 * batches.len(), column(INPUTS), column(OUTPUTS), device).unwrap();
    in_order(Trainer::new(mlp_config().init(0, device).unwrap(), data, strategy))
        .nodes(3)
        .batch_size(4)
        .steps(batches.len() as u64)
}

fn a_nan_stops_the_run_names_its_place_and_reaches_no_weight(device: &Device) {
    let batches = Vec::from_iter(1..=12);
    for (name, strategy) in strategies() {
        let folder = tempfile::tempdir().unwrap();
        let mut run = trainer_on(&batches, strategy.clone(), device).start().unwrap();
        run.checkpoint_to(Checkpoints::open(folder.path()).unwrap().every(4)).unwrap();
        let error = run.train(&mut []).unwrap_err();
        assert!(matches!(error, Error::Diverged { node: 1, step: 6, .. }), "{name}: {error}");
        assert_eq!(Checkpoints::steps_in(folder.path()), [4], "{name}");

        let mut unwatched = trainer_on(&batches, strategy, device).start().unwrap();
        step_to_end(&mut unwatched).unwrap();
        assert!(
            unwatched.fleet().params.to_vec().unwrap().iter().all(|value| value.is_finite()),
            "{name}"
        );
    }
}

fn a_skipped_step_is_as_if_its_batch_had_not_been_there(device: &Device) {
    let optimizers: [Arc<dyn Optimizer>; 2] =
        [Arc::new(Adam::decoupled(0.02)), Arc::new(OwnMomentum(0.1))];
    for optimizer in optimizers {
        let trainer = |batches: &[u64]| {
            trainer_on(batches, Arc::new(Ddp::new()), device)
                .optimizer(optimizer.clone())
                .clip_norm(0.5)
        };
        let skipping = || trainer(&[6, 4, 5, 6, 7, 8]).skip_non_finite(true);
        assert_close(
            "params",
            &final_params(skipping()),
            &final_params(trainer(&[4, 5, 7, 8])),
            1e-6,
        );
        assert_eq!(skipping().train().unwrap().last.skipped_steps, 2);
    }
}

fn a_skipped_step_leaves_the_running_statistics_alone(device: &Device) {
    let train = |inputs: Vec<f32>| {
        let steps = inputs.len() / 128;
        let data = Table::of_classes(inputs, [0, 1].repeat(steps), device).unwrap();
        let trainer = in_order(Trainer::new(
            CnnConfig::new([1, 8, 8], 2).init(0, device).unwrap(),
            data,
            Ddp::new(),
        ));
        flat_params(
            &trainer
                .nodes(1)
                .batch_size(2)
                .steps(steps as u64)
                .skip_non_finite(true)
                .train()
                .unwrap()
                .model,
        )
    };
    let with_a_bad_batch =
        train([values(1, 128), vec![f32::INFINITY; 128], values(2, 128)].concat());
    assert_eq!(with_a_bad_batch, train([values(1, 128), values(2, 128)].concat()));
}

fn a_run_that_does_not_fit_is_refused_or_split(device: &Device) {
    let trainer = |memory| {
        let model = manynode::models::MlpConfig::new(64, &[1000], 10).init(0, device).unwrap();
        Trainer::new(model, data::digits(0.0, device).unwrap().train, Ddp::new())
            .nodes(1)
            .batch_size(600)
            .memory(memory)
    };
    // The state is six rows of 75,010 floats and eight to work in, and a pass holds 3,084 floats for each example.
    assert_refused(
        trainer(1_000_000).start(),
        "the run needs 11.6 MB, of which 4.20 MB are the state",
    );
    assert_refused(trainer(6_400_000).start(), "more `data.micro_batches`");
    let parts = [12_000_000, 6_400_000]
        .map(|memory| trainer(memory).auto_micro_batches().start().unwrap().micro_batches());
    assert_eq!(parts, [1, 4]);
    assert_refused(trainer(1_000_000).auto_micro_batches().start(), "parameters would fit");
}
