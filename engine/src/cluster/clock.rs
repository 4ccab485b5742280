use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Cluster, Collective};
use crate::{Error, Result};

/// Each node's simulated time, and the bytes sent so far.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Clock {
    now: Vec<f64>,
    /// When each node's link will have carried everything that was given to it.
    link_free: Vec<f64>,
    /// Collectives that run in the background: when each of their members gets the result.
    in_flight: BTreeMap<String, Vec<(usize, f64)>>,
    bytes_sent: u64,
}

impl Clock {
    pub(crate) fn new(nodes: usize) -> Self {
        let zeros = vec![0.0; nodes];
        Self { now: zeros.clone(), link_free: zeros, in_flight: BTreeMap::new(), bytes_sent: 0 }
    }

    pub(crate) fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    /// The time of the node that is furthest along.
    pub(crate) fn seconds(&self) -> f64 {
        self.now.iter().copied().fold(0.0, f64::max)
    }

    /// Lets every node compute one step.
    pub(crate) fn compute(&mut self, cluster: &Cluster) {
        for (node, now) in self.now.iter_mut().enumerate() {
            *now += cluster.step_time.of(node);
        }
    }

    /// Runs a collective from the moment its last member and that member's link are ready. Members
    /// wait for its end, unless it has a `background` name to wait for later.
    pub(crate) fn charge(
        &mut self,
        cluster: &Cluster,
        collective: Collective,
        members: &[usize],
        payload: u64,
        background: Option<&str>,
    ) {
        let cost = cluster.cost(collective, members, payload);
        let ready = members.iter().map(|&node| self.now[node].max(self.link_free[node]));
        let end = ready.fold(0.0, f64::max) + cost.seconds;
        self.bytes_sent = self.bytes_sent.saturating_add(cost.bytes);
        for &node in members {
            self.link_free[node] = end;
            match background {
                Some(name) => self.in_flight.entry(name.to_owned()).or_default().push((node, end)),
                None => self.now[node] = end,
            }
        }
    }

    pub(crate) fn wait(&mut self, name: &str) -> Result<()> {
        let unknown = || Error::Contract(format!("no collective named `{name}` is in flight"));
        for (node, end) in self.in_flight.remove(name).ok_or_else(unknown)? {
            self.now[node] = self.now[node].max(end);
        }
        Ok(())
    }
}
