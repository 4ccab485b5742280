//! Runs a strategy's own code against the network that training uses, with no model and no data.

use std::hash::{DefaultHasher, Hasher};

use manynode_base::{Error, Key, Result};
use manynode_cluster::{Collection, Event, Ledger, Nodes};
use manynode_comm::{Call, Tap};
use manynode_kernels::Rows;

use super::Plan;
use super::meter::{Meter, Totals};
use super::stepwise::Playable;
use crate::fleet::INNER;
use crate::run::{Forecast, Membership, counted_steps};
use crate::{Fleet, Strategy};

/// Random masks are drawn until the steps times the width reach this, and then count by their mean size.
const DRAWN_POSITIONS: u64 = 1 << 24;
/// Up to this many steps of all nodes together, each is added to the clock by itself, as training does.
const EXACT_NODE_STEPS: u64 = 1 << 16;
/// The work of a call of the strategy, besides that for each node and each tensor.
const WORK_OF_CALL: u64 = 32;
/// So many values are about as much work as one node is.
const VALUES_IN_WORK: u64 = 64;
/// If rows have values: the most in one buffer, and in all steps together.
pub(super) const LARGEST_BUFFER: u64 = 1 << 25;
const MOST_VALUES: u64 = 1 << 28;
/// The most steps that are searched for the next exchange.
pub(super) const LONGEST_ROUND: u64 = 1 << 28;

/// A strategy at work on a fleet that computes no gradients.
pub(super) struct Rehearsal<'a> {
    pub(super) plan: &'a Plan,
    pub(super) strategy: &'a dyn Strategy,
    fleet: Fleet,
    /// The gradients of every step, if rows have values.
    gradients: Option<Rows>,
    meter: Meter,
    forecast: Forecast,
    /// A measure of the time that playing has taken. Its unit is one node in one step.
    pub(super) work: u64,
    values_handled: u64,
    /// The most values of the strategy's state that one node has held.
    pub(super) state_values: usize,
}

/// A round without its random draws, by which rounds are seen to repeat.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Outline {
    pub(super) steps: u64,
    /// A hash of the calls that the strategy made after them.
    calls: u64,
}

impl<'a> Rehearsal<'a> {
    /// On rows without values, unless `gradients` are given.
    pub(super) fn new(
        plan: &'a Plan,
        strategy: &'a dyn Strategy,
        gradients: Option<Rows>,
    ) -> Result<Self> {
        let params = match &gradients {
            Some(gradients) => gradients.zeros_like(plan.nodes)?,
            None => Rows::without_values(plan.nodes, plan.layout.width())?,
        };
        let mut fleet = plan.fleet(params, plan.layout.clone())?;
        strategy.start(&mut fleet)?;
        let mut rehearsal = Self {
            plan,
            strategy,
            fleet,
            gradients,
            meter: Meter::new(plan)?,
            forecast: Forecast::default(),
            work: 0,
            values_handled: 0,
            state_values: 0,
        };
        rehearsal.state_values = rehearsal.state_values_of_node();
        Ok(rehearsal)
    }

    /// The steps that have been played or skipped.
    pub(super) fn step(&self) -> u64 {
        self.fleet.step
    }

    /// Goes on as if `steps` more steps had been played, and charges nothing for them.
    pub(super) fn skip(&mut self, steps: u64) {
        self.fleet.step += steps;
    }

    /// Plays the rounds up to step `last`, of which the last may be cut short.
    pub(super) fn play_until(&mut self, last: u64) -> Result<Vec<Outline>> {
        let mut outlines = Vec::new();
        while self.step() < last {
            outlines.push(self.play_round(last)?);
        }
        Ok(outlines)
    }

    /// Plays the steps up to the next one after which the strategy may exchange, or up to `last`.
    pub(super) fn play_round(&mut self, last: u64) -> Result<Outline> {
        let steps = self.steps_in_round(last)?;
        self.compute(self.step() + 1, steps);
        let outline = self.exchange_after(steps)?;
        self.membership().settle_work();
        self.meter.count_bytes()?;
        Ok(outline)
    }

    /// Whether the rounds that start `ahead` steps from here are `expected`. It leaves all as it was.
    pub(super) fn has_ahead(&mut self, ahead: u64, expected: &[Outline]) -> bool {
        let step = self.fleet.step;
        let params = self.fleet.params.clone();
        let state = self.fleet.state.clone();
        let roster = self.fleet.roster.clone();
        let clock = self.meter.network.timing.clock.clone();

        self.skip(ahead);
        let is_expected = expected.iter().all(|expected| {
            let steps = self.steps_in_round(self.step() + expected.steps);
            steps.and_then(|steps| self.exchange_after(steps)).is_ok_and(|it| it == *expected)
        });

        self.fleet.step = step;
        self.fleet.params = params;
        self.fleet.state = state;
        self.fleet.roster = roster;
        self.meter.network.timing.clock = clock;
        self.meter.network.timing.left_out.clear();
        is_expected
    }

    /// Of the steps that were played.
    pub(super) fn totals(&mut self) -> Result<Totals> {
        if self.plan.cluster.closes_rounds() {
            let lasting = Nodes::of(&self.fleet.working_nodes());
            self.meter.network.timing.charge(Event::Progress { lasting, returning: 0 })?;
        }
        self.played()
    }

    /// What the mean of the nodes costs after step `last`. If that was not played, the last round that was
    /// stands for it.
    pub(super) fn collection(&self, last: u64) -> Collection {
        let mut differences = self.fleet.noted_differences();
        differences.weights |= !self.strategy.exchanges_after(last);
        self.meter.network.timing.collection(self.fleet.values_to_collect(differences, false))
    }

    pub(super) fn into_ledger(self) -> Ledger {
        self.meter.network.timing.ledger
    }

    fn steps_in_round(&self, last: u64) -> Result<u64> {
        let done = self.step();
        let most = last - done;
        let ends_round = |&steps: &u64| self.strategy.exchanges_after(done + steps);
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

    /// Charges the working nodes for `steps` steps, from step number `first` on.
    fn compute(&mut self, first: u64, steps: u64) {
        let cluster = &self.plan.cluster;
        // Under a deadline, even the rounding of a sum of steps can decide who is late.
        let is_long =
            self.plan.quota.steps.saturating_mul(self.plan.nodes as u64) > EXACT_NODE_STEPS;
        let joins_steps = is_long && !cluster.has_random_step_times() && !cluster.closes_rounds();
        let local_steps = self.plan.local_steps(first);
        let working = self.fleet.working_nodes();
        self.fleet.roster.work.add(&working, steps);
        for node in working {
            let own = local_steps.as_ref().map_or(steps, |local| steps * local[node]);
            let charges = if joins_steps { 1 } else { own };
            (0..charges).for_each(|_| self.meter.network.compute(node, own / charges));
            self.work += charges.saturating_sub(1);
        }
        // Asking whether a step exchanges is far less work than a node is.
        self.work += steps / 16;
    }

    /// The same for one step, as the events that training notes.
    fn compute_step(&mut self, step: u64) -> Result<()> {
        let mut nodes = self.fleet.working_nodes();
        self.fleet.roster.work.add(&nodes, 1);
        let local_steps = self.plan.local_steps(step);
        let mut taken = 0;
        while !nodes.is_empty() {
            self.meter.network.timing.charge(Event::Compute(Nodes::of(&nodes)))?;
            taken += 1;
            nodes.retain(|&node| local_steps.as_ref().is_some_and(|local| local[node] > taken));
        }
        Ok(())
    }

    /// Lets the strategy take the last of `steps` steps. The others exchange nothing, so it is spared them.
    fn exchange_after(&mut self, steps: u64) -> Result<Outline> {
        self.skip(steps);
        let mut hasher = DefaultHasher::new();
        if self.strategy.exchanges_after(self.step()) {
            self.take_step(&mut hasher)?;
        }
        Ok(Outline { steps, calls: hasher.finish() })
    }

    /// Lets the strategy take the step at hand, and hashes its calls.
    fn take_step(&mut self, hasher: &mut DefaultHasher) -> Result<()> {
        self.begin_step()?;
        let step = self.step();
        let has_values = self.gradients.is_some();
        let key = self.fleet.strategy_key().at(step);
        let mut on_call = |call: &mut Call| {
            call.hash_outline(hasher);
            if !has_values && step.saturating_mul(call.width as u64) > DRAWN_POSITIONS {
                count_mask_by_its_mean(call, key);
            }
        };
        let mut tap = Tap { network: &mut self.meter.network, on_call: &mut on_call };
        self.strategy.step(&mut self.fleet, &mut tap)?;
        self.state_values = self.state_values.max(self.state_values_of_node());
        Ok(())
    }

    fn membership(&mut self) -> Membership<'_> {
        let Self { fleet, meter, strategy, forecast, .. } = self;
        Membership { fleet, network: &mut meter.network, strategy: *strategy, forecast }
    }

    fn begin_step(&mut self) -> Result<()> {
        let Plan { nodes, layout, .. } = self.plan;
        let working = self.fleet.working_nodes();
        self.fleet.roster.begin_step(&working);
        self.work += (nodes + layout.spans().len()) as u64 + WORK_OF_CALL;

        let Some(gradients) = &self.gradients else { return Ok(()) };
        let values = (nodes * layout.width()) as u64;
        self.work += values / VALUES_IN_WORK;
        self.values_handled += values;
        if self.values_handled > MOST_VALUES {
            return Err(too_large_for_values());
        }
        Ok(self.fleet.gradients.copy_from(gradients)?)
    }

    /// A node holds its own row of a buffer that has one for each node, and the whole of any other.
    fn state_values_of_node(&self) -> usize {
        let own = self.fleet.state.buffers.iter().filter(|(name, _)| !name.starts_with(INNER));
        let values = own.map(|(_, rows)| {
            let height = if rows.rows() == self.plan.nodes { 1 } else { rows.rows() };
            rows.width().saturating_mul(height)
        });
        values.fold(0, usize::saturating_add)
    }
}

impl Playable for Rehearsal<'_> {
    fn play_step(&mut self, step: u64) -> Result<bool> {
        self.fleet.step = step;
        self.membership().fail_and_rejoin()?;
        self.compute_step(step)?;
        self.take_step(&mut DefaultHasher::new())?;
        self.membership().settle_work();
        self.membership().advance_present()?;
        self.meter.network.timing.ledger.end_step();
        self.meter.count_bytes()?;
        Ok(self.strategy.exchanges_after(step))
    }

    fn finish(&mut self) -> Result<()> {
        self.membership().finish_exchanges()?;
        self.meter.count_bytes()
    }

    fn counted_steps(&self) -> f64 {
        counted_steps(&self.fleet, &self.meter.network.timing, self.strategy)
    }

    fn played(&mut self) -> Result<Totals> {
        Ok(self.meter.totals(self.counted_steps()))
    }
}

fn count_mask_by_its_mean(call: &mut Call, key: Key) {
    let Some(mask) = call.exchange.mask.as_ref().filter(|mask| mask.is_random()) else { return };
    // Rounding up now and then keeps a mean that is no whole number.
    let size = (mask.mean_count(call.width) + key.uniform()) as usize;
    call.exchange.mask_size.get_or_insert(size);
}

pub(super) fn too_large_for_values() -> Error {
    let problem = "reads values, and a plan of this size holds none; let it pass over that work unless `Rows::has_values`";
    Error::setting("strategy", problem)
}
