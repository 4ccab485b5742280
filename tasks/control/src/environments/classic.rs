use std::f64::consts::PI;

use manynode_base::Key;
use manynode_base::settings::Description;
use manynode_train::control::{Control, State};

use super::{Actions, Environment, Spec};

/// Gymnasium's classic control tasks, computed in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Classic {
    /// `CartPole-v1`
    CartPole,
    /// `Pendulum-v1`
    Pendulum,
    /// `Acrobot-v1`
    Acrobot,
    /// `MountainCarContinuous-v0`
    MountainCar,
}

impl Classic {
    fn task(self) -> Control {
        [Control::CartPole, Control::Pendulum, Control::Acrobot, Control::MountainCar]
            [self as usize]
    }
}

impl From<Classic> for Control {
    fn from(classic: Classic) -> Self {
        classic.task()
    }
}

fn whole(state: &[f32]) -> State {
    std::array::from_fn(|at| state[at])
}

impl Environment for Classic {
    fn describe(&self) -> Description {
        Description::new(&format!("{self:?}"))
    }

    fn spec(&self) -> Spec {
        let actions = match self {
            Self::CartPole | Self::Acrobot => Actions::Discrete(self.task().outputs()),
            Self::Pendulum => Actions::Continuous(1, 2.0),
            Self::MountainCar => Actions::Continuous(1, 1.0),
        };
        Spec::new(
            State::default().len(),
            self.task().observations(),
            actions,
            self.task().time_limit(),
        )
    }

    fn reset(&self, state: &mut [f32], key: Key) {
        let (first_centre, reaches) = match self {
            Self::CartPole => (0.0, [0.05; 4]),
            Self::Pendulum => (0.0, [PI, 1.0, 0.0, 0.0]),
            Self::Acrobot => (0.0, [0.1; 4]),
            Self::MountainCar => (-0.5, [0.1, 0.0, 0.0, 0.0]),
        };
        for (at, (value, reach)) in (0..).zip(state.iter_mut().zip(reaches)) {
            *value = (reach * (2.0 * key.at(at).uniform() - 1.0)) as f32;
        }
        state[0] += first_centre;
    }

    fn observe(&self, state: &[f32], observations: &mut [f32]) {
        observations.copy_from_slice(&self.task().observe(whole(state))[..observations.len()]);
    }

    fn step(&self, state: &mut [f32], actions: &[f32], rewards: &mut [f32], _: Key) -> bool {
        let push = self.spec().actions.push(actions[0]);
        let (next, reward, is_over) = self.task().step(whole(state), push);
        state.copy_from_slice(&next);
        rewards[0] = reward;
        is_over
    }

    fn as_classic(&self) -> Option<Classic> {
        Some(*self)
    }
}
