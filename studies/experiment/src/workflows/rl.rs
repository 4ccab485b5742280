//! A run of PPO.

use std::path::Path;

use burn::tensor::Device;
use manynode_base::Result;
use manynode_base::settings::{Section, Settings};
use manynode_control::environments::{Classic, Environment, SimpleSpread};
use manynode_rl::{
    ActorCritic, ActorCriticConfig, Agent, FINAL_EPISODES, Learned, Learning, Ppo, PpoSettings,
};
use manynode_strategies::Ddp;

use super::{WorkflowConfig, allow_init};
use crate::{AnyOutcome, Command, Registry, Scores};

/// `None` is the task for several players.
const ENVS: [(&str, Option<Classic>); 5] = [
    ("cartpole", Some(Classic::CartPole)),
    ("pendulum", Some(Classic::Pendulum)),
    ("acrobot", Some(Classic::Acrobot)),
    ("mountain-car", Some(Classic::MountainCar)),
    ("simple-spread", None),
];

pub(crate) struct Rl {
    /// As in [`ENVS`].
    classic: Option<Classic>,
    seed: u64,
    model: ActorCriticConfig,
    learning: Learning,
}

/// What solves a task. Its `envs` are those of all learners together.
fn defaults(env: Option<Classic>) -> Learning {
    let ppo = PpoSettings::default().normalise_observations(true);
    match env {
        Some(Classic::CartPole) => Learning::default(),
        Some(Classic::Pendulum) => {
            Learning::new(ppo.envs(16).minibatches(8).gamma(0.95).lambda(0.95), 300_000)
        }
        Some(Classic::MountainCar) => {
            Learning::new(ppo.horizon(64).repeat(8).gamma(0.99).lambda(0.95), 500_000)
        }
        Some(_) => {
            Learning::new(ppo.envs(16).epochs(4).minibatches(8).gamma(0.99).lambda(0.94), 500_000)
        }
        None => {
            let ppo = ppo.envs(64).horizon(25).epochs(5).gamma(0.95).lambda(0.9);
            Learning::new(ppo.entropy_weight(0.01).central_critic(true), 1_000_000)
        }
    }
}

impl WorkflowConfig for Rl {
    const COMMAND: Command = Command::Rl;
    type Run = Agent<ActorCritic>;

    fn read(top: &mut Section, registry: &Registry) -> Self {
        let classic = top.choice("env", "cartpole", &ENVS);
        let seed = top.get("seed", 0);
        let learning = read_learning(defaults(classic), top, registry);
        let mut model = ActorCriticConfig::default();
        model.has_central_critic = learning.settings.central_critic;
        let model = top.section("model", |section| {
            let model = model.read_settings(section);
            allow_init(section);
            model
        });
        Self { classic, seed, model, learning }
    }

    fn start(&self, device: Device, init: Option<&Path>) -> Result<Agent<ActorCritic>> {
        let mut agent = self.learning.clone().apply_to(self.ppo(device)?).start()?;
        if let Some(path) = init {
            agent.load_policy(path)?;
        }
        Ok(agent)
    }

    fn any_outcome(outcome: Learned<ActorCritic>) -> AnyOutcome {
        AnyOutcome::Rl(Box::new(outcome))
    }

    fn score(&self, device: Device, model: &Path) -> Result<Scores> {
        let mut agent = self.learning.for_one_learner().apply_to(self.ppo(device)?).start()?;
        agent.load_policy(model)?;
        let eval_return = agent.evaluate(FINAL_EPISODES)?;
        Ok(Scores::Policy { episodes: FINAL_EPISODES, eval_return })
    }
}

impl Rl {
    /// One learner with fresh networks.
    fn ppo(&self, device: Device) -> Result<Ppo<ActorCritic>> {
        let networks = |spec| self.model.init(spec, self.seed);
        let ppo = match self.classic {
            Some(classic) => Ppo::new(classic, networks(classic.spec())?, Ddp::new()),
            None => Ppo::new(SimpleSpread, networks(SimpleSpread.spec())?, Ddp::new()),
        };
        Ok(ppo.seed(self.seed).device(device))
    }
}

/// Reads how PPO learns, under any strategy of `registry`.
pub(super) fn read_learning(
    defaults: Learning,
    top: &mut Section,
    registry: &Registry,
) -> Learning {
    let muon = registry.needed_muon(top);
    defaults.read(top, muon, |section, inner| {
        let (_, strategy) = registry.read_strategy(section, "ddp", inner);
        strategy
    })
}
