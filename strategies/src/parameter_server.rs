use manynode_engine::{
    Asynchronous, Collectives, Compression, Exchange, Fleet, Layout, Result, Rows, Strategy,
    Traffic,
};

use crate::common::{compress_gradients, refuse_deadline, setters};

const THETA: &str = "server.theta";
/// Each node's gradient, from when it is computed until it has reached the server.
const PUSHED: &str = "server.pushed";

/// Training through a parameter server, whose link is the bottleneck. In each step a node pushes its
/// gradient and pulls the weights.
///
/// ```text
/// synchronous:   θ ← InnerOpt(θ, clip(mean gₖ)), which is DDP
/// asynchronous:  θ ← InnerOpt(θ, clip(gₖ)) for each gₖ as it arrives;  θₖ ← θ
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ServerSgd {
    consistency: Consistency,
    compression: Compression,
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

impl ServerSgd {
    /// A server with the run's inner optimizer.
    pub fn new(consistency: Consistency) -> Self {
        Self { consistency, compression: Compression::default() }
    }

    setters! {
        /// Compresses each `gₖ`. Weights come back whole.
        compression: Compression,
    }

    fn is_synchronous(&self) -> bool {
        self.consistency == Consistency::Synchronous
    }
}

impl Strategy for ServerSgd {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.compression.check("strategy.compression")?;
        if self.is_synchronous() {
            return Ok(());
        }
        fleet.state.put(THETA, fleet.initial_params()?);
        fleet.state.put(PUSHED, fleet.params.zeros_like(fleet.params.rows())?);
        refuse_deadline(fleet, "an asynchronous parameter server")
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        if self.is_synchronous() {
            let exchange = compress_gradients(
                fleet,
                &self.compression,
                Exchange::everyone().through_server(),
            )?;
            return fleet.step_with_mean(network, &exchange);
        }
        let (stepping, mut pushed) = (fleet.stepping_nodes(), fleet.state.take(PUSHED)?);
        fleet.clip_gradients()?;
        self.compression.apply(
            &mut fleet.gradients,
            &stepping,
            fleet.state.scope("gradients"),
            Exchange::everyone(),
        )?;
        pushed.copy_into(&fleet.rows_of(&stepping), &fleet.gradients)?;
        fleet.state.put(PUSHED, pushed);
        Ok(())
    }

    fn traffic(&self, _: usize, layout: &Layout) -> Option<Traffic> {
        let exchange =
            self.compression.charge(layout.width(), Exchange::everyone().through_server());
        Some(Traffic::reduction(1, layout.width(), exchange).with_buffers())
    }

    fn state_rows(&self, nodes: usize) -> usize {
        self.compression.state_rows(nodes) + if self.is_synchronous() { 0 } else { 1 + nodes }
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
        let (gradient, mut theta) = (fleet.state.get(PUSHED)?.row(node)?, fleet.state.take(THETA)?);
        fleet.server_step(&mut theta, &gradient, arrival)?;
        fleet.state.put(THETA, theta);
        Ok(())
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
        if let Consistency::Stale(lead) = self.consistency { Some(lead) } else { None }
    }
}
