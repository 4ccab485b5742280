//! The table `[cluster]`.

use manynode_base::settings::{
    Auto, Description, Dimension, Either, Quantity, Rate, Section, Setting, Size, Time,
};
use toml::{Table, Value};

use super::sites::Sites;
use super::{Accelerators, AllGather, AllReduce, Cluster, Corruption, Failure, Overheads};

/// A link, as a file would give it.
#[derive(Clone, Copy)]
pub(super) struct Preset {
    pub(super) bandwidth: &'static str,
    pub(super) latency: &'static str,
}

pub(super) const DEFAULT_LINK: Preset = Preset { bandwidth: "100 Mbit/s", latency: "20 ms" };
/// The time of a step where nothing says it.
pub const DEFAULT_STEP_TIME: &str = "100 ms";
/// That of PyTorch's DDP.
const DDP_BUCKET: &str = "25 MiB";
const DATACENTER: Preset = Preset { bandwidth: "100 Gbit/s", latency: "10 us" };
const PRESETS: [(&str, Preset); 4] = [
    ("default", DEFAULT_LINK),
    ("datacenter", DATACENTER),
    ("cross-region", Preset { bandwidth: "1 Gbit/s", latency: "50 ms" }),
    ("home-internet", Preset { bandwidth: "20 Mbit/s", latency: "30 ms" }),
];

manynode_base::choices!(AllReduce { "ring" => Ring, "tree" => Tree, "two-level" => TwoLevel });
manynode_base::choices!(AllGather { "ring" => Ring, "two-level" => TwoLevel });

impl Cluster {
    /// Reads `[cluster]` for this many nodes, whose steps by default take `step_time`.
    #[doc(hidden)]
    pub fn read(section: &mut Section, nodes: usize, step_time: &'static str) -> Self {
        let (preset_name, preset) = section.named_choice("preset", "default", &PRESETS);
        let sites = Sites::read(section, nodes.min(crate::MAX_NODES));
        // Links between sites take the place of the default link, but not of one that was chosen.
        let is_chosen = preset_name != "default";
        let bandwidth = (is_chosen || sites.bandwidths.is_none()).then_some(preset.bandwidth);
        let latency = (is_chosen || sites.latencies.is_none()).then_some(preset.latency);
        let accelerators = Accelerators::read(section);
        let step_time = accelerators.is_none().then_some(step_time);
        let mut cluster = Self::default()
            .bandwidth(
                per_node::<Rate>(section, "bandwidth", bandwidth).unwrap_or(vec![f64::INFINITY]),
            )
            .latency(per_node::<Time>(section, "latency", latency).unwrap_or(vec![0.0]))
            .step_time(per_node::<Time>(section, "step_time", step_time).unwrap_or(vec![0.0]))
            .jitter(section.get("jitter", 0.0))
            .stragglers(section.get("straggler_rate", 0.0), section.get("straggler_slowdown", 5.0))
            .failure_rate(section.get("failure_rate", 0.0), section.get("downtime", 50))
            .read_sites(section, sites)
            .read_transport(section)
            .read_deadline(section);
        cluster.accelerators = accelerators;
        cluster.quorum = section.optional("quorum");
        for scripted in section.get::<Vec<Scripted>>("failures", Vec::new()) {
            cluster = cluster.failure(scripted.failure());
        }
        cluster.read_faulty_nodes(section)
    }

    fn read_deadline(self, section: &mut Section) -> Self {
        match section.optional::<Either<Quantity<Time>, Auto>>("deadline") {
            Some(Either::First(deadline)) => self.deadline(deadline.value),
            Some(Either::Second(Auto)) => {
                self.adaptive_deadline(section.get("deadline_factor", 1.5))
            }
            None => self,
        }
    }

    fn read_faulty_nodes(self, section: &mut Section) -> Self {
        let Some(nodes) = section.optional::<Vec<usize>>("faulty_nodes") else { return self };
        let is_noise =
            section.choice("faulty_sends", "noise", &[("noise", true), ("scaled", false)]);
        let corruption = if is_noise {
            Corruption::Noise(section.get("faulty_scale", 100.0))
        } else {
            Corruption::Scaled(section.get("faulty_scale", -10.0))
        };
        nodes.into_iter().fold(self, |cluster, node| cluster.faulty_node(node, corruption))
    }

    // Keys that came after version 0.1.0 are optional, so that a run which sets none has the settings
    // that it had then.
    fn read_transport(mut self, section: &mut Section) -> Self {
        self.download_bandwidth =
            per_node::<Rate>(section, "download_bandwidth", None).map(Into::into);
        self.has_object_store = section.optional("object_store").unwrap_or(false);
        if let Some(share) = section.optional("backward_overlap") {
            let bucket = section.get("bucket", Quantity::<Size>::literal(DDP_BUCKET));
            self = self.backward_overlap(share, bucket.value);
        }
        let overhead = section.optional::<Quantity<Time>>("overhead");
        let transfer_factor = section.optional("transfer_factor");
        let congestion = section.optional::<Quantity<Rate>>("congestion");
        self.overheads(Overheads {
            seconds: overhead.map_or(0.0, |time| time.value),
            transfer_factor: transfer_factor.unwrap_or(1.0),
            congestion: congestion.map_or(0.0, |rate| rate.value),
        })
    }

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
        let bandwidth =
            section.get("site_bandwidth", Quantity::<Rate>::literal(DATACENTER.bandwidth));
        let latency = section.get("site_latency", Quantity::<Time>::literal(DATACENTER.latency));
        self.sites(sites, bandwidth.value, latency.value)
    }

    /// Every field as a checkpoint stores it, in bytes and seconds.
    #[doc(hidden)]
    pub fn describe(&self) -> Description {
        let mut json = serde_json::json!(self);
        // Older runs numbered the sites of regions in another way, so the names must differ from theirs.
        if self.site_links.is_some() {
            json["linked_sites"] =
                serde_json::json!([json["sites"].take(), json["site_links"].take()]);
            if let Some(fields) = json.as_object_mut() {
                fields.retain(|key, _| !["sites", "site_links"].contains(&key.as_str()));
            }
        }
        describe_json(&json)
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

/// `None` if the key is not set and has no default.
fn per_node<D: Dimension>(
    section: &mut Section,
    key: &'static str,
    default: Option<&'static str>,
) -> Option<Vec<f64>> {
    let given = match default {
        Some(text) => section.get(key, Quantities(vec![Quantity::<D>::literal(text)])),
        None => section.optional(key)?,
    };
    Some(given.0.iter().map(|quantity| quantity.value).collect())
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
