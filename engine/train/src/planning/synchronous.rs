//! Plans a strategy whose nodes wait for each other, by rehearsing it.

use burn::tensor::Device;
use manynode_base::{DeviceError, Error, Key, Result};
use manynode_kernels::Rows;

use super::rehearsal::{LARGEST_BUFFER, Rehearsal, too_large_for_values};
use super::repetition::play_to_end;
use super::stepwise::{self, Course};
use super::{Findings, Plan};
use crate::Strategy;

/// Runs the strategy on rows without values. If it asks for some, a small plan can afford to hold them.
pub(super) fn of_strategy(plan: &Plan, strategy: &dyn Strategy) -> Result<Findings> {
    match rehearse(plan, strategy, None) {
        Err(Error::Device(DeviceError::NoValues { .. })) => with_values(plan, strategy),
        other => other,
    }
}

/// Two runs, with different gradients, show whether the cost depends on them.
fn with_values(plan: &Plan, strategy: &dyn Strategy) -> Result<Findings> {
    let values = (plan.nodes as u64).saturating_mul(plan.layout.width() as u64);
    if values > LARGEST_BUFFER {
        return Err(too_large_for_values());
    }
    let key = Key::new(0).with("rehearsal");
    let noise: Vec<_> = (0..values).map(|at| key.at(at).uniform() as f32 - 0.5).collect();
    let noise = Rows::from_values(plan.nodes, &noise, &Device::flex())?;
    let with_zeros = rehearse(plan, strategy, Some(noise.zeros_like(plan.nodes)?))?;
    if with_zeros.totals != rehearse(plan, strategy, Some(noise))?.totals {
        let problem = "has exchanges that depend on values, which a plan cannot know";
        return Err(Error::setting("strategy", problem));
    }
    Ok(with_zeros)
}

fn rehearse(plan: &Plan, strategy: &dyn Strategy, gradients: Option<Rows>) -> Result<Findings> {
    if !plan.cluster.has_failures() && !plan.keeps_ledger {
        let mut rehearsal = Rehearsal::new(plan, strategy, gradients.clone())?;
        let totals = play_to_end(&mut rehearsal)?;
        // Skipped rounds are multiplied, so their sum is not exact.
        if plan.quota.work.is_none_or(|work| totals.counted_steps >= work * (1.0 - 1e-12)) {
            return Ok(findings(rehearsal, Course { steps: plan.quota.steps, totals }));
        }
    }
    let mut rehearsal = Rehearsal::new(plan, strategy, gradients)?;
    let course = stepwise::play(plan, &mut rehearsal)?;
    Ok(findings(rehearsal, course))
}

fn findings(rehearsal: Rehearsal, Course { steps, totals }: Course) -> Findings {
    Findings {
        steps,
        totals,
        collection: rehearsal.collection(steps),
        state_values: rehearsal.state_values,
        round_steps: None,
        ledger: Some(rehearsal.into_ledger()),
    }
}
