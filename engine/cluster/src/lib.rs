//! The simulated machines and network, and the time that they take. It knows no tensors.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod accelerators;
mod batches;
mod checks;
mod choice;
mod clock;
mod collection;
mod cost;
mod event;
mod faults;
mod ledger;
mod links;
mod machines;
mod methods;
mod payloads;
mod pipeline;
mod recent_rounds;
mod regions;
mod retime;
mod sites;
mod spot;
mod stored;
mod timeline;
mod timing;

use accelerators::Accelerators;
pub use accelerators::{NodeHardware, USUAL_CARD, USUAL_SPEED, needs_step_flops, node_hardware};
pub use batches::{BatchShares, computing_speeds, longest_computing, with_batch_shares};
pub use checks::require_alike;
use checks::{check_bandwidth, check_duration};
pub use choice::{all_reduce_of, quickest_all_reduce};
pub use clock::{Clock, NodeTime};
pub use collection::{Collection, collection_cost};
pub use cost::{Collective, Cost, message_cost};
pub use event::{Event, Nodes};
use faults::Faults;
pub use faults::{
    Corruption, Failure, fails_steadily, fails_until, has_failures, has_random_step_times,
    mean_step_seconds,
};
pub use ledger::Ledger;
use links::{Link, OwnLinks};
pub use links::{Messages, best_sender, message_seconds, server_bandwidth};
use machines::{DEFAULT_LINK, per_node};
pub use machines::{DEFAULT_STEP_TIME, read_cluster};
use manynode_base::settings::{
    Auto, Dimension, Either, Quantity, Rate, Section, Settings, Size, Time, check, if_given, no_key,
};
use manynode_base::{Result, require, settings};
pub use methods::{longest_step, relative_speeds, slowest_link, with_uniform_bandwidth};
pub use payloads::Payloads;
use pipeline::Pipeline;
pub use pipeline::{
    Layers, Stage, StageLoad, busy_share, longest_whole_step, stage_count, stage_traffic,
    with_stage_load,
};
pub use retime::{Retimed, has_same_failures, require_same_members};
use serde::{Deserialize, Deserializer, Serialize};
pub use spot::{fails_in_time, needs_mean_step, with_mean_step, without_failures};
pub use stored::{counting_every_link, describe_cluster, have_same_machines};
pub use timeline::{Activity, Timeline};
pub use timing::Timing;

/// The most nodes of a cluster. It is the most rows of a buffer on a device, too.
pub const MAX_NODES: usize = 1 << 14;
/// That of PyTorch's DDP.
const DDP_BUCKET: &str = "25 MiB";

// The keys of the fields that have `no_key` are read together, in `machines.rs`. A new setting goes at the
// end, with `#[serde(default)]` and `read if_given`, so that stored runs keep their settings.
settings! {
    #[open]
    /// The machines and the network that a run pretends to have.
    ///
    /// By default it has 100 Mbit/s, a latency of 20 ms, and 100 ms for a step.
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    pub struct Cluster {
        /// Sets the bytes per second that a node can send. Infinity makes bytes free.
        bandwidth: PerNode = for_all::<Rate>(DEFAULT_LINK.bandwidth),
            read no_key, takes impl Into<PerNode>;
        /// Sets the seconds that a message takes, whatever its size.
        latency: PerNode = for_all::<Time>(DEFAULT_LINK.latency),
            read no_key, takes impl Into<PerNode>;
        step_time: PerNode = for_all::<Time>(DEFAULT_STEP_TIME), read no_key;
        #[serde(default)]
        accelerators: Option<Accelerators> = None, read no_key;
        /// Sets the algorithm of the all-reduce.
        all_reduce: AllReduce = AllReduce::Ring, read no_key, takes AllReduce;
        /// Sets the algorithm of the all-gather.
        #[serde(default)]
        all_gather: AllGather = AllGather::Ring, read no_key, takes AllGather;
        /// Each node's site, and the link inside a site.
        sites: Option<(Vec<usize>, Link)> = None, read no_key;
        /// From each site to each other.
        #[serde(default)]
        site_links: Option<Vec<Vec<Link>>> = None, read no_key;
        #[serde(default)]
        own_links: OwnLinks = OwnLinks::default(), read no_key;
        /// False for the cluster of a run that began when an exchange could pass over a slow node's link.
        #[serde(default)]
        counts_every_link: bool = true, read no_key;

        /// The rate at which a node can receive, if that is not its `bandwidth`.
        #[serde(default)]
        download_bandwidth: Option<PerNode> = None,
            read |own, section, key| per_node::<Rate>(section, key, None).or(own);
        /// Sets whether nodes of different sites exchange by uploading to an object store and downloading
        /// from it, in place of talking to each other.
        #[serde(default, rename = "has_object_store")]
        object_store: bool = false, read if_given, takes bool;
        #[serde(default)]
        backward_overlap: Option<BackwardOverlap> = None,
            check check::if_set(BackwardOverlap::check),
            read |own, section, key| BackwardOverlap::read(section, key).or(own);
        /// Sets what the network costs beyond the formulas.
        #[serde(default)]
        overheads: Overheads = Overheads::default(),
            check |_, it: Overheads| it.check_settings("cluster"),
            read |own: Overheads, section, _| own.read_settings(section), takes Overheads;
        deadline: Option<f64> = None,
            check check::if_set(|key, it| require(it >= 0.0, key, "0 or more", it)),
            read |own, section, key| match section.optional::<Either<Quantity<Time>, Auto>>(key) {
                Some(Either::First(time)) => Some(time.value.min(f64::MAX)),
                _ => own,
            };
        /// Under `deadline = "auto"`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        deadline_factor: Option<f64> = None, when deadline.is_none(),
            check check::if_set(|key, it: f64| {
                require(it > 1.0 && it.is_finite(), key, "a finite number above 1", it)
            }),
            read |own, section, key| section.was_given("deadline").then(|| section.get(key, 1.5)).or(own);
        /// Closes a round, as a [`deadline`](Self::deadline) does, once this many nodes are ready.
        quorum: Option<usize> = None, takes usize;
        faults: Faults = Faults::default(),
            read |own: Faults, section, _| own.read_script(section);
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pipeline: Option<Pipeline> = None, read no_key;
        /// The share of `step_time` that each node's batch takes, if that differs.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        batch_shares: Option<PerNode> = None, read no_key;
        /// Sets the bytes per second of the one way out of each site, which all its nodes share.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        site_uplink: Option<f64> = None, check check::if_set(|key, rate: f64| {
            require(rate.is_finite(), key, "finite", rate).and(check_bandwidth(key, rate))
        }),
            read |own, section, key| section.optional::<Quantity<Rate>>(key).map(|it| it.value).or(own),
            takes f64;
    }
}

settings! {
    #[open]
    /// What a real network costs beyond the formulas: by default, nothing. `manynode calibrate` fits these to
    /// measurements.
    #[derive(Copy, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct Overheads {
        /// The seconds that each collective takes whatever its size.
        pub seconds: f64 = 0.0, key "overhead", check check_duration, read with_unit::<Time>;
        /// Bytes take this many times as long as the bandwidth says.
        pub transfer_factor: f64 = 1.0,
            check |key, it| require((1e-6..=1e6).contains(&it), key, "from 1e-6 to 1e6", it),
            read if_given;
        /// In bytes per second. On a link of bandwidth B, that factor grows by `congestion / B`.
        pub congestion: f64 = 0.0,
            check |key, it| require((0.0..=1e15).contains(&it), key, "from 0 to 1e15 B/s", it),
            read with_unit::<Rate>;
    }
}

/// How much of an exchange of gradients can run during the backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct BackwardOverlap {
    /// Of a step's time.
    share: f64,
    bucket_bytes: f64,
}

impl BackwardOverlap {
    fn read(section: &mut Section, key: &'static str) -> Option<Self> {
        let share = section.optional(key)?;
        let bucket = section.get("bucket", Quantity::<Size>::literal(DDP_BUCKET));
        Some(Self { share, bucket_bytes: bucket.value })
    }

    fn check(key: &str, Self { share, bucket_bytes }: Self) -> Result<()> {
        check::share(key, share)?;
        let is_size = bucket_bytes.is_finite() && bucket_bytes >= 0.0;
        require(is_size, "cluster.bucket", "finite and 0 or more", bucket_bytes)
    }
}

fn for_all<D: Dimension>(quantity: &'static str) -> PerNode {
    Quantity::<D>::literal(quantity).value.into()
}

/// Reads a quantity that `config.toml` shows only if it was given.
fn with_unit<D: Dimension>(default: f64, section: &mut Section, key: &'static str) -> f64 {
    section.optional::<Quantity<D>>(key).map_or(default, |quantity| quantity.value)
}

/// The algorithm by which an all-gather is charged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum AllGather {
    /// `(n−1)(α + S/B)`
    #[default]
    Ring,
    /// A ring inside each site, one between their leaders, and a broadcast inside each site.
    TwoLevel,
}

/// One value for all nodes, or one for each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PerNode(#[serde(deserialize_with = "each_or_infinite")] Vec<f64>);

/// JSON writes infinity as null.
fn or_infinite<'de, D: Deserializer<'de>>(json: D) -> std::result::Result<f64, D::Error> {
    Ok(Option::deserialize(json)?.unwrap_or(f64::INFINITY))
}

fn each_or_infinite<'de, D: Deserializer<'de>>(json: D) -> std::result::Result<Vec<f64>, D::Error> {
    let values = Vec::<Option<f64>>::deserialize(json)?;
    Ok(values.into_iter().map(|it| it.unwrap_or(f64::INFINITY)).collect())
}

/// The algorithm by which an all-reduce is charged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum AllReduce {
    /// `2(n−1)α + 2(n−1)/n · S/B`
    #[default]
    Ring,
    /// `2⌈log₂ n⌉α + 2S/B`
    Tree,
    /// A ring inside each site, one between their leaders, and a broadcast inside each site.
    TwoLevel,
    /// Each node reduces one slice, with a stream to every other node: `2α + 2(n−1)/n · S/B`.
    Butterfly,
}

impl From<f64> for PerNode {
    fn from(value: f64) -> Self {
        Self(vec![value])
    }
}

impl From<Vec<f64>> for PerNode {
    fn from(values: Vec<f64>) -> Self {
        Self(values)
    }
}

impl PerNode {
    fn of(&self, node: usize) -> f64 {
        self.0[node % self.0.len()]
    }

    fn check(&self, key: &str, nodes: usize, check: fn(&str, f64) -> Result<()>) -> Result<()> {
        let count = self.0.len();
        let lengths = format!("one value, or one for each of {nodes} nodes");
        require(count == 1 || count == nodes, key, lengths, format!("{count} values"))?;
        self.0.iter().try_for_each(|&value| check(key, value))
    }
}
