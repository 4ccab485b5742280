//! How PPO learns, whatever it plays: the defaults, and their keys.

use std::path::PathBuf;
use std::sync::Arc;

use manynode_base::settings;
use manynode_base::settings::{Quantity, Section, Settings, Time, no_key};
use manynode_strategies::Ddp;
use manynode_train::{
    Adam, Cluster, InnerOptimizer, Muon, Optimizer, OptimizerDefaults, Placement, Precision,
    Schedule, Strategy, TrainerSettings,
};

use crate::PpoSettings;

/// The default of `cluster.env_step_time` in a file. It comes to one bit less than a program's 1e-4.
const ENV_STEP_TIME: &str = "100 us";

settings! {
    #[open]
    /// What a [`Ppo`](crate::Ppo) and a file can both set. The tables that depend on each other are read
    /// by [`read`](Self::read).
    pub struct Learning {
        pub(crate) learners: usize = 1, key "nodes";
        pub(crate) env_steps: u64 = 100_000;
        pub(crate) memory: Option<u64> = None, read |_, top, _| TrainerSettings::read_memory(top);
        pub(crate) spill_folder: Option<PathBuf> = None;
        pub(crate) precision: Precision = Precision::F32;
        pub(crate) actor_precision: Precision = Precision::F32;
        /// What it plays and learns by. In a file, the default worlds are shared out among the learners.
        pub settings: PpoSettings = PpoSettings::default(), key "ppo", read |ppo, top, key| {
            let envs = ppo.envs.div_ceil(learners.max(1));
            top.section(key, |section| ppo.envs(envs).read_settings(section))
        };
        pub(crate) optimizer: Arc<dyn Optimizer> = Arc::new(usual_adam(1e-3)), read no_key;
        pub(crate) optimizer_state: Placement = Placement::Device, in "optimizer", key "state";
        pub(crate) clip_norm: f64 = 0.5, in "optimizer";
        pub(crate) special_optimizers: Vec<(String, Arc<dyn Optimizer>)> = Vec::new(), read no_key;
        pub(crate) schedule: Schedule = Schedule::linear(0.0), read no_key;
        pub(crate) strategy: Arc<dyn Strategy> = Arc::new(Ddp::new()), read no_key;
        // A file's optimizer step is quicker than a training run's, whose cluster a program gets.
        pub(crate) cluster: Cluster = Cluster::default(),
            in "cluster", read |_, section, _| manynode_cluster::read_cluster(section, learners, "10 ms");
        pub(crate) env_step_time: f64 = 1e-4, in "cluster",
            read |_, section, key| section.get(key, Quantity::<Time>::literal(ENV_STEP_TIME)).value;
    }
}

impl Learning {
    /// The defaults, with these settings and this many steps.
    pub fn new(settings: PpoSettings, env_steps: u64) -> Self {
        Self { settings, env_steps, ..Self::default() }
    }

    /// The same play, for one learner with the default optimizer, strategy and cluster.
    #[must_use]
    pub fn for_one_learner(&self) -> Self {
        Self::new(self.settings.clone(), self.env_steps)
    }

    /// Reads its keys, with its own values as the defaults. `muon` is the one that the strategy needs, if any.
    #[must_use]
    pub fn read(
        self,
        top: &mut Section,
        muon: Option<Muon>,
        read_strategy: impl FnOnce(&mut Section, &mut InnerOptimizer) -> Arc<dyn Strategy>,
    ) -> Self {
        let defaults = OptimizerDefaults::adam(usual_adam(self.optimizer.learning_rate()));
        let learning = self.read_settings(top);
        let (mut learning, mut inner) = top.section("optimizer", |section| {
            let inner = defaults.needing_muon(muon).read(section);
            let mut learning = learning.read_settings_in(section, "optimizer");
            learning.special_optimizers =
                read_special_optimizers(section, inner.optimizer.learning_rate());
            (learning, inner)
        });
        learning.schedule = top.field("schedule", learning.schedule);
        learning.strategy = top.section("strategy", |section| read_strategy(section, &mut inner));
        learning.optimizer = inner.optimizer;
        top.section("cluster", |section| learning.read_settings_in(section, "cluster"))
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
