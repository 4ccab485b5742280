use manynode::Result;
use manynode::environments::Environment;
use manynode::rl::{ActorCritic, Learned, Ppo};
use manynode::strategies::Ddp;

use super::runs::Launch;
use crate::cli::config::{Registry, Rl};
use crate::cli::job::open_device;
use crate::cli::output::row;

pub(in crate::cli) fn run(launch: Launch, json: bool) -> Result<()> {
    let config = Rl::settings(&launch.source, &Registry::default())?;
    launch.require_room(&config)?;
    let (info, device) = open_device(&config.device)?;
    let ppo = Ppo::new(
        config.env.clone(),
        config.model.init(config.env.spec(), config.seed)?,
        Ddp::new(),
    );
    let mut agent = config.learning.apply(ppo.seed(config.seed).device(device)).start()?;
    if let Some(path) = config.init.as_ref().filter(|_| !launch.has_checkpoint()) {
        agent.load_policy(path)?;
    }
    launch.complete("rl", (&config, &info.name), &mut agent, json, describe)
}

fn describe(it: Learned<ActorCritic>) -> Vec<Vec<String>> {
    vec![
        row![
            "run",
            format!("{} updates on {} nodes, {} parameters", it.updates, it.nodes, it.params)
        ],
        row!["return", format!("{:.1} over 100 fresh episodes", it.eval_return)],
        row!["played", format!("{} steps in {} episodes", it.env_steps, it.episodes)],
        row!["actors' bytes", manynode_engine::format_bytes(it.actor_bytes)],
    ]
}
