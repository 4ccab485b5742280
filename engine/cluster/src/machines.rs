//! The keys of `[cluster]` whose defaults depend on each other: the nodes' links, sites and step times.

use manynode_base::settings::{Dimension, Quantity, Rate, Section, Setting, Settings, Time};
use toml::Value;

use crate::accelerators::Accelerators;
use crate::faults::Faults;
use crate::links::{Link, NEAR_BANDWIDTH, NEAR_LATENCY};
use crate::pipeline::Pipeline;
use crate::sites::Sites;
use crate::{AllGather, AllReduce, Cluster, MAX_NODES, PerNode};

/// A link, as a file would give it.
#[derive(Clone, Copy)]
pub(super) struct Preset {
    pub(super) bandwidth: &'static str,
    pub(super) latency: &'static str,
}

pub(super) const DEFAULT_LINK: Preset = Preset { bandwidth: "100 Mbit/s", latency: "20 ms" };
/// The time of a step where nothing says it.
pub const DEFAULT_STEP_TIME: &str = "100 ms";
const PRESETS: [(&str, Preset); 4] = [
    ("default", DEFAULT_LINK),
    ("datacenter", Preset { bandwidth: NEAR_BANDWIDTH, latency: NEAR_LATENCY }),
    ("cross-region", Preset { bandwidth: "1 Gbit/s", latency: "50 ms" }),
    ("home-internet", Preset { bandwidth: "20 Mbit/s", latency: "30 ms" }),
];

manynode_base::choices!(AllReduce {
    "ring" => Ring, "tree" => Tree, "two-level" => TwoLevel, "butterfly" => Butterfly
});
manynode_base::choices!(AllGather { "ring" => Ring, "two-level" => TwoLevel });

/// Reads `[cluster]` for this many nodes, whose steps by default take `step_time`.
pub fn read_cluster(section: &mut Section, nodes: usize, step_time: &'static str) -> Cluster {
    let (preset_name, preset) = section.named_choice("preset", "default", &PRESETS);
    section.displaces("preset", &["bandwidth", "latency"]);
    let sites = Sites::read(section, nodes.min(MAX_NODES));
    // Links between sites take the place of the default link, but not of one that was chosen.
    let is_chosen = preset_name != "default";
    let bandwidth = (is_chosen || sites.bandwidths.is_none()).then_some(preset.bandwidth);
    let latency = (is_chosen || sites.latencies.is_none()).then_some(preset.latency);
    let accelerators = Accelerators::read(section);
    let step_time = accelerators.is_none().then_some(step_time);
    let cluster = Cluster {
        bandwidth: per_node::<Rate>(section, "bandwidth", bandwidth)
            .unwrap_or(f64::INFINITY.into()),
        latency: per_node::<Time>(section, "latency", latency).unwrap_or(0.0.into()),
        step_time: per_node::<Time>(section, "step_time", step_time).unwrap_or(0.0.into()),
        faults: Faults::read_rates(section),
        pipeline: Pipeline::read(section),
        accelerators,
        ..Cluster::default()
    };
    cluster.read_sites(section, sites).read_settings(section)
}

impl Cluster {
    fn read_sites(mut self, section: &mut Section, sites: Sites) -> Self {
        let usual = if sites.of_nodes.is_some() { AllReduce::TwoLevel } else { AllReduce::Ring };
        self.all_reduce = section.field("all_reduce", usual);
        if sites.has_links() {
            self.all_gather = section.field("all_gather", AllGather::TwoLevel);
            self = self.site_links(sites.count, |from, to| sites.link(from, to));
        } else if section.peek("all_gather").is_some() {
            self.all_gather = section.field("all_gather", AllGather::Ring);
        }
        let Some(sites) = sites.of_nodes else { return self };
        let link = Link::read(section, "site_bandwidth", "site_latency");
        self.sites(sites, link.bandwidth, link.latency)
    }
}

/// `None` if the key is not set and has no default.
pub(super) fn per_node<D: Dimension>(
    section: &mut Section,
    key: &'static str,
    default: Option<&'static str>,
) -> Option<PerNode> {
    let given = match default {
        Some(text) => section.get(key, Quantities(vec![Quantity::<D>::literal(text)])),
        None => section.optional(key)?,
    };
    Some(PerNode(given.0.iter().map(|quantity| quantity.value).collect()))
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
