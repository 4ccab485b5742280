//! Finds what a strategy does with the gradients, by trying it on a few small nodes.

use burn::tensor::Device;
use manynode_base::Result;
use manynode_cluster::Cluster;
use manynode_kernels::Rows;

use super::Plan;
use super::memory::HORIZON;
use super::rehearsal::Rehearsal;
use crate::step::Passes;
use crate::{Communication, Order, Strategy, panics};

const NODES: usize = 3;
const SIDE: usize = 8;

/// Whether all that `strategy` does in a step is to let every node step with the mean of the gradients
/// as they are.
pub(crate) fn steps_with_exact_mean(strategy: &dyn Strategy) -> bool {
    let only_asks_for_mean = |run: &mut Rehearsal| {
        run.fleet.order = Order::OneReplica;
        run.try_step()?;
        let fleet = &run.fleet;
        Ok(fleet.backlog.iter().all(|turn| turn.exact_mean(&run.network).is_ok())
            && fleet.gradients.to_vec()? == gradient().repeat(NODES)
            && fleet.params.to_vec()?.iter().all(|&weight| weight == 0.0)
            && fleet.state.iter().next().is_none())
    };
    strategy.steps_with_mean() && probe(strategy, only_asks_for_mean).unwrap_or(false)
}

/// Whether the exchange of `module`, which is `strategy`, comes out differently without the last gradients.
pub(crate) fn exchange_needs_gradients(
    strategy: &dyn Strategy,
    module: &dyn Communication,
) -> bool {
    let Some(step) = module.all_exchanged_by(1..HORIZON) else { return false };
    let exchange = |run: &mut Rehearsal| {
        run.fleet.step = step;
        module.communicate(&mut run.fleet, &mut run.network)?;
        let state = run.fleet.state.iter().map(|(_, rows)| rows);
        let values = state.chain([&run.fleet.params]).map(|rows| Ok(rows.to_vec()?));
        let values = values.collect::<Result<Vec<_>>>()?.concat();
        Ok(Vec::from_iter(values.into_iter().map(f32::to_bits)))
    };
    let without_gradients = |run: &mut Rehearsal| {
        run.fleet.gradients = Rows::without_values(NODES, SIDE * SIDE)?;
        exchange(run)
    };
    probe(strategy, exchange).is_some_and(|with| probe(strategy, without_gradients) != Some(with))
}

/// What `look` finds in a fleet that has weights of zero and its gradients, unless something fails.
fn probe<T>(strategy: &dyn Strategy, look: impl FnOnce(&mut Rehearsal) -> Result<T>) -> Option<T> {
    let plan = Plan::new(&[vec![SIDE, SIDE]], NODES, 1, Cluster::default());
    let start_and_look = || {
        let gradient = Rows::from_values(1, &gradient(), &Device::flex())?;
        let mut run = Rehearsal::new(&plan, strategy, Some(&gradient))?;
        run.passes.fill_gradients(&mut run.fleet, &[])?;
        look(&mut run)
    };
    panics::catch(start_and_look).ok()
}

/// That of every node. The mean of three leaves it as it is, and any rounding changes it.
fn gradient() -> Vec<f32> {
    (0..SIDE * SIDE).map(|at| (at as f32 - 20.0) * 4097.0 / 64.0).collect()
}
