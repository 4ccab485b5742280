use manynode_base::settings::{Description, Settings};
use manynode_base::{Result, settings};
use manynode_train::{Aggregation, Collectives, Compression, Exchange, Fleet, Strategy};

use crate::parts::compress_gradients;

settings! {
    /// Distributed data parallel training: every node steps with the mean gradient.
    ///
    /// ```text
    /// g ← mean gₖ;  θₖ ← InnerOpt(θₖ, clip(g))
    /// ```
    ///
    /// The mean counts each node by the terms of its loss, such as its tokens.
    #[derive(Copy, Debug)]
    pub struct Ddp {
        /// Compresses each `gₖ`.
        pub compression: Compression = Compression::default();
        /// Sets what takes the place of the mean.
        pub aggregation: Aggregation = Aggregation::Mean;
    }
}

impl Ddp {
    /// An all-reduce of the gradients in every step.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Strategy for Ddp {
    fn start(&self, _: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let everyone = fleet.weighted_by_terms(Exchange::everyone()).aggregated(self.aggregation);
        let exchange = compress_gradients(fleet, &self.compression, everyone)?;
        fleet.step_with_mean(network, &exchange)
    }

    fn steps_with_mean(&self) -> bool {
        true
    }

    fn describe(&self) -> Description {
        self.describe_settings("ddp")
    }
}
