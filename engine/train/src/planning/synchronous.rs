//! Plans a strategy whose nodes wait for each other.

use manynode_base::Result;
use manynode_cluster::has_failures;
use manynode_kernels::Rows;

use super::rehearsal::Rehearsal;
use super::repetition::play_to_end;
use super::rounds::Rounds;
use super::stepwise::{self, Course};
use super::{Findings, Plan};
use crate::Strategy;

/// Skips the rounds that repeat, unless nodes fail or lost work must be made up for.
pub(super) fn rehearse(
    plan: &Plan,
    strategy: &dyn Strategy,
    gradients: Option<&Rows>,
) -> Result<Findings> {
    if !has_failures(&plan.cluster) && !plan.keeps_ledger {
        let mut player = Rounds::new(Rehearsal::new(plan, strategy, gradients)?);
        let totals = play_to_end(&mut player)?;
        // Skipped rounds are multiplied, so their sum is not exact.
        if plan.quota.work.is_none_or(|work| totals.counted_steps >= work * (1.0 - 1e-12)) {
            return Ok(findings(player.rehearsal, Course { steps: plan.quota.steps, totals }));
        }
    }
    let mut rehearsal = Rehearsal::new(plan, strategy, gradients)?;
    let course = stepwise::play(&mut rehearsal)?;
    Ok(findings(rehearsal, course))
}

fn findings(rehearsal: Rehearsal, Course { steps, totals }: Course) -> Findings {
    let Rehearsal { strategy, fleet, network, .. } = rehearsal;
    // If the last step was not played, the last round that was stands for it.
    let mut differences = fleet.noted_differences();
    differences.weights |= !strategy.exchanges_after(steps);
    Findings {
        steps,
        totals,
        collection: network.timing.collection(fleet.values_to_collect(differences, false)),
        round_steps: None,
        ledger: Some(network.timing.ledger),
    }
}
