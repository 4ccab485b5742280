//! A run ends when its work has reached the model.

use std::sync::Arc;

use manynode::models::Mlp;
use manynode::prelude::*;
use manynode::strategies::{AsyncDiloco, DecoupledDiloco, OverlappedDiloco};
use manynode::{Checkpoints, Outcome};
use manynode_testkit::{Test, assert_close, tests};

use crate::clusters::slow;
use crate::fixtures::{PARAMS, trainer};
use crate::recordings::flat_params;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: work_that_is_under_way_reaches_the_model,
        a_run_that_is_made_longer_goes_on_as_if_it_had_not_ended,
    ]
}

/// Each takes the mean of the nodes' changes as it is.
fn strategies(sync_every: u64) -> [Arc<dyn Strategy>; 3] {
    [
        Arc::new(AsyncDiloco::new(sync_every).lr(1.0).momentum(0.0)),
        Arc::new(DecoupledDiloco::new(sync_every, 2).outer(Sgd::new(1.0)).radial(false)),
        Arc::new(OverlappedDiloco::delayed(12).outer(Sgd::new(1.0))),
    ]
}

fn work_that_is_under_way_reaches_the_model(device: &Device) {
    let mean = flat_params(&trainer(FedAvg::new(12), device).train().unwrap().model);
    // After 12 s of steps, the model takes 2 s and a message 0.25 s: both ways, up alone, or round a ring.
    let ends = [12.0 + 4.5, 12.0 + 2.25, 12.0 + 1.0 + 8.0 / 3.0];
    for (strategy, end) in strategies(100).into_iter().zip(ends) {
        let name = format!("{:?}", strategy.describe());
        let outcome = trainer(strategy, device).cluster(slow()).train().unwrap();
        assert_close(&name, &flat_params(&outcome.model), &mean, 1e-6);
        assert_close(
            &name,
            &[outcome.last.sim_seconds, outcome.last.collection_seconds],
            &[end, 0.0],
            1e-9,
        );
        assert!(outcome.last.bytes_sent >= 3 * 4 * PARAMS as u64);
    }
}

fn a_run_that_is_made_longer_goes_on_as_if_it_had_not_ended(device: &Device) {
    for strategy in strategies(8) {
        let train = |steps, folder: &tempfile::TempDir| -> Outcome<Mlp> {
            let cluster = slow().step_time(vec![1.0, 1.7, 3.0]);
            let mut run =
                trainer(strategy.clone(), device).steps(steps).cluster(cluster).start().unwrap();
            run.resume_from(Checkpoints::open(folder.path()).unwrap().extendable()).unwrap();
            run.train(&mut []).unwrap()
        };
        let [whole, parts] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let ended = train(13, &parts);
        let again = train(13, &parts);
        assert_eq!(
            (flat_params(&again.model), again.last),
            (flat_params(&ended.model), ended.last)
        );
        let [whole, longer] = [&whole, &parts].map(|folder| train(30, folder));
        assert_eq!(
            (flat_params(&longer.model), longer.history),
            (flat_params(&whole.model), whole.history)
        );
    }
}
