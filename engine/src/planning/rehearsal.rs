//! Finds the exchanges of a strategy that gives no [`Traffic`](super::Traffic), by running it.
//!
//! The strategy steps a stand-in fleet with made-up gradients, and the network notes what it is charged.
//! A small plan is rehearsed whole. For a large one, a narrow stand-in shows how the exchanges repeat,
//! and three wider ones show how their payloads grow with the model.

use super::Plan;
use super::scaling::{Meter, Totals, play_scaled, stretch_steps};
use crate::cluster::{Event, Nodes};
use crate::{Error, Layout, Network, Result, Rows, Strategy};

/// The most values in one buffer of a stand-in, and in all the steps that it takes.
const LARGEST_BUFFER: u64 = 1 << 25;
const MOST_WORK: u64 = 1 << 28;
/// The most steps in which a repetition is looked for, and the most node-steps that exchange in those.
const LONGEST_REHEARSAL: u64 = 1 << 16;
const MOST_NODE_STEPS: u64 = 1 << 19;
/// Every block of a compression divides this, so its payload grows equally with each such run of values.
const BLOCK: usize = 4096;

/// What is charged in each step.
type Steps = Vec<Vec<Event>>;

/// The first steps of a run, of which those from `lead` on repeat for ever.
struct Script {
    steps: Steps,
    lead: usize,
}

/// Rehearsals with both show whether a strategy's exchanges depend on values.
#[derive(Clone, Copy, PartialEq)]
enum Gradients {
    Zero,
    Noise,
}

pub(super) fn totals(plan: &Plan, strategy: &dyn Strategy) -> Result<Totals> {
    if plan.cluster.closes_rounds() {
        return Err(refusal("under a deadline or quorum"));
    }
    let Script { steps, lead } = Rehearsal { plan, strategy }.script()?;
    let (lead, period) = steps.split_at(lead);
    let mut meter = Meter::new(plan);
    lead.iter().try_for_each(|events| charge(&mut meter, events))?;
    let rest = plan.steps - lead.len() as u64;
    if rest == 0 {
        return Ok(meter.totals());
    }
    let stretch = stretch_steps(plan.nodes, period.len() as u64, 1);
    let played = play_scaled(0..rest, stretch, |steps| {
        for step in steps {
            charge(&mut meter, &period[(step % period.len() as u64) as usize])?;
        }
        Ok(meter.totals())
    })?;
    Ok(played.totals.plus(played.stretches_left_out as f64, played.stretch))
}

fn charge(meter: &mut Meter, step: &[Event]) -> Result<()> {
    step.iter().try_for_each(|event| meter.timing.charge(event.clone()))?;
    meter.count_bytes()
}

fn refusal(when: &str) -> Error {
    let problem = format!(
        "does not describe its traffic, which a plan needs {when}; implement `Strategy::traffic`"
    );
    Error::setting("strategy", problem)
}

struct Rehearsal<'a> {
    plan: &'a Plan,
    strategy: &'a dyn Strategy,
}

impl Rehearsal<'_> {
    fn script(&self) -> Result<Script> {
        let Plan { layout, steps, nodes, .. } = self.plan;
        let may_exchange = |step| self.strategy.exchanges_after(step);
        let count_up_to = |last: u64| (1..=last).filter(|&step| may_exchange(step)).count() as u64;
        if *steps <= LONGEST_REHEARSAL && self.can_afford(layout.width(), count_up_to(*steps)) {
            let steps = self.with_real_shapes(*steps, &may_exchange)?;
            return Ok(Script { lead: steps.len(), steps });
        }

        let most_exchanges = (MOST_NODE_STEPS / *nodes as u64).clamp(64, 4096) as usize;
        let longest = LONGEST_REHEARSAL.min(*steps);
        let last = (1..=longest).filter(|&step| may_exchange(step)).nth(most_exchanges);
        let narrow = Layout::of_shapes(&[vec![8, 8]]);
        let seen = self.run(&narrow, last.unwrap_or(longest), Gradients::Noise, &may_exchange)?;
        let Script { steps: outline, lead } = repetition(seen, *steps)?;

        let exchanges = |step: u64| outline[step as usize - 1].len() > 1;
        let length = outline.len() as u64;
        let count = (1..=length).filter(|&step| exchanges(step)).count() as u64;
        let steps = if self.can_afford(layout.width(), count) {
            self.with_real_shapes(length, &exchanges)?
        } else if self.can_afford(3 * BLOCK, count) {
            self.scaled_up(length, &exchanges)?
        } else {
            return Err(refusal("for so many nodes or different exchanges"));
        };
        Ok(Script { steps, lead })
    }

    fn can_afford(&self, width: usize, steps: u64) -> bool {
        let values = (self.plan.nodes as u64).saturating_mul(width as u64);
        values <= LARGEST_BUFFER && values.saturating_mul(steps) <= MOST_WORK
    }

    fn with_real_shapes(&self, steps: u64, is_taken: &dyn Fn(u64) -> bool) -> Result<Steps> {
        let first = self.run(&self.plan.layout, steps, Gradients::Zero, is_taken)?;
        let second = self.run(&self.plan.layout, steps, Gradients::Noise, is_taken)?;
        if first == second {
            Ok(first)
        } else {
            Err(refusal("when its exchanges depend on values"))
        }
    }

    /// Two stand-ins give each payload's growth. A third, with other shapes and values, must confirm it.
    fn scaled_up(&self, steps: u64, is_taken: &dyn Fn(u64) -> bool) -> Result<Steps> {
        let width = self.plan.layout.width();
        let least = (width - 1) % BLOCK + 1;
        let run = |shapes: &[Vec<usize>], gradients| {
            self.run(&Layout::of_shapes(shapes), steps, gradients, is_taken)
        };
        let first = run(&[vec![least]], Gradients::Zero)?;
        let second = run(&[vec![least + BLOCK]], Gradients::Zero)?;
        let third = run(&[vec![64, 64], vec![32, 128], vec![least]], Gradients::Noise)?;
        let by_blocks = |blocks: usize| extrapolated(&first, &second, blocks as u64);
        let confirmed = by_blocks(2).filter(|expected| *expected == third);
        confirmed.and_then(|_| by_blocks((width - least) / BLOCK)).ok_or_else(|| {
            refusal("for a large model when its exchanges depend on values, chance or the shapes of tensors")
        })
    }

    /// The events of the first `steps` steps. The strategy takes only those for which `is_taken` holds.
    fn run(
        &self,
        layout: &Layout,
        steps: u64,
        gradients: Gradients,
        is_taken: &dyn Fn(u64) -> bool,
    ) -> Result<Steps> {
        let Plan { cluster, nodes, seed, .. } = self.plan;
        let mut fleet = self.plan.stand_in(layout.clone())?;
        let mut network = Network::new(cluster, *nodes, *seed)?;
        let noise =
            (gradients == Gradients::Noise).then(|| noise_like(&fleet.params)).transpose()?;
        self.strategy.start(&mut fleet)?;

        let mut working = fleet.working_nodes();
        let mut compute = Event::Compute(Nodes::of(&working));
        let mut events = Vec::new();
        for step in 1..=steps {
            let mut of_step = vec![compute.clone()];
            if is_taken(step) {
                fleet.step = step;
                fleet.roster.begin_step(&working);
                if let Some(noise) = &noise {
                    fleet.gradients.copy_from(noise)?;
                }
                self.strategy.step(&mut fleet, &mut network)?;
                of_step.extend(network.timing.ledger.take_step());
                working = fleet.working_nodes();
                compute = Event::Compute(Nodes::of(&working));
            }
            events.push(of_step);
        }
        Ok(events)
    }
}

fn noise_like(rows: &Rows) -> Result<Rows> {
    let key = crate::Key::new(0).with("rehearsal");
    let count = (rows.rows() * rows.width()) as u64;
    let values: Vec<_> = (0..count).map(|at| key.at(at).uniform() as f32 - 0.5).collect();
    Ok(Rows::from_values(rows.rows(), &values, rows.device())?)
}

/// Cuts the first steps of a run of `total` after their first period, which their second half must repeat.
fn repetition(mut steps: Steps, total: u64) -> Result<Script> {
    let count = steps.len();
    let repeats = |at: usize, period: usize| steps[at] == steps[at - period];
    let period = (1..=count / 4).find(|&period| (count / 2..count).all(|at| repeats(at, period)));
    let is_whole_run = count as u64 == total;
    let has_exchange = steps.iter().any(|events| events.len() > 1);
    let Some(period) = period.filter(|_| has_exchange || is_whole_run) else {
        if is_whole_run {
            return Ok(Script { steps, lead: count });
        }
        return Err(refusal(&format!("when its exchanges do not repeat within {count} steps")));
    };
    let last_irregular = (period..count).rfind(|&at| !repeats(at, period));
    let lead = last_irregular.map_or(0, |at| at + 1 - period);
    steps.truncate(lead + period);
    Ok(Script { steps, lead })
}

/// `first`, with each payload grown `times` times as much as it has in `second`.
fn extrapolated(first: &Steps, second: &Steps, times: u64) -> Option<Steps> {
    let mut result = first.clone();
    let mut second = second.clone();
    for (event, wider) in result.iter_mut().flatten().zip(second.iter_mut().flatten()) {
        for (payload, wider) in event.payloads_mut().into_iter().zip(wider.payloads_mut()) {
            let growth = wider.checked_sub(*payload)?;
            *wider = *payload;
            *payload = payload.checked_add(growth.checked_mul(times)?)?;
        }
    }
    // With its growth taken back, the second must be the first.
    (second == *first).then_some(result)
}
