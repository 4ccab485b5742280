//! Strategies, swept values and seeds, crossed.

use std::path::PathBuf;

use manynode_base::settings::table::lookup;
use manynode_base::{Error, Result, require};
use manynode_experiment::plan::STEP_TIME;
use manynode_experiment::{Config, Source};
use manynode_store::OutputFolder;
use toml::Table;

use super::{Comparison, defaults, grid};
use crate::axis::{Axis, axes_of, require_distinct, short_key};

const FLAG: &str = "--sweep";
const MOST_RUNS: usize = 10_000;

pub(super) struct Case {
    pub(super) config: Config,
    /// Its value of each swept key, whether its strategy has that key or not.
    pub(super) swept: Table,
    /// Its strategy, and the swept values that apply to it.
    pub(super) label: String,
    /// That label without the values of its strategy's grid. Of the cases that share it, the best is shown.
    pub(super) family: String,
    /// Inside the comparison's folder. Cases that differ only in keys that they lack have the same one.
    pub(super) folder: PathBuf,
}

/// A strategy with one value of each swept key, before a seed is chosen.
#[derive(Clone)]
struct Variant {
    source: Source,
    choices: Vec<Choice>,
}

/// One value of an axis.
#[derive(Clone)]
struct Choice {
    key: String,
    value: String,
    is_of_grid: bool,
    /// A grid's only value is simply a setting of its strategy, and stays out of the label.
    is_labelled: bool,
}

/// In the order of seeds, strategies and swept values, so that a comparison that is cut short has all
/// strategies for its first seeds.
pub(super) fn cases(comparison: &Comparison) -> Result<Vec<Case>> {
    let registry = &comparison.request.registry;
    let variants = variants(comparison)?;
    let mut sources: Vec<_> = variants.iter().map(|variant| variant.source.clone()).collect();
    let firsts = Config::compared(&sources, registry)?;
    require_grid_keys(&variants, &firsts, comparison)?;

    if let Some(total) = comparison.total_batch {
        let share =
            |(source, first): (Source, &Config)| share_batch(source, total, first.held_nodes());
        sources = sources.into_iter().zip(&firsts).map(share).collect::<Result<_>>()?;
    }
    let is_step_given = sources.iter().any(|source| source.has(STEP_TIME));
    let sources = defaults::complete(sources, registry)?;

    let mut cases = Vec::new();
    for offset in 0..comparison.seeds {
        let with_seed = |(source, first): (&Source, &Config)| {
            source.clone().with(&format!("seed={}", first.trainer.seed + offset))
        };
        let seeded = sources.iter().zip(&firsts).map(with_seed).collect::<Result<Vec<_>>>()?;
        for (mut config, variant) in Config::compared(&seeded, registry)?.into_iter().zip(&variants)
        {
            if !is_step_given {
                config.chosen.remove(STEP_TIME);
            }
            cases.push(variant.case(config));
        }
    }
    Ok(cases)
}

fn variants(comparison: &Comparison) -> Result<Vec<Variant>> {
    let source = &comparison.request.source;
    let parse = |text: &String| Axis::parse(text, FLAG, "KEY=V1,V2");
    let given = comparison.sweeps.iter().map(parse).collect::<Result<Vec<_>>>()?;
    let in_file = grid::axes_of_file(source, &comparison.request.registry)?;
    let strategies = grid::strategies(source, &comparison.strategies, &given)?;
    require_distinct(FLAG, given.iter().map(Axis::name))?;
    given.iter().try_for_each(|axis| axis.require_among(&strategies, FLAG))?;
    let seeds = comparison.seeds;
    require((1..=1000).contains(&seeds), "--seeds", "from 1 to 1000", seeds)?;

    let axes: Vec<_> = strategies.iter().map(|name| axes_of(name, &given, &in_file)).collect();
    let runs_of = |axes: &Vec<&Axis>| {
        axes.iter().map(|axis| axis.values.len()).fold(seeds as usize, usize::saturating_mul)
    };
    let runs = axes.iter().map(runs_of).fold(0, usize::saturating_add);
    require(runs <= MOST_RUNS, FLAG, format!("small enough for {MOST_RUNS} runs"), runs)?;

    let mut variants = Vec::new();
    for (source, axes) in source.under_each(&strategies)?.into_iter().zip(axes) {
        let mut crossed = vec![Variant { source, choices: Vec::new() }];
        for axis in axes {
            let with_values = |variant: &Variant| {
                Vec::from_iter(axis.values.iter().map(|value| variant.with(axis, value)))
            };
            crossed = crossed.iter().flat_map(with_values).collect::<Result<_>>()?;
        }
        variants.extend(crossed);
    }
    Ok(variants)
}

/// A key of a grid must exist for that grid's own strategy.
fn require_grid_keys(
    variants: &[Variant],
    configs: &[Config],
    comparison: &Comparison,
) -> Result<()> {
    for (variant, config) in variants.iter().zip(configs) {
        for Choice { key, value, .. } in variant.choices.iter().filter(|choice| choice.is_of_grid) {
            let mut alike = configs.iter().filter(|it| it.strategy_name == config.strategy_name);
            if !alike.any(|other| lookup(&other.resolved, key).is_some()) {
                return Err(config.unknown_key(key, value, &comparison.request.registry));
            }
        }
    }
    Ok(())
}

impl Variant {
    fn with(&self, axis: &Axis, value: &str) -> Result<Self> {
        let mut variant = self.clone();
        variant.source = variant.source.with(&format!("{}={value}", axis.key))?;
        variant.choices.push(Choice {
            key: axis.key.clone(),
            value: value.into(),
            is_of_grid: axis.strategy.is_some(),
            is_labelled: axis.strategy.is_none() || axis.values.len() > 1,
        });
        Ok(variant)
    }

    fn case(&self, config: Config) -> Case {
        let mut label = config.strategy_name.to_owned();
        let mut family = label.clone();
        let mut swept = Table::new();
        for Choice { key, value, is_of_grid, is_labelled } in &self.choices {
            if *is_labelled && lookup(&config.resolved, key).is_some() {
                let words = format!(" {}={value}", short_key(key));
                label += &words;
                if !is_of_grid {
                    family += &words;
                }
            }
            swept.extend(self.source.overridden(key).map(|value| (key.clone(), value.clone())));
        }
        let seed = format!("seed-{}", config.trainer.seed);
        let folder = PathBuf::from(OutputFolder::name_for(&label)).join(seed);
        Case { config, swept, label, family, folder }
    }
}

fn share_batch(source: Source, total: u64, nodes: usize) -> Result<Source> {
    if source.overridden("data.batch_size").is_some() {
        return Err(Error::setting(
            "--total-batch",
            "cannot be given together with `data.batch_size`",
        ));
    }
    let allowed = format!("a multiple of the number of nodes, {nodes}");
    let nodes = nodes.max(1) as u64;
    require(total.is_multiple_of(nodes), "--total-batch", allowed, total)?;
    source.with(&format!("data.batch_size={}", total / nodes))
}
