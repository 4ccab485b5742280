use manynode_base::Key;
use manynode_base::settings::Description;

use super::{Actions, Environment, Spec};

const PLAYERS: usize = 3;
/// Two players touch when their centres are nearer than this.
const TOUCHING: f32 = 0.3;
/// The force with which each action drives: none, left, right, down, up.
const DRIVES: [Point; 5] = [[0.0, 0.0], [-5.0, 0.0], [5.0, 0.0], [0.0, -5.0], [0.0, 5.0]];

type Point = [f32; 2];

/// The particle task `simple_spread` of MPE: three players should cover three landmarks without touching.
///
/// Its state is the players' positions, their velocities, and the landmarks. A player's reward is half of
/// minus the distances from each landmark to its nearest player, and minus a half for each that it touches.
#[derive(Clone, Copy, Debug, Default)]
pub struct SimpleSpread;

fn parts(state: &[f32]) -> [[Point; PLAYERS]; 3] {
    std::array::from_fn(|part| std::array::from_fn(|at| state.as_chunks().0[part * PLAYERS + at]))
}

fn offset(to: Point, from: Point) -> Point {
    [to[0] - from[0], to[1] - from[1]]
}

fn distance(first: Point, second: Point) -> f32 {
    offset(first, second).iter().map(|it| it * it).sum::<f32>().sqrt()
}

fn others(player: usize) -> impl Iterator<Item = usize> {
    (0..PLAYERS).filter(move |&other| other != player)
}

impl Environment for SimpleSpread {
    fn describe(&self) -> Description {
        Description::new("SimpleSpread")
    }

    fn spec(&self) -> Spec {
        Spec::new(6 * PLAYERS, 18, Actions::Discrete(DRIVES.len()), 25).players(PLAYERS)
    }

    fn reset(&self, state: &mut [f32], key: Key) {
        (0..)
            .zip(&mut *state)
            .for_each(|(at, value)| *value = (2.0 * key.at(at).uniform() - 1.0) as f32);
        state[2 * PLAYERS..4 * PLAYERS].fill(0.0);
    }

    fn observe(&self, state: &[f32], observations: &mut [f32]) {
        let [positions, velocities, landmarks] = parts(state);
        for (player, seen) in
            observations.chunks_exact_mut(observations.len() / PLAYERS).enumerate()
        {
            let around = landmarks.into_iter().chain(others(player).map(|other| positions[other]));
            let points = [velocities[player], positions[player]]
                .into_iter()
                .chain(around.map(|it| offset(it, positions[player])));
            // The last four values are for messages, which nobody sends in this task.
            seen.iter_mut()
                .zip(points.flatten().chain([0.0; 4]))
                .for_each(|(out, value)| *out = value);
        }
    }

    fn step(&self, state: &mut [f32], actions: &[f32], rewards: &mut [f32], _: Key) -> bool {
        const MARGIN: f32 = 1e-3;
        let [before, mut velocities, landmarks] = parts(state);
        let mut positions = before;
        for player in 0..PLAYERS {
            let mut force = DRIVES[actions[player] as usize];
            for other in others(player) {
                let gap = distance(before[player], before[other]);
                // The overlap, with its corner at zero smoothed over the margin.
                let depth = (TOUCHING - gap).max(0.0)
                    + MARGIN * (-(TOUCHING - gap).abs() / MARGIN).exp().ln_1p();
                let away = offset(before[player], before[other]);
                force =
                    [0, 1].map(|axis| force[axis] + 100.0 * depth * away[axis] / gap.max(1e-12));
            }
            positions[player] =
                [0, 1].map(|axis| before[player][axis] + 0.1 * velocities[player][axis]);
            velocities[player] =
                [0, 1].map(|axis| 0.75 * velocities[player][axis] + 0.1 * force[axis]);
        }
        let nearest = |landmark: &Point| {
            positions.iter().map(|&it| distance(it, *landmark)).fold(f32::MAX, f32::min)
        };
        let uncovered: f32 = landmarks.iter().map(nearest).sum();
        for (player, reward) in rewards.iter_mut().enumerate() {
            let touched = others(player)
                .filter(|&other| distance(positions[player], positions[other]) < TOUCHING);
            *reward = -0.5 * (uncovered + touched.count() as f32);
        }
        state[..4 * PLAYERS].copy_from_slice([positions, velocities].as_flattened().as_flattened());
        false
    }
}
