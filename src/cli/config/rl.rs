use std::path::PathBuf;
use std::sync::Arc;

use manynode::environments::{Classic, Environment, SimpleSpread};
use manynode::rl::{ActorCriticConfig, Networks, Ppo, PpoSettings};
use manynode::{Cluster, Optimizer, Placement, Precision, Result, Schedule, Strategy};

use super::model::ACTIVATIONS;
use super::{Settings, Source, cluster, optimizer, strategy};
use manynode_engine::settings::Section;
use manynode_engine::settings::{Quantity, Size, Time};

pub(in crate::cli) struct Rl {
    pub(in crate::cli) device: String,
    pub(in crate::cli) env: Arc<dyn Environment>,
    pub(in crate::cli) seed: u64,
    pub(in crate::cli) model: ActorCriticConfig,
    pub(in crate::cli) init: Option<PathBuf>,
    pub(in crate::cli) learning: Learning,
}

/// How PPO learns, whatever it plays.
#[derive(Clone)]
pub(in crate::cli) struct Learning {
    nodes: usize,
    env_steps: u64,
    memory: Option<u64>,
    ppo: PpoSettings,
    precisions: [Precision; 2],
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
pub(super) struct Defaults {
    pub(super) ppo: PpoSettings,
    pub(super) env_steps: u64,
    pub(super) lr: f64,
}

fn defaults(env: Option<Classic>) -> Defaults {
    let mut ppo = PpoSettings::default();
    let (env_steps, lr) = match env {
        Some(Classic::CartPole) => (100_000, 1e-3),
        Some(Classic::Pendulum) => {
            (ppo.envs, ppo.minibatches, ppo.gamma, ppo.lambda) = (16, 8, 0.95, 0.95);
            (300_000, 1e-3)
        }
        Some(Classic::MountainCar) => {
            (ppo.horizon, ppo.repeat, ppo.gamma, ppo.lambda) = (64, 8, 0.99, 0.95);
            (500_000, 1e-3)
        }
        Some(_) => {
            (ppo.envs, ppo.epochs, ppo.minibatches, ppo.gamma, ppo.lambda) = (16, 4, 8, 0.99, 0.94);
            (500_000, 1e-3)
        }
        None => {
            (ppo.envs, ppo.horizon, ppo.epochs, ppo.gamma, ppo.lambda) = (64, 25, 5, 0.95, 0.9);
            (ppo.entropy_weight, ppo.central_critic) = (0.01, true);
            (1_000_000, 1e-3)
        }
    };
    ppo.normalise_observations = env != Some(Classic::CartPole);
    Defaults { ppo, env_steps, lr }
}

impl Rl {
    pub(in crate::cli) fn settings(source: &Source) -> Result<Settings<Self>> {
        Settings::one(source, "rl", Self::read)
    }

    fn read(top: &mut Section) -> Self {
        let envs = [
            ("cartpole", Some(Classic::CartPole)),
            ("pendulum", Some(Classic::Pendulum)),
            ("acrobot", Some(Classic::Acrobot)),
            ("mountain-car", Some(Classic::MountainCar)),
            ("simple-spread", None),
        ];
        let (device, env, seed) = (
            top.get("device", "auto".to_owned()),
            top.choice("env", "cartpole", &envs),
            top.get("seed", 0),
        );
        let (learning, mut model) =
            (Learning::read(top, defaults(env)), ActorCriticConfig::default());
        model.has_central_critic = learning.ppo.central_critic;
        let init = top.section("model", |section| {
            model.hidden = section.get("hidden", model.hidden.clone());
            model.activation = section.choice("activation", "tanh", &ACTIVATIONS);
            model.is_shared = section.get("shared", false);
            model.log_deviation = section.get("log_deviation", 0.0);
            section.optional("init")
        });
        let env = env.map_or_else(
            || Arc::new(SimpleSpread) as Arc<dyn Environment>,
            |classic| Arc::new(classic),
        );
        Self { device, env, seed, model, init, learning }
    }
}

impl Learning {
    pub(super) fn read(top: &mut Section, Defaults { mut ppo, env_steps, lr }: Defaults) -> Self {
        let (nodes, env_steps) = (top.get("nodes", 1), top.get("env_steps", env_steps));
        let memory = top.optional::<Quantity<Size>>("memory").map(|size| size.value as u64);
        let precisions = ["precision", "actor_precision"].map(|key| optimizer::precision(top, key));
        top.section("ppo", |it| {
            ppo.envs = it.get("envs", ppo.envs.div_ceil(nodes.max(1)));
            (ppo.horizon, ppo.repeat) =
                (it.get("horizon", ppo.horizon), it.get("repeat", ppo.repeat));
            // The default gives way if it does not divide a learner's decisions.
            let dividing = (1..=ppo.minibatches)
                .rfind(|&parts| ppo.envs.saturating_mul(ppo.horizon).is_multiple_of(parts));
            (ppo.epochs, ppo.minibatches) =
                (it.get("epochs", ppo.epochs), it.get("minibatches", dividing.unwrap_or(1)));
            (ppo.gamma, ppo.lambda, ppo.clip) = (
                it.get("gamma", ppo.gamma),
                it.get("lambda", ppo.lambda),
                it.get("clip", ppo.clip),
            );
            (ppo.value_weight, ppo.entropy_weight) = (
                it.get("value_weight", ppo.value_weight),
                it.get("entropy_weight", ppo.entropy_weight),
            );
            ppo.normalise_observations =
                it.get("normalize_observations", ppo.normalise_observations);
            ppo.normalise_values = it.get("normalize_values", ppo.normalise_values);
            ppo.central_critic = it.get("central_critic", ppo.central_critic);
        });
        let is_muloco = strategy::is_muloco(top);
        let (mut inner, placement, clip_norm, special_optimizers) =
            top.section("optimizer", |section| {
                let inner = optimizer::for_rl(section, lr, is_muloco);
                let (placement, clip_norm, lr) = (
                    optimizer::placement(section),
                    section.get("clip_norm", 0.5),
                    inner.optimizer.learning_rate(),
                );
                let special = |model| {
                    let is_given = section.peek(model).is_some();
                    Some((
                        model,
                        section.section(model, |own| {
                            is_given.then(|| optimizer::for_rl(own, lr, false).optimizer)
                        })?,
                    ))
                };
                (
                    inner,
                    placement,
                    clip_norm,
                    ["policy", "critic"].into_iter().filter_map(special).collect(),
                )
            });
        let schedule = top.section("schedule", |section| optimizer::schedule(section, "linear"));
        let (_, strategy) =
            top.section("strategy", |section| strategy::read(section, "ddp", &mut inner));
        let (cluster, env_step_time) = top.section("cluster", |section| {
            (
                cluster::read(section, nodes, "10 ms"),
                section.get("env_step_time", Quantity::<Time>::literal("100 us")).value,
            )
        });
        Self {
            nodes,
            env_steps,
            memory,
            ppo,
            precisions,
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

    pub(in crate::cli) fn apply<N: Networks>(&self, ppo: Ppo<N>) -> Ppo<N> {
        let mut ppo = self
            .special_optimizers
            .iter()
            .fold(ppo, |ppo, (model, optimizer)| ppo.optimizer_for(model, optimizer.clone()));
        if let Some(limit) = self.memory {
            ppo = ppo.memory(limit);
        }
        ppo.learners(self.nodes)
            .env_steps(self.env_steps)
            .settings(self.ppo.clone())
            .precision(self.precisions[0])
            .actor_precision(self.precisions[1])
            .optimizer(self.optimizer.clone())
            .optimizer_state(self.placement)
            .clip_norm(self.clip_norm)
            .schedule(self.schedule)
            .strategy(self.strategy.clone())
            .cluster(self.cluster.clone())
            .env_step_time(self.env_step_time)
    }
}
