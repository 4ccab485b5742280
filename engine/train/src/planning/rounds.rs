//! Plays a rehearsal a round at a time. Only a round's last step exchanges anything, so the others are
//! charged without being taken.

use manynode_base::{Error, Result};
use manynode_cluster::has_random_step_times;

use super::rehearsal::Rehearsal;

/// The most steps that are searched for the next exchange.
pub(super) const LONGEST_ROUND: u64 = 1 << 28;
/// Up to this many steps of all nodes together, each is added to the clock by itself, as training does.
const EXACT_NODE_STEPS: u64 = 1 << 16;
/// The effort of a call of the strategy, besides that for each node and each tensor.
const EFFORT_OF_CALL: u64 = 32;
/// So many values are about as much effort as one node is.
const VALUES_IN_EFFORT: u64 = 64;

/// A rehearsal of nodes that wait for each other and never fail.
pub(super) struct Rounds<'a> {
    pub(super) rehearsal: Rehearsal<'a>,
    /// A measure of the time that playing has taken. Its unit is one node in one step.
    pub(super) effort: u64,
}

/// A round without its random draws, by which rounds are seen to repeat.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Round {
    pub(super) steps: u64,
    /// A hash of the collectives after them.
    calls: u64,
}

impl<'a> Rounds<'a> {
    pub(super) fn new(mut rehearsal: Rehearsal<'a>) -> Self {
        rehearsal.passes.skips_local_steps = true;
        Self { rehearsal, effort: 0 }
    }

    pub(super) fn steps_done(&self) -> u64 {
        self.rehearsal.steps_done()
    }

    /// Goes on as if `steps` more steps had been played, and charges nothing for them.
    pub(super) fn skip(&mut self, steps: u64) {
        self.rehearsal.fleet.step += steps;
    }

    /// Plays the rounds up to step `last`, of which the last may be cut short.
    pub(super) fn play_until(&mut self, last: u64) -> Result<Vec<Round>> {
        let mut rounds = Vec::new();
        while self.steps_done() < last {
            rounds.push(self.play_round(last)?);
        }
        Ok(rounds)
    }

    /// Plays the steps up to the next one after which the strategy may exchange, or up to `last`.
    pub(super) fn play_round(&mut self, last: u64) -> Result<Round> {
        let steps = self.steps_in_round(last)?;
        self.charge_all_but_last(steps);
        self.skip(steps - 1);
        Ok(Round { steps, calls: self.rehearsal.play_step()? })
    }

    /// Whether the rounds that start `ahead` steps from here are `expected`. It leaves all as it was.
    pub(super) fn has_ahead(&mut self, ahead: u64, expected: &[Round]) -> bool {
        let Rehearsal { fleet, network, .. } = &self.rehearsal;
        let step = fleet.step;
        let params = fleet.params.clone();
        let state = fleet.state.clone();
        let roster = fleet.roster.clone();
        let clock = network.timing.clock.clone();

        self.skip(ahead);
        let is_expected = expected.iter().all(|round| self.is_next(round).unwrap_or(false));

        let Rehearsal { fleet, network, .. } = &mut self.rehearsal;
        fleet.step = step;
        fleet.params = params;
        fleet.state = state;
        fleet.roster = roster;
        network.timing.clock = clock;
        network.timing.left_out.clear();
        is_expected
    }

    fn is_next(&mut self, expected: &Round) -> Result<bool> {
        let steps = self.steps_in_round(self.steps_done() + expected.steps)?;
        self.skip(steps - 1);
        Ok(Round { steps, calls: self.rehearsal.try_step()? } == *expected)
    }

    fn steps_in_round(&self, last: u64) -> Result<u64> {
        let done = self.steps_done();
        let most = last - done;
        let ends_round = |&steps: &u64| self.rehearsal.strategy.exchanges_after(done + steps);
        match (1..=most.min(LONGEST_ROUND)).find(ends_round) {
            Some(steps) => Ok(steps),
            None if most <= LONGEST_ROUND => Ok(most),
            None => {
                let problem =
                    format!("cannot be planned with more than {LONGEST_ROUND} steps in a round");
                Err(Error::setting("strategy", problem))
            }
        }
    }

    /// Charges each working node for its batches in the next `steps` steps, but for the last.
    fn charge_all_but_last(&mut self, steps: u64) {
        let Rehearsal { plan, fleet, network, .. } = &mut self.rehearsal;
        let cluster = &plan.cluster;
        // Under a deadline, even the rounding of a sum of steps can decide who is late.
        let is_long = plan.quota.steps.saturating_mul(plan.nodes as u64) > EXACT_NODE_STEPS;
        let joins_steps = is_long && !has_random_step_times(cluster) && !cluster.closes_rounds();
        let local_steps = plan.local_steps(fleet.step + 1);
        let working = fleet.working_nodes();
        fleet.roster.work.add(&working, steps - 1);
        for node in working {
            let batches = steps * local_steps.as_ref().map_or(1, |local| local[node]);
            let earlier = batches.saturating_sub(1);
            if !joins_steps {
                (0..earlier).for_each(|_| network.compute(node, 1));
                self.effort += earlier;
            } else if earlier > 0 {
                network.compute(node, earlier);
            }
        }
        // Asking whether a step exchanges is far less effort than a node is.
        self.effort +=
            steps / 16 + (plan.nodes + plan.layout.spans().len()) as u64 + EFFORT_OF_CALL;
        if fleet.params.has_values() {
            self.effort += (plan.nodes * plan.layout.width()) as u64 / VALUES_IN_EFFORT;
        }
    }
}
