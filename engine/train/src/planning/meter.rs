//! Adds up what a plan's steps cost.

use manynode_base::{Result, require};
use manynode_cluster::{Cost, NodeTime, Timing};
use manynode_comm::Network;

use super::Plan;

/// What some steps cost.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Totals {
    pub(super) bytes: f64,
    pub(super) seconds: f64,
    /// The seconds for which a node computes, on average.
    pub(super) computing: f64,
    pub(super) cross_site_bytes: f64,
    /// The steps after which an exchange took time.
    pub(super) exchanges: f64,
    /// The time of those exchanges, whether or not it overlapped with computing.
    pub(super) exchanging: f64,
    /// The work that has counted, in steps of the whole fleet.
    pub(super) counted_steps: f64,
}

impl Totals {
    pub(super) fn plus(self, times: f64, other: Self) -> Self {
        self.combine(other, |own, others| own + times * others)
    }

    pub(super) fn divided_by(self, parts: f64) -> Self {
        self.combine(self, |own, _| own / parts)
    }

    fn combine(self, other: Self, with: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            bytes: with(self.bytes, other.bytes),
            seconds: with(self.seconds, other.seconds),
            computing: with(self.computing, other.computing),
            cross_site_bytes: with(self.cross_site_bytes, other.cross_site_bytes),
            exchanges: with(self.exchanges, other.exchanges),
            exchanging: with(self.exchanging, other.exchanging),
            counted_steps: with(self.counted_steps, other.counted_steps),
        }
    }
}

/// Counts in numbers that a whole run cannot overflow.
#[derive(Default)]
pub(super) struct Meter {
    bytes: u128,
    cross_site_bytes: u128,
    exchanges: u64,
    exchanging: f64,
}

impl Meter {
    /// Must follow each step that has sent anything.
    pub(super) fn count_bytes(&mut self, network: &mut Network, plan: &Plan) -> Result<()> {
        let Cost { bytes, cross_site_bytes, seconds, .. } = network.timing.clock.take_costs();
        self.bytes += u128::from(bytes);
        self.cross_site_bytes += u128::from(cross_site_bytes);
        // A pipeline sends in every step, which is no exchange.
        self.exchanges += u64::from(bytes > 0 && seconds > 0.0);
        self.exchanging += seconds;
        let allowed = "few enough for the bytes of a round to be counted";
        require(bytes < u64::MAX, "params", allowed, plan.layout.width())
    }

    pub(super) fn totals(&self, timing: &Timing, counted_steps: f64) -> Totals {
        let seconds = timing.present();
        let utilisation = NodeTime::utilisation(&timing.node_times(seconds)).unwrap_or(0.0);
        Totals {
            bytes: self.bytes as f64,
            seconds,
            computing: utilisation * seconds,
            cross_site_bytes: self.cross_site_bytes as f64,
            exchanges: self.exchanges as f64,
            exchanging: self.exchanging,
            counted_steps,
        }
    }
}
