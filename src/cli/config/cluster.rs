use manynode::{AllReduce, Cluster, Failure, Rows};
use toml::{Table, Value};

use manynode_engine::settings::Section;
use manynode_engine::settings::{Dimension, Quantity, Rate, Time};
use manynode_engine::settings::{Either, Setting};

/// Each with its bandwidth and latency.
const PRESETS: [(&str, [&str; 2]); 4] = [
    ("default", ["100 Mbit/s", "20 ms"]),
    ("datacenter", ["100 Gbit/s", "10 us"]),
    ("cross-region", ["1 Gbit/s", "50 ms"]),
    ("home-internet", ["20 Mbit/s", "30 ms"]),
];
const ALL_REDUCES: [(&str, AllReduce); 3] =
    [("ring", AllReduce::Ring), ("tree", AllReduce::Tree), ("two-level", AllReduce::TwoLevel)];

pub(super) fn read(section: &mut Section, nodes: usize, step_time: &'static str) -> Cluster {
    let [bandwidth, latency] = section.choice("preset", "default", &PRESETS);
    let mut cluster = Cluster::default()
        .bandwidth(per_node::<Rate>(section, "bandwidth", bandwidth))
        .latency(per_node::<Time>(section, "latency", latency))
        .step_time(per_node::<Time>(section, "step_time", step_time))
        .jitter(section.get("jitter", 0.0))
        .stragglers(section.get("straggler_rate", 0.0), section.get("straggler_slowdown", 5.0))
        .failure_rate(section.get("failure_rate", 0.0), section.get("downtime", 50));

    let sites = section
        .optional("sites")
        .map(|sites| sites_of_nodes(section, sites, nodes.min(Rows::MAX_ROWS)));
    cluster = cluster.all_reduce(section.choice(
        "all_reduce",
        if sites.is_some() { "two-level" } else { "ring" },
        &ALL_REDUCES,
    ));
    if let Some(sites) = sites {
        let bandwidth = section.get("site_bandwidth", Quantity::<Rate>::literal("100 Gbit/s"));
        let latency = section.get("site_latency", Quantity::<Time>::literal("10 us"));
        cluster = cluster.sites(sites, bandwidth.value, latency.value);
    }
    let deadline = section.optional::<Quantity<Time>>("deadline").map(|it| it.value);
    cluster = deadline.into_iter().fold(cluster, Cluster::deadline);
    cluster = section.optional("quorum").into_iter().fold(cluster, Cluster::quorum);
    section
        .get("failures", Vec::new())
        .into_iter()
        .map(Scripted::failure)
        .fold(cluster, Cluster::failure)
}

/// A number of sites takes equal runs of the nodes.
fn sites_of_nodes(section: &Section, sites: Either<usize, Vec<usize>>, nodes: usize) -> Vec<usize> {
    match sites {
        Either::First(count) if (1..=nodes).contains(&count) => {
            (0..nodes).map(|node| node * count / nodes).collect()
        }
        Either::First(count) => {
            section.refuse(
                "sites",
                format!("must be from 1 to the number of nodes, {nodes}, not {count}"),
            );
            Vec::new()
        }
        Either::Second(sites) => sites,
    }
}

/// One entry of `failures`.
struct Scripted {
    node: usize,
    step: u64,
    rejoin: Option<u64>,
}

impl Scripted {
    fn failure(self) -> Failure {
        self.rejoin.into_iter().fold(Failure::new(self.node, self.step), Failure::rejoin)
    }
}

impl Setting for Scripted {
    fn expected() -> String {
        "a table such as { node = 1, step = 100, rejoin = 200 }, in which `rejoin` may be left out"
            .into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        let table = value.as_table().filter(|table| {
            table.keys().all(|key| ["node", "step", "rejoin"].contains(&key.as_str()))
        })?;
        let rejoin =
            table.get("rejoin").map_or(Some(None), |step| u64::from_toml(step).map(Some))?;
        Some(Self {
            node: usize::from_toml(table.get("node")?)?,
            step: u64::from_toml(table.get("step")?)?,
            rejoin,
        })
    }

    fn to_toml(&self) -> Value {
        let entries =
            [("node", Some(self.node as u64)), ("step", Some(self.step)), ("rejoin", self.rejoin)];
        Table::from_iter(
            entries.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.to_toml()))),
        )
        .into()
    }
}

fn per_node<D: Dimension>(
    section: &mut Section,
    key: &'static str,
    default: &'static str,
) -> Vec<f64> {
    let given = section.get(key, PerNode(vec![Quantity::<D>::literal(default)]));
    given.0.iter().map(|quantity| quantity.value).collect()
}

/// One quantity for all nodes, or a list with one for each.
struct PerNode<D>(Vec<Quantity<D>>);

impl<D: Dimension> Setting for PerNode<D> {
    fn expected() -> String {
        format!("{}, or a list with one for each node", Quantity::<D>::expected())
    }

    fn from_toml(value: &toml::Value) -> Option<Self> {
        Vec::from_toml(value).map(Self)
    }

    fn to_toml(&self) -> toml::Value {
        if let [only] = &self.0[..] { only.to_toml() } else { self.0.to_toml() }
    }
}
