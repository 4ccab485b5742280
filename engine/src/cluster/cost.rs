use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{AllReduce, Cluster};

/// The kinds of exchange that have a cost formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Collective {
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

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Cost {
    /// Sent by all members together.
    pub(crate) bytes: u64,
    pub(crate) seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Link {
    pub(crate) latency: f64,
    #[serde(deserialize_with = "super::or_infinite")]
    pub(crate) bandwidth: f64,
}

impl Link {
    /// The time of `messages` messages in a row that carry `bytes` in all.
    pub(crate) fn seconds(self, messages: f64, bytes: f64) -> f64 {
        messages * self.latency + bytes / self.bandwidth
    }
}

impl Cluster {
    /// The slowest of the links by which these nodes reach other sites, or a server.
    pub(crate) fn outer_link(&self, members: &[usize]) -> Link {
        Link {
            latency: members.iter().map(|&node| self.latency.of(node)).fold(0.0, f64::max),
            bandwidth: members
                .iter()
                .map(|&node| self.bandwidth.of(node))
                .fold(f64::INFINITY, f64::min),
        }
    }

    /// The slowest link among these nodes.
    pub(crate) fn link(&self, members: &[usize]) -> Link {
        let inside = self
            .sites
            .as_ref()
            .filter(|(sites, _)| members.iter().all(|&node| sites[node] == sites[members[0]]));
        inside.map_or_else(|| self.outer_link(members), |(_, link)| *link)
    }

    /// The cost of a collective with `payload` bytes from each member.
    pub(crate) fn cost(&self, collective: Collective, members: &[usize], payload: u64) -> Cost {
        match (collective, &self.sites) {
            (Collective::AllReduce, Some((sites, _))) if self.all_reduce == AllReduce::TwoLevel => {
                self.two_levels(sites, members, payload)
            }
            _ => self.flat_cost(collective, members, payload),
        }
    }

    /// A ring inside each site, one between their leaders, and a broadcast inside each site. Sites work
    /// at the same time.
    fn two_levels(&self, sites: &[usize], members: &[usize], payload: u64) -> Cost {
        let mut by_site = BTreeMap::<_, Vec<_>>::new();
        members.iter().for_each(|&node| by_site.entry(sites[node]).or_default().push(node));
        let in_every_site = |collective| {
            let costs = by_site.values().map(|site| self.flat_cost(collective, site, payload));
            costs.fold(Cost::default(), |all, it| Cost {
                bytes: all.bytes.saturating_add(it.bytes),
                seconds: all.seconds.max(it.seconds),
            })
        };
        let leaders: Vec<_> = by_site.values().map(|site| site[0]).collect();
        let mut stages = vec![in_every_site(Collective::AllReduce)];
        if leaders.len() > 1 {
            stages.extend([
                self.flat_cost(Collective::AllReduce, &leaders, payload),
                in_every_site(Collective::Broadcast),
            ]);
        }
        Cost {
            bytes: stages.iter().map(|it| it.bytes).fold(0, u64::saturating_add),
            seconds: stages.iter().map(|it| it.seconds).sum(),
        }
    }

    fn flat_cost(&self, collective: Collective, members: &[usize], payload: u64) -> Cost {
        let count = members.len() as u64;
        let others = (members.len() as u64).saturating_sub(1);
        let n = count as f64;
        let levels = f64::from(count.next_power_of_two().ilog2());
        // Payloads that are sent in all; then messages and payloads one after another.
        let (copies, messages, payloads) = match collective {
            Collective::Server { reply } => {
                return self.server_cost(members, payload.saturating_add(reply));
            }
            _ if others == 0 => return Cost::default(),
            Collective::AllReduce if self.all_reduce == AllReduce::Tree => {
                (2 * others, 2.0 * levels, 2.0)
            }
            Collective::AllReduce => (2 * others, 2.0 * (n - 1.0), 2.0 * (n - 1.0) / n),
            Collective::AllGather => (count * others, n - 1.0, n - 1.0),
            Collective::ReduceScatter => (others, n - 1.0, (n - 1.0) / n),
            Collective::Broadcast => (others, levels, levels),
            Collective::PointToPoint => (1, 1.0, 1.0),
        };
        Cost {
            bytes: copies.saturating_mul(payload),
            seconds: self.link(members).seconds(messages, payloads * payload as f64),
        }
    }

    /// A server's link is as fast as the fastest node's.
    pub(crate) fn server_bandwidth(&self) -> f64 {
        self.bandwidth.0.iter().copied().fold(0.0, f64::max)
    }

    /// The server's link carries all members' bytes.
    fn server_cost(&self, members: &[usize], bytes_each: u64) -> Cost {
        let link = self.outer_link(members);
        let bytes = bytes_each.saturating_mul(members.len() as u64);
        let server = Link { bandwidth: self.server_bandwidth(), ..link };
        Cost {
            bytes,
            seconds: server.seconds(2.0, bytes as f64).max(link.seconds(2.0, bytes_each as f64)),
        }
    }
}
