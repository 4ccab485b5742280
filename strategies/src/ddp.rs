use manynode_engine::{
    Collectives, Compression, Exchange, Fleet, Layout, Result, Strategy, Traffic,
};

use crate::common::compress_gradients;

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
        let exchange = compress_gradients(fleet, &self.compression, Exchange::everyone())?;
        fleet.step_with_mean(network, &exchange)
    }

    fn steps_with_mean(&self) -> bool {
        true
    }

    fn traffic(&self, _: usize, layout: &Layout) -> Option<Traffic> {
        Some(
            Traffic::reduction(
                1,
                layout.width(),
                self.compression.charge(layout.width(), Exchange::everyone()),
            )
            .with_buffers(),
        )
    }

    fn state_rows(&self, nodes: usize) -> usize {
        self.compression.state_rows(nodes)
    }
}
