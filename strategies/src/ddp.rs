use manynode_engine::{Collectives, Compression, Exchange, Fleet, Result, Strategy};

/// Distributed data parallel training: every node steps with the mean gradient.
///
/// ```text
/// g ← mean gₖ;  θₖ ← InnerOpt(θₖ, clip(g))
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Ddp {
    compression: Compression,
}

impl Ddp {
    /// An all-reduce of the gradients in every step.
    pub fn new() -> Self {
        Self::default()
    }

    /// Compresses each `gₖ`.
    #[must_use]
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression }
    }
}

impl Strategy for Ddp {
    fn start(&self, _: &mut Fleet) -> Result<()> {
        self.compression.check("strategy.compression")
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        // In a skipped step, a residual would be sent and then thrown away.
        let keeps_residuals = self.compression.state_rows(1) > 0 && fleet.is_step_skipped()?;
        let senders = if keeps_residuals { Vec::new() } else { fleet.live_nodes() };
        let exchange = self.compression.apply(
            &mut fleet.gradients,
            &senders,
            fleet.state.scope("ddp"),
            Exchange::everyone(),
        )?;
        network.all_reduce(&mut fleet.gradients, &exchange)?;
        fleet.average_buffers(network, &exchange)?;
        fleet.local_step()
    }

    fn state_rows(&self, nodes: usize) -> usize {
        self.compression.state_rows(nodes)
    }
}
