//! Plays an asynchronous strategy's arrivals through the clock.

use std::ops::Range;

use manynode_base::Result;
use manynode_cluster::{Cost, Messages};
use manynode_comm::Exchange;
use manynode_kernels::Rows;

use super::meter::{Meter, Totals};
use super::pace::Pace;
use super::stepwise::{self, Course, Playable};
use super::{Findings, Plan};
use crate::arrivals::{Arrivals, present};
use crate::roster::Roster;
use crate::run::{Forecast, Membership, counted_steps};
use crate::{Asynchronous, Fleet, Strategy};

/// About how many steps of single nodes a stretch has.
const STRETCH: u64 = 1 << 19;
/// A stretch of few rounds would be a poor sample, so one may grow to this many.
const WANTED_ROUNDS: u64 = 16;
const LONGEST_STRETCH: u64 = 8 * STRETCH;

/// What a strategy costs whose nodes report to `server`.
pub(super) fn rehearse(
    plan: &Plan,
    strategy: &dyn Strategy,
    server: &dyn Asynchronous,
) -> Result<Findings> {
    let mut steps = plan.quota.steps;
    let mut live = Vec::from_iter(0..plan.nodes);
    let steady =
        if plan.cluster.has_failures() { None } else { Some(without_failures(plan, server)?) };
    // A syncer can leave learners behind, whose work the others must then make up for.
    let does_its_work = |totals: &Totals| {
        plan.quota.work.is_none_or(|work| totals.counted_steps >= work * (1.0 - 1e-9))
    };
    let steady = steady.filter(|(totals, _)| server.syncer().is_none() || does_its_work(totals));
    let (totals, round_steps) = if let Some(found) = steady {
        found
    } else {
        let mut run = Stepwise::new(plan, strategy, server)?;
        let Course { steps: played, totals } = stepwise::play(plan, &mut run)?;
        steps = played;
        live = run.fleet.live_nodes();
        (totals, run.arrivals.real_round(&run.fleet.roster))
    };
    // The server has the weights, but not the nodes' running statistics.
    let collection = plan.cluster.collection(&live, plan.buffer_values);
    Ok(Findings { steps, totals, collection, state_values: 0, round_steps, ledger: None })
}

/// Plays a short run in full, and of a long one a start, a stretch that stands for many, and the rest. Also
/// returns a syncer's real round.
fn without_failures(plan: &Plan, strategy: &dyn Asynchronous) -> Result<(Totals, Option<f64>)> {
    let steps = plan.quota.steps;
    let steady_step = steady_step(plan, strategy);
    let round = round_steps(strategy, strategy.syncer().map(|it| Pace::of(plan, it)), 1.0);
    let stretch = stretch_steps(plan.nodes, round);
    if steps.min(stretch).saturating_mul(plan.nodes as u64) > 2 * LONGEST_STRETCH {
        let totals = last_push(plan, strategy, round).plus(steps as f64, steady_step);
        return Ok((totals, strategy.syncer().map(|_| round.min(steps) as f64)));
    }
    let mut player =
        Player { plan, strategy, roster: Roster::new(plan.nodes), meter: Meter::new(plan)? };
    let stretches_left_out = (steps / stretch).saturating_sub(2);
    let last = steps - stretches_left_out * stretch;
    let before = player.play(0..last.min(stretch))?;
    let after = player.play(stretch..last.min(stretch.saturating_mul(2)))?;
    player.play(stretch.saturating_mul(2)..last)?;
    let played = player.finish()?;
    let real_round = player.arrivals().real_round(&player.roster);

    let stretches = stretches_left_out as f64;
    let totals = match strategy.max_lead() {
        _ if stretches_left_out == 0 => played,
        None if strategy.syncer().is_none() => played.plus(stretches * stretch as f64, steady_step),
        // Which learners answer a call, and how long nodes hold each other back, depends on their jitter,
        // which only playing shows. But the stretch may have ended before any was a whole lead ahead.
        lead => {
            let totals = played.plus(stretches, after.plus(-1.0, before));
            let steps_of_slowest = steps.saturating_sub(lead.unwrap_or(u64::MAX).saturating_add(1));
            let seconds = totals.seconds.max(steps_of_slowest as f64 * steady_step.seconds);
            Totals { seconds, ..totals }
        }
    };
    Ok((totals, real_round))
}

/// What the ending adds to a run that is too long to play.
fn last_push(plan: &Plan, strategy: &dyn Asynchronous, round: u64) -> Totals {
    let mut totals = Totals::default();
    if strategy.syncer().is_some() || !plan.quota.steps.is_multiple_of(round) {
        for cost in (0..plan.nodes).map(|node| round_cost(plan, strategy, node)) {
            totals.seconds = totals.seconds.max(cost.seconds);
            totals.bytes += cost.bytes as f64;
            totals.cross_site_bytes += cost.cross_site_bytes as f64;
        }
    }
    totals
}

/// The steps in which a node of this relative speed sends the whole model once.
fn round_steps(strategy: &dyn Asynchronous, pace: Option<Pace>, speed: f64) -> u64 {
    match pace {
        Some(pace) => ((pace.steps * speed).round() as u64).max(1),
        None => strategy.round_steps(speed).max(1),
    }
}

/// The steps in a stretch, which are whole rounds.
fn stretch_steps(nodes: usize, round: u64) -> u64 {
    let affordable = |budget: u64| (budget / nodes as u64).max(1);
    let wanted = round.saturating_mul(WANTED_ROUNDS);
    let steps = wanted.clamp(affordable(STRETCH), affordable(LONGEST_STRETCH));
    steps.checked_next_multiple_of(round).unwrap_or(u64::MAX)
}

struct Player<'a> {
    plan: &'a Plan,
    strategy: &'a dyn Asynchronous,
    roster: Roster,
    meter: Meter,
}

impl Player<'_> {
    fn arrivals(&self) -> Arrivals {
        self.plan.arrivals(self.strategy)
    }

    /// Charges the steps after `steps.start` up to `steps.end`.
    fn play(&mut self, steps: Range<u64>) -> Result<Totals> {
        let arrivals = self.arrivals();
        steps.into_iter().try_for_each(|done| self.serve(&arrivals, done + 1))?;
        Ok(self.totals())
    }

    fn finish(&mut self) -> Result<Totals> {
        let mut arrivals = self.arrivals();
        arrivals.begin_ending(&self.roster);
        self.serve(&arrivals, 0)?;
        Ok(self.totals())
    }

    fn serve(&mut self, arrivals: &Arrivals, step: u64) -> Result<()> {
        let Self { roster, meter, .. } = self;
        let timing = &mut meter.network.timing;
        loop {
            arrivals.deliver(roster, timing);
            let Some(nodes) = arrivals.next_to_step(step, roster, timing) else { break };
            roster.begin_step(&nodes);
            nodes.into_iter().for_each(|node| timing.compute(node, 1));
        }
        timing.clock.reach(present(roster, timing));
        meter.count_bytes()
    }

    fn totals(&self) -> Totals {
        self.meter.totals(self.roster.work.steps_with(&self.roster.live()))
    }
}

/// Plays the strategy itself, on rows without values, because a node that returns is sent its state.
struct Stepwise<'a> {
    strategy: &'a dyn Strategy,
    server: &'a dyn Asynchronous,
    arrivals: Arrivals,
    fleet: Fleet,
    meter: Meter,
}

impl<'a> Stepwise<'a> {
    fn new(plan: &Plan, strategy: &'a dyn Strategy, server: &'a dyn Asynchronous) -> Result<Self> {
        let width = plan.layout.width();
        let mut fleet =
            plan.fleet(Rows::without_values(plan.nodes, width)?, plan.layout.clone())?;
        strategy.start(&mut fleet)?;
        Ok(Self {
            strategy,
            server,
            arrivals: plan.arrivals(server),
            fleet,
            meter: Meter::new(plan)?,
        })
    }

    fn serve(&mut self) -> Result<()> {
        let Self { strategy, server, arrivals, fleet, meter } = self;
        let network = &mut meter.network;
        while let Some(nodes) = arrivals.serve(*server, fleet, &mut network.timing)? {
            fleet.roster.begin_step(&nodes);
            nodes.into_iter().for_each(|node| network.compute(node, 1));
            strategy.step(fleet, network)?;
        }
        meter.count_bytes()
    }
}

impl Playable for Stepwise<'_> {
    fn play_step(&mut self, step: u64) -> Result<bool> {
        let Self { strategy, fleet, meter, .. } = self;
        let network = &mut meter.network;
        fleet.step = step;
        Membership { fleet, network, strategy: *strategy, forecast: &mut Forecast::default() }
            .fail_and_rejoin()?;
        self.serve()?;
        Ok(step.is_multiple_of(self.server.round_steps(1.0).max(1)))
    }

    fn finish(&mut self) -> Result<()> {
        self.arrivals.begin_ending(&self.fleet.roster);
        self.serve()
    }

    fn counted_steps(&self) -> f64 {
        counted_steps(&self.fleet, &self.meter.network.timing, self.strategy)
    }

    fn played(&mut self) -> Result<Totals> {
        Ok(self.meter.totals(self.counted_steps()))
    }
}

/// What one node repeats.
struct Round {
    steps: f64,
    step_seconds: f64,
    talking: Cost,
}

/// What all nodes together do in a second.
#[derive(Default)]
struct Rates {
    steps: f64,
    bytes: f64,
    cross_site_bytes: f64,
    computing: f64,
}

/// What a step costs in the long run, in which each node repeats its round at its own pace unless a bound
/// on its lead or the server slows it.
fn steady_step(plan: &Plan, strategy: &dyn Asynchronous) -> Totals {
    let Plan { cluster, nodes, .. } = plan;
    let round_bytes = round_cost(plan, strategy, 0).bytes as f64;
    let pace = strategy.syncer().map(|syncer| Pace::of(plan, syncer));
    let round = |(node, speed): (usize, f64)| {
        let mut talking = round_cost(plan, strategy, node);
        if strategy.syncer().is_some() {
            // Its learners step on while they talk.
            talking.seconds = 0.0;
        }
        let steps = round_steps(strategy, pace, speed) as f64;
        Round { steps, step_seconds: cluster.mean_step_seconds(node), talking }
    };
    let rounds: Vec<_> = cluster.relative_speeds(*nodes).enumerate().map(round).collect();
    let rates = |wait| rates(&rounds, wait, strategy.max_lead().is_some());

    // The queue grows until the server keeps up, which it does once each waits for all.
    let bandwidth = cluster.server_bandwidth();
    let mut wait = 0.0;
    if strategy.queues_at_server() && rates(0.0).bytes > bandwidth {
        let mut too_short = 0.0;
        wait = *nodes as f64 * round_bytes / bandwidth;
        for _ in 0..f64::MANTISSA_DIGITS {
            let middle = f64::midpoint(too_short, wait);
            if rates(middle).bytes > bandwidth {
                too_short = middle;
            } else {
                wait = middle;
            }
        }
    }
    let rates = rates(wait);
    let seconds = *nodes as f64 / rates.steps;
    Totals {
        bytes: rates.bytes * seconds,
        seconds,
        computing: rates.computing / rates.steps,
        cross_site_bytes: rates.cross_site_bytes * seconds,
        counted_steps: 1.0,
        ..Totals::default()
    }
}

/// The push and the pull of one round of a node. A lone node is its own server.
pub(super) fn round_cost(plan: &Plan, strategy: &dyn Asynchronous, node: usize) -> Cost {
    if plan.nodes == 1 {
        return Cost::default();
    }
    let width = plan.layout.width();
    let push = strategy.upload_bytes(width) as u64;
    let pull = Exchange::everyone().payload(width);
    plan.cluster.message_cost(node, Messages::round_trip(push, pull))
}

/// The rates if each round queues for `wait` seconds.
fn rates(rounds: &[Round], wait: f64, follows_slowest: bool) -> Rates {
    let own_pace = |round: &Round| {
        1.0 / (round.step_seconds + (round.talking.seconds + wait) / round.steps).max(1e-100)
    };
    let slowest = rounds.iter().map(own_pace).fold(f64::INFINITY, f64::min);
    let mut rates = Rates::default();
    for round in rounds {
        let pace = if follows_slowest { slowest } else { own_pace(round) };
        rates.steps += pace;
        rates.bytes += pace / round.steps * round.talking.bytes as f64;
        rates.cross_site_bytes += pace / round.steps * round.talking.cross_site_bytes as f64;
        rates.computing += pace * round.step_seconds;
    }
    rates
}
