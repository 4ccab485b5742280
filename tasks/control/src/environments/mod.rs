//! Environments for evolution and reinforcement learning.

mod classic;
mod spread;
mod worlds;

use manynode_base::settings::Description;
use manynode_base::{Key, Result, require};

pub use self::classic::Classic;
pub use self::spread::SimpleSpread;
pub use self::worlds::{Transition, Worlds};

/// The rules of an episode. It keeps no state of its own, so any number of episodes can run side by side,
/// and a checkpoint can hold them.
pub trait Environment: Send + Sync {
    /// Its sizes.
    fn spec(&self) -> Spec;

    /// Writes the state in which an episode starts. Any randomness must come from `key`.
    fn reset(&self, state: &mut [f32], key: Key);

    /// Writes what each player sees, player after player.
    fn observe(&self, state: &[f32], observations: &mut [f32]);

    /// Changes the state, writes each player's reward, and returns whether the episode has terminated. A
    /// discrete action is given as its number. The time limit is kept by the caller.
    fn step(&self, state: &mut [f32], actions: &[f32], rewards: &mut [f32], key: Key) -> bool;

    /// Clears the flags of the discrete actions that a player may not take.
    fn mask(&self, _state: &[f32], _allowed: &mut [bool]) {}

    /// Its settings, by which a folder tells its run from another.
    fn describe(&self) -> Description {
        Description::unknown()
    }

    /// The classic task that has exactly its rules, if one has. A kernel can then play whole episodes.
    fn as_classic(&self) -> Option<Classic> {
        None
    }
}

/// The sizes of an [`Environment`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Spec {
    /// The values in its state.
    pub state: usize,
    /// The values that one player sees.
    pub observations: usize,
    /// What one player can do.
    pub actions: Actions,
    /// The steps after which an episode is truncated.
    pub time_limit: usize,
    /// The players, who all act in every step.
    pub players: usize,
}

/// What a player can do.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Actions {
    /// One of this many.
    Discrete(usize),
    /// This many values, each from minus to plus this limit.
    Continuous(usize, f32),
}

impl Spec {
    /// For one player.
    pub fn new(state: usize, observations: usize, actions: Actions, time_limit: usize) -> Self {
        Self { state, observations, actions, time_limit, players: 1 }
    }

    /// For this many.
    #[must_use]
    pub fn players(self, players: usize) -> Self {
        Self { players, ..self }
    }

    /// Refuses sizes that cannot work.
    pub fn check(&self) -> Result<()> {
        let sizes =
            [self.state, self.observations, self.actions.outputs(), self.time_limit, self.players];
        require(
            sizes.iter().all(|size| (1..=1 << 24).contains(size)),
            "env",
            "one whose sizes are from 1 to 2^24",
            format!("{self:?}"),
        )
    }
}

impl Actions {
    /// The outputs that a policy needs.
    pub fn outputs(self) -> usize {
        let (Self::Discrete(count) | Self::Continuous(count, _)) = self;
        count
    }

    /// The values in one action.
    pub fn width(self) -> usize {
        if let Self::Continuous(count, _) = self { count } else { 1 }
    }

    /// One value of an action on a scale from -1 to 1, over which discrete actions are spread evenly.
    pub fn push(self, value: f32) -> f32 {
        match self {
            Self::Discrete(count) => 2.0 * value / (count - 1).max(1) as f32 - 1.0,
            Self::Continuous(_, limit) => value / limit,
        }
    }

    /// Appends the action that a policy's outputs stand for: the first largest that is allowed, or each
    /// cut to ±1 and multiplied by the limit.
    pub fn choose(self, outputs: &[f32], allowed: &[bool], action: &mut Vec<f32>) {
        match self {
            Self::Continuous(_, limit) => {
                action.extend(outputs.iter().map(|output| limit * output.clamp(-1.0, 1.0)))
            }
            Self::Discrete(count) => {
                let best = (0..count)
                    .filter(|&at| allowed[at])
                    .reduce(|best, at| if outputs[at] > outputs[best] { at } else { best });
                action.push(best.unwrap_or(0) as f32);
            }
        }
    }
}
