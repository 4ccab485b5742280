use super::{AllReduce, Cluster};

/// The kinds of exchange that have a cost formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    PointToPoint,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Cost {
    /// Sent by all members together.
    pub(crate) bytes: u64,
    pub(crate) seconds: f64,
}

impl Cluster {
    /// The cost of a collective with `payload` bytes from each member, at their slowest link.
    pub(crate) fn cost(&self, collective: Collective, members: &[usize], payload: u64) -> Cost {
        if members.len() < 2 {
            return Cost::default();
        }
        let latency = members.iter().map(|&node| self.latency.of(node)).fold(0.0, f64::max);
        let bandwidth =
            members.iter().map(|&node| self.bandwidth.of(node)).fold(f64::INFINITY, f64::min);
        let (count, others) = (members.len() as u64, members.len() as u64 - 1);
        let (n, levels) = (count as f64, f64::from(count.next_power_of_two().ilog2()));
        // Payloads that are sent in all; then messages and payloads one after another.
        let (copies, messages, payloads) = match (collective, self.all_reduce) {
            (Collective::AllReduce, AllReduce::Ring) => {
                (2 * others, 2.0 * (n - 1.0), 2.0 * (n - 1.0) / n)
            }
            (Collective::AllReduce, AllReduce::Tree) => (2 * others, 2.0 * levels, 2.0),
            (Collective::AllGather, _) => (count * others, n - 1.0, n - 1.0),
            (Collective::ReduceScatter, _) => (others, n - 1.0, (n - 1.0) / n),
            (Collective::Broadcast, _) => (others, levels, levels),
            (Collective::PointToPoint, _) => (1, 1.0, 1.0),
        };
        let seconds = messages * latency + payloads * payload as f64 / bandwidth;
        Cost { bytes: copies.saturating_mul(payload), seconds }
    }
}
