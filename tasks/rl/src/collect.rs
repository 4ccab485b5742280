//! An actor at play.

use manynode_base::{Error, Key, Result};
use manynode_control::environments::{Actions, Spec, Transition, Worlds};
use manynode_control::{Normaliser, add_to_tally, empty_tally, merge_tallies};

use crate::actor::standardise;
use crate::samples::{FORBIDDEN, Fields};
use crate::{Actor, Networks, PpoSettings, Step, advantages};

/// An actor with its worlds.
pub(crate) struct RolloutWorker<N> {
    pub(crate) actor: Actor<N>,
    pub(crate) worlds: Worlds,
    /// What the episode under way in each world has earned a player so far.
    pub(crate) earned: Vec<f32>,
}

/// What an actor plays by.
#[derive(Clone, Copy)]
pub(crate) struct Rules<'a> {
    pub(crate) settings: &'a PpoSettings,
    pub(crate) observations: Option<&'a Normaliser>,
    pub(crate) values: Option<&'a Normaliser>,
}

/// One update's play.
#[derive(Default)]
pub(crate) struct Collected {
    pub(crate) fields: Fields<Vec<f32>>,
    /// Of its observations, and then of its returns, for the normalisers that there are.
    pub(crate) tallies: [Vec<f64>; 2],
    pub(crate) steps: u64,
    /// The episodes that ended, and what they earned a player in all.
    pub(crate) episodes: u64,
    pub(crate) earned: f64,
}

impl Rules<'_> {
    fn see(
        &self,
        worlds: &Worlds,
        which: impl IntoIterator<Item = usize>,
        tally: Option<&mut Vec<f64>>,
    ) -> Vec<f32> {
        let mut seen = worlds.observe(which);
        if let (Some(normaliser), Some(tally)) = (self.observations, tally) {
            add_to_tally(normaliser, &seen, tally);
        }
        standardise(&mut seen, self.observations);
        seen
    }

    /// For each player, its own observation and, for a central critic, then those of the players after it.
    fn for_critic(&self, seen: &[f32], spec: Spec) -> Vec<f32> {
        if !self.settings.central_critic {
            return seen.to_vec();
        }
        let turned = |world: &[f32], player: usize| {
            [&world[player * spec.observations..], &world[..player * spec.observations]].concat()
        };
        seen.chunks(spec.players * spec.observations)
            .flat_map(|world| (0..spec.players).flat_map(move |player| turned(world, player)))
            .collect()
    }

    /// Holds the actions for as many steps as a decision lasts. Returns the steps taken.
    fn hold(
        &self,
        worlds: &mut Worlds,
        world: usize,
        actions: &[f32],
        rewards: &mut [f32],
        key: Key,
    ) -> Result<(u64, Transition)> {
        let mut latest = vec![0.0; rewards.len()];
        let mut taken = (0, Transition::default());
        rewards.fill(0.0);
        while taken.0 < self.settings.repeat as u64 && !taken.1.is_last() {
            taken = (taken.0 + 1, worlds.step(world, actions, &mut latest, key.at(taken.0))?);
            rewards.iter_mut().zip(&latest).for_each(|(sum, reward)| *sum += reward);
        }
        Ok(taken)
    }
}

fn checked(outputs: Vec<f32>, needed: usize, what: &str) -> Result<Vec<f32>> {
    match outputs.iter().find(|output| !output.is_finite()) {
        _ if outputs.len() != needed => {
            Err(Error::Contract(format!("the {what} gave {} outputs, not {needed}", outputs.len())))
        }
        Some(output) => Err(Error::Contract(format!("an actor's {what} gave {output}"))),
        None => Ok(outputs),
    }
}

/// Draws an action, appends it to `actions`, and notes what a learner needs of it.
fn decide(
    space: Actions,
    (outputs, allowed): (&[f32], &[bool]),
    log_deviation: &[f32],
    key: Key,
    actions: &mut Vec<f32>,
    fields: &mut Fields<Vec<f32>>,
) -> Result<()> {
    if let Actions::Discrete(count) = space {
        let legal = || (0..count).filter(|&at| allowed[at]);
        let largest = legal()
            .map(|at| outputs[at])
            .reduce(f32::max)
            .ok_or_else(|| Error::Contract("the environment allows no action".into()))?;
        let odds = (0..count)
            .map(|at| if allowed[at] { f64::from((outputs[at] - largest).exp()) } else { 0.0 });
        let choice = key.pick(odds.clone());
        actions.push(choice as f32);
        fields.actions.extend((0..count).map(|at| f32::from(at == choice)));
        fields
            .masks
            .extend(allowed.iter().map(|&is_allowed| if is_allowed { 0.0 } else { FORBIDDEN }));
        fields.log_probabilities.push(outputs[choice] - largest - odds.sum::<f64>().ln() as f32);
        return Ok(());
    }
    let start = fields.actions.len();
    let mut log_probability = 0.0;
    for (at, (mean, log_deviation)) in (0..).zip(outputs.iter().zip(log_deviation)) {
        let draw = key.at(at).normal() as f32;
        fields.actions.push(mean + log_deviation.exp() * draw);
        log_probability -= 0.5 * draw * draw + log_deviation;
    }
    space.choose(&fields.actions[start..], allowed, actions);
    fields.log_probabilities.push(log_probability);
    Ok(())
}

/// A horizon of play, before the critic has judged it.
struct Played {
    steps: Vec<Step>,
    /// What each player saw at the end of an episode that the time limit cut off.
    last_seen: Vec<f32>,
    /// The steps with which those episodes ended.
    cut_off: Vec<usize>,
}

impl<N: Networks> RolloutWorker<N> {
    /// Plays a horizon in every world. Returns come back as they are, and advantages standardised.
    pub(crate) fn collect(&mut self, rules: Rules, key: Key) -> Result<Collected> {
        let tallies =
            [rules.observations, rules.values].map(|it| it.map(empty_tally).unwrap_or_default());
        let mut collected = Collected { tallies, ..Collected::default() };
        let played = self.play(rules, key, &mut collected)?;
        let steps = self.with_values(played, rules, &mut collected.fields)?;
        collected.estimate(&steps, self.worlds.count() * self.worlds.spec().players, rules);
        Ok(collected)
    }

    fn play(&mut self, rules: Rules, key: Key, collected: &mut Collected) -> Result<Played> {
        let spec = self.worlds.spec();
        let count = self.worlds.count();
        let log_deviation = self.actor.log_deviation()?;
        let rows = count * spec.players;
        let outputs_each = spec.actions.outputs();
        let horizon = rules.settings.horizon;
        let fields = &mut collected.fields;
        let seen_tally = &mut collected.tallies[0];
        let mut steps = Vec::new();
        let mut last_seen = Vec::new();
        let mut cut_off = Vec::new();
        let mut actions = Vec::new();
        let mut rewards = vec![0.0; spec.players];
        for time in 0..horizon as u64 {
            let seen = rules.see(&self.worlds, 0..count, Some(seen_tally));
            let allowed = self.worlds.allowed(0..count);
            fields.observations.extend(&seen);
            let outputs =
                checked(self.actor.run(N::policy, seen, rows)?, rows * outputs_each, "policy")?;
            let mut choices = outputs.chunks(outputs_each).zip(allowed.chunks(outputs_each));
            for world in 0..count {
                let key = key.at(time).at(world as u64);
                actions.clear();
                for (player, choice) in (2..).zip(choices.by_ref().take(spec.players)) {
                    decide(
                        spec.actions,
                        choice,
                        &log_deviation,
                        key.at(player),
                        &mut actions,
                        fields,
                    )?;
                }
                let (taken, transition) =
                    rules.hold(&mut self.worlds, world, &actions, &mut rewards, key.at(0))?;
                let Transition { terminated, truncated, .. } = transition;
                if truncated && !terminated {
                    last_seen.extend(rules.see(&self.worlds, [world], None));
                    cut_off.extend(steps.len()..steps.len() + spec.players);
                }
                steps.extend(rewards.iter().map(|&reward| Step {
                    reward,
                    terminated,
                    truncated,
                    ..Step::default()
                }));
                collected.steps += taken;
                self.earned[world] += rewards.iter().sum::<f32>() / spec.players as f32;
                if transition.is_last() {
                    collected.episodes += 1;
                    collected.earned += f64::from(std::mem::take(&mut self.earned[world]));
                    self.worlds.reset(world, key.at(1));
                }
            }
        }

        Ok(Played { steps, last_seen, cut_off })
    }

    /// The steps, with what the critic expects before and after each.
    fn with_values(
        &self,
        played: Played,
        rules: Rules,
        fields: &mut Fields<Vec<f32>>,
    ) -> Result<Vec<Step>> {
        let Played { mut steps, last_seen, cut_off } = played;
        let spec = self.worlds.spec();
        let count = self.worlds.count();
        let rows = count * spec.players;
        let seen = [&fields.observations[..], &rules.see(&self.worlds, 0..count, None), &last_seen]
            .concat();
        let inputs = rules.for_critic(&seen, spec);
        let all_rows = seen.len() / spec.observations;
        if rules.settings.central_critic {
            fields.critic_inputs =
                inputs[..steps.len() * spec.players * spec.observations].to_vec();
        }
        let mut values = checked(self.actor.run(N::value, inputs, all_rows)?, all_rows, "critic")?;
        if let Some(normaliser) = rules.values {
            values.iter_mut().for_each(|value| {
                *value =
                    (f64::from(*value) * normaliser.deviation()[0] + normaliser.mean()[0]) as f32
            });
        }
        for (at, step) in steps.iter_mut().enumerate() {
            step.value = values[at];
            step.next_value = values[at + rows];
        }
        for (at, &value) in cut_off.into_iter().zip(&values[steps.len() + rows..]) {
            steps[at].next_value = value;
        }
        Ok(steps)
    }
}

impl Collected {
    fn estimate(&mut self, steps: &[Step], rows: usize, rules: Rules) {
        let fields = &mut self.fields;
        let settings = rules.settings;
        fields.advantages = vec![0.0; steps.len()];
        for row in 0..rows {
            let estimates = advantages(
                &Vec::from_iter(steps[row..].iter().copied().step_by(rows)),
                settings.gamma as f32,
                settings.lambda as f32,
            );
            fields.advantages[row..]
                .iter_mut()
                .step_by(rows)
                .zip(estimates)
                .for_each(|(out, estimate)| *out = estimate);
        }
        fields.returns = fields
            .advantages
            .iter()
            .zip(steps)
            .map(|(advantage, step)| advantage + step.value)
            .collect();
        if let Some(normaliser) = rules.values {
            add_to_tally(normaliser, &fields.returns, &mut self.tallies[1]);
        }

        let mut spread = Normaliser::new(1);
        let mut tally = empty_tally(&spread);
        add_to_tally(&spread, &fields.advantages, &mut tally);
        merge_tallies(&mut spread, [&tally[..]]);
        spread.apply(&mut fields.advantages);
        if fields.masks.iter().all(|&mask| mask == 0.0) {
            fields.masks.clear();
        }
    }
}

/// A player's mean return when every world plays one episode with the policy's likeliest actions.
pub(crate) fn evaluate<N: Networks>(
    actor: &Actor<N>,
    mut worlds: Worlds,
    rules: Rules,
    key: Key,
) -> Result<f64> {
    let spec = worlds.spec();
    let mut live = Vec::from_iter(0..worlds.count());
    let mut total = 0.0;
    let outputs_each = spec.actions.outputs();
    let mut rewards = vec![0.0; spec.players];
    for time in 0..spec.time_limit as u64 {
        let seen = rules.see(&worlds, live.iter().copied(), None);
        let allowed = worlds.allowed(live.iter().copied());
        let outputs = checked(
            actor.run(N::policy, seen, live.len() * spec.players)?,
            allowed.len(),
            "policy",
        )?;
        let mut choices = outputs.chunks(outputs_each).zip(allowed.chunks(outputs_each));
        for world in std::mem::take(&mut live) {
            let mut actions = Vec::new();
            choices
                .by_ref()
                .take(spec.players)
                .for_each(|(outputs, allowed)| spec.actions.choose(outputs, allowed, &mut actions));
            let (_, transition) = rules.hold(
                &mut worlds,
                world,
                &actions,
                &mut rewards,
                key.at(time).at(world as u64),
            )?;
            total += rewards.iter().map(|&reward| f64::from(reward)).sum::<f64>();
            live.extend((!transition.is_last()).then_some(world));
        }
        if live.is_empty() {
            break;
        }
    }
    Ok(total / (worlds.count() * spec.players) as f64)
}
