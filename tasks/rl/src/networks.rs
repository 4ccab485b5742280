use burn::module::{Module, ModuleDisplay, Param};
use burn::tensor::{Device, Tensor};
use manynode_base::settings::{Description, Settings, no_key};
use manynode_base::{Key, Result, host_memory, require, settings};
use manynode_control::environments::{Actions, Spec};
use manynode_models::{Activation, Mlp, MlpConfig};
use manynode_train::Pass;

/// A policy and a critic, as named parts of one Burn module or as one shared model. They may ignore the
/// [`Pass`], as any model may.
pub trait Networks: Module + ModuleDisplay + Sync + 'static {
    /// For each row of observations, the logits of discrete actions, or the means of continuous ones as
    /// shares of their limit.
    fn policy(&self, observations: Tensor<2>, pass: &Pass) -> Tensor<2>;

    /// The value of each row, as `[rows, 1]`. A central critic is given every player's observation, its own
    /// player's first.
    fn value(&self, inputs: Tensor<2>, pass: &Pass) -> Tensor<2>;

    /// Both at once, which a shared model does in one pass.
    fn both(
        &self,
        observations: Tensor<2>,
        critic_inputs: Tensor<2>,
        pass: &Pass,
    ) -> [Tensor<2>; 2] {
        [self.policy(observations, pass), self.value(critic_inputs, pass)]
    }

    /// For continuous actions, the logarithm of each one's deviation.
    fn log_deviation(&self) -> Option<&Param<Tensor<1>>> {
        None
    }

    /// As `Model::describe`.
    fn describe(&self) -> Description {
        Description::unknown()
    }

    /// As `Model::stacked_activations`.
    fn stacked_activations(&self) -> Option<usize> {
        None
    }
}

settings! {
    #[open]
    /// Describes an [`ActorCritic`]: by default two MLPs, each with two hidden layers of 64 and `tanh`.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct ActorCriticConfig {
        /// The widths of the hidden layers.
        pub hidden: Vec<usize> = vec![64, 64];
        /// The function after each.
        pub activation: Activation = Activation::Tanh;
        /// Whether one MLP, `shared`, gives both the policy and the value.
        pub is_shared: bool = false, key "shared";
        /// Whether the critic sees all players' observations. In a file, `ppo.central_critic` says that.
        pub has_central_critic: bool = false, read no_key;
        /// What the logarithm of a continuous action's deviation starts at.
        pub log_deviation: f64 = 0.0,
            check |key, it| require((-10.0..=10.0).contains(&it), key, "from -10 to 10", it);
    }
}

/// The built-in networks: the MLPs `policy` and `critic`, or one named `shared`.
#[derive(Module, Debug)]
pub struct ActorCritic {
    policy: Option<Mlp>,
    critic: Option<Mlp>,
    /// Its last output is the value.
    shared: Option<Mlp>,
    log_deviation: Option<Param<Tensor<1>>>,
}

impl ActorCriticConfig {
    /// Makes networks for an environment of these sizes.
    pub fn init(&self, spec: Spec, seed: u64) -> Result<ActorCritic> {
        require(
            !(self.is_shared && self.has_central_critic),
            "model.shared",
            "false with a central critic",
            true,
        )?;
        self.check_settings("model")?;
        let outputs = spec.actions.outputs();
        let device = Device::flex();
        let mlp = |is_there: bool, name: &str, inputs, outputs, scale| {
            let mut config = MlpConfig::new(inputs, &self.hidden, outputs);
            config.activation = self.activation;
            require(
                config.params()? <= 1 << 28,
                "model.hidden",
                "small enough for 2^28 parameters",
                format!("{:?}", self.hidden),
            )?;
            let bytes = config.params()? as u64 * size_of::<f32>() as u64;
            // Scaling its output layer makes a copy of that.
            host_memory::require_for_run(2 * bytes, None, "use a smaller `model.hidden`")?;
            is_there
                .then(|| {
                    config
                        .init(Key::new(seed).with(name).bits(), &device)
                        .map(|mlp| mlp.scale_output(scale))
                })
                .transpose()
        };
        let seen_by_critic =
            spec.observations * if self.has_central_critic { spec.players } else { 1 };
        let is_continuous = matches!(spec.actions, Actions::Continuous(..));
        Ok(ActorCritic {
            policy: mlp(!self.is_shared, "policy", spec.observations, outputs, 0.01)?,
            critic: mlp(!self.is_shared, "critic", seen_by_critic, 1, 1.0)?,
            shared: mlp(self.is_shared, "shared", spec.observations, outputs + 1, 0.01)?,
            log_deviation: is_continuous
                .then(|| Param::from_tensor(Tensor::full([outputs], self.log_deviation, &device))),
        })
    }
}

impl ActorCritic {
    fn through_shared(&self, observations: Tensor<2>, pass: &Pass) -> [Tensor<2>; 2] {
        let outputs = self
            .shared
            .as_ref()
            .expect("there are two networks or a shared one")
            .forward(observations, pass);
        let actions = outputs.dims()[1] - 1;
        [outputs.clone().narrow(1, 0, actions), outputs.narrow(1, actions, 1)]
    }
}

impl Networks for ActorCritic {
    fn policy(&self, observations: Tensor<2>, pass: &Pass) -> Tensor<2> {
        match &self.policy {
            Some(policy) => policy.forward(observations, pass),
            None => self.through_shared(observations, pass)[0].clone(),
        }
    }

    fn value(&self, inputs: Tensor<2>, pass: &Pass) -> Tensor<2> {
        match &self.critic {
            Some(critic) => critic.forward(inputs, pass),
            None => self.through_shared(inputs, pass)[1].clone(),
        }
    }

    fn both(
        &self,
        observations: Tensor<2>,
        critic_inputs: Tensor<2>,
        pass: &Pass,
    ) -> [Tensor<2>; 2] {
        match self.shared {
            Some(_) => self.through_shared(observations, pass),
            None => [self.policy(observations, pass), self.value(critic_inputs, pass)],
        }
    }

    fn log_deviation(&self) -> Option<&Param<Tensor<1>>> {
        self.log_deviation.as_ref()
    }

    fn describe(&self) -> Description {
        // All of its MLPs have the same hidden layers.
        let mlp = self.policy.as_ref().or(self.shared.as_ref());
        mlp.map_or_else(Description::unknown, manynode_train::Model::describe)
    }

    fn stacked_activations(&self) -> Option<usize> {
        [&self.policy, &self.critic, &self.shared]
            .into_iter()
            .flatten()
            .map(manynode_train::Model::stacked_activations)
            .sum()
    }
}
