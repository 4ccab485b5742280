use std::sync::Arc;

use manynode_base::Key;
use manynode_base::settings::Description;
use manynode_control::environments::{Actions, Environment, Spec};
use manynode_control::games::Turn;

use super::GameTree;

/// A game as one seat sees it. The opponent is drawn once for each episode; the state is the position
/// and that opponent's number, and the observation is the information state, one-hot.
pub(super) struct Seat {
    pub(super) tree: Arc<GameTree>,
    pub(super) seat: usize,
    pub(super) opponents: Vec<(f64, Vec<f64>)>,
}

impl Seat {
    /// Lets chance and the opponent move until it is this seat's turn or the game is over.
    fn wait(&self, state: &mut [f32], key: Key) {
        let mut at = state[0] as usize;
        let policy = &self.opponents[state[1] as usize].1;
        loop {
            let position = &self.tree.positions[at];
            let key = key.at(at as u64);
            let choice = match &position.turn {
                Turn::Chance(odds) => key.pick(odds.iter().copied()),
                Turn::Player { seat, information, legal } if *seat != self.seat => key.pick(
                    legal.iter().map(|action| policy[information * self.tree.actions + action]),
                ),
                _ => break,
            };
            at = position.next[choice].1;
        }
        state[0] = at as f32;
    }
}

impl Environment for Seat {
    fn describe(&self) -> Description {
        Description::new("seat")
    }

    fn spec(&self) -> Spec {
        Spec::new(
            2,
            self.tree.information_states(),
            Actions::Discrete(self.tree.actions),
            self.tree.depth + 1,
        )
    }

    fn reset(&self, state: &mut [f32], key: Key) {
        state[0] = 0.0;
        state[1] = key.pick(self.opponents.iter().map(|opponent| opponent.0)) as f32;
        self.wait(state, key);
    }

    fn observe(&self, state: &[f32], observations: &mut [f32]) {
        if let Turn::Player { information, .. } = self.tree.positions[state[0] as usize].turn {
            observations[information] = 1.0;
        }
    }

    fn mask(&self, state: &[f32], allowed: &mut [bool]) {
        if let Turn::Player { legal, .. } = &self.tree.positions[state[0] as usize].turn {
            (0..)
                .zip(allowed)
                .for_each(|(action, is_allowed)| *is_allowed = legal.contains(&action));
        }
    }

    /// If the game ended before this seat had a turn, the action is idle.
    fn step(&self, state: &mut [f32], actions: &[f32], rewards: &mut [f32], key: Key) -> bool {
        if let Some(next) = self.tree.positions[state[0] as usize]
            .next
            .iter()
            .find(|next| next.0 == actions[0] as usize)
        {
            state[0] = next.1 as f32;
            self.wait(state, key);
        }
        let Turn::End(payoff) = self.tree.positions[state[0] as usize].turn else { return false };
        rewards[0] = if self.seat == 0 { payoff } else { -payoff } as f32;
        true
    }
}
