//! The same experiment on some of its nodes.

use manynode_base::settings::Setting;
use manynode_base::settings::table::{lookup, merge, nest};
use manynode_base::{Result, require};
use toml::Value;

use super::settings::for_plan;
use crate::{Config, Experiment, Request, Source, data_paths};

/// The keys that take a list with a value for each node.
const LISTS: [&str; 11] = [
    "data.batch_size",
    "price.accelerator_hour",
    "cluster.bandwidth",
    "cluster.download_bandwidth",
    "cluster.latency",
    "cluster.step_time",
    "cluster.accelerator",
    "cluster.accelerators_per_node",
    "cluster.accelerator_tflops",
    "cluster.accelerator_memory",
    "cluster.mfu",
];
/// The keys that count some of the nodes.
const COUNTS: [&str; 4] =
    ["cluster.quorum", "strategy.quorum", "strategy.island_size", "strategy.clients_per_round"];
const SITES: &str = "cluster.sites";
/// The keys that have an entry for each site.
const OF_SITES: [&str; 3] =
    ["cluster.regions", "cluster.bandwidth_matrix", "cluster.latency_matrix"];

/// The same experiment on these of its nodes, which are numbered anew in this order. Each keeps its machine,
/// link, site, price, batch, sources and failures.
pub fn narrowed(experiment: &Experiment, nodes: &[usize]) -> Result<Experiment> {
    let Request { source, registry, .. } = &experiment.0;
    let config = Config::new(&for_plan(source, false)?, registry)?;
    let all = config.trainer.nodes;
    config.trainer.cluster.check(all)?;
    let is_usable = |(place, &node): (usize, &usize)| node < all && !nodes[..place].contains(&node);
    let is_subset = !nodes.is_empty() && nodes.iter().enumerate().all(is_usable);
    let allowed = format!("narrowed to some of 0 to {}, each named once", all - 1);
    require(is_subset, "nodes", allowed, format!("{nodes:?}"))?;

    let subset = Subset { nodes, all };
    let mut source = source.clone();
    subset.keep_sites(&mut source, &config);
    LISTS.iter().for_each(|key| source.change(key, |list| subset.pick(list)));
    source.change(data_paths::SOURCES, |sources| {
        let entries = sources.as_array_mut().into_iter().flatten();
        entries.filter_map(|entry| entry.get_mut("weight")).for_each(|it| subset.pick(it));
    });
    source.change("cluster.failures", |failures| subset.renumber(failures));
    source.change("cluster.faulty_nodes", |faulty| subset.renumber(faulty));
    for key in COUNTS {
        source.change(key, |count| {
            if usize::from_toml(count).is_some_and(|count| count > nodes.len()) {
                *count = nodes.len().to_toml();
            }
        });
    }
    let source = source.with(&format!("nodes={}", nodes.len()))?;
    Ok(Experiment(Request { source, ..experiment.0.clone() }))
}

struct Subset<'a> {
    nodes: &'a [usize],
    /// How many there were.
    all: usize,
}

impl Subset<'_> {
    /// Keeps the nodes' entries, if this is a list with one for each.
    fn pick(&self, value: &mut Value) {
        if let Some(list) = value.as_array_mut().filter(|list| list.len() == self.all) {
            *list = self.nodes.iter().map(|&node| list[node].clone()).collect();
        }
    }

    /// Of entries that are a node's number, or a table with its `node`, keeps those of the subset.
    fn renumber(&self, entries: &mut Value) {
        let mut list = entries.as_array().cloned().unwrap_or_else(|| vec![entries.clone()]);
        list.retain_mut(|entry| {
            let number = if entry.is_table() { entry.get_mut("node") } else { Some(entry) };
            let Some(number) = number else { return true };
            let old = usize::from_toml(number);
            let new = self.nodes.iter().position(|&node| Some(node) == old);
            new.map(|new| *number = new.to_toml()).is_some()
        });
        *entries = list.into();
    }

    /// Lists each node's site, since a number of sites would deal the nodes out anew.
    fn keep_sites(&self, source: &mut Source, config: &Config) {
        let given = |key| lookup(&config.resolved, key);
        let listed = OF_SITES.iter().find_map(|key| Some(given(key)?.as_array()?.len()));
        let mut sites = match (given(SITES), given(SITES).and_then(usize::from_toml).or(listed)) {
            (Some(list @ Value::Array(_)), _) => list.clone(),
            (_, Some(count)) => {
                Vec::from_iter((0..self.all).map(|node| node * count / self.all)).to_toml()
            }
            _ => return,
        };
        self.pick(&mut sites);
        source.remove(SITES);
        merge(&mut source.file, nest(SITES, sites));
    }
}
