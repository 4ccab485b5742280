use manynode_engine::{Collectives, Exchange, Fleet, Result, Strategy};

/// Distributed data parallel training: every node steps with the mean gradient.
///
/// ```text
/// g ← mean gₖ;  θₖ ← InnerOpt(θₖ, clip(g))
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Ddp {}

impl Ddp {
    /// An all-reduce of the gradients in every step.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Strategy for Ddp {
    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let everyone = Exchange::everyone();
        network.all_reduce(&mut fleet.gradients, &everyone)?;
        fleet.average_buffers(network, &everyone)?;
        fleet.local_step()
    }
}
