//! Client sampling.

use manynode_base::Result;
use manynode_base::settings::{Description, Field, Section, check};
use manynode_train::{Exchange, Fleet, Route};

use super::shuffled;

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
    pub(crate) fn route(self) -> Route {
        if self.0 < 1.0 { Route::Direct } else { Route::AllReduce }
    }

    /// Chooses the nodes of the round that starts after the fleet's current step.
    pub fn sample(self, fleet: &mut Fleet) -> Result<()> {
        self.check("strategy.participation")?;
        if self.0 < 1.0 {
            let key = fleet.key("participation").at(fleet.step_number());
            let mut chosen = shuffled(&fleet.live_nodes(), key);
            chosen.truncate(((self.0 * fleet.nodes() as f64).round() as usize).max(1));
            fleet.set_working_nodes(&chosen);
        }
        Ok(())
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
