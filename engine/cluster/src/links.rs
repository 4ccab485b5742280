//! Which link joins which nodes, and how long bytes take on it.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use manynode_base::settings::{Quantity, Rate, Section, Time};
use serde::{Deserialize, Serialize};

use super::{Cluster, Overheads};

/// Those of a data centre.
pub(super) const NEAR_BANDWIDTH: &str = "100 Gbit/s";
pub(super) const NEAR_LATENCY: &str = "10 us";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Link {
    pub(crate) latency: f64,
    #[serde(deserialize_with = "super::or_infinite")]
    pub(crate) bandwidth: f64,
}

impl Link {
    pub(super) const PERFECT: Self = Self { latency: 0.0, bandwidth: f64::INFINITY };

    /// Reads these two keys, whose defaults are those of a data centre.
    pub(super) fn read(
        section: &mut Section,
        bandwidth: &'static str,
        latency: &'static str,
    ) -> Self {
        Self {
            bandwidth: section.get(bandwidth, Quantity::<Rate>::literal(NEAR_BANDWIDTH)).value,
            latency: section.get(latency, Quantity::<Time>::literal(NEAR_LATENCY)).value,
        }
    }

    /// The larger latency and the smaller bandwidth of the two.
    pub(super) fn slower(self, other: Self) -> Self {
        Self {
            latency: self.latency.max(other.latency),
            bandwidth: self.bandwidth.min(other.bandwidth),
        }
    }
}

/// Which of `bandwidth` and `latency` are those of each node's own link, which all its bytes cross. One
/// that is not holds only between sites.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct OwnLinks {
    pub(super) bandwidth: bool,
    latency: bool,
}

impl OwnLinks {
    /// Each is the node's own, unless the links between sites leave that figure to it.
    pub(super) fn beside(site_links: &[Vec<Link>]) -> Self {
        let is_given = |limits: fn(&Link) -> bool| {
            site_links.len() == 1 || site_links.iter().flatten().any(limits)
        };
        Self {
            bandwidth: is_given(|link| link.bandwidth.is_finite()),
            latency: is_given(|link| link.latency > 0.0),
        }
    }

    /// What is left of a node's link for bytes that stay in its site.
    fn inside(self, own: Link) -> Link {
        Link {
            bandwidth: if self.bandwidth { own.bandwidth } else { Link::PERFECT.bandwidth },
            latency: if self.latency { own.latency } else { Link::PERFECT.latency },
        }
    }
}

/// What nodes send to a server or a store, and get from it.
#[derive(Clone, Copy, Debug)]
pub struct Messages {
    /// How many follow each other.
    pub count: u32,
    /// Those that the node sends.
    pub bytes_up: u64,
    pub(crate) bytes_down: u64,
}

impl Messages {
    /// One message from the node.
    pub fn push(bytes: u64) -> Self {
        Self { count: 1, bytes_up: bytes, bytes_down: 0 }
    }

    /// One message to the node.
    pub fn pull(bytes: u64) -> Self {
        Self { count: 1, bytes_up: 0, bytes_down: bytes }
    }

    /// A message and its answer.
    pub fn round_trip(bytes_up: u64, bytes_down: u64) -> Self {
        Self { count: 2, bytes_up, bytes_down }
    }

    /// Those of both directions.
    pub fn bytes(self) -> u64 {
        self.bytes_up.saturating_add(self.bytes_down)
    }
}

/// The site in which a server or a store stands, if sites have links of their own.
const SERVER_SITE: usize = 0;

impl Cluster {
    /// The time of `messages` messages in a row that carry `bytes` in all.
    pub(super) fn seconds_on(&self, link: Link, messages: f64, bytes: f64) -> f64 {
        let Overheads { transfer_factor, congestion, .. } = self.overheads;
        let factor = transfer_factor + congestion / link.bandwidth;
        messages * link.latency + bytes / link.bandwidth * factor
    }

    /// Without sites, each node is one.
    pub(super) fn site_of(&self, node: usize) -> usize {
        self.sites.as_ref().map_or(node, |(sites, _)| sites[node])
    }

    /// The different sites of these nodes, in rising order.
    pub(super) fn sites_of(&self, members: &[usize]) -> Vec<usize> {
        let mut sites: Vec<_> = members.iter().map(|&node| self.site_of(node)).collect();
        sites.sort_unstable();
        sites.dedup();
        sites
    }

    /// The link inside a site, if all these nodes are in one.
    pub(super) fn inner_link(&self, members: &[usize]) -> Option<Link> {
        let (sites, link) = self.sites.as_ref()?;
        members.iter().all(|&node| sites[node] == sites[members[0]]).then_some(*link)
    }

    /// The link among these nodes, whose own links amount to `own`. If they are in several sites, `between`
    /// gives the slowest link that joins those.
    fn path(&self, members: &[usize], own: Link, between: impl FnOnce() -> Link) -> Link {
        match self.inner_link(members) {
            Some(inner) => inner.slower(self.own_links.inside(own)),
            None => own.slower(between()).slower(self.way_out()),
        }
    }

    fn way_out(&self) -> Link {
        Link { bandwidth: self.site_uplink.unwrap_or(f64::INFINITY), ..Link::PERFECT }
    }

    /// The time that the busiest site's uplink takes for streams of `bytes` each, which leave these sites.
    pub(super) fn uplink_seconds(&self, sites: impl Iterator<Item = usize>, bytes: f64) -> f64 {
        if self.site_uplink.is_none() {
            return 0.0;
        }
        let mut streams = BTreeMap::<usize, f64>::new();
        sites.for_each(|site| *streams.entry(site).or_default() += 1.0);
        self.seconds_on(self.way_out(), 0.0, streams.into_values().fold(0.0, f64::max) * bytes)
    }

    fn uplink(&self, node: usize) -> Link {
        Link { latency: self.latency.of(node), bandwidth: self.bandwidth.of(node) }
    }

    fn downlink(&self, node: usize) -> Link {
        let rates = self.download_bandwidth.as_ref().unwrap_or(&self.bandwidth);
        Link { latency: self.latency.of(node), bandwidth: rates.of(node) }
    }

    fn between_sites(&self, from: usize, to: usize) -> Link {
        self.site_links.as_ref().filter(|_| from != to).map_or(Link::PERFECT, |all| all[from][to])
    }

    /// The slowest of the nodes' own links, on which each both sends and receives.
    pub(super) fn slowest_own_link(&self, members: &[usize]) -> Link {
        let both_ways = members.iter().map(|&node| self.uplink(node).slower(self.downlink(node)));
        both_ways.fold(Link::PERFECT, Link::slower)
    }

    /// The slowest link between any two of these nodes.
    pub(super) fn link(&self, members: &[usize]) -> Link {
        self.path(members, self.slowest_own_link(members), || {
            let sites = if self.site_links.is_some() { self.sites_of(members) } else { Vec::new() };
            let links = sites
                .iter()
                .flat_map(|&from| sites.iter().map(move |&to| self.between_sites(from, to)));
            links.fold(Link::PERFECT, Link::slower)
        })
    }

    /// The slowest link of a ring through `members` in their order, who speak for `all`.
    pub(super) fn ring_link(&self, members: &[usize], all: &[usize]) -> Link {
        self.path(members, self.slowest_own_link(all), || {
            let links = self.ring_hops(members).map(|(from, to)| self.between_sites(from, to));
            links.fold(Link::PERFECT, Link::slower)
        })
    }

    /// The sites of each node of a ring and of the next.
    pub(super) fn ring_hops(&self, members: &[usize]) -> impl Iterator<Item = (usize, usize)> {
        let sites = members.iter().map(|&node| self.site_of(node));
        sites.clone().zip(sites.cycle().skip(1))
    }

    /// The link that carries a message one way.
    pub(super) fn one_way_link(&self, from: usize, to: usize) -> Link {
        let own = self.uplink(from).slower(self.downlink(to));
        self.path(&[from, to], own, || self.between_sites(self.site_of(from), self.site_of(to)))
    }

    /// Whether what a node sends to a server or a store leaves its site.
    pub(super) fn is_far_from_server(&self, node: usize) -> bool {
        self.site_links.is_none() || self.site_of(node) != SERVER_SITE
    }

    /// The slowest links from these nodes to a server or a store, and back.
    pub(super) fn server_links(&self, members: &[usize]) -> [Link; 2] {
        let mut up = Link::PERFECT;
        let mut down = Link::PERFECT;
        for &node in members {
            let site = self.site_of(node);
            let inside = self.inner_link(&[node]).filter(|_| !self.is_far_from_server(node));
            let way = |own: Link, between: Link| match inside {
                Some(inner) => inner.slower(self.own_links.inside(own)),
                None => own.slower(between).slower(self.way_out()),
            };
            up = up.slower(way(self.uplink(node), self.between_sites(site, SERVER_SITE)));
            down = down.slower(way(self.downlink(node), self.between_sites(SERVER_SITE, site)));
        }
        [up, down]
    }

    /// The link of a server for the bytes that stay in its site.
    pub(super) fn server_link_inside(&self) -> Link {
        self.own_links.inside(Link { latency: 0.0, bandwidth: self.fastest_bandwidth() })
    }

    fn fastest_bandwidth(&self) -> f64 {
        self.bandwidth.0.iter().copied().fold(0.0, f64::max)
    }
}

/// The one of `senders` that brings bytes to `receivers` best: by its link, and then by its speed.
pub fn best_sender(cluster: &Cluster, senders: &[usize], receivers: &[usize]) -> usize {
    if !cluster.counts_every_link {
        return senders[0];
    }
    let sites = cluster.sites_of(receivers);
    let rank = |node: usize| {
        let own = cluster.slowest_own_link(&[node]);
        let site = cluster.site_of(node);
        [
            f64::from(sites != [site]),
            -own.bandwidth,
            own.latency,
            cluster.step_time.of(node),
            site as f64,
        ]
    };
    let compare = |a: &usize, b: &usize| rank(*a).partial_cmp(&rank(*b)).unwrap_or(Ordering::Equal);
    senders.iter().copied().min_by(compare).unwrap_or(senders[0])
}

/// The time that the slowest of these nodes takes for its own messages to and from a server or a store.
pub fn message_seconds(cluster: &Cluster, members: &[usize], messages: Messages) -> f64 {
    let [up, down] = cluster.server_links(members);
    let count = f64::from(messages.count);
    if up == down {
        return cluster.seconds_on(up, count, messages.bytes() as f64);
    }
    let sends = f64::from(messages.bytes_up > 0);
    cluster.seconds_on(up, sends, messages.bytes_up as f64)
        + cluster.seconds_on(down, count - sends, messages.bytes_down as f64)
}

/// A server's link is as fast as the fastest node's, and as the fastest link into its site.
pub fn server_bandwidth(cluster: &Cluster) -> f64 {
    let fastest_node = cluster.fastest_bandwidth();
    let other_sites = 1..cluster.site_links.as_ref().map_or(0, Vec::len);
    let into_site = other_sites
        .map(|site| cluster.between_sites(site, SERVER_SITE).slower(cluster.way_out()).bandwidth);
    into_site.reduce(f64::max).map_or(fastest_node, |fastest| fastest.min(fastest_node))
}
