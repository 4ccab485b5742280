//! A run of PPO.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn::tensor::Device;
use manynode_base::Result;
use manynode_base::settings::{Section, Settings};
use manynode_control::environments::{Classic, Environment, SimpleSpread};
use manynode_rl::{ActorCritic, ActorCriticConfig, Agent, Learned, Learning, Ppo, PpoSettings};
use manynode_strategies::Ddp;
use serde_json::Value;

use super::{EVALUATED_EPISODES, WorkflowConfig};
use crate::{Command, Ended, Registry, Scores};

/// `None` is the task for several players.
const ENVS: [(&str, Option<Classic>); 5] = [
    ("cartpole", Some(Classic::CartPole)),
    ("pendulum", Some(Classic::Pendulum)),
    ("acrobot", Some(Classic::Acrobot)),
    ("mountain-car", Some(Classic::MountainCar)),
    ("simple-spread", None),
];

pub(crate) struct Rl {
    device: String,
    env: Arc<dyn Environment>,
    seed: u64,
    model: ActorCriticConfig,
    init: Option<PathBuf>,
    learning: Learning,
}

/// What solves a task. Its `envs` are those of all learners together.
fn defaults(env: Option<Classic>) -> Learning {
    let mut ppo = PpoSettings::default();
    ppo.normalise_observations = true;
    let env_steps = match env {
        Some(Classic::CartPole) => return Learning::default(),
        Some(Classic::Pendulum) => {
            ppo.envs = 16;
            ppo.minibatches = 8;
            ppo.gamma = 0.95;
            ppo.lambda = 0.95;
            300_000
        }
        Some(Classic::MountainCar) => {
            ppo.horizon = 64;
            ppo.repeat = 8;
            ppo.gamma = 0.99;
            ppo.lambda = 0.95;
            500_000
        }
        Some(_) => {
            ppo.envs = 16;
            ppo.epochs = 4;
            ppo.minibatches = 8;
            ppo.gamma = 0.99;
            ppo.lambda = 0.94;
            500_000
        }
        None => {
            ppo.envs = 64;
            ppo.horizon = 25;
            ppo.epochs = 5;
            ppo.gamma = 0.95;
            ppo.lambda = 0.9;
            ppo.entropy_weight = 0.01;
            ppo.central_critic = true;
            1_000_000
        }
    };
    Learning::new(ppo, env_steps)
}

impl WorkflowConfig for Rl {
    const COMMAND: Command = Command::Rl;
    type Run = Agent<ActorCritic>;

    fn read(top: &mut Section, registry: &Registry) -> Self {
        let device = top.get("device", "auto".to_owned());
        let classic = top.choice("env", "cartpole", &ENVS);
        let seed = top.get("seed", 0);
        let learning = read_learning(defaults(classic), top, registry);
        let mut init = None;
        let mut model = top.section("model", |section| {
            let model = ActorCriticConfig::default().read_settings(section);
            init = section.optional("init");
            model
        });
        model.has_central_critic = learning.settings().central_critic;
        let env: Arc<dyn Environment> = match classic {
            Some(classic) => Arc::new(classic),
            None => Arc::new(SimpleSpread),
        };
        Self { device, env, seed, model, init, learning }
    }

    fn device(&self) -> &str {
        &self.device
    }

    fn init(&self) -> Option<&Path> {
        self.init.as_deref()
    }

    fn start(&self, device: Device, init: Option<&Path>) -> Result<Agent<ActorCritic>> {
        let mut agent = self.ppo(device)?.with_learning(self.learning.clone()).start()?;
        if let Some(path) = init {
            agent.load_policy(path)?;
        }
        Ok(agent)
    }

    fn ended(outcome: Learned<ActorCritic>, summary: Value) -> Ended {
        Ended::Rl { outcome: Box::new(outcome), summary }
    }

    fn score(&self, device: Device, model: &Path) -> Result<Scores> {
        let mut agent = self.ppo(device)?.with_learning(self.learning.for_one_learner()).start()?;
        agent.load_policy(model)?;
        let eval_return = agent.evaluate(EVALUATED_EPISODES)?;
        Ok(Scores::Policy { episodes: EVALUATED_EPISODES, eval_return })
    }
}

impl Rl {
    /// One learner with fresh networks.
    fn ppo(&self, device: Device) -> Result<Ppo<ActorCritic>> {
        let networks = self.model.init(self.env.spec(), self.seed)?;
        Ok(Ppo::new(self.env.clone(), networks, Ddp::new()).seed(self.seed).device(device))
    }
}

/// Reads how PPO learns, under any strategy of `registry`.
pub(super) fn read_learning(
    defaults: Learning,
    top: &mut Section,
    registry: &Registry,
) -> Learning {
    let muon = Registry::needed_muon(top);
    defaults.read(top, muon, |section, inner| {
        let (_, strategy) = registry.read_strategy(section, "ddp", inner);
        strategy
    })
}
