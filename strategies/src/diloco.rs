use manynode_base::settings::{Description, Settings, check};
use manynode_base::{Result, settings};
use manynode_train::{
    Aggregation, Collectives, Communication, Compression, Fleet, Optimizer, OuterOptimizer, Sgd,
};

use crate::parts::{DeltaCompression, SharedWeights, nesterov, round_lengths};

const NAME: &str = "diloco";

settings! {
    /// DiLoCo (Douillard et al., arXiv 2311.08105). Nodes train alone for `H` steps, and then:
    ///
    /// ```text
    /// Δ ← mean (θ − θₖ)
    /// θ ← OuterOpt(θ, Δ)
    /// θₖ ← θ
    /// ```
    ///
    /// The inner optimizers keep their state from round to round.
    pub struct Diloco {
        /// Sets H, the steps in a round.
        pub sync_every: u64 = 20, check check::at_least_one, tune round_lengths();
        /// Sets the outer optimizer.
        pub outer: OuterOptimizer = nesterov(0.9).into(), takes impl Optimizer + 'static;
        /// Compresses each `θ − θₖ`.
        pub compression: DeltaCompression = DeltaCompression::default(), takes Compression;
        /// Sets what takes the place of the mean.
        pub aggregation: Aggregation = Aggregation::Mean;
    }
}

impl Diloco {
    /// Rounds of `sync_every` steps, with the paper's outer optimizer: SGD at 0.7, with Nesterov
    /// momentum of 0.9.
    pub fn new(sync_every: u64) -> Self {
        Self::default().sync_every(sync_every)
    }

    pub(crate) fn compressing(self, compression: DeltaCompression) -> Self {
        Self { compression, ..self }
    }

    /// The outer optimizer, if one kernel can do all three lines of a round.
    fn fusable_sgd(&self) -> Option<&Sgd> {
        self.outer.as_sgd().filter(|_| self.compression.is_none() && self.aggregation.is_mean())
    }
}

impl Communication for Diloco {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")?;
        SharedWeights::create(NAME, fleet, self.compression)
    }

    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.sync_every)
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        // An outer Adam corrects its bias by the number of the round.
        let round = fleet.step_number() / self.sync_every;
        let mut theta = SharedWeights::of(NAME, fleet, network);
        if let Some(sgd) = self.fusable_sgd() {
            return theta.fused_round(sgd);
        }
        let delta = theta.mean_delta(self.compression, self.aggregation)?;
        theta.outer_step(&self.outer, &delta, round)?;
        theta.copy_to_nodes()
    }

    fn description(&self) -> Description {
        self.describe_settings(NAME)
    }
}
