use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Device;
use manynode_base::settings::Settings;
use manynode_base::{Result, require};
use manynode_comm::World;
use manynode_control::environments::{Actions, Environment};
use manynode_train::internals::network_mut;
use manynode_train::weights::Weights;
use manynode_train::{
    Cluster, Optimizer, Partition, Placement, Precision, Run, Schedule, Strategy, Trainer, setters,
};

use crate::loss::Learner;
use crate::ppo_settings::require_size;
use crate::samples::Samples;
use crate::{Learning, Networks, PpoSettings};

const SMALLER_UPDATES: &str =
    "use a smaller `ppo.envs`, `ppo.horizon` or `model.hidden`, or more `ppo.minibatches`";

/// Describes a run of PPO: learners that train under a strategy, each on what its own actor plays.
///
/// Unless told otherwise, one learner on the CPU takes 100,000 steps of the environment, under Adam at
/// 1e-3 with a linear decay and gradients clipped to a norm of 0.5.
pub struct Ppo<N> {
    pub(crate) environment: Arc<dyn Environment>,
    pub(crate) networks: N,
    pub(crate) seed: u64,
    device: Device,
    pub(crate) learning: Learning,
}

/// The learners of a [`Ppo`] before their first update.
pub(crate) struct Learners<N: Networks> {
    pub(crate) run: Run<Learner<N>>,
    /// Their data, which the actors refill.
    pub(crate) samples: Arc<Samples>,
    pub(crate) updates: u64,
}

impl Learning {
    /// Gives `ppo` every setting that a file can give, but for the seed and the device.
    pub fn apply_to<N>(self, ppo: Ppo<N>) -> Ppo<N> {
        Ppo { learning: self, ..ppo }
    }
}

impl<N: Networks> Ppo<N> {
    /// Trains `networks` in `environment`.
    pub fn new(
        environment: impl Environment + 'static,
        networks: N,
        strategy: impl Strategy + 'static,
    ) -> Self {
        let learning = Learning { strategy: Arc::new(strategy), ..Learning::default() };
        Self {
            environment: Arc::new(environment),
            networks,
            seed: 0,
            device: Device::flex(),
            learning,
        }
    }

    /// Sets the strategy that the learners train under.
    #[must_use]
    pub fn strategy(mut self, strategy: impl Strategy + 'static) -> Self {
        self.learning.strategy = Arc::new(strategy);
        self
    }

    /// Sets the optimizer of the models that have none of their own.
    #[must_use]
    pub fn optimizer(mut self, optimizer: impl Optimizer + 'static) -> Self {
        self.learning.optimizer = Arc::new(optimizer);
        self
    }

    /// Gives the model with this name, such as `critic`, an optimizer of its own.
    #[must_use]
    pub fn optimizer_for(mut self, model: &str, optimizer: impl Optimizer + 'static) -> Self {
        self.learning.special_optimizers.push((model.into(), Arc::new(optimizer)));
        self
    }

    setters! {
        /// Sets the seed of episodes, actions and minibatches.
        seed: u64,
        /// Sets the learners' device.
        device: Device,
    }

    setters_within! { learning:
        /// Sets what PPO plays and learns by.
        settings: PpoSettings,
        /// Sets the number of learners, which are the cluster's nodes.
        learners: usize,
        /// Sets the most steps that all actors together take. Only whole updates are made.
        env_steps: u64,
        /// Sets the bytes that the run may use; by default, what the device has.
        memory: u64,
        /// Sets the type that learners compute in; the half types bring loss scaling.
        precision: Precision,
        /// Sets the type in which actors pull, keep and use the weights.
        actor_precision: Precision,
        /// Sets where learners keep their optimizer state.
        optimizer_state: Placement,
        /// Sets the norm that a learner's gradient is scaled down to.
        clip_norm: f64,
        /// Sets the schedule of the learning rates.
        schedule: Schedule,
        /// Sets the machines and network. A step is one of the optimizer.
        cluster: Cluster,
        /// Sets the simulated seconds that an actor takes for one step of one world.
        env_step_time: f64,
    }

    /// Checks the settings, and sets up the learners.
    pub(crate) fn learners_run(&self) -> Result<Learners<N>> {
        let spec = self.environment.spec();
        let settings = &self.learning.settings;
        spec.check().and(self.check())?;
        self.check_actions(spec.actions)?;
        let decisions = settings.envs * settings.horizon;
        let per_learner = decisions * spec.players;
        let per_update = (decisions * settings.repeat) as u64 * self.learning.learners as u64;
        require(
            per_learner <= 1 << 24,
            "ppo.envs",
            "few enough for 2^24 samples in an update",
            settings.envs,
        )?;
        let allowed = format!("a divisor of a learner's {per_learner} samples");
        require(
            per_learner.is_multiple_of(settings.minibatches),
            "ppo.minibatches",
            allowed,
            settings.minibatches,
        )?;
        require(
            self.learning.env_steps >= per_update,
            "env_steps",
            format!("at least the {per_update} of one update"),
            self.learning.env_steps,
        )?;

        let updates = self.learning.env_steps / per_update;
        let samples = Arc::new(Samples::new(
            spec,
            settings.central_critic,
            self.learning.learners,
            per_learner,
        ));
        let mut run = self.trainer(&samples, updates).start()?;
        network_mut(&mut run).require_steady("RL")?;
        Ok(Learners { run, samples, updates })
    }

    /// The learners' training run, whose data the actors refill.
    fn trainer(&self, samples: &Arc<Samples>, updates: u64) -> Trainer<Learner<N>> {
        let settings = &self.learning.settings;
        let mut trainer = Trainer::new(
            self.learner(self.networks.clone()),
            samples.clone(),
            self.learning.strategy.clone(),
        )
        .optimizer(self.learning.optimizer.clone())
        .device(&self.device)
        .nodes(self.learning.learners)
        .seed(self.seed)
        .steps(updates.saturating_mul(settings.epochs * settings.minibatches as u64))
        .partition(Partition::Contiguous)
        .batch_size(samples.per_learner / settings.minibatches)
        .precision(self.learning.precision)
        .optimizer_state(self.learning.optimizer_state)
        .clip_norm(self.learning.clip_norm)
        .schedule(self.learning.schedule)
        .cluster(self.learning.cluster.clone())
        .reserve(self.bytes_of_actors(samples), SMALLER_UPDATES);
        if let Some(limit) = self.learning.memory {
            trainer = trainer.memory(limit);
        }
        if let Some(folder) = &self.learning.spill_folder {
            trainer = trainer.spill_folder(folder);
        }
        for (model, optimizer) in &self.learning.special_optimizers {
            trainer = trainer.optimizer_for(&format!("networks.{model}"), optimizer.clone());
        }
        trainer
    }

    /// Continuous actions need a deviation for each, and discrete ones none.
    fn check_actions(&self, actions: Actions) -> Result<()> {
        let needed = if let Actions::Continuous(count, _) = actions { Some([count]) } else { None };
        let got = self.networks.log_deviation().map(|it| it.dims());
        let allowed = format!("one whose `log_deviation` has the shape {needed:?}");
        require(needed == got, "model", allowed, format!("{got:?}"))
    }

    pub(crate) fn learner(&self, networks: N) -> Learner<N> {
        let PpoSettings { clip, value_weight, entropy_weight, .. } = self.learning.settings;
        Learner { networks, clip, value_weight, entropy_weight }
    }

    /// The host memory that this process's actors take while they play.
    fn bytes_of_actors(&self, samples: &Samples) -> u64 {
        let actors = self.learning.learners.div_ceil(World::of_process().count());
        // The server's table, the actor's own networks, and those that replace them.
        let networks = 3 * Module::num_params(&self.networks);
        // The old samples and the new ones, in lists that grow by doubling, and what they are made from.
        let played = samples.per_learner * (5 * samples.values_each() + 32);
        // The critic scores all of an actor's samples, and the last observations, in one pass.
        let rows = samples.per_learner + samples.per_learner / self.learning.settings.horizon;
        let critic = rows.saturating_mul(self.networks.stacked_activations().unwrap_or(0));
        let bytes = |count: usize, values: usize| {
            (count as u64 * size_of::<f32>() as u64).saturating_mul(values as u64)
        };
        let at_once = actors.min(rayon::current_num_threads());
        bytes(actors, networks + played).saturating_add(bytes(at_once, critic))
    }

    fn check(&self) -> Result<()> {
        for (model, optimizer) in &self.learning.special_optimizers {
            let is_part = |name: &String| {
                name.strip_prefix(model)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            };
            let exists = Weights::of(&self.networks)?.tensors.keys().any(is_part);
            require(
                exists,
                &format!("optimizer.{model}"),
                "for a model that the networks have",
                "for this one",
            )?;
            optimizer.check(&format!("optimizer.{model}"))?;
        }
        let most = manynode_train::Rows::MAX_ROWS;
        require(
            (1..=most).contains(&self.learning.learners),
            "nodes",
            format!("from 1 to {most}"),
            self.learning.learners,
        )?;
        self.learning.settings.check_settings("ppo")?;
        require_size("cluster.env_step_time", self.learning.env_step_time)
    }
}
