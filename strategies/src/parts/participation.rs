//! Client sampling.

use manynode_engine::settings::{Description, Field, Section, check};
use manynode_engine::{Compression, Exchange, Fleet, Key, Result, Route, Traffic, Transfer};

use super::shuffled;

/// The purpose of the key from which nodes are sampled.
const SAMPLING: &str = "participation";

/// Client sampling: the share of the nodes that works in each round.
#[derive(Clone, Copy, Debug)]
pub struct Participation(f64);

impl From<f64> for Participation {
    fn from(share: f64) -> Self {
        Self(share)
    }
}

impl Field for Participation {
    fn read(self, section: &mut Section, key: &'static str) -> Self {
        Self(section.get(key, self.0))
    }

    fn describe(&self) -> Description {
        self.0.describe()
    }

    fn check(&self, key: &str) -> Result<()> {
        check::positive_share(key, self.0)
    }
}

impl Participation {
    /// All nodes work in every round.
    pub const ALL: Self = Self(1.0);

    /// The share of the nodes that work.
    pub fn share(self) -> f64 {
        self.0
    }

    /// How compressed values travel: sampled nodes talk to a server.
    pub fn route(self) -> Route {
        if self.0 < 1.0 { Route::Direct } else { Route::AllReduce }
    }

    /// Chooses the nodes of the round that starts after the fleet's current step.
    pub fn sample(self, fleet: &mut Fleet) -> Result<()> {
        self.check("strategy.participation")?;
        if self.0 < 1.0 {
            let key = fleet.key(SAMPLING).at(fleet.step());
            let chosen = self.choose(fleet.nodes(), &fleet.live_nodes(), key);
            fleet.set_working_nodes(&chosen);
        }
        Ok(())
    }

    /// This share of `nodes` nodes, out of the live ones, in rising order.
    fn choose(self, nodes: usize, live: &[usize], key: Key) -> Vec<usize> {
        let mut chosen = shuffled(live, key);
        chosen.truncate(((self.0 * nodes as f64).round() as usize).max(1));
        chosen.sort_unstable();
        chosen
    }

    /// The traffic of a mean of `width` values among those nodes, after every `every` steps.
    pub fn traffic(
        self,
        nodes: usize,
        every: u64,
        width: usize,
        compression: &Compression,
    ) -> Traffic {
        let compression = *compression;
        if self.0 >= 1.0 {
            let exchange = compression.charge(width, Exchange::everyone());
            return Traffic::reduction(every, width, exchange).with_buffers();
        }
        let working = move |step: u64, key: Key| {
            let round_start = (step - 1) / every * every;
            self.choose(nodes, &Vec::from_iter(0..nodes), key.with(SAMPLING).at(round_start))
        };
        let transfer = move |step, key| {
            let members = Exchange::among(working(step, key)).through_server();
            Transfer::reduction(width, compression.charge(width, members))
        };
        Traffic::varying(every, transfer).with_buffers().sampled(working)
    }

    /// Sampled nodes have no ring to join, so they go through a server.
    pub fn exchange(self, fleet: &Fleet) -> Exchange {
        if self.0 < 1.0 {
            Exchange::among(fleet.working_nodes()).through_server()
        } else {
            Exchange::everyone()
        }
    }
}
