//! Plays a finished run's strategy again, for another model or on another clock.

use manynode_base::{Error, Result};
use manynode_cluster::has_same_failures;
use manynode_experiment::job::LastJob;
use manynode_experiment::plan::Workload;
use manynode_experiment::{Config, Registry, Source};
use manynode_store::Folder;
use manynode_train::workflow::Summary;
use manynode_train::{Cluster, Ledger, ModelSize, Quota, TimedSteps};

/// The record that the run in `folder` would have left with a model of this size, which takes these steps.
pub(super) fn rehearse(
    folder: &Folder,
    size: &ModelSize,
    steps: &TimedSteps,
    registry: &Registry,
) -> Result<Ledger> {
    let quota = Quota::of_steps(summary_of(folder)?.steps);
    let trained = Config::new(&Source::of_run(folder, &[])?, registry)?;
    // Only under local epochs do the steps follow from the data, and then from the run's own batches.
    let has_epochs = trained.strategy.cohort().is_some_and(|cohort| cohort.has_epochs());
    let workload = has_epochs
        .then(|| Workload::of(&trained, trained.model.context(), &mut LastJob::default()));
    let shard_sizes = workload.transpose()?.map(|it| it.shard_sizes).unwrap_or_default();
    let plan = trained.plan(size, quota, steps.cluster.clone(), shard_sizes);
    let mut ledger = plan.ledger(&trained.strategy, steps.flops)?;
    steps.note_in(&mut ledger);
    Ok(ledger)
}

pub(super) fn summary_of(folder: &Folder) -> Result<Summary> {
    folder.read_summary()?.ok_or_else(|| Error::input(folder.path(), "is still training"))
}

/// What does not carry over from a run on its `own` cluster to one with these steps, if nodes fail otherwise.
pub(super) fn about_failures(own: &Cluster, steps: &TimedSteps) -> Option<String> {
    let caveat = "Nodes fail at other steps on this clock. The times have those failures, and the losses have the ones that the runs had.";
    (!has_same_failures(own, &steps.cluster)).then(|| caveat.into())
}
