use std::any::Any;
use std::array::from_fn;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{Device, Tensor, TensorData};
use manynode_base::settings::{Description, Settings};
use manynode_base::{Error, Key, Result, require};
use manynode_control::environments::{Environment, Worlds};
use manynode_control::{Normaliser, add_to_tally, empty_tally};
use manynode_models::{Activation, Mlp};
use manynode_train::control::{self, Control, Perceptron};
use manynode_train::weights::Weights;
use manynode_train::{Binding, Pass, Rows};
use rayon::prelude::*;

use crate::problem::{Problem, Scored, Trial};
use crate::search::singles;
use crate::{Members, Objective};

/// A Burn module that acts.
pub trait Policy: Module + Sync + 'static {
    /// For each row of observations, the outputs from which the environment's `Actions::choose` picks.
    fn act(&self, observations: Tensor<2>) -> Tensor<2>;
}

impl Policy for Mlp {
    fn act(&self, observations: Tensor<2>) -> Tensor<2> {
        self.forward(observations, &Pass::inference())
    }
}

/// How one episode went. With several players, its figures are their means.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Rollout {
    /// The sum of its rewards. If the policy gave an output that is not finite, the member's whole fitness is NaN.
    pub reward: f64,
    /// Its steps, the last included.
    pub steps: u64,
    /// The sum of its squared actions, each on a scale from -1 to 1.
    pub effort: f64,
}

type Mapping = Box<dyn Fn(&[f32], &[Rollout]) -> Vec<f64> + Send + Sync>;
/// A member's episodes, and the tally of what it saw in them.
type Played = (Vec<Rollout>, Vec<f64>);

/// A problem in which each member is a policy that plays episodes. All members of a generation start
/// from the same states.
///
/// A built-in MLP in a classic control task is played by a kernel on the run's device. Anything else is
/// played on the CPU, with members in parallel.
pub struct Episodes<P> {
    environment: Arc<dyn Environment>,
    binding: Binding<P>,
    model: Description,
    kernel: Option<(Control, Perceptron)>,
    episodes: usize,
    normaliser: Option<Normaliser>,
    objectives: Vec<Objective>,
    mapping: Mapping,
    has_own_fitness: bool,
}

fn mean_return(rollouts: &[Rollout]) -> f64 {
    rollouts.iter().map(|it| it.reward).sum::<f64>() / rollouts.len() as f64
}

impl<P: Policy> Episodes<P> {
    /// The search starts from `policy`, and maximises the return of one episode.
    pub fn new(environment: impl Environment + 'static, policy: P) -> Result<Self> {
        let spec = environment.spec();
        spec.check()?;
        let mlp = (&policy as &dyn Any).downcast_ref::<Mlp>().map(Mlp::config);
        if let Some(mlp) = &mlp {
            let needed = [spec.observations, spec.actions.outputs()];
            let got = [mlp.inputs, mlp.outputs];
            require(
                needed == got,
                "model",
                format!("one with the inputs and outputs {needed:?}"),
                format!("{got:?}"),
            )?;
        }
        let model =
            mlp.as_ref().map_or_else(Description::unknown, |mlp| mlp.describe_settings("mlp"));
        let perceptron = mlp
            .filter(|it| matches!(it.activation, Activation::Relu | Activation::Tanh))
            .map(|mlp| Perceptron {
                sizes: [&[mlp.inputs], &mlp.hidden[..], &[mlp.outputs]].concat(),
                is_relu: mlp.activation == Activation::Relu,
                shift: [0.0; _],
                scale: [1.0; _],
            });
        Ok(Self {
            kernel: environment
                .as_classic()
                .map(Into::into)
                .zip(perceptron.filter(Perceptron::fits)),
            environment: Arc::new(environment),
            binding: Binding::new(policy, &Device::flex())?,
            model,
            episodes: 1,
            has_own_fitness: false,
            normaliser: None,
            objectives: vec![Objective::maximise("return")],
            mapping: Box::new(|_, rollouts| vec![mean_return(rollouts)]),
        })
    }

    /// Sets the episodes that each member plays.
    #[must_use]
    pub fn episodes(self, episodes: usize) -> Self {
        Self { episodes, ..self }
    }

    /// Sets whether observations are standardised by all those of earlier generations.
    #[must_use]
    pub fn normalise(self, normalises: bool) -> Self {
        Self {
            normaliser: normalises.then(|| Normaliser::new(self.environment.spec().observations)),
            ..self
        }
    }

    /// Standardises observations, starting from what the policy was saved with.
    #[must_use]
    pub fn normaliser(self, normaliser: Normaliser) -> Self {
        Self { normaliser: Some(normaliser), ..self }
    }

    /// Scores a member by what `mapping` makes of its parameters and rollouts: a value for each objective.
    #[must_use]
    pub fn fitness(
        self,
        objectives: impl Into<Vec<Objective>>,
        mapping: impl Fn(&[f32], &[Rollout]) -> Vec<f64> + Send + Sync + 'static,
    ) -> Self {
        Self {
            objectives: objectives.into(),
            mapping: Box::new(mapping),
            has_own_fitness: true,
            ..self
        }
    }

    fn play_in_kernel(
        (control, perceptron): &(Control, Perceptron),
        members: &Rows,
        worlds: &Worlds,
        normaliser: &Normaliser,
    ) -> Result<Vec<Played>> {
        let width = control.observations();
        let shift = from_fn(|at| normaliser.mean().get(at).map_or(0.0, |&mean| mean as f32));
        let scale = from_fn(|at| {
            normaliser.deviation().get(at).map_or(1.0, |deviation| (1.0 / deviation) as f32)
        });
        let starts: Vec<_> = worlds
            .states()
            .chunks_exact(worlds.spec().state + 1)
            .map(|state| from_fn(|at| state[at]))
            .collect();
        let played = |episodes: &[control::Episode]| {
            let mut tally = empty_tally(normaliser);
            for episode in episodes {
                let counted = [episode.steps as f32]
                    .into_iter()
                    .chain(episode.sums[..width].iter().chain(&episode.squares[..width]).copied());
                tally.iter_mut().zip(counted).for_each(|(sum, value)| *sum += f64::from(value));
            }
            let rollout = |it: &control::Episode| Rollout {
                reward: it.reward.into(),
                steps: it.steps.into(),
                effort: it.effort.into(),
            };
            (episodes.iter().map(rollout).collect(), tally)
        };
        let episodes = control::roll_out(
            *control,
            &Perceptron { shift, scale, ..perceptron.clone() },
            members,
            &starts,
        )?;
        Ok(episodes.chunks(starts.len()).map(played).collect())
    }

    fn play(
        &self,
        params: &[f32],
        mut worlds: Worlds,
        normaliser: &Normaliser,
        key: Key,
    ) -> Result<Played> {
        let policy = self.binding.module(params)?;
        let spec = worlds.spec();
        let mut rollouts = vec![Rollout::default(); worlds.count()];
        let mut tally = empty_tally(normaliser);
        let mut live = Vec::from_iter(0..worlds.count());
        let width = spec.players * spec.actions.outputs();
        let players = spec.players as f64;
        let mut actions = Vec::new();
        let mut rewards = vec![0.0; spec.players];
        while !live.is_empty() {
            let mut seen = worlds.observe(live.iter().copied());
            let allowed = worlds.allowed(live.iter().copied());
            add_to_tally(normaliser, &seen, &mut tally);
            normaliser.apply(&mut seen);
            let seen = Tensor::from_data(
                TensorData::new(seen, [live.len() * spec.players, spec.observations]),
                &Device::flex(),
            );
            let outputs: Vec<f32> = policy.act(seen).try_into_vec_as().map_err(Error::device)?;
            if outputs.len() != allowed.len() {
                return Err(Error::Contract(format!(
                    "the policy gave {} outputs, not {}",
                    outputs.len(),
                    allowed.len()
                )));
            }
            for (world, (outputs, allowed)) in std::mem::take(&mut live)
                .into_iter()
                .zip(outputs.chunks(width).zip(allowed.chunks(width)))
            {
                let rollout = &mut rollouts[world];
                rollout.steps += 1;
                if !outputs.iter().all(|output| output.is_finite()) {
                    rollout.reward = f64::NAN;
                    continue;
                }
                actions.clear();
                let of_players = outputs
                    .chunks(spec.actions.outputs())
                    .zip(allowed.chunks(spec.actions.outputs()));
                of_players.for_each(|(outputs, allowed)| {
                    spec.actions.choose(outputs, allowed, &mut actions)
                });
                let transition = worlds.step(
                    world,
                    &actions,
                    &mut rewards,
                    key.at(world as u64).at(rollout.steps),
                )?;
                rollout.reward += rewards.iter().map(|&it| f64::from(it)).sum::<f64>() / players;
                rollout.effort +=
                    actions.iter().map(|&it| f64::from(spec.actions.push(it)).powi(2)).sum::<f64>()
                        / players;
                live.extend((!transition.is_last()).then_some(world));
            }
        }
        Ok((rollouts, tally))
    }
}

impl<P: Policy> Problem for Episodes<P> {
    fn describe(&self) -> Description {
        let fitness =
            if self.has_own_fitness { Description::unknown() } else { Description::new("return") };
        Description::default()
            .part("env", self.environment.describe())
            .part("model", self.model.clone())
            .part("fitness", fitness)
            .with("episodes", &self.episodes)
            .with("normalize", &self.normaliser.is_some())
    }

    fn objectives(&self) -> Vec<Objective> {
        self.objectives.clone()
    }

    fn initial(&self) -> Result<Vec<f64>> {
        require((1..=1024).contains(&self.episodes), "episodes", "from 1 to 1024", self.episodes)?;
        let needed = self.environment.spec().observations;
        let width = self.normaliser.as_ref().map_or(needed, |it| it.mean().len());
        require(width == needed, "normaliser", format!("one of {needed} observations"), width)?;
        Members::Rows(self.binding.row()?).values()
    }

    fn normaliser(&self) -> Option<Normaliser> {
        self.normaliser.clone()
    }

    fn episodes(&self) -> usize {
        self.episodes
    }

    fn score(&self, members: Members, trial: &Trial) -> Result<Vec<Scored>> {
        let members = &members.rows(trial.like)?;
        let starts: Vec<_> = (0..trial.episodes.unwrap_or(self.episodes) as u64)
            .map(|at| trial.key.with("starts").at(at))
            .collect();
        let worlds = Worlds::new(self.environment.clone(), &starts)?;
        let params = members.to_vec()?;
        let normaliser = trial
            .normaliser
            .cloned()
            .unwrap_or_else(|| Normaliser::new(worlds.spec().observations));
        let played = match &self.kernel {
            Some(kernel) => Self::play_in_kernel(kernel, members, &worlds, &normaliser)?,
            None => params
                .par_chunks(members.width())
                .map(|it| self.play(it, worlds.clone(), &normaliser, trial.key))
                .collect::<Result<_>>()?,
        };
        let scored = |((rollouts, tally), params): (Played, &[f32])| Scored {
            fitness: if mean_return(&rollouts).is_nan() {
                vec![f64::NAN; self.objectives.len()]
            } else {
                (self.mapping)(params, &rollouts)
            },
            tally: if self.normaliser.is_some() { tally } else { Vec::new() },
            episodes: rollouts.len() as u64,
            steps: rollouts.iter().map(|it| it.steps).sum(),
            mean_return: Some(mean_return(&rollouts)),
        };
        Ok(played.into_iter().zip(params.chunks(members.width())).map(scored).collect())
    }

    fn weights(&self, params: &[f64]) -> Result<Weights> {
        Weights::of(&self.binding.module(&singles(params))?)
    }
}
