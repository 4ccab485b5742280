//! The simulated machines and network, and the time that they take. It knows no tensors.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod accelerators;
mod alike;
mod clock;
mod collection;
mod cost;
mod event;
mod faults;
mod ledger;
mod links;
mod recent_rounds;
mod regions;
mod retime;
mod settings;
mod sites;
mod stored;
mod timeline;
mod timing;

use accelerators::Accelerators;
pub use accelerators::NodeHardware;
pub use accelerators::{USUAL_CARD, USUAL_SPEED};
pub use clock::Clock;
pub use clock::NodeTime;
pub use collection::Collection;
pub use cost::{Collective, Cost};
pub use event::{Event, Nodes};
use faults::Faults;
pub use faults::{Corruption, Failure};
pub use ledger::Ledger;
pub use links::Messages;
pub use links::Overheads;
use links::{Link, OwnLinks};
use manynode_base::settings::{Quantity, Rate, Time};
use manynode_base::{Result, require};
pub use retime::Retimed;
use serde::{Deserialize, Deserializer, Serialize};
pub use settings::DEFAULT_STEP_TIME;
pub use timeline::{Activity, Timeline};
pub use timing::Timing;

/// The most nodes of a cluster. It is the most rows of a buffer on a device, too.
pub const MAX_NODES: usize = 1 << 14;
/// With these bounds, no run that can be counted in steps and bytes overflows the clock.
const LONGEST_SECONDS: f64 = 1e12;
const LEAST_BYTES_PER_SECOND: f64 = 1e-6;

/// The machines and the network that a run pretends to have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    bandwidth: PerNode,
    latency: PerNode,
    step_time: PerNode,
    all_reduce: AllReduce,
    /// Each node's site, and the link inside a site.
    sites: Option<(Vec<usize>, Link)>,
    faults: Faults,
    deadline: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    deadline_factor: Option<f64>,
    quorum: Option<usize>,
    // Version 0.1.0 stored none of the following.
    /// The rate at which a node can receive, if that is not its `bandwidth`.
    #[serde(default)]
    download_bandwidth: Option<PerNode>,
    /// From each site to each other.
    #[serde(default)]
    site_links: Option<Vec<Vec<Link>>>,
    #[serde(default)]
    all_gather: AllGather,
    #[serde(default)]
    has_object_store: bool,
    #[serde(default)]
    backward_overlap: Option<BackwardOverlap>,
    #[serde(default)]
    overheads: Overheads,
    #[serde(default)]
    accelerators: Option<Accelerators>,
    #[serde(default)]
    own_links: OwnLinks,
    /// False for the cluster of a run that began when an exchange could pass over a slow node's link.
    #[serde(default)]
    counts_every_link: bool,
}

/// How much of an exchange of gradients can run during the backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct BackwardOverlap {
    /// Of a step's time.
    share: f64,
    bucket_bytes: f64,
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
    Ok(Vec::<Option<f64>>::deserialize(json)?
        .into_iter()
        .map(|it| it.unwrap_or(f64::INFINITY))
        .collect())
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

impl Default for Cluster {
    /// 100 Mbit/s, a latency of 20 ms, and 100 ms for a step.
    fn default() -> Self {
        let link = settings::DEFAULT_LINK;
        Self {
            bandwidth: Quantity::<Rate>::literal(link.bandwidth).value.into(),
            latency: Quantity::<Time>::literal(link.latency).value.into(),
            step_time: Quantity::<Time>::literal(DEFAULT_STEP_TIME).value.into(),
            all_reduce: AllReduce::Ring,
            sites: None,
            faults: Faults::default(),
            deadline: None,
            deadline_factor: None,
            quorum: None,
            download_bandwidth: None,
            site_links: None,
            all_gather: AllGather::Ring,
            has_object_store: false,
            backward_overlap: None,
            overheads: Overheads::default(),
            accelerators: None,
            own_links: OwnLinks::default(),
            counts_every_link: true,
        }
    }
}

impl Cluster {
    /// Sets the bytes per second that a node can send. Infinity makes bytes free.
    #[must_use]
    pub fn bandwidth(self, bytes_per_second: impl Into<PerNode>) -> Self {
        Self { bandwidth: bytes_per_second.into(), ..self }
    }

    /// Sets the seconds that a message takes, whatever its size.
    #[must_use]
    pub fn latency(self, seconds: impl Into<PerNode>) -> Self {
        Self { latency: seconds.into(), ..self }
    }

    /// Sets the seconds that a node computes in one step.
    #[must_use]
    pub fn step_time(mut self, seconds: impl Into<PerNode>) -> Self {
        self.accelerators = self.accelerators.map(Accelerators::without_estimate);
        Self { step_time: seconds.into(), ..self }
    }

    /// Sets the algorithm of the all-reduce.
    #[must_use]
    pub fn all_reduce(self, all_reduce: AllReduce) -> Self {
        Self { all_reduce, ..self }
    }

    /// Puts node `i` in site `sites[i]`. Nodes of one site are joined by a link of this bandwidth and
    /// latency. Each node's own then holds between sites, unless those have [links](Self::site_links).
    #[must_use]
    pub fn sites(self, sites: Vec<usize>, bytes_per_second: f64, latency: f64) -> Self {
        Self { sites: Some((sites, Link { latency, bandwidth: bytes_per_second })), ..self }
    }

    /// Sets the bytes per second that a node can receive; by default, as many as it can send.
    #[must_use]
    pub fn download_bandwidth(self, bytes_per_second: impl Into<PerNode>) -> Self {
        Self { download_bandwidth: Some(bytes_per_second.into()), ..self }
    }

    /// Joins the `count` [sites](Self::sites) by links of their own. `link` gives the bytes per second
    /// and the latency from one site to another. A node's own link limits all that it sends or receives,
    /// inside its site too.
    #[must_use]
    pub fn site_links(self, count: usize, link: impl Fn(usize, usize) -> [f64; 2]) -> Self {
        let link = |from, to| {
            if from == to {
                return Link::PERFECT;
            }
            let [bandwidth, latency] = link(from, to);
            Link { latency, bandwidth }
        };
        let links: Vec<_> =
            (0..count).map(|from| (0..count).map(|to| link(from, to)).collect()).collect();
        Self { own_links: OwnLinks::beside(&links), site_links: Some(links), ..self }
    }

    /// Gives every link between sites this bandwidth, both ways, to see what a change of it would do.
    #[doc(hidden)]
    #[must_use]
    pub fn with_uniform_bandwidth(mut self, bytes_per_second: f64) -> Self {
        let links = self.site_links.iter_mut().flatten().flatten();
        links.for_each(|link| link.bandwidth = f64::INFINITY);
        // Nodes that had no link of their own keep the speed inside their sites.
        self.own_links.bandwidth &= self.bandwidth.0.iter().any(|rate| rate.is_finite());
        Self { download_bandwidth: None, ..self }.bandwidth(bytes_per_second)
    }

    /// Sets the algorithm of the all-gather.
    #[must_use]
    pub fn all_gather(self, all_gather: AllGather) -> Self {
        Self { all_gather, ..self }
    }

    /// Sets whether nodes of different sites exchange by uploading to an object store and downloading
    /// from it, in place of talking to each other.
    #[must_use]
    pub fn object_store(self, has_object_store: bool) -> Self {
        Self { has_object_store, ..self }
    }

    /// Lets an exchange of gradients run during this last `share` of a step, as DDP's does during the
    /// backward pass. Its last `bucket_bytes` must wait for the end of the step.
    #[must_use]
    pub fn backward_overlap(self, share: f64, bucket_bytes: f64) -> Self {
        Self { backward_overlap: Some(BackwardOverlap { share, bucket_bytes }), ..self }
    }

    /// Sets what the network costs beyond the formulas.
    #[must_use]
    pub fn overheads(self, overheads: Overheads) -> Self {
        Self { overheads, ..self }
    }

    /// The least bytes per second and the longest latency between any two of its nodes.
    #[doc(hidden)]
    pub fn slowest_link(&self, nodes: usize) -> [f64; 2] {
        let link = self.link(&Vec::from_iter(0..nodes));
        [link.bandwidth, link.latency]
    }

    /// The seconds that the slowest node is planned to compute in a step.
    #[doc(hidden)]
    pub fn longest_step(&self) -> f64 {
        self.step_time.0.iter().copied().fold(0.0, f64::max)
    }

    /// Closes a round this many seconds after its first node is ready. Later nodes give up their
    /// work, are left out of the mean, and are sent the result.
    #[must_use]
    pub fn deadline(self, seconds: f64) -> Self {
        Self { deadline: Some(seconds.clamp(f64::MIN, f64::MAX)), ..self }
    }

    /// Closes a round, as a [`deadline`](Self::deadline) does, once it has lasted `factor` times as long
    /// as half of the nodes usually need: the median of that time over the last five rounds. A round
    /// always waits for one node, and the first round for all.
    #[must_use]
    pub fn adaptive_deadline(self, factor: f64) -> Self {
        Self { deadline_factor: Some(factor), ..self }
    }

    /// Closes a round, as a [`deadline`](Self::deadline) does, once this many nodes are ready.
    #[must_use]
    pub fn quorum(self, nodes: usize) -> Self {
        Self { quorum: Some(nodes), ..self }
    }

    /// Whether its nodes are grouped into sites.
    pub fn has_sites(&self) -> bool {
        self.sites.is_some()
    }

    /// Whether a deadline or a quorum may leave late nodes out.
    pub fn closes_rounds(&self) -> bool {
        self.deadline.is_some() || self.deadline_factor.is_some() || self.quorum.is_some()
    }

    /// When a fixed deadline or a quorum closes a round whose members are ready at these times; infinity
    /// if neither does.
    fn closing_time(&self, ready: impl Iterator<Item = f64>) -> f64 {
        if !self.closes_rounds() {
            return f64::INFINITY;
        }
        let mut ready = Vec::from_iter(ready);
        ready.sort_by(f64::total_cmp);
        let by_quorum = self.quorum.and_then(|quorum| ready.get(quorum - 1).copied());
        let by_deadline = self.deadline.and_then(|seconds| Some(ready.first()? + seconds));
        by_quorum.into_iter().chain(by_deadline).fold(f64::INFINITY, f64::min)
    }

    /// Each node's planned speed as a share of the fastest one's.
    pub fn relative_speeds(&self, nodes: usize) -> impl Iterator<Item = f64> {
        let fastest = self.step_time.0.iter().copied().fold(f64::INFINITY, f64::min);
        let step_times = (0..nodes).map(|node| self.step_time.of(node));
        step_times.map(move |own| if own > 0.0 { fastest / own } else { 1.0 })
    }

    /// Refuses settings that cannot work with so many nodes.
    pub fn check(&self, nodes: usize) -> Result<()> {
        self.faults.check(nodes)?;
        let deadline = self.deadline.unwrap_or(0.0);
        let quorum = self.quorum.unwrap_or(1);
        require(deadline >= 0.0, "cluster.deadline", "0 or more", deadline)?;
        if let Some(factor) = self.deadline_factor {
            let is_usable = factor > 1.0 && factor.is_finite();
            require(is_usable, "cluster.deadline_factor", "a finite number above 1", factor)?;
        }
        require(
            (1..=nodes).contains(&quorum),
            "cluster.quorum",
            format!("from 1 to {nodes}"),
            quorum,
        )?;
        let has_levels = self.all_reduce != AllReduce::TwoLevel || self.sites.is_some();
        require(has_levels, "cluster.sites", "set for a two-level all-reduce", "absent")?;
        if let Some((sites, Link { latency, bandwidth })) = &self.sites {
            require(
                sites.len() == nodes,
                "cluster.sites",
                format!("given for each of {nodes} nodes"),
                sites.len(),
            )?;
            check_bandwidth("cluster.site_bandwidth", *bandwidth)?;
            check_duration("cluster.site_latency", *latency)?;
        }
        self.accelerators.iter().try_for_each(|it| it.check(nodes))?;
        self.check_site_links()?;
        self.check_overheads()?;
        if let Some(rates) = &self.download_bandwidth {
            rates.check("cluster.download_bandwidth", nodes, check_bandwidth)?;
        }
        self.bandwidth.check("cluster.bandwidth", nodes, check_bandwidth)?;
        self.latency.check("cluster.latency", nodes, check_duration)?;
        self.step_time.check("cluster.step_time", nodes, check_duration)
    }

    fn check_site_links(&self) -> Result<()> {
        let has_levels = self.all_gather != AllGather::TwoLevel || self.sites.is_some();
        require(has_levels, "cluster.sites", "set for a two-level all-gather", "absent")?;
        let Some(links) = &self.site_links else { return Ok(()) };
        let last_site = self.sites.as_ref().and_then(|(sites, _)| sites.iter().max());
        require(
            last_site.is_some_and(|&site| site < links.len()),
            "cluster.sites",
            format!("numbered from 0, and below the {} that have links", links.len()),
            last_site.map_or("absent".into(), usize::to_string),
        )?;
        links.iter().flatten().try_for_each(|link| {
            check_bandwidth("cluster.bandwidth_matrix", link.bandwidth)?;
            check_duration("cluster.latency_matrix", link.latency)
        })
    }

    fn check_overheads(&self) -> Result<()> {
        let Overheads { seconds, transfer_factor, congestion } = self.overheads;
        check_duration("cluster.overhead", seconds)?;
        let is_sane = (1e-6..=1e6).contains(&transfer_factor);
        require(is_sane, "cluster.transfer_factor", "from 1e-6 to 1e6", transfer_factor)?;
        let is_sane = (0.0..=1e15).contains(&congestion);
        require(is_sane, "cluster.congestion", "from 0 to 1e15 B/s", congestion)?;
        let Some(BackwardOverlap { share, bucket_bytes }) = self.backward_overlap else {
            return Ok(());
        };
        require((0.0..=1.0).contains(&share), "cluster.backward_overlap", "from 0 to 1", share)?;
        let is_size = bucket_bytes.is_finite() && bucket_bytes >= 0.0;
        require(is_size, "cluster.bucket", "finite and 0 or more", bucket_bytes)
    }
}

fn check_bandwidth(key: &str, rate: f64) -> Result<()> {
    require(rate > 0.0, key, "above 0", rate)?;
    let allowed = format_args!("at least {LEAST_BYTES_PER_SECOND:e} B/s");
    require(rate >= LEAST_BYTES_PER_SECOND, key, allowed, format_args!("{rate:?} B/s"))
}

fn check_duration(key: &str, seconds: f64) -> Result<()> {
    let got = format_args!("{seconds:?} s");
    require(seconds.is_finite() && seconds >= 0.0, key, "finite and 0 or more", got)?;
    require(seconds <= LONGEST_SECONDS, key, format_args!("at most {LONGEST_SECONDS:e} s"), got)
}
