use manynode_base::settings::{Description, Field, Section, Settings};
use manynode_base::{Result, settings};
use manynode_train::{
    Asynchronous, Collectives, Compression, Exchange, Fleet, Route, Rows, StateKind, Strategy,
};

use crate::parts::{Compressor, compress_gradients, refuse_deadline};

const THETA: &str = "server.theta";
/// Each node's gradient, from when it is computed until it has reached the server.
const PUSHED: &str = "server.pushed";

settings! {
    /// Training through a parameter server, whose link is the bottleneck. In each step a node pushes its
    /// gradient and pulls the weights.
    ///
    /// ```text
    /// synchronous:   θ ← InnerOpt(θ, clip(mean gₖ)), which is DDP
    /// asynchronous:  θ ← InnerOpt(θ, clip(gₖ)) for each gₖ as it arrives;  θₖ ← θ
    /// ```
    ///
    /// Where batches differ, a gradient that arrives alone is scaled by its own over their mean.
    #[derive(Copy, Debug)]
    pub struct ServerSgd {
        /// Sets how far the nodes may drift apart.
        mode: Consistency = Consistency::Synchronous;
        /// Compresses each `gₖ`. Weights come back whole.
        pub compression: Compression = Compression::default(), read Route::Direct.reader();
    }
}

/// How far the nodes of a parameter server may drift apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Consistency {
    /// All wait for one update.
    Synchronous,
    /// None waits for another.
    Asynchronous,
    /// Asynchronous, but a node's pull waits while it is more than this many steps ahead of the slowest.
    Stale(u64),
}

impl Field for Consistency {
    fn read(self, section: &mut Section, key: &'static str) -> Self {
        let stale = if let Self::Stale(_) = self { self } else { Self::Stale(2) };
        let modes = [("sync", Self::Synchronous), ("async", Self::Asynchronous), ("stale", stale)];
        match section.choice_or(key, self, &modes) {
            Self::Stale(steps) => Self::Stale(section.get("max_staleness", steps)),
            other => other,
        }
    }

    fn describe(&self) -> Description {
        Description::value(format_args!("{self:?}"))
    }
}

impl ServerSgd {
    /// A server with the run's inner optimizer.
    pub fn new(consistency: Consistency) -> Self {
        Self::default().mode(consistency)
    }

    fn is_synchronous(&self) -> bool {
        self.mode == Consistency::Synchronous
    }
}

impl Strategy for ServerSgd {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")?;
        if self.is_synchronous() {
            return Ok(());
        }
        fleet.state.create(THETA, StateKind::Shared, fleet.initial_params()?);
        fleet.state.create(
            PUSHED,
            StateKind::PerNode,
            fleet.params.zeros_like(fleet.params.rows())?,
        );
        refuse_deadline(fleet, "an asynchronous parameter server")
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        if self.is_synchronous() {
            let everyone = fleet.weighted_by_terms(Exchange::everyone().through_server());
            let exchange = compress_gradients(fleet, &self.compression, everyone)?;
            return fleet.step_with_mean(network, &exchange);
        }
        let stepping = fleet.stepping_nodes();
        let rows = fleet.rows_of(&stepping);
        fleet.clip_gradients()?;
        Compressor::new(&self.compression, &stepping, fleet.state.scope("gradients"))
            .compress(&mut fleet.gradients, Exchange::everyone())?;
        Ok(fleet.state.get_mut(PUSHED)?.copy_into(&rows, &fleet.gradients)?)
    }

    fn describe(&self) -> Description {
        self.describe_settings("parameter-server")
    }

    fn asynchronous(&self) -> Option<&dyn Asynchronous> {
        (!self.is_synchronous()).then_some(self)
    }
}

impl Asynchronous for ServerSgd {
    fn round_steps(&self, _: f64) -> u64 {
        1
    }

    fn upload_bytes(&self, width: usize) -> usize {
        self.compression.payload_bytes(width)
    }

    fn receive(&self, fleet: &mut Fleet, node: usize, arrival: u64) -> Result<()> {
        let mut gradient = fleet.state.get(PUSHED)?.row(node)?;
        if fleet.has_unequal_batches() {
            gradient.combine(fleet.batch_weight(node) as f32, 0.0, fleet.state.get(THETA)?)?;
        }
        fleet.with_state(THETA, |fleet, theta| fleet.server_step(theta, &gradient, arrival))
    }

    fn reply(&self, fleet: &mut Fleet, node: usize) -> Result<()> {
        Ok(fleet.params.copy_into(&[node], fleet.state.get(THETA)?)?)
    }

    fn server_params(&self, fleet: &Fleet) -> Result<Rows> {
        fleet.state.get(THETA).cloned()
    }

    fn queues_at_server(&self) -> bool {
        true
    }

    fn max_lead(&self) -> Option<u64> {
        if let Consistency::Stale(lead) = self.mode { Some(lead) } else { None }
    }
}
