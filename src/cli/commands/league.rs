use manynode::Result;
use manynode::games::Kuhn;
use manynode::rl::{League, LeagueOutcome, Oracle};

use super::runs::Launch;
use crate::cli::config::{LeagueConfig, Registry};
use crate::cli::job::open_device;
use crate::cli::output::{self, row};

pub(in crate::cli) fn run(launch: Launch, json: bool) -> Result<()> {
    let config = LeagueConfig::settings(&launch.source, &Registry::default())?;
    launch.require_room(&config)?;
    let (info, device) = open_device(&config.device)?;
    let oracle = config.learning.clone().map_or_else(Oracle::exact, |learning| {
        Oracle::learned(move |ppo| learning.apply(ppo.device(device.clone())))
    });
    let mut run = League::new(&Kuhn)?
        .rounds(config.rounds)
        .oracle(oracle)
        .solver(config.solver)
        .seed(config.seed)
        .start()?;
    launch.complete("league", (&config, &info.name), &mut run, json, describe)
}

fn describe(it: LeagueOutcome) -> Vec<Vec<String>> {
    vec![
        row![
            "run",
            format!(
                "{} rounds, with pools of {} and {} policies",
                it.rounds,
                it.weights[0].len(),
                it.weights[1].len()
            )
        ],
        row!["NashConv", output::loss(Some(it.nash_conv))],
        row!["value to seat 0", output::loss(Some(it.value))],
    ]
}
