//! The bytes and the time of each kind of exchange.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{AllGather, AllReduce, Cluster, Link, Messages, message_seconds, server_bandwidth};

/// The kinds of exchange that have a cost formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs, reason = "these are MPI's names")]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    PointToPoint,
    /// Every member pushes its payload to a server, and pulls a reply of this many bytes.
    Server {
        reply: u64,
    },
}

/// What an exchange takes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// Sent by all members together.
    pub bytes: u64,
    /// Those of them that leave a site.
    pub cross_site_bytes: u64,
    /// From its start to its end.
    pub seconds: f64,
    /// Those of them that have passed during the backward pass.
    pub(crate) hidden_seconds: f64,
}

impl Cost {
    fn then(self, next: Self) -> Self {
        Self { seconds: self.seconds + next.seconds, ..self.beside(next) }
    }

    /// Both at the same time.
    fn beside(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            cross_site_bytes: self.cross_site_bytes.saturating_add(other.cross_site_bytes),
            seconds: self.seconds.max(other.seconds),
            hidden_seconds: 0.0,
        }
    }
}

/// A collective among peers, in payloads.
struct Formula {
    /// Those that all members send together.
    copies: u64,
    /// Messages one after another.
    messages: f64,
    /// Payloads one after another.
    payloads: f64,
    is_ring: bool,
}

/// The nodes of an exchange, and those whose links set its pace.
#[derive(Clone, Copy)]
struct Party<'a> {
    members: &'a [usize],
    /// The members, or with one member for each site, all nodes of those sites.
    all: &'a [usize],
}

impl<'a> From<&'a [usize]> for Party<'a> {
    fn from(members: &'a [usize]) -> Self {
        Self { members, all: members }
    }
}

impl Cluster {
    /// The cost of a collective with `payload` bytes from each member.
    pub(crate) fn cost(&self, collective: Collective, members: &[usize], payload: u64) -> Cost {
        let has_sites = self.sites.is_some();
        self.with_overhead(match collective {
            Collective::AllReduce if has_sites && self.all_reduce == AllReduce::TwoLevel => {
                self.two_level_all_reduce(members, payload)
            }
            Collective::AllGather if has_sites && self.all_gather == AllGather::TwoLevel => {
                self.two_level_all_gather(members, payload)
            }
            _ => self.flat_cost(collective, members.into(), payload),
        })
    }

    /// The cost of a payload from each of `senders` to `node`. The busiest of them sends `most_sent`.
    pub(crate) fn gossip_cost(
        &self,
        node: usize,
        senders: &[usize],
        most_sent: u64,
        payload: u64,
    ) -> Cost {
        let members = [senders, &[node]].concat();
        let count = senders.len() as u64;
        let is_far = |&&sender: &&usize| self.site_of(sender) != self.site_of(node);
        let far_senders = senders.iter().filter(is_far).count() as u64;
        let bytes = count.saturating_mul(payload);
        if self.goes_through_store(&members) {
            let stored = self.store_cost(&[node], Messages::round_trip(payload, bytes));
            return self.with_overhead(stored);
        }
        self.with_overhead(Cost {
            bytes,
            cross_site_bytes: far_senders.saturating_mul(payload),
            seconds: self.seconds_on(
                self.link(&members),
                1.0,
                count.max(most_sent) as f64 * payload as f64,
            ),
            hidden_seconds: 0.0,
        })
    }

    /// The time that the busiest uplink takes, either way, if each node gets a payload from those it `hears`.
    pub(crate) fn gossip_on_uplinks(&self, hears: &[Vec<usize>], payload: u64) -> f64 {
        let streams = hears.iter().enumerate().flat_map(|(node, senders)| {
            senders.iter().map(move |&sender| [sender, node].map(|it| self.site_of(it)))
        });
        let crossing = streams.filter(|[from, to]| from != to);
        let at_end =
            |end: usize| self.uplink_seconds(crossing.clone().map(|it| it[end]), payload as f64);
        at_end(0).max(at_end(1))
    }

    fn with_overhead(&self, cost: Cost) -> Cost {
        if cost == Cost::default() {
            return cost;
        }
        Cost { seconds: cost.seconds + self.overheads.seconds, ..cost }
    }

    fn by_site(&self, members: &[usize]) -> Vec<Vec<usize>> {
        let mut by_site = BTreeMap::<_, Vec<_>>::new();
        members.iter().for_each(|&node| by_site.entry(self.site_of(node)).or_default().push(node));
        by_site.into_values().collect()
    }

    /// A ring inside each site, one between their leaders, and a broadcast inside each site.
    fn two_level_all_reduce(&self, members: &[usize], payload: u64) -> Cost {
        let sites = self.by_site(members);
        let inside = self.in_every_site(Collective::AllReduce, &sites, |_| payload);
        if sites.len() == 1 {
            return inside;
        }
        let between = self.cost_between_sites(Collective::AllReduce, &sites, payload);
        let back = self.in_every_site(Collective::Broadcast, &sites, |_| payload);
        inside.then(between).then(back)
    }

    /// Each site gathers its own payloads, the leaders gather those bundles, and each broadcasts the
    /// other sites' inside its own. A payload then enters each other site once.
    fn two_level_all_gather(&self, members: &[usize], payload: u64) -> Cost {
        let sites = self.by_site(members);
        let inside = self.in_every_site(Collective::AllGather, &sites, |_| payload);
        if sites.len() == 1 {
            return inside;
        }
        let bundle = |nodes: usize| payload.saturating_mul(nodes as u64);
        // The largest bundle sets the pace, but only what there is is sent.
        let largest = sites.iter().map(Vec::len).max().unwrap_or(1);
        let paced = self.cost_between_sites(Collective::AllGather, &sites, bundle(largest));
        let sent = |bytes| share_of(bytes, members.len(), largest * sites.len());
        let between = Cost {
            bytes: sent(paced.bytes),
            cross_site_bytes: sent(paced.cross_site_bytes),
            ..paced
        };
        let of_other_sites = |site: &[usize]| bundle(members.len() - site.len());
        let back = self.in_every_site(Collective::Broadcast, &sites, of_other_sites);
        inside.then(between).then(back)
    }

    /// Sites work at the same time.
    fn in_every_site(
        &self,
        collective: Collective,
        sites: &[Vec<usize>],
        payload: impl Fn(&[usize]) -> u64,
    ) -> Cost {
        let cost = |site: &Vec<usize>| self.flat_cost(collective, site[..].into(), payload(site));
        sites.iter().map(cost).fold(Cost::default(), Cost::beside)
    }

    /// Any node may be its site's leader, so the slowest sets the pace, however the nodes are numbered.
    fn cost_between_sites(
        &self,
        collective: Collective,
        sites: &[Vec<usize>],
        payload: u64,
    ) -> Cost {
        let leaders: Vec<_> = sites.iter().map(|site| site[0]).collect();
        let all = if self.counts_every_link { sites.concat() } else { leaders.clone() };
        self.flat_cost(collective, Party { members: &leaders, all: &all }, payload)
    }

    fn flat_cost(&self, collective: Collective, party: Party, payload: u64) -> Cost {
        let Party { members, all } = party;
        let count = members.len() as u64;
        let others = count.saturating_sub(1);
        let n = count as f64;
        let levels = f64::from(count.next_power_of_two().ilog2());
        let ring =
            |copies, messages, payloads| Formula { copies, messages, payloads, is_ring: true };
        let tree =
            |copies, messages, payloads| Formula { copies, messages, payloads, is_ring: false };
        let formula = match collective {
            Collective::Server { reply } => {
                return self.server_cost(members, Messages::round_trip(payload, reply));
            }
            _ if others == 0 => return Cost::default(),
            _ if self.goes_through_store(members) => {
                return self.stored_cost(collective, party, payload);
            }
            Collective::PointToPoint => return self.point_to_point_cost(members, payload),
            Collective::AllReduce if self.all_reduce == AllReduce::Tree => {
                tree(2 * others, 2.0 * levels, 2.0)
            }
            Collective::AllReduce if self.all_reduce == AllReduce::Butterfly => {
                return self.butterfly_cost(members, payload);
            }
            Collective::AllReduce => ring(2 * others, 2.0 * (n - 1.0), 2.0 * (n - 1.0) / n),
            Collective::AllGather => ring(count * others, n - 1.0, n - 1.0),
            Collective::ReduceScatter => ring(others, n - 1.0, (n - 1.0) / n),
            Collective::Broadcast => tree(others, levels, levels),
        };
        let bytes = formula.copies.saturating_mul(payload);
        let link = if formula.is_ring { self.ring_link(members, all) } else { self.link(all) };
        let stream_bytes = formula.payloads * payload as f64;
        // A ring may leave a site several times, and a tree enters each once.
        let hops = self.ring_hops(members).filter(|(from, to)| formula.is_ring && from != to);
        let on_uplink = self.uplink_seconds(hops.map(|(from, _)| from), stream_bytes);
        Cost {
            bytes,
            cross_site_bytes: self.crossing(bytes, members, formula.is_ring),
            seconds: self.seconds_on(link, formula.messages, stream_bytes).max(on_uplink),
            hidden_seconds: 0.0,
        }
    }

    /// Each member sends one slice to every other, and gets that slice's mean back. All streams run at once,
    /// so the busiest link sets the pace.
    fn butterfly_cost(&self, members: &[usize], payload: u64) -> Cost {
        let count = members.len();
        let stream_bytes = 2.0 * payload as f64 / count as f64;
        let carry =
            |link: Link, streams: usize| self.seconds_on(link, 0.0, streams as f64 * stream_bytes);
        let slowest = self.link(members);
        let bytes = (2 * (count as u64 - 1)).saturating_mul(payload);
        let Some((_, inner)) = self.sites else {
            let seconds = 2.0 * slowest.latency + carry(slowest, count - 1);
            return Cost { bytes, cross_site_bytes: bytes, seconds, hidden_seconds: 0.0 };
        };

        let mut latency = slowest.latency;
        let mut transfer = carry(slowest, 1);
        let mut far_streams = 0;
        for site in self.by_site(members) {
            let near = site.len() - 1;
            let far = count - site.len();
            far_streams += site.len() * far;
            if near > 0 {
                latency = latency.max(inner.latency);
            }
            let on_own_link = if self.own_links.bandwidth { near + far } else { far };
            // A link between sites has its rate for each stream, but no node is faster abroad than at home.
            let on_inner_link = if self.site_links.is_some() { near + far } else { near };
            transfer = transfer
                .max(carry(self.slowest_own_link(&site), on_own_link))
                .max(carry(inner, on_inner_link))
                .max(self.uplink_seconds(
                    site.iter().map(|&it| self.site_of(it)),
                    far as f64 * stream_bytes,
                ));
        }
        Cost {
            bytes,
            cross_site_bytes: share_of(bytes, far_streams, count * (count - 1)),
            seconds: 2.0 * latency + transfer,
            hidden_seconds: 0.0,
        }
    }

    /// Those of `bytes` that leave a site. All edges of a ring or a tree carry equally many, and a tree
    /// enters each site once.
    fn crossing(&self, bytes: u64, members: &[usize], is_ring: bool) -> u64 {
        if self.sites.is_none() {
            return bytes;
        }
        if is_ring {
            let hops = self.ring_hops(members).filter(|(from, to)| from != to).count();
            share_of(bytes, hops, members.len())
        } else {
            share_of(bytes, self.sites_of(members).len() - 1, members.len() - 1)
        }
    }

    /// From the first of two nodes to the second.
    fn point_to_point_cost(&self, pair: &[usize], payload: u64) -> Cost {
        Cost {
            bytes: payload,
            cross_site_bytes: if self.inner_link(pair).is_some() { 0 } else { payload },
            seconds: self.seconds_on(self.one_way_link(pair[0], pair[1]), 1.0, payload as f64),
            hidden_seconds: 0.0,
        }
    }

    fn goes_through_store(&self, members: &[usize]) -> bool {
        self.object_store && self.inner_link(members).is_none()
    }

    /// A store only keeps what it is given, so each member fetches every payload that it needs.
    fn stored_cost(&self, collective: Collective, party: Party, payload: u64) -> Cost {
        let Party { members, all } = party;
        let others = members.len() - 1;
        let each = |up, down| {
            let messages = Messages::round_trip(up, down);
            let cost = self.store_cost(members, messages);
            Cost { seconds: cost.seconds.max(message_seconds(self, all, messages)), ..cost }
        };
        match collective {
            Collective::ReduceScatter => {
                let parts = share_of(payload, others, members.len());
                each(parts, parts)
            }
            Collective::Broadcast | Collective::PointToPoint => {
                let upload = self.store_cost(&members[..1], Messages::push(payload));
                upload.then(self.store_cost(&members[1..], Messages::pull(payload)))
            }
            _ => each(payload, payload.saturating_mul(others as u64)),
        }
    }

    /// Each member has these messages, and the store is never the bottleneck.
    fn store_cost(&self, members: &[usize], messages: Messages) -> Cost {
        let far = members.iter().filter(|&&node| self.is_far_from_server(node));
        let far_sites = far.map(|&node| self.site_of(node));
        let on_uplink = self.uplink_seconds(far_sites.clone(), messages.bytes() as f64);
        Cost {
            bytes: messages.bytes().saturating_mul(members.len() as u64),
            cross_site_bytes: messages.bytes().saturating_mul(far_sites.count() as u64),
            seconds: message_seconds(self, members, messages).max(on_uplink),
            hidden_seconds: 0.0,
        }
    }

    /// The server's link carries all members' bytes.
    fn server_cost(&self, members: &[usize], messages: Messages) -> Cost {
        let cost = self.store_cost(members, messages);
        let [up, _] = self.server_links(members);
        let server = Link { bandwidth: server_bandwidth(self), ..up };
        let of_other_sites = self.seconds_on(server, 2.0, cost.cross_site_bytes as f64);
        let of_all = self.seconds_on(self.server_link_inside(), 0.0, cost.bytes as f64);
        Cost { seconds: cost.seconds.max(of_other_sites).max(of_all), ..cost }
    }
}

/// The cost of one node's messages to and from a server.
pub fn message_cost(cluster: &Cluster, node: usize, messages: Messages) -> Cost {
    let cost = cluster.store_cost(&[node], messages);
    Cost { seconds: cost.seconds + f64::from(messages.count) * cluster.overheads.seconds, ..cost }
}

/// `part` must be at most `whole`.
fn share_of(bytes: u64, part: usize, whole: usize) -> u64 {
    (u128::from(bytes) * part as u128 / whole as u128) as u64
}
