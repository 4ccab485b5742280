use std::sync::Arc;

use manynode_base::{Error, Key, Result};

use super::{Actions, Environment, Spec};

/// Episodes of one environment, side by side.
#[derive(Clone)]
pub struct Worlds {
    environment: Arc<dyn Environment>,
    spec: Spec,
    /// For each world its state, and then the steps of its episode so far.
    states: Vec<f32>,
}

/// What one step did to one world.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transition {
    /// The episode has ended by its rules, and nothing more can be earned.
    pub terminated: bool,
    /// The episode has reached its time limit.
    pub truncated: bool,
}

impl Transition {
    /// Whether the world must be reset before it takes another step.
    pub fn is_last(self) -> bool {
        self.terminated || self.truncated
    }
}

impl Worlds {
    /// A world for each key, at the start of an episode.
    pub fn new(environment: Arc<dyn Environment>, keys: &[Key]) -> Result<Self> {
        let spec = environment.spec();
        spec.check()?;
        let mut worlds =
            Self { environment, spec, states: vec![0.0; keys.len() * (spec.state + 1)] };
        keys.iter().enumerate().for_each(|(world, &key)| worlds.reset(world, key));
        Ok(worlds)
    }

    /// The number of worlds.
    pub fn count(&self) -> usize {
        self.states.len() / (self.spec.state + 1)
    }

    /// The environment's sizes.
    pub fn spec(&self) -> Spec {
        self.spec
    }

    /// Each world's state, followed by the steps of its episode so far.
    pub fn states(&self) -> &[f32] {
        &self.states
    }

    /// The same, to be changed.
    pub fn states_mut(&mut self) -> &mut [f32] {
        &mut self.states
    }

    fn state(&self, world: usize) -> &[f32] {
        &self.states[world * (self.spec.state + 1)..][..self.spec.state]
    }

    /// Starts a new episode in one world.
    pub fn reset(&mut self, world: usize, key: Key) {
        let state = &mut self.states[world * (self.spec.state + 1)..][..=self.spec.state];
        state.fill(0.0);
        self.environment.reset(&mut state[..self.spec.state], key);
    }

    /// What the players of these worlds see, world after world.
    pub fn observe(&self, worlds: impl IntoIterator<Item = usize>) -> Vec<f32> {
        self.for_each(worlds, self.spec.observations, 0.0, |state, out| {
            self.environment.observe(state, out)
        })
    }

    /// For each of their players, which of a policy's outputs stand for an action that is allowed.
    pub fn allowed(&self, worlds: impl IntoIterator<Item = usize>) -> Vec<bool> {
        self.for_each(worlds, self.spec.actions.outputs(), true, |state, out| {
            self.environment.mask(state, out)
        })
    }

    fn for_each<T: Copy>(
        &self,
        worlds: impl IntoIterator<Item = usize>,
        width: usize,
        blank: T,
        write: impl Fn(&[f32], &mut [T]),
    ) -> Vec<T> {
        let mut all = Vec::new();
        for world in worlds {
            let start = all.len();
            all.resize(start + self.spec.players * width, blank);
            write(self.state(world), &mut all[start..]);
        }
        all
    }

    /// Takes a step in one world, with an action and a place for the reward of each player.
    pub fn step(
        &mut self,
        world: usize,
        actions: &[f32],
        rewards: &mut [f32],
        key: Key,
    ) -> Result<Transition> {
        let Spec { state: width, actions: space, players, time_limit, .. } = self.spec;
        let is_valid = |&action: &f32| match space {
            Actions::Discrete(count) => {
                action.fract() == 0.0 && (0.0..count as f32).contains(&action)
            }
            Actions::Continuous(..) => action.is_finite(),
        };
        if actions.len() != players * space.width()
            || rewards.len() != players
            || !actions.iter().all(is_valid)
        {
            return Err(Error::Contract(format!(
                "{actions:?} are not actions of {players} players in {space:?}"
            )));
        }
        let (state, steps) = self.states[world * (width + 1)..].split_at_mut(width);
        rewards.fill(0.0);
        steps[0] += 1.0;
        Ok(Transition {
            terminated: self.environment.step(state, actions, rewards, key),
            truncated: steps[0] >= time_limit as f32,
        })
    }
}
