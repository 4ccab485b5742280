use burn::tensor::Device;
use manynode::evolution::{Episodes, Evolution, Evolved, Objective, Rollout};
use manynode::{Error, Normaliser, Result, Weights};
use manynode_engine::host_memory;

use super::runs::Launch;
use crate::cli::config::{Aim, Evolve};
use crate::cli::job::open_device;
use crate::cli::output::{self, row};

pub(in crate::cli) fn run(launch: Launch, json: bool) -> Result<()> {
    let config = Evolve::settings(&launch.source)?;
    launch.require_room(&config)?;
    let (info, device) = open_device(&config.device)?;
    manynode_engine::require(
        config.model.params()? <= 1 << 26,
        "model.hidden",
        "small enough for 2^26 parameters",
        format!("{:?}", config.model.hidden),
    )?;
    // The policy, its row, and the same read back in `f64`, all exist before the evolution can check.
    let bytes = 24 * config.model.params()? as u64;
    host_memory::require_for_run(bytes, config.memory, "use a smaller `model.hidden`")?;
    let (mut policy, mut normaliser) = (config.model.init(config.seed, &Device::flex())?, None);
    if let Some(path) = config.init.as_ref().filter(|_| !launch.has_checkpoint()) {
        let weights = Weights::read(path)?;
        normaliser = Normaliser::saved_with(&weights, "observations");
        if normaliser.is_some() != config.normalise {
            return Err(Error::input(
                path,
                format!(
                    "needs `normalize` to be {}, as it was for this policy",
                    normaliser.is_some()
                ),
            ));
        }
        policy = weights.load_into(policy)?;
    }
    let aims: Vec<_> = config.aims.iter().map(|aim| aim.1).collect();
    let objective = |&(name, aim): &(&str, Aim)| {
        if matches!(aim, Aim::Return) {
            Objective::maximise(name)
        } else {
            Objective::minimise(name)
        }
    };
    let problem =
        Episodes::new(config.env, policy)?.episodes(config.episodes).normalise(config.normalise);
    let problem = normaliser.into_iter().fold(problem, Episodes::normaliser);
    let problem = problem
        .fitness(Vec::from_iter(config.aims.iter().map(objective)), move |params, rollouts| {
            aims.iter().map(|&aim| score(aim, params, rollouts)).collect()
        });
    let mut evolution = Evolution::new(problem, config.search.clone())
        .nodes(config.nodes)
        .population(config.population)
        .generations(config.generations)
        .seed(config.seed)
        .cluster(config.cluster.clone())
        .device(device)
        .eval_every(config.eval_every);
    if let Some(limit) = config.memory {
        evolution = evolution.memory(limit);
    }
    let mut evolving =
        config.reference.clone().into_iter().fold(evolution, Evolution::reference).start()?;
    launch.complete("evolve", (&config, &info.name), &mut evolving, json, describe)
}

fn score(aim: Aim, params: &[f32], rollouts: &[Rollout]) -> f64 {
    let mean = |figure: fn(&Rollout) -> f64| {
        rollouts.iter().map(figure).sum::<f64>() / rollouts.len() as f64
    };
    match aim {
        Aim::Return => mean(|rollout| rollout.reward),
        Aim::Effort => mean(|rollout| rollout.effort),
        Aim::WeightNorm => params.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt(),
    }
}

fn describe(it: Evolved) -> Vec<Vec<String>> {
    let mut rows = vec![
        row![
            "run",
            format!(
                "{} generations of {} on {} nodes, {} parameters",
                it.generations, it.population, it.nodes, it.params
            )
        ],
        row![
            "return",
            format!("{:.1} over 100 fresh episodes", it.eval_return.unwrap_or(f64::NAN))
        ],
    ];
    rows.extend(it.best.map(|best| {
        row![
            "best member",
            format!(
                "{:.1}, number {} of generation {}",
                best.fitness[0], best.index, best.generation
            )
        ]
    }));
    rows.extend(it.hypervolume.map(|volume| {
        row![
            "front",
            format!("{} members, hypervolume {}", it.front.len(), output::loss(Some(volume)))
        ]
    }));
    rows.extend((it.nan_members > 0).then(|| row!["NaN members", it.nan_members]));
    rows.push(row!["played", format!("{} steps in {} episodes", it.env_steps, it.episodes)]);
    rows
}
