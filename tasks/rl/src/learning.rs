//! How PPO learns, whatever it plays: the defaults, and their keys.

use std::sync::Arc;

use manynode_base::settings::{Quantity, Section, Settings, Time};
use manynode_strategies::Ddp;
use manynode_train::{
    Adam, Cluster, InnerOptimizer, Muon, Optimizer, OptimizerDefaults, Placement, Precision,
    Schedule, Strategy, TrainerSettings,
};

use crate::PpoSettings;

/// The default of `cluster.env_step_time` in a file. It comes to one bit less than a program's 1e-4.
const ENV_STEP_TIME: &str = "100 us";

/// What a [`Ppo`](crate::Ppo) and a file can both set.
#[derive(Clone)]
pub struct Learning {
    pub(crate) learners: usize,
    pub(crate) env_steps: u64,
    pub(crate) memory: Option<u64>,
    pub(crate) precision: Precision,
    pub(crate) actor_precision: Precision,
    pub(crate) settings: PpoSettings,
    pub(crate) optimizer: Arc<dyn Optimizer>,
    pub(crate) special_optimizers: Vec<(String, Arc<dyn Optimizer>)>,
    pub(crate) optimizer_state: Placement,
    pub(crate) clip_norm: f64,
    pub(crate) schedule: Schedule,
    pub(crate) strategy: Arc<dyn Strategy>,
    pub(crate) cluster: Cluster,
    pub(crate) env_step_time: f64,
}

impl Default for Learning {
    fn default() -> Self {
        Self {
            learners: 1,
            env_steps: 100_000,
            memory: None,
            precision: Precision::F32,
            actor_precision: Precision::F32,
            settings: PpoSettings::default(),
            optimizer: Arc::new(usual_adam(1e-3)),
            special_optimizers: Vec::new(),
            optimizer_state: Placement::Device,
            clip_norm: 0.5,
            schedule: Schedule::linear(0.0),
            strategy: Arc::new(Ddp::new()),
            cluster: Cluster::default(),
            env_step_time: 1e-4,
        }
    }
}

impl Learning {
    /// The defaults, with these settings and this many steps.
    pub fn new(settings: PpoSettings, env_steps: u64) -> Self {
        Self { settings, env_steps, ..Self::default() }
    }

    /// What it plays and learns by.
    pub fn settings(&self) -> &PpoSettings {
        &self.settings
    }

    /// The same play, for one learner with the default optimizer, strategy and cluster.
    #[must_use]
    pub fn for_one_learner(&self) -> Self {
        Self::new(self.settings.clone(), self.env_steps)
    }

    /// Reads its keys, with its own values as the defaults. Its worlds are shared out among the learners.
    /// `muon` is the one that the strategy needs, if it needs one.
    #[must_use]
    pub fn read(
        mut self,
        top: &mut Section,
        muon: Option<Muon>,
        read_strategy: impl FnOnce(&mut Section, &mut InnerOptimizer) -> Arc<dyn Strategy>,
    ) -> Self {
        self.learners = top.get("nodes", self.learners);
        self.env_steps = top.get("env_steps", self.env_steps);
        self.memory = TrainerSettings::read_memory(top);
        self.precision = top.field("precision", self.precision);
        self.actor_precision = top.field("actor_precision", self.actor_precision);
        self.settings.envs = self.settings.envs.div_ceil(self.learners.max(1));
        self.settings = top.section("ppo", |section| self.settings.read_settings(section));

        let defaults = OptimizerDefaults::adam(usual_adam(self.optimizer.learning_rate()));
        let mut inner = top.section("optimizer", |section| {
            let inner = defaults.needing_muon(muon).read(section);
            self.optimizer_state = section.field("state", self.optimizer_state);
            self.clip_norm = section.get("clip_norm", self.clip_norm);
            self.special_optimizers =
                read_special_optimizers(section, inner.optimizer.learning_rate());
            inner
        });
        self.schedule = top.field("schedule", self.schedule);
        self.strategy = top.section("strategy", |section| read_strategy(section, &mut inner));
        self.optimizer = inner.optimizer;
        top.section("cluster", |section| {
            // A file's optimizer step is quicker than a training run's, whose cluster a program gets.
            self.cluster = Cluster::read(section, self.learners, "10 ms");
            let default = Quantity::<Time>::literal(ENV_STEP_TIME);
            self.env_step_time = section.get("env_step_time", default).value;
        });
        self
    }
}

/// Adam with the eps that PPO usually has.
fn usual_adam(lr: f64) -> Adam {
    Adam::new(lr).eps(1e-5)
}

/// `[optimizer.policy]` and `[optimizer.critic]`, where they are given.
fn read_special_optimizers(section: &mut Section, lr: f64) -> Vec<(String, Arc<dyn Optimizer>)> {
    let defaults = OptimizerDefaults::adam(usual_adam(lr));
    let mut optimizers = Vec::new();
    for model in ["policy", "critic"] {
        let is_given = section.peek(model).is_some();
        section.section(model, |own| {
            if is_given {
                optimizers.push((model.into(), defaults.read(own).optimizer));
            }
        });
    }
    optimizers
}
