//! Plays an asynchronous strategy's arrivals through the clock.

use manynode_base::Result;
use manynode_cluster::{
    Cost, Messages, busy_share, collection_cost, has_failures, mean_step_seconds, message_cost,
    relative_speeds, server_bandwidth, stage_traffic,
};
use manynode_comm::Exchange;
use manynode_kernels::Rows;

use super::meter::Totals;
use super::pace::Pace;
use super::rehearsal::Rehearsal;
use super::stepwise::{self, Course};
use super::{Findings, Plan};
use crate::Strategy;
use crate::step::real_round;
use crate::strategy::Server;

/// About how many steps of single nodes a stretch has.
const STRETCH: u64 = 1 << 19;
/// A stretch of few rounds would be a poor sample, so one may grow to this many.
const WANTED_ROUNDS: u64 = 16;
const LONGEST_STRETCH: u64 = 8 * STRETCH;

/// What a strategy costs whose nodes report to `server`.
pub(super) fn rehearse(
    plan: &Plan,
    strategy: &dyn Strategy,
    server: Server,
    gradients: Option<&Rows>,
) -> Result<Findings> {
    let findings = |course: Course, live: &[usize], round_steps| Findings {
        steps: course.steps,
        totals: course.totals,
        // The server has the weights, but not the nodes' running statistics.
        collection: collection_cost(&plan.cluster, live, plan.buffer_values),
        round_steps,
        ledger: None,
    };
    // With unequal batches, the work in a step depends on which nodes have taken it.
    if !has_failures(&plan.cluster) && plan.batches.unequal().is_none() {
        let run = Rehearsal::new(plan, strategy, gradients)?;
        let (totals, round_steps) = without_failures(run, server)?;
        // A syncer can leave learners behind, whose work the others must then make up for.
        let lacks = |work| totals.counted_steps < work * (1.0 - 1e-9);
        if strategy.syncer().is_none() || !plan.quota.work.is_some_and(lacks) {
            let course = Course { steps: plan.quota.steps, totals };
            return Ok(findings(course, &Vec::from_iter(0..plan.nodes), round_steps));
        }
    }
    let mut run = Rehearsal::new(plan, strategy, gradients)?;
    let course = stepwise::play(&mut run)?;
    Ok(findings(course, &run.fleet.live_nodes(), real_round(strategy, &run.fleet)))
}

/// Plays a short run in full, and of a long one a start, a stretch that stands for many, and the rest. Also
/// returns a syncer's real round.
fn without_failures(mut run: Rehearsal, server: Server) -> Result<(Totals, Option<f64>)> {
    let plan = run.plan;
    let steps = plan.quota.steps;
    let pace = run.strategy.syncer().map(|syncer| Pace::of(plan, syncer));
    let steady_step = steady_step(plan, server, pace);
    let round = round_steps(server, pace, 1.0);
    let stretch = stretch_steps(plan.nodes, round);
    if steps.min(stretch).saturating_mul(plan.nodes as u64) > 2 * LONGEST_STRETCH {
        let totals = last_push(plan, server, round).plus(steps as f64, steady_step);
        return Ok((totals, pace.map(|_| round.min(steps) as f64)));
    }
    // The strategy's state costs something only when a node returns and is sent it.
    run.passes.runs_strategy = false;
    let stretches_left_out = (steps / stretch).saturating_sub(2);
    let last = steps - stretches_left_out * stretch;
    let mut play_until = |step: u64| -> Result<Totals> {
        while run.steps_done() < step.min(last) {
            run.play_step()?;
        }
        Ok(run.totals())
    };
    let before = play_until(stretch)?;
    let after = play_until(stretch.saturating_mul(2))?;
    play_until(last)?;
    run.finish()?;
    let played = run.totals();

    let stretches = stretches_left_out as f64;
    let totals = match server.max_lead() {
        _ if stretches_left_out == 0 => played,
        None if pace.is_none() => played.plus(stretches * stretch as f64, steady_step),
        // Which learners answer a call, and how long nodes hold each other back, depends on their jitter,
        // which only playing shows. But the stretch may have ended before any was a whole lead ahead.
        lead => {
            let totals = played.plus(stretches, after.plus(-1.0, before));
            let steps_of_slowest = steps.saturating_sub(lead.unwrap_or(u64::MAX).saturating_add(1));
            let seconds = totals.seconds.max(steps_of_slowest as f64 * steady_step.seconds);
            Totals { seconds, ..totals }
        }
    };
    Ok((totals, real_round(run.strategy, &run.fleet)))
}

/// What the ending adds to a run that is too long to play.
fn last_push(plan: &Plan, server: Server, round: u64) -> Totals {
    let mut totals = Totals::default();
    if matches!(server, Server::Syncer(_)) || !plan.quota.steps.is_multiple_of(round) {
        for cost in (0..plan.nodes).map(|node| round_cost(plan, server, node)) {
            totals.seconds = totals.seconds.max(cost.seconds);
            totals.bytes += cost.bytes as f64;
            totals.cross_site_bytes += cost.cross_site_bytes as f64;
        }
    }
    totals
}

/// The steps in which a node of this relative speed sends the whole model once.
fn round_steps(server: Server, pace: Option<Pace>, speed: f64) -> u64 {
    match pace {
        Some(pace) => ((pace.steps * speed).round() as u64).max(1),
        None => server.round_steps(speed),
    }
}

/// The steps in a stretch, which are whole rounds.
fn stretch_steps(nodes: usize, round: u64) -> u64 {
    let affordable = |budget: u64| (budget / nodes as u64).max(1);
    let wanted = round.saturating_mul(WANTED_ROUNDS);
    let steps = wanted.clamp(affordable(STRETCH), affordable(LONGEST_STRETCH));
    steps.checked_next_multiple_of(round).unwrap_or(u64::MAX)
}

/// What one node repeats.
struct Round {
    steps: f64,
    step_seconds: f64,
    /// The share of those in which it computes.
    busy_share: f64,
    /// In each step, if it is a pipeline.
    between_stages: Cost,
    talking: Cost,
}

/// What all nodes together do in a second.
#[derive(Default)]
struct Rates {
    steps: f64,
    /// To and from the server.
    bytes: f64,
    stage_bytes: f64,
    cross_site_bytes: f64,
    computing: f64,
}

/// What a step costs in the long run, in which each node repeats its round at its own pace unless a bound
/// on its lead or the server slows it.
fn steady_step(plan: &Plan, server: Server, pace: Option<Pace>) -> Totals {
    let Plan { cluster, nodes, .. } = plan;
    let round_bytes = round_cost(plan, server, 0).bytes as f64;
    let round = |(node, speed): (usize, f64)| {
        let mut talking = round_cost(plan, server, node);
        if pace.is_some() {
            // Its learners step on while they talk.
            talking.seconds = 0.0;
        }
        let steps = round_steps(server, pace, speed) as f64;
        Round {
            steps,
            step_seconds: mean_step_seconds(cluster, node),
            busy_share: busy_share(cluster, node),
            between_stages: stage_traffic(cluster, node, 1),
            talking,
        }
    };
    let rounds: Vec<_> = relative_speeds(cluster, *nodes).enumerate().map(round).collect();
    let rates = |wait| rates(&rounds, wait, server.max_lead().is_some());

    // The queue grows until the server keeps up, which it does once each waits for all.
    let bandwidth = server_bandwidth(cluster);
    let mut wait = 0.0;
    if server.has_queue() && rates(0.0).bytes > bandwidth {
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
        bytes: (rates.bytes + rates.stage_bytes) * seconds,
        seconds,
        computing: rates.computing / rates.steps,
        cross_site_bytes: rates.cross_site_bytes * seconds,
        counted_steps: 1.0,
        ..Totals::default()
    }
}

/// The push and the pull of one round of a node. A lone node is its own server.
pub(super) fn round_cost(plan: &Plan, server: Server, node: usize) -> Cost {
    if plan.nodes == 1 {
        return Cost::default();
    }
    let width = plan.layout.width();
    let push = server.upload_bytes(width);
    let pull = Exchange::everyone().payload(width);
    message_cost(&plan.cluster, node, Messages::round_trip(push, pull))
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
        rates.stage_bytes += pace * round.between_stages.bytes as f64;
        rates.cross_site_bytes += pace * round.between_stages.cross_site_bytes as f64;
        rates.computing += pace * round.step_seconds * round.busy_share;
    }
    rates
}
