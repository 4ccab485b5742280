//! What a run needs that a configuration describes, or that is a part of another as PPO's learners are.
//! Users do not.

use manynode_base::Result;
use manynode_cluster::Collection;
use manynode_comm::Network;
use manynode_store::Stored;

use super::Run;
use crate::{Binding, Footprint, Model};

/// Gives every node the parameters of `model`, and starts the strategy from them.
pub fn set_model<M: Model>(run: &mut Run<M>, model: M) -> Result<()> {
    let Run { fleet, strategy, .. } = run;
    let row = Binding::new(model, fleet.params.device())?.row()?.beside(&fleet.params)?;
    fleet.params.copy_from(&row)?;
    strategy.start(fleet)
}

/// Makes it evaluate and log step 0, as a baseline. Observers hear only of the steps that follow.
pub fn evaluate_start<M: Model>(run: &mut Run<M>) {
    run.evaluates_start = true;
}

/// Adds to each evaluation the figures that `measure` gives of the mean model, under their columns' names.
pub fn add_figures<M: Model>(
    run: &mut Run<M>,
    measure: impl Fn(&M) -> Result<Vec<(String, f64)>> + Send + Sync + 'static,
) {
    run.further_figures = Some(Box::new(measure));
}

/// The model in one of this process's rows, in inference mode.
pub fn model_of_row<M: Model>(run: &Run<M>, row: usize) -> Result<M> {
    let Run { fleet, workers, .. } = run;
    workers.blueprint.for_inference(&fleet.params.row(row)?, &fleet.buffers.row(row)?)
}

/// The memory that it holds.
pub fn footprint<M: Model>(run: &Run<M>) -> Footprint {
    run.footprint
}

/// What it would cost to form the mean model now.
pub fn collection<M: Model>(run: &Run<M>) -> Result<Collection> {
    run.collection_after(&run.consensus()?)
}

/// Its network.
pub fn network<M: Model>(run: &Run<M>) -> &Network {
    &run.network
}

/// Its network, for charging what happens between steps.
pub fn network_mut<M: Model>(run: &mut Run<M>) -> &mut Network {
    &mut run.network
}

/// Goes back to a checkpoint whose history is not its own.
pub fn restore<M: Model>(run: &mut Run<M>, stored: &Stored) -> Result<()> {
    run.restore(stored)
}
