//! A run of PPO.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn::tensor::Device;
use manynode_engine::settings::{Quantity, Section, Settings, Time};
use manynode_engine::{
    Adam, Cluster, Optimizer, OptimizerDefaults, Placement, Precision, Result, Schedule, Strategy,
    TrainerSettings,
};
use manynode_rl::{ActorCritic, ActorCriticConfig, Agent, Learned, Networks, Ppo, PpoSettings};
use manynode_strategies::Ddp;
use manynode_tasks::environments::{Classic, Environment, SimpleSpread};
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

/// How PPO learns, whatever it plays.
#[derive(Clone)]
pub(crate) struct Learning {
    nodes: usize,
    env_steps: u64,
    memory: Option<u64>,
    precision: Precision,
    actor_precision: Precision,
    ppo: PpoSettings,
    optimizer: Arc<dyn Optimizer>,
    special_optimizers: Vec<(&'static str, Arc<dyn Optimizer>)>,
    placement: Placement,
    clip_norm: f64,
    schedule: Schedule,
    strategy: Arc<dyn Strategy>,
    cluster: Cluster,
    env_step_time: f64,
}

/// What solves a task. Its `envs` are those of all learners together.
pub(crate) struct Defaults {
    pub(crate) ppo: PpoSettings,
    pub(crate) env_steps: u64,
    pub(crate) lr: f64,
}

fn defaults(env: Option<Classic>) -> Defaults {
    let mut ppo = PpoSettings::default();
    ppo.normalise_observations = env != Some(Classic::CartPole);
    let env_steps = match env {
        Some(Classic::CartPole) => 100_000,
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
    Defaults { ppo, env_steps, lr: 1e-3 }
}

impl WorkflowConfig for Rl {
    const COMMAND: Command = Command::Rl;
    type Run = Agent<ActorCritic>;

    fn read(top: &mut Section, registry: &Registry) -> Self {
        let device = top.get("device", "auto".to_owned());
        let classic = top.choice("env", "cartpole", &ENVS);
        let seed = top.get("seed", 0);
        let learning = Learning::read(top, defaults(classic), registry);
        let mut init = None;
        let mut model = top.section("model", |section| {
            let model = ActorCriticConfig::default().read_settings(section);
            init = section.optional("init");
            model
        });
        model.has_central_critic = learning.ppo.central_critic;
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
        let mut agent = self.learning.apply(self.ppo(device)?).start()?;
        if let Some(path) = init {
            agent.load_policy(path)?;
        }
        Ok(agent)
    }

    fn ended(outcome: Learned<ActorCritic>, summary: Value) -> Ended {
        Ended::Rl { outcome: Box::new(outcome), summary }
    }

    fn score(&self, device: Device, model: &Path) -> Result<Scores> {
        let Learning { ppo, env_steps, .. } = &self.learning;
        let mut agent = self.ppo(device)?.settings(ppo.clone()).env_steps(*env_steps).start()?;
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

impl Learning {
    pub(crate) fn read(top: &mut Section, mut defaults: Defaults, registry: &Registry) -> Self {
        let nodes = top.get("nodes", 1);
        let env_steps = top.get("env_steps", defaults.env_steps);
        let memory = TrainerSettings::read_memory(top);
        let precision = top.field("precision", Precision::F32);
        let actor_precision = top.field("actor_precision", Precision::F32);
        defaults.ppo.envs = defaults.ppo.envs.div_ceil(usize::max(nodes, 1));
        let ppo = top.section("ppo", |section| defaults.ppo.read_settings(section));

        let muon = Registry::needed_muon(top);
        let mut placement = Placement::default();
        let mut clip_norm = 0.5;
        let mut special_optimizers = Vec::new();
        let mut inner = top.section("optimizer", |section| {
            let inner = adam_at(defaults.lr).needing_muon(muon).read(section);
            placement = section.field("state", placement);
            clip_norm = section.get("clip_norm", clip_norm);
            special_optimizers = read_special_optimizers(section, inner.optimizer.learning_rate());
            inner
        });
        let schedule = top.field("schedule", Schedule::linear(0.0));
        let (_, strategy) =
            top.section("strategy", |section| registry.read_strategy(section, "ddp", &mut inner));
        let (cluster, env_step_time) = top.section("cluster", |section| {
            let cluster = Cluster::read(section, nodes, "10 ms");
            (cluster, section.get("env_step_time", Quantity::<Time>::literal("100 us")).value)
        });
        Self {
            nodes,
            env_steps,
            memory,
            precision,
            actor_precision,
            ppo,
            optimizer: inner.optimizer,
            special_optimizers,
            placement,
            clip_norm,
            schedule,
            strategy,
            cluster,
            env_step_time,
        }
    }

    pub(crate) fn apply<N: Networks>(&self, mut ppo: Ppo<N>) -> Ppo<N> {
        for (model, optimizer) in &self.special_optimizers {
            ppo = ppo.optimizer_for(model, optimizer.clone());
        }
        if let Some(limit) = self.memory {
            ppo = ppo.memory(limit);
        }
        ppo.learners(self.nodes)
            .env_steps(self.env_steps)
            .settings(self.ppo.clone())
            .precision(self.precision)
            .actor_precision(self.actor_precision)
            .optimizer(self.optimizer.clone())
            .optimizer_state(self.placement)
            .clip_norm(self.clip_norm)
            .schedule(self.schedule)
            .strategy(self.strategy.clone())
            .cluster(self.cluster.clone())
            .env_step_time(self.env_step_time)
    }
}

/// Adam with the eps that PPO usually has.
fn adam_at(lr: f64) -> OptimizerDefaults {
    OptimizerDefaults::adam(Adam::new(lr).eps(1e-5))
}

/// `[optimizer.policy]` and `[optimizer.critic]`, where they are given.
fn read_special_optimizers(
    section: &mut Section,
    lr: f64,
) -> Vec<(&'static str, Arc<dyn Optimizer>)> {
    let mut optimizers = Vec::new();
    for model in ["policy", "critic"] {
        let is_given = section.peek(model).is_some();
        section.section(model, |own| {
            if is_given {
                optimizers.push((model, adam_at(lr).read(own).optimizer));
            }
        });
    }
    optimizers
}
