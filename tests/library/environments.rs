//! The environments against recordings of Gymnasium and MPE.

use std::sync::Arc;

use manynode::Key;
use manynode::environments::{Classic, SimpleSpread};
use manynode::prelude::*;
use manynode_control::environments::Worlds;
use manynode_testkit::{Test, tests};
use serde_json::Value;

use crate::fixtures::assert_refused;
use crate::reference::{assert_matches, floats, list, read};

pub(crate) fn tests() -> Vec<Test> {
    tests![Cpu: classic_control_matches_gymnasium, simple_spread_matches_mpe, an_action_that_does_not_exist_is_refused]
}

/// For the episodes that have no states recorded.
fn state_behind(env: Classic, observation: &Value) -> Vec<f32> {
    match (env, &floats(observation)[..]) {
        (Classic::Acrobot, &[cos_a, sin_a, cos_b, sin_b, c, d]) => {
            vec![sin_a.atan2(cos_a), sin_b.atan2(cos_b), c, d]
        }
        (_, state) => state.to_vec(),
    }
}

fn classic_control_matches_gymnasium(_: &Device) {
    let tasks = [
        (Classic::CartPole, "cartpole", 1e-6),
        (Classic::MountainCar, "mountain_car_continuous", 1e-6),
        (Classic::Pendulum, "pendulum", 1e-5),
        (Classic::Acrobot, "acrobot", 1e-5),
    ];
    for (env, name, tolerance) in tasks {
        let recorded = read(&format!("rl/env_{name}"));
        let mut worlds = Worlds::new(Arc::new(env), &[Key::new(0)]).unwrap();
        let step = |worlds: &mut Worlds,
                    state: Vec<f32>,
                    [action, observation, reward, terminated]: [&Value; 4]| {
            worlds.states_mut()[..state.len()].copy_from_slice(&state);
            let mut rewards = [0.0];
            let transition = worlds.step(0, &floats(action), &mut rewards, Key::new(0)).unwrap();
            assert_matches(
                &format!("{name} from {state:?}"),
                &worlds.observe([0]),
                observation,
                tolerance,
            );
            assert_matches(&format!("{name}'s reward from {state:?}"), &rewards, reward, tolerance);
            assert_eq!(transition.terminated, *terminated, "{name} from {state:?}");
            transition.truncated
        };
        for case in list(&recorded["single_steps"]) {
            step(
                &mut worlds,
                floats(&case["state"]),
                ["action", "observation", "reward", "terminated"].map(|key| &case[key]),
            );
            let expected = &case["next_state"];
            assert_matches(name, &worlds.states()[..list(expected).len()], expected, tolerance);
        }
        for episode in list(&recorded["episodes"]) {
            worlds.reset(0, Key::new(0));
            for time in 0..list(&episode["actions"]).len() {
                let state = match time.checked_sub(1) {
                    None => floats(&episode["initial_state"]),
                    Some(last) if episode["states"].is_null() => {
                        state_behind(env, &episode["observations"][last])
                    }
                    Some(last) => floats(&episode["states"][last]),
                };
                let truncated = step(
                    &mut worlds,
                    state,
                    ["actions", "observations", "rewards", "terminated"]
                        .map(|key| &episode[key][time]),
                );
                assert_eq!(truncated, episode["truncated"][time], "{name} at {time}");
            }
        }
    }
}

fn simple_spread_matches_mpe(_: &Device) {
    for episode in list(&read("rl/env_simple_spread")["episodes"]) {
        let mut worlds = Worlds::new(Arc::new(SimpleSpread), &[Key::new(0)]).unwrap();
        let start =
            [floats(&episode["initial_positions"]), vec![0.0; 6], floats(&episode["landmarks"])]
                .concat();
        worlds.states_mut()[..18].copy_from_slice(&start);
        assert_matches("start", &worlds.observe([0]), &episode["initial_observations"], 1e-5);
        for step in list(&episode["steps"]) {
            let mut rewards = [0.0; 3];
            let transition =
                worlds.step(0, &floats(&step["actions"]), &mut rewards, Key::new(0)).unwrap();
            assert_matches("observations", &worlds.observe([0]), &step["observations"], 1e-5);
            assert_matches("rewards", &rewards, &step["rewards"], 1e-5);
            assert!(
                step["terminated"] == transition.terminated
                    && step["truncated"] == transition.truncated
            );
            worlds.states_mut()[..12].copy_from_slice(
                &[floats(&step["positions"]), floats(&step["velocities"])].concat(),
            );
        }
    }
}

fn an_action_that_does_not_exist_is_refused(_: &Device) {
    for (env, action) in [
        (Classic::CartPole, 2.0),
        (Classic::Acrobot, -1.0),
        (Classic::Acrobot, 0.5),
        (Classic::Pendulum, f32::NAN),
    ] {
        assert_refused(
            Worlds::new(Arc::new(env), &[Key::new(0)]).unwrap().step(
                0,
                &[action],
                &mut [0.0],
                Key::new(0),
            ),
            "are not actions",
        );
    }
}
