use std::time::Instant;

use manynode::{Error, Result};
use manynode_engine::format_bytes;

use super::train::{Session, Summary, start};
use crate::cli::args::CompareArgs;
use crate::cli::config::{Config, Source};
use crate::cli::folder::Folder;
use crate::cli::job::Job;
use crate::cli::output::{self, row};
use crate::cli::progress;

const DEFAULT_STRATEGIES: [&str; 5] = ["ddp", "fedavg", "diloco", "sparta", "sparta-diloco"];

pub(in crate::cli) fn run(args: &CompareArgs, json: bool) -> Result<()> {
    let configs = configs(args)?;
    let inside =
        |root: &Folder, config: &Config| Folder::at(root.path().join(config.strategy_name));
    let chosen = args.run.out.as_ref().map(Folder::at);
    if let Some(root) = chosen.as_ref().filter(|_| !args.run.overwrite) {
        configs.iter().try_for_each(|config| inside(root, config).require_vacant())?;
    }
    let job = Job::load(&configs[0])?;
    // A bad setting of the last run must show before the first one trains.
    configs.iter().try_for_each(|config| start(&job, config).map(drop))?;

    let root = chosen.map_or_else(|| Folder::fresh("compare"), Ok)?;
    let (mut summaries, mut failure) = (Vec::new(), None);
    for config in configs.iter().take_while(|_| !progress::is_interrupted()) {
        let (folder, started) = (&inside(&root, config), Instant::now());
        let session =
            Session { job: &job, config, folder, stop_after: args.run.stop_after, started };
        match session.begin(start(&job, config)?, args.run.overwrite) {
            Ok(summary) => summaries.push(summary),
            Err(error @ Error::Diverged { .. }) => {
                output::note(format!(
                    "warning: {} failed, and the other runs go on: {error}",
                    config.strategy_name
                ));
                failure.get_or_insert(error);
            }
            Err(error) => return Err(error),
        }
    }
    output::note(format!("saved in {}", root.path().display()));
    output::result(&summaries, json, |summaries| describe(summaries))?;
    failure.map_or(Ok(()), Err)
}

fn configs(args: &CompareArgs) -> Result<Vec<Config>> {
    let source = Source::new(args.run.config.as_deref(), &args.run.overrides())?;
    let names: Vec<_> = match (&args.strategies[..], source.overridden_strategy()) {
        ([], Some(only)) => vec![only],
        ([], None) => DEFAULT_STRATEGIES.to_vec(),
        (names, _) => names.iter().map(String::as_str).collect(),
    };
    let sources = names.iter().map(|name| source.clone().with(&format!("strategy.kind={name}")));
    let configs = Config::several(&sources.collect::<Result<Vec<_>>>()?)?;
    for (at, config) in configs.iter().enumerate() {
        if configs[..at].iter().any(|other| other.strategy_name == config.strategy_name) {
            return Err(Error::setting(
                "--strategies",
                format!("names {} twice", config.strategy_name),
            ));
        }
    }
    Ok(configs)
}

fn describe(summaries: &[Summary]) -> String {
    let header =
        row!["strategy", "train loss", "val loss", "accuracy", "bytes sent", "simulated time"];
    let line = |summary: &Summary| {
        row![
            summary.strategy,
            output::loss(summary.train_loss),
            output::loss(summary.val_loss),
            output::percent(summary.val_accuracy),
            format_bytes(summary.bytes_sent),
            output::duration(summary.sim_seconds),
        ]
    };
    output::table([header].into_iter().chain(summaries.iter().map(line)), 1)
}
