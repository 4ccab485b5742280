//! The table `[cluster]`.

use toml::{Table, Value};

use super::{AllReduce, Cluster, Failure};
use crate::Rows;
use crate::settings::{Description, Dimension, Either, Quantity, Rate, Section, Setting, Time};

/// A link, as a file would give it.
#[derive(Clone, Copy)]
pub(super) struct Preset {
    pub(super) bandwidth: &'static str,
    pub(super) latency: &'static str,
}

pub(super) const DEFAULT_LINK: Preset = Preset { bandwidth: "100 Mbit/s", latency: "20 ms" };
pub(crate) const DEFAULT_STEP_TIME: &str = "100 ms";
const DATACENTER: Preset = Preset { bandwidth: "100 Gbit/s", latency: "10 us" };
const PRESETS: [(&str, Preset); 4] = [
    ("default", DEFAULT_LINK),
    ("datacenter", DATACENTER),
    ("cross-region", Preset { bandwidth: "1 Gbit/s", latency: "50 ms" }),
    ("home-internet", Preset { bandwidth: "20 Mbit/s", latency: "30 ms" }),
];

crate::choices!(AllReduce { "ring" => Ring, "tree" => Tree, "two-level" => TwoLevel });

impl Cluster {
    /// Reads `[cluster]` for this many nodes, whose steps by default take `step_time`.
    #[doc(hidden)]
    pub fn read(section: &mut Section, nodes: usize, step_time: &'static str) -> Self {
        let preset = section.choice("preset", "default", &PRESETS);
        let mut cluster = Self::default()
            .bandwidth(per_node::<Rate>(section, "bandwidth", preset.bandwidth))
            .latency(per_node::<Time>(section, "latency", preset.latency))
            .step_time(per_node::<Time>(section, "step_time", step_time))
            .jitter(section.get("jitter", 0.0))
            .stragglers(section.get("straggler_rate", 0.0), section.get("straggler_slowdown", 5.0))
            .failure_rate(section.get("failure_rate", 0.0), section.get("downtime", 50))
            .read_sites(section, nodes.min(Rows::MAX_ROWS));
        if let Some(deadline) = section.optional::<Quantity<Time>>("deadline") {
            cluster = cluster.deadline(deadline.value);
        }
        cluster.quorum = section.optional("quorum");
        for scripted in section.get::<Vec<Scripted>>("failures", Vec::new()) {
            cluster = cluster.failure(scripted.failure());
        }
        cluster
    }

    fn read_sites(self, section: &mut Section, nodes: usize) -> Self {
        let sites = section.optional("sites").map(|sites| sites_of_nodes(section, sites, nodes));
        let usual = if sites.is_some() { AllReduce::TwoLevel } else { AllReduce::Ring };
        let cluster = self.all_reduce(section.field("all_reduce", usual));
        let Some(sites) = sites else { return cluster };
        let bandwidth =
            section.get("site_bandwidth", Quantity::<Rate>::literal(DATACENTER.bandwidth));
        let latency = section.get("site_latency", Quantity::<Time>::literal(DATACENTER.latency));
        cluster.sites(sites, bandwidth.value, latency.value)
    }

    /// Every field as a checkpoint stores it, in bytes and seconds.
    #[doc(hidden)]
    pub fn describe(&self) -> Description {
        describe_json(&serde_json::json!(self))
    }
}

fn describe_json(json: &serde_json::Value) -> Description {
    let Some(fields) = json.as_object() else { return Description::value(json) };
    let mut description = Description::default();
    for (key, value) in fields {
        description = description.part(key, describe_json(value));
    }
    description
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
        let failure = Failure::new(self.node, self.step);
        self.rejoin.map_or(failure, |step| failure.rejoin(step))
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
    let given = section.get(key, Quantities(vec![Quantity::<D>::literal(default)]));
    given.0.iter().map(|quantity| quantity.value).collect()
}

/// One quantity for all nodes, or a list with one for each.
struct Quantities<D>(Vec<Quantity<D>>);

impl<D: Dimension> Setting for Quantities<D> {
    fn expected() -> String {
        format!("{}, or a list with one for each node", Quantity::<D>::expected())
    }

    fn from_toml(value: &Value) -> Option<Self> {
        Vec::from_toml(value).map(Self)
    }

    fn to_toml(&self) -> Value {
        if let [only] = &self.0[..] { only.to_toml() } else { self.0.to_toml() }
    }
}
