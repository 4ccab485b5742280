//! Evolution and PPO on an environment of your own.
//!
//! `cargo run --release --example own_environment`

use manynode::environments::{Actions, Environment, Spec};
use manynode::evolution::{Episodes, Evolution, OpenEs};
use manynode::models::MlpConfig;
use manynode::prelude::*;
use manynode::rl::{ActorCriticConfig, Ppo};
use manynode::{Key, Result};

/// A point that should be steered to zero and kept there. Its state is its place and speed.
struct Parking;

impl Environment for Parking {
    fn spec(&self) -> Spec {
        Spec::new(2, 2, Actions::Continuous(1, 1.0), 50)
    }

    fn reset(&self, state: &mut [f32], key: Key) {
        state[0] = key.normal() as f32;
    }

    fn observe(&self, state: &[f32], observations: &mut [f32]) {
        observations.copy_from_slice(state);
    }

    fn step(&self, state: &mut [f32], actions: &[f32], rewards: &mut [f32], _: Key) -> bool {
        state[1] += 0.1 * actions[0];
        state[0] += 0.1 * state[1];
        rewards[0] = -state[0].abs();
        false
    }
}

fn main() -> Result<()> {
    let policy = MlpConfig::new(2, &[16], 1).init(0, &Device::flex())?;
    let evolved =
        Evolution::new(Episodes::new(Parking, policy)?.episodes(8), OpenEs::new(0.1, 0.03))
            .run()?;
    println!("evolution: {:.1}, for {} bytes", evolved.eval_fitness[0], evolved.bytes_sent);

    let networks = ActorCriticConfig::default().init(Parking.spec(), 0)?;
    let learned = Ppo::new(Parking, networks, Ddp::new()).learners(2).train()?;
    println!("PPO: {:.1}, for {} bytes", learned.eval_return, learned.bytes_sent);
    Ok(())
}
