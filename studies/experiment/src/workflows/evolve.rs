//! An evolution.

use std::path::Path;
use std::sync::Arc;

use burn::tensor::Device;
use manynode_base::settings::{Section, Settings};
use manynode_base::{Error, Result, host_memory, require};
use manynode_control::Normaliser;
use manynode_control::environments::{Classic, Environment};
use manynode_evolution::{
    Ars, CmaEs, Episodes, Evolution, Evolved, Evolving, Nsga2, Objective, OpenEs, Rollout, Search,
    defaults,
};
use manynode_models::{Activation, Mlp, MlpConfig};
use manynode_train::weights::Weights;
use manynode_train::{Cluster, TrainerSettings};

use super::{WorkflowConfig, allow_init};
use crate::{AnyOutcome, Command, Registry, Scores};

pub(crate) struct Evolve {
    env: Classic,
    nodes: usize,
    generations: u64,
    population: usize,
    episodes: usize,
    normalise: bool,
    seed: u64,
    aims: Vec<Aim>,
    reference: Option<Vec<f64>>,
    model: MlpConfig,
    search: Arc<dyn Search>,
    cluster: Cluster,
    eval_every: u64,
    memory: Option<u64>,
}

/// What solves one task.
#[derive(Clone, Copy)]
struct Defaults {
    env: Classic,
    generations: u64,
    episodes: usize,
    normalise: bool,
    sigma: f64,
}

#[rustfmt::skip]
const ENVS: [(&str, Defaults); 4] = [
    ("cartpole", Defaults { env: Classic::CartPole, generations: 50, episodes: 1, normalise: false, sigma: 0.1 }),
    ("pendulum", Defaults { env: Classic::Pendulum, generations: 300, episodes: 8, normalise: true, sigma: 0.1 }),
    ("acrobot", Defaults { env: Classic::Acrobot, generations: 100, episodes: 4, normalise: false, sigma: 0.1 }),
    ("mountain-car", Defaults { env: Classic::MountainCar, generations: 100, episodes: 2, normalise: true, sigma: 0.3 }),
];

/// What a policy can be scored on, from its parameters and its episodes.
#[derive(Clone)]
struct Aim {
    objective: Objective,
    score: fn(&[f32], &[Rollout]) -> f64,
}

impl Aim {
    fn named(name: &str) -> Option<Self> {
        fn mean(rollouts: &[Rollout], figure: fn(&Rollout) -> f64) -> f64 {
            rollouts.iter().map(figure).sum::<f64>() / rollouts.len() as f64
        }
        let score: fn(&[f32], &[Rollout]) -> f64 = match name {
            "return" => |_, rollouts| mean(rollouts, |it| it.reward),
            "effort" => |_, rollouts| mean(rollouts, |it| it.effort),
            "weight-norm" => {
                |params, _| params.iter().map(|&it| f64::from(it).powi(2)).sum::<f64>().sqrt()
            }
            _ => return None,
        };
        let objective = if name == "return" { Objective::maximise } else { Objective::minimise };
        Some(Self { objective: objective(name), score })
    }
}

impl WorkflowConfig for Evolve {
    const COMMAND: Command = Command::Evolve;
    type Run = Evolving;

    fn read(top: &mut Section, _: &Registry) -> Self {
        let defaults = top.choice("env", "cartpole", &ENVS);
        let nodes = top.get("nodes", defaults::NODES);
        let (kind, search) = top.section("optimizer", |section| read_search(section, defaults));
        let spec = defaults.env.spec();
        let mut model = MlpConfig::new(spec.observations, &[16, 16], spec.actions.outputs());
        top.section("model", |section| {
            model.hidden = section.get("hidden", model.hidden.clone());
            model.activation = section.field("activation", Activation::Tanh);
            allow_init(section);
        });
        let aims =
            read_aims(top, if kind == "nsga2" { &["return", "weight-norm"] } else { &["return"] });
        let population = if kind.ends_with("cma-es") { defaults::POPULATION } else { 256 };
        Self {
            env: defaults.env,
            nodes,
            generations: top.get("generations", defaults.generations),
            population: top.get("population", population),
            episodes: top.get("episodes", if kind == "nsga2" { 16 } else { defaults.episodes }),
            normalise: top.get("normalize", defaults.normalise && kind != "nsga2"),
            seed: top.get("seed", defaults::SEED),
            aims,
            reference: top.optional("reference"),
            model,
            search,
            cluster: top.section("cluster", |section| {
                manynode_cluster::read_cluster(section, nodes, "100 us")
            }),
            eval_every: top.section("eval", |section| section.get("every", defaults::EVAL_EVERY)),
            memory: TrainerSettings::read_memory(top),
        }
    }

    fn start(&self, device: Device, init: Option<&Path>) -> Result<Evolving> {
        let objectives: Vec<_> = self.aims.iter().map(|aim| aim.objective.clone()).collect();
        let aims = self.aims.clone();
        let problem = self.episodes(init)?.fitness(objectives, move |params, rollouts| {
            aims.iter().map(|aim| (aim.score)(params, rollouts)).collect()
        });
        let mut evolution = Evolution::with_search(problem, self.search.clone())
            .nodes(self.nodes)
            .population(self.population)
            .generations(self.generations)
            .seed(self.seed)
            .cluster(self.cluster.clone())
            .device(device)
            .eval_every(self.eval_every);
        if let Some(limit) = self.memory {
            evolution = evolution.memory(limit);
        }
        if let Some(reference) = &self.reference {
            evolution = evolution.reference(reference.clone());
        }
        evolution.start()
    }

    fn any_outcome(outcome: Evolved) -> AnyOutcome {
        AnyOutcome::Evolution(Box::new(outcome))
    }

    fn score(&self, device: Device, model: &Path) -> Result<Scores> {
        // Before its first generation, the centre of this search is the saved policy.
        let evolution = Evolution::new(self.episodes(Some(model))?, OpenEs::new(0.1, 0.1));
        let unchanged = evolution.nodes(1).population(2).seed(self.seed).device(device).start()?;
        let eval_return = unchanged.outcome()?.eval_return.unwrap_or(f64::NAN);
        Ok(Scores::Policy { episodes: defaults::FINAL_EPISODES, eval_return })
    }
}

impl Evolve {
    /// The problem, with a policy that starts from the weights in `init` or else from the seed.
    fn episodes(&self, init: Option<&Path>) -> Result<Episodes<Mlp>> {
        let params = self.model.params()?;
        let hidden = format!("{:?}", self.model.hidden);
        require(params <= 1 << 26, "model.hidden", "small enough for 2^26 parameters", hidden)?;
        // The policy, its row, and the same read back in `f64`, all exist before the evolution can check.
        host_memory::require_for_run(
            24 * params as u64,
            self.memory,
            "use a smaller `model.hidden`",
        )?;

        let mut policy = self.model.init(self.seed, &Device::flex())?;
        let mut normaliser = None;
        if let Some(path) = init {
            let weights = Weights::read(path)?;
            normaliser = Normaliser::saved_with(&weights, "observations");
            let has_normaliser = normaliser.is_some();
            if has_normaliser != self.normalise {
                let problem =
                    format!("needs `normalize` to be {has_normaliser}, as it was for this policy");
                return Err(Error::input(path, problem));
            }
            policy = weights.load_into(policy)?;
        }
        let episodes = Episodes::new(self.env, policy)?.episodes(self.episodes);
        Ok(match normaliser {
            Some(normaliser) => episodes.normaliser(normaliser),
            None => episodes.normalise(self.normalise),
        })
    }
}

fn read_aims(top: &mut Section, defaults: &[&str]) -> Vec<Aim> {
    let mut aims = Vec::new();
    for name in top.get("objectives", Vec::from_iter(defaults.iter().map(|&name| name.to_owned())))
    {
        match Aim::named(&name) {
            Some(aim) => aims.push(aim),
            None => top.refuse(
                "objectives",
                format!("must be some of return, effort and weight-norm, not `{name}`"),
            ),
        }
    }
    aims
}

fn read_search(section: &mut Section, defaults: Defaults) -> (&'static str, Arc<dyn Search>) {
    type Read = fn(&mut Section, Defaults) -> Arc<dyn Search>;
    let kinds: [(_, Read); 5] = [
        ("open-es", |it, task| Arc::new(OpenEs::new(task.sigma, 0.03).read_settings(it))),
        ("ars", |it, task| Arc::new(Ars::new(task.sigma, 0.1).read_settings(it))),
        ("cma-es", |it, task| Arc::new(CmaEs::new(2.0 * task.sigma).read_settings(it))),
        ("sep-cma-es", |it, task| Arc::new(CmaEs::diagonal(2.0 * task.sigma).read_settings(it))),
        ("nsga2", |it, _| Arc::new(Nsga2::default().read_settings(it))),
    ];
    let (kind, read) = section.named_choice("kind", "open-es", &kinds);
    (kind, read(section, defaults))
}
