//! Plays a strategy's [`Traffic`] through the clock.

use std::ops::Range;

use super::scaling::{Meter, Totals, play_scaled, stretch_steps};
use super::traffic::{Item, Transfer};
use super::{Plan, Traffic};
use crate::cluster::{Collective, Event, Nodes};
use crate::fleet::strategy_key;
use crate::{Exchange, Key, Placement, Result, require};

const IN_FLIGHT: &str = "planned";

pub(super) fn totals(plan: &Plan, traffic: &Traffic) -> Result<Totals> {
    // Under a deadline, even the rounding of a sum of steps can decide who is late.
    let joins_steps = !plan.cluster.has_random_step_times() && !plan.cluster.closes_rounds();
    let spacing = if joins_steps { traffic.spacing() } else { 1 };
    let stretch = stretch_steps(plan.nodes, traffic.period(), spacing);
    let key = strategy_key(Key::new(plan.seed));
    let mut player = Player { plan, traffic, meter: Meter::new(plan), key, joins_steps };

    let mut left_out = Totals::default();
    let mut start = 0;
    for end in traffic.phase_ends(plan.steps) {
        let played = play_scaled(start..end, stretch, |steps| player.play(steps))?;
        left_out = left_out.plus(played.stretches_left_out as f64, played.stretch);
        start = end;
    }
    Ok(player.meter.totals().plus(1.0, left_out))
}

struct Player<'a> {
    plan: &'a Plan,
    traffic: &'a Traffic,
    meter: Meter,
    key: Key,
    /// Whether the steps between two exchanges are charged as one.
    joins_steps: bool,
}

impl Player<'_> {
    /// Charges the steps after `steps.start` up to `steps.end`.
    fn play(&mut self, steps: Range<u64>) -> Result<Totals> {
        let traffic = self.traffic;
        let mut done = steps.start;
        while done < steps.end {
            let next = done + 1;
            let step =
                if self.joins_steps { traffic.next_exchange(next).min(steps.end) } else { next };
            for node in traffic.working_nodes(self.plan.nodes, next, self.key) {
                self.meter.timing.compute(node, step - done);
            }
            traffic.items.iter().try_for_each(|item| self.charge_if_due(item, step))?;
            self.meter.count_bytes()?;
            done = step;
        }
        if self.plan.cluster.closes_rounds() {
            let working = traffic.working_nodes(self.plan.nodes, done.saturating_add(1), self.key);
            let progress = Event::Progress { lasting: Nodes::of(&working), returning: 0 };
            self.meter.timing.charge(progress)?;
        }
        Ok(self.meter.totals())
    }

    fn charge_if_due(&mut self, item: &Item, step: u64) -> Result<()> {
        let due = step.saturating_add(item.overlap.unwrap_or(0));
        if item.is_due(due) {
            let mut transfer = item.transfer(due, self.key);
            if item.overlap.is_some() {
                transfer.exchange = transfer.exchange.in_background(IN_FLIGHT);
            }
            self.start(&transfer)?;
        }
        if !item.is_due(step) {
            return Ok(());
        }
        if item.overlap.is_some() {
            self.meter.timing.charge(Event::Wait(IN_FLIGHT.into()))?;
        }
        if item.averages_buffers && self.plan.buffer_values > 0 {
            let members = item.transfer(step, self.key).exchange.plain_mean();
            self.reduce(self.plan.buffer_values, &members)?;
        }
        if self.plan.placement == Placement::Sharded {
            self.gather_shards()?;
        }
        Ok(())
    }

    fn start(&mut self, Transfer { values, exchange, hears }: &Transfer) -> Result<()> {
        let timing = &mut self.meter.timing;
        if let Some(hears) = hears {
            let nodes = self.plan.nodes;
            let is_valid = hears.len() == nodes && hears.iter().flatten().all(|&node| node < nodes);
            require(is_valid, "strategy", "one whose gossip has a list for each node", "this one")?;
            return timing.charge_gossip(timing.audible(hears), *values, exchange);
        }
        if self.plan.placement == Placement::Sharded && exchange.is_all_reduce() {
            let nodes = timing.live();
            return timing.charge_collective(Collective::ReduceScatter, &nodes, *values, exchange);
        }
        self.reduce(*values, exchange)
    }

    fn reduce(&mut self, values: usize, exchange: &Exchange) -> Result<()> {
        let timing = &mut self.meter.timing;
        timing.charge_round(&timing.round(exchange)?, values, exchange)
    }

    /// What a step with sharded optimizer state sends after its gradients.
    fn gather_shards(&mut self) -> Result<()> {
        let everyone = Exchange::everyone();
        if self.plan.clips {
            self.reduce(1, &everyone)?;
        }
        // Matrices and vectors are cut into shards apart.
        let Plan { layout, nodes, .. } = self.plan;
        let matrices = layout.matrix_columns();
        let shard = matrices.div_ceil(*nodes) + (layout.width() - matrices).div_ceil(*nodes);
        let timing = &mut self.meter.timing;
        timing.charge_collective(Collective::AllGather, &timing.live(), shard, &everyone)
    }
}
