//! Strategies, swept values and seeds, crossed.

use std::path::PathBuf;

use manynode::{Error, Result};
use manynode_engine::Length;
use manynode_engine::settings::table::lookup;
use manynode_runs::OutputFolder;
use toml::Table;

use crate::cli::args::CompareArgs;
use crate::cli::config::{Config, Registry, Source};

const DEFAULT_STRATEGIES: [&str; 5] = ["ddp", "fedavg", "diloco", "sparta", "sparta-diloco"];
const MOST_RUNS: usize = 10_000;

pub(super) struct Case {
    pub(super) config: Config,
    /// Its value of each swept key, whether its strategy has that key or not.
    pub(super) swept: Table,
    /// Its strategy, and the swept values that apply to it.
    pub(super) label: String,
    /// Inside the comparison's folder. Cases that differ only in keys that they lack have the same one.
    pub(super) folder: PathBuf,
}

/// In the order of seeds, strategies and swept values, so that a comparison that is cut short has all
/// strategies for its first seeds.
pub(super) fn cases(args: &CompareArgs) -> Result<Vec<Case>> {
    let source = args.run.settings.source("steps")?;
    let (strategies, sweeps) = (
        source.strategies(&args.strategies, &DEFAULT_STRATEGIES),
        args.sweep.iter().map(|it| sweep(it)).collect::<Result<Vec<_>>>()?,
    );
    require_distinct("--strategies", strategies.iter().map(|name| name.to_lowercase()))?;
    require_distinct("--sweep", sweeps.iter().map(|(key, _)| key.to_string()))?;
    let count = sweeps.iter().fold(strategies.len() * args.seeds as usize, |count, (_, values)| {
        count.saturating_mul(values.len())
    });
    manynode_engine::require(
        count <= MOST_RUNS,
        "--sweep",
        format!("small enough for {MOST_RUNS} runs"),
        count,
    )?;

    let mut choices: Vec<Vec<(&str, &str)>> =
        strategies.iter().map(|name| vec![("strategy.kind", name.as_str())]).collect();
    for (key, values) in &sweeps {
        choices = choices
            .iter()
            .flat_map(|chosen| values.iter().map(|value| [&chosen[..], &[(*key, *value)]].concat()))
            .collect();
    }
    let with = |chosen: &Vec<(&str, &str)>| {
        chosen
            .iter()
            .try_fold(source.clone(), |source, (key, value)| source.with(&format!("{key}={value}")))
    };
    let mut sources = choices.iter().map(with).collect::<Result<Vec<_>>>()?;
    let firsts = Config::compared(&sources, &Registry::default())?;
    sources = sources
        .into_iter()
        .zip(&firsts)
        .map(|(source, config)| with_a_curve(source, config.trainer.length))
        .collect::<Result<_>>()?;
    if let Some(total) = args.total_batch {
        sources = sources
            .into_iter()
            .zip(&firsts)
            .map(|(source, config)| share_batch(source, total, config.trainer.nodes))
            .collect::<Result<_>>()?;
    }

    let mut cases = Vec::new();
    for offset in 0..args.seeds {
        let seeded = sources.iter().zip(&firsts).map(|(source, first)| {
            source.clone().with(&format!("seed={}", first.trainer.seed + offset))
        });
        for ((config, chosen), source) in
            Config::compared(&seeded.collect::<Result<Vec<_>>>()?, &Registry::default())?
                .into_iter()
                .zip(&choices)
                .zip(&sources)
        {
            let applying =
                chosen[1..].iter().filter(|(key, _)| lookup(&config.resolved, key).is_some());
            let words = applying.map(|(key, value)| {
                format!("{}={value}", key.strip_prefix("strategy.").unwrap_or(key))
            });
            let label = [config.strategy_name.to_owned()]
                .into_iter()
                .chain(words)
                .collect::<Vec<_>>()
                .join(" ");
            let swept = sweeps
                .iter()
                .filter_map(|(key, _)| Some((key.to_string(), source.overridden(key)?.clone())))
                .collect();
            let folder = PathBuf::from(OutputFolder::name_for(&label))
                .join(format!("seed-{}", config.trainer.seed));
            cases.push(Case { config, swept, label, folder });
        }
    }
    Ok(cases)
}

/// A key and its values. Commas inside brackets, braces or quotes part nothing.
fn sweep(text: &str) -> Result<(&str, Vec<&str>)> {
    let malformed = || Error::setting("--sweep", format!("must be KEY=V1,V2, not `{text}`"));
    let (key, list) =
        text.split_once('=').map(|(key, list)| (key.trim(), list)).ok_or_else(malformed)?;
    let (mut depth, mut quote) = (0, None);
    let mut parts_values = |letter: char| {
        match letter {
            _ if quote.is_some() => quote = quote.filter(|&open| open != letter),
            '"' | '\'' => quote = Some(letter),
            '[' | '{' => depth += 1,
            ']' | '}' => depth -= 1,
            _ => return letter == ',' && depth == 0,
        }
        false
    };
    let values: Vec<_> = list.split(&mut parts_values).map(str::trim).collect();
    match key {
        _ if key.is_empty() || values.contains(&"") => Err(malformed()),
        "seed" => Err(Error::setting("--sweep", "cannot be over `seed`; use --seeds")),
        "strategy.kind" | "strategy" => {
            Err(Error::setting("--sweep", format!("cannot be over `{key}`; use --strategies")))
        }
        _ => require_distinct("--sweep", values.iter().map(|value| format!("{key}={value}")))
            .map(|()| (key, values)),
    }
}

fn require_distinct(flag: &str, names: impl Iterator<Item = String>) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    names
        .into_iter()
        .find(|name| !seen.insert(name.clone()))
        .map_or(Ok(()), |name| Err(Error::setting(flag, format!("names {name} twice"))))
}

/// The usual interval would leave a short run with a point or two.
fn with_a_curve(source: Source, length: Length) -> Result<Source> {
    match length {
        Length::Steps(steps @ 1..600) if !source.has("eval.every") => {
            source.with(&format!("eval.every={}", steps.div_ceil(6)))
        }
        _ => Ok(source),
    }
}

fn share_batch(source: Source, total: u64, nodes: usize) -> Result<Source> {
    if source.overridden("data.batch_size").is_some() {
        return Err(Error::setting(
            "--total-batch",
            "cannot be given together with `data.batch_size`",
        ));
    }
    let (nodes, allowed) =
        (nodes.max(1) as u64, format!("a multiple of the number of nodes, {nodes}"));
    manynode_engine::require(total.is_multiple_of(nodes), "--total-batch", allowed, total)?;
    source.with(&format!("data.batch_size={}", total / nodes))
}
