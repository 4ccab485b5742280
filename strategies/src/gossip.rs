use manynode_base::settings::{Description, SearchRange, Settings, check};
use manynode_base::{Key, Result, choices, settings};
use manynode_train::{Collectives, Communication, Compression, Exchange, Fleet, Route};

use crate::parts::{Compressor, random_pairs, refuse_deadline};

/// The purpose of the key from which pairs are drawn.
const PAIRS: &str = "gossip";

settings! {
    /// Gossip: every `H` steps each node takes the mean of itself and a few neighbours.
    ///
    /// ```text
    /// θₖ ← Σⱼ Wₖⱼ·θⱼ
    /// ```
    ///
    /// `W` is doubly stochastic over the live nodes, so their mean stays as it is. Where batches differ, each
    /// node weighs those that it hears by theirs.
    #[derive(Copy, Debug)]
    pub struct Gossip {
        /// Sets whom each node hears from.
        topology: Topology = Topology::Ring;
        /// Sets the steps between two exchanges.
        pub sync_every: u64 = 1, check check::at_least_one,
            tune SearchRange::one_of([1_u64, 2, 5, 10, 20, 50]).sets_traffic();
        /// Compresses the weights that travel. A node keeps what that takes from its own.
        pub compression: Compression = Compression::default(), read Route::Direct.reader();
    }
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

choices!(Topology { "ring" => Ring, "exponential" => Exponential, "pairs" => Pairs });

impl Gossip {
    /// Gossip after every step.
    pub fn new(topology: Topology) -> Self {
        Self::default().topology(topology)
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
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")?;
        refuse_deadline(fleet, "gossip")
    }

    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.sync_every)
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let live = fleet.live_nodes();
        let round = fleet.step_number() / self.sync_every - 1;
        let hears = self.neighbours(fleet.nodes(), &live, round, fleet.key(PAIRS));
        if live.len() == 2 && self.compression.is_none() {
            fleet.note_equal_weights();
        }
        let compressor = Compressor::new(&self.compression, &live, fleet.state.scope("gossip"));
        compressor.mix(&mut fleet.params, Exchange::everyone(), |rows, exchange| {
            network.gossip(rows, &hears, exchange)
        })
    }

    fn description(&self) -> Description {
        self.describe_settings("gossip")
    }
}
