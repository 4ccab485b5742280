//! An evolution.

use std::path::PathBuf;
use std::sync::Arc;

use manynode_engine::settings::Section;
use manynode_engine::{Adam, Cluster, Result, TrainerSettings};
use manynode_evolution::{Ars, CmaEs, Nsga2, OpenEs, Search};
use manynode_tasks::environments::{Classic, Environment};
use manynode_tasks::models::{Activation, MlpConfig};

use super::{Settings, Source};

pub(in crate::cli) struct Evolve {
    pub(in crate::cli) device: String,
    pub(in crate::cli) env: Classic,
    pub(in crate::cli) nodes: usize,
    pub(in crate::cli) generations: u64,
    pub(in crate::cli) population: usize,
    pub(in crate::cli) episodes: usize,
    pub(in crate::cli) normalise: bool,
    pub(in crate::cli) seed: u64,
    pub(in crate::cli) aims: Vec<(&'static str, Aim)>,
    pub(in crate::cli) reference: Option<Vec<f64>>,
    pub(in crate::cli) model: MlpConfig,
    pub(in crate::cli) init: Option<PathBuf>,
    pub(in crate::cli) search: Arc<dyn Search>,
    pub(in crate::cli) cluster: Cluster,
    pub(in crate::cli) eval_every: u64,
    pub(in crate::cli) memory: Option<u64>,
}

/// What a policy can be scored on.
#[derive(Clone, Copy)]
pub(in crate::cli) enum Aim {
    Return,
    Effort,
    WeightNorm,
}

/// What solves one task.
#[derive(Clone, Copy)]
struct Defaults {
    env: Classic,
    generations: u64,
    episodes: usize,
    normalise: bool,
    sigma: f64,
    lr: f64,
}

#[rustfmt::skip]
const ENVS: [(&str, Defaults); 4] = [
    ("cartpole", Defaults { env: Classic::CartPole, generations: 50, episodes: 1, normalise: false, sigma: 0.1, lr: 0.03 }),
    ("pendulum", Defaults { env: Classic::Pendulum, generations: 300, episodes: 8, normalise: true, sigma: 0.1, lr: 0.03 }),
    ("acrobot", Defaults { env: Classic::Acrobot, generations: 100, episodes: 4, normalise: false, sigma: 0.1, lr: 0.03 }),
    ("mountain-car", Defaults { env: Classic::MountainCar, generations: 100, episodes: 2, normalise: true, sigma: 0.3, lr: 0.03 }),
];
const AIMS: [(&str, Aim); 3] =
    [("return", Aim::Return), ("effort", Aim::Effort), ("weight-norm", Aim::WeightNorm)];

impl Evolve {
    pub(in crate::cli) fn settings(source: &Source) -> Result<Settings<Self>> {
        Settings::one(source, "evolve", Self::read)
    }

    fn read(top: &mut Section) -> Self {
        let device = top.get("device", "auto".to_owned());
        let defaults = top.choice("env", "cartpole", &ENVS);
        let nodes = top.get("nodes", 4);
        let (kind, search) = top.section("optimizer", |section| read_search(section, defaults));
        let spec = defaults.env.spec();
        let mut model = MlpConfig::new(spec.observations, &[16, 16], spec.actions.outputs());
        let init = top.section("model", |section| {
            model.hidden = section.get("hidden", model.hidden.clone());
            model.activation = section.field("activation", Activation::Tanh);
            section.optional("init")
        });
        let aims =
            read_aims(top, if kind == "nsga2" { &["return", "weight-norm"] } else { &["return"] });
        Self {
            device,
            env: defaults.env,
            nodes,
            generations: top.get("generations", defaults.generations),
            population: top.get("population", if kind.ends_with("cma-es") { 64 } else { 256 }),
            episodes: top.get("episodes", if kind == "nsga2" { 16 } else { defaults.episodes }),
            normalise: top.get("normalize", defaults.normalise && kind != "nsga2"),
            seed: top.get("seed", 0),
            aims,
            reference: top.optional("reference"),
            model,
            init,
            search,
            cluster: top.section("cluster", |section| Cluster::read(section, nodes, "100 us")),
            eval_every: top.section("eval", |section| section.get("every", 10)),
            memory: TrainerSettings::read_memory(top),
        }
    }
}

fn read_aims(top: &mut Section, defaults: &[&str]) -> Vec<(&'static str, Aim)> {
    let mut aims = Vec::new();
    for name in top.get("objectives", Vec::from_iter(defaults.iter().map(|&name| name.to_owned())))
    {
        match AIMS.into_iter().find(|(known, _)| *known == name) {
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
        ("open-es", open_es),
        ("ars", |it, defaults| {
            let ars = Ars::new(it.get("sigma", defaults.sigma), it.get("lr", 0.1));
            match it.optional("elites") {
                Some(pairs) => Arc::new(ars.elites(pairs)),
                None => Arc::new(ars),
            }
        }),
        ("cma-es", |it, defaults| {
            Arc::new(
                CmaEs::new(it.get("sigma", 2.0 * defaults.sigma)).active(it.get("active", true)),
            )
        }),
        ("sep-cma-es", |it, defaults| {
            Arc::new(
                CmaEs::diagonal(it.get("sigma", 2.0 * defaults.sigma))
                    .active(it.get("active", true)),
            )
        }),
        ("nsga2", |it, _| {
            let [lower, upper] = it.get("bounds", [-1.0, 1.0]);
            Arc::new(
                Nsga2::new(lower, upper)
                    .etas(it.get("crossover_eta", 15.0), it.get("mutation_eta", 20.0)),
            )
        }),
    ];
    let (kind, read) = section.named_choice("kind", "open-es", &kinds);
    (kind, read(section, defaults))
}

fn open_es(section: &mut Section, defaults: Defaults) -> Arc<dyn Search> {
    let sigma = section.get("sigma", defaults.sigma);
    let lr = section.get("lr", defaults.lr);
    let search = OpenEs::new(sigma, lr)
        .optimizer(Adam::new(lr).weight_decay(section.get("weight_decay", 0.0)))
        .mirrored(section.get("mirrored", true));
    Arc::new(search.annealed(
        section.get("anneal", 1.0),
        section.get("last_lr", 1e-3),
        section.get("last_sigma", 0.01),
    ))
}
