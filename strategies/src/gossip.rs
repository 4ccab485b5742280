use manynode_engine::{
    Collectives, Communication, Compression, Exchange, Fleet, Key, Layout, Result, Traffic,
    Transfer,
};

use crate::common::{
    check_rounds, mix_compressed, mixing_rows, random_pairs, refuse_deadline, setters,
};

/// The purpose of the key from which pairs are drawn.
const PAIRS: &str = "gossip";

/// Gossip: every `H` steps each node takes the mean of itself and a few neighbours.
///
/// ```text
/// θₖ ← Σⱼ Wₖⱼ·θⱼ
/// ```
///
/// `W` is doubly stochastic over the live nodes, so their mean stays as it is.
#[derive(Clone, Copy, Debug)]
pub struct Gossip {
    topology: Topology,
    sync_every: u64,
    compression: Compression,
}

/// Whom each node hears from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Topology {
    /// The node before it and the one after it.
    Ring,
    /// One node, which is 1, 2, 4, … places ahead in turn.
    Exponential,
    /// One partner, drawn anew each time. With an odd number, one node has none.
    Pairs,
}

impl Gossip {
    /// Gossip after every step.
    pub fn new(topology: Topology) -> Self {
        Self { topology, sync_every: 1, compression: Compression::default() }
    }

    setters! {
        /// Sets the steps between two exchanges.
        sync_every: u64,
        /// Compresses the weights that travel. A node keeps what that takes from its own.
        compression: Compression,
    }

    fn neighbours(&self, nodes: usize, live: &[usize], round: u64, key: Key) -> Vec<Vec<usize>> {
        let mut hears = vec![Vec::new(); nodes];
        let levels = live.len().next_power_of_two().ilog2().max(1);
        let mut distances = match self.topology {
            Topology::Ring => vec![1, live.len() - 1],
            Topology::Exponential => vec![1 << (round % u64::from(levels))],
            Topology::Pairs => return random_pairs(nodes, live, key.at(round)),
        };
        distances.dedup();
        for (place, &node) in live.iter().enumerate() {
            hears[node] =
                distances.iter().map(|distance| live[(place + distance) % live.len()]).collect();
        }
        hears
    }
}

impl Communication for Gossip {
    fn prepare(&self, fleet: &mut Fleet) -> Result<()> {
        check_rounds(self.sync_every, &self.compression)?;
        refuse_deadline(fleet, "gossip")
    }

    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.sync_every)
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let (live, round) = (fleet.live_nodes(), fleet.step() / self.sync_every - 1);
        let hears = self.neighbours(fleet.nodes(), &live, round, fleet.key(PAIRS));
        let form = (&self.compression, &*live, fleet.state.scope("gossip"));
        mix_compressed(&mut fleet.params, form, Exchange::everyone(), |rows, exchange| {
            network.gossip(rows, &hears, exchange)
        })
    }

    fn exchanges(&self, nodes: usize, layout: &Layout) -> Option<Traffic> {
        let gossip = *self;
        let width = layout.width();
        Some(Traffic::varying(self.sync_every, move |step, key| {
            let round = step / gossip.sync_every - 1;
            let hears = gossip.neighbours(nodes, &Vec::from_iter(0..nodes), round, key.with(PAIRS));
            Transfer::gossip(width, gossip.compression.charge(width, Exchange::everyone()), hears)
        }))
    }

    fn kept_rows(&self, nodes: usize) -> usize {
        // The means are made beside the weights.
        nodes + mixing_rows(&self.compression, nodes)
    }
}
