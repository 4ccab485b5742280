use std::path::PathBuf;
use std::sync::Arc;

use manynode::environments::{Classic, Environment};
use manynode::evolution::{Ars, CmaEs, Nsga2, OpenEs, Search};
use manynode::models::MlpConfig;
use manynode::{Adam, Cluster, Result};

use super::model::ACTIVATIONS;
use super::{Settings, Source, cluster};
use manynode_engine::settings::Section;
use manynode_engine::settings::{Quantity, Size};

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
        let (device, defaults, nodes) = (
            top.get("device", "auto".to_owned()),
            top.choice("env", "cartpole", &ENVS),
            top.get("nodes", 4),
        );
        let (kind, search) = top.section("optimizer", |section| search(section, defaults));
        let spec = defaults.env.spec();
        let (model, init) = top.section("model", |section| {
            let mut model = MlpConfig::new(
                spec.observations,
                &section.get("hidden", vec![16, 16]),
                spec.actions.outputs(),
            );
            model.activation = section.choice("activation", "tanh", &ACTIVATIONS);
            (model, section.optional("init"))
        });
        let default_aims = AIMS
            .iter()
            .map(|aim| aim.0.to_owned())
            .step_by(2)
            .take(if kind == "nsga2" { 2 } else { 1 });
        let aim = |name: &String| AIMS.into_iter().find(|aim| aim.0 == name);
        let names = top.get("objectives", Vec::from_iter(default_aims));
        if let Some(name) = names.iter().find(|name| aim(name).is_none()) {
            top.refuse(
                "objectives",
                format!("must be some of return, effort and weight-norm, not `{name}`"),
            );
        }
        Self {
            device,
            env: defaults.env,
            nodes,
            generations: top.get("generations", defaults.generations),
            population: top.get("population", if kind.ends_with("cma-es") { 64 } else { 256 }),
            episodes: top.get("episodes", if kind == "nsga2" { 16 } else { defaults.episodes }),
            normalise: top.get("normalize", defaults.normalise && kind != "nsga2"),
            seed: top.get("seed", 0),
            aims: names.iter().filter_map(aim).collect(),
            reference: top.optional("reference"),
            model,
            init,
            search,
            cluster: top.section("cluster", |section| cluster::read(section, nodes, "100 us")),
            eval_every: top.section("eval", |section| section.get("every", 10)),
            memory: top.optional::<Quantity<Size>>("memory").map(|size| size.value as u64),
        }
    }
}

fn search(section: &mut Section, defaults: Defaults) -> (&'static str, Arc<dyn Search>) {
    type Read = fn(&mut Section, Defaults) -> Arc<dyn Search>;
    let kinds: [(_, Read); 5] = [
        ("open-es", open_es),
        ("ars", |it, defaults| {
            let ars = Ars::new(it.get("sigma", defaults.sigma), it.get("lr", 0.1));
            Arc::new(it.optional("elites").into_iter().fold(ars, Ars::elites))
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
    let (sigma, lr) = (section.get("sigma", defaults.sigma), section.get("lr", defaults.lr));
    let search = OpenEs::new(sigma, lr)
        .optimizer(Adam::new(lr).weight_decay(section.get("weight_decay", 0.0)))
        .mirrored(section.get("mirrored", true));
    Arc::new(search.annealed(
        section.get("anneal", 1.0),
        section.get("last_lr", 1e-3),
        section.get("last_sigma", 0.01),
    ))
}
