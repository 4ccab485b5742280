use manynode_base::settings::{Description, Settings, check};
use manynode_base::{Result, require, settings};
use manynode_train::{
    Aggregation, Collectives, Communication, Compression, Exchange, Fleet, Optimizer,
    OuterOptimizer,
};

use crate::Split;
use crate::parts::fragments::{Fragments, fragmented_round_lengths};
use crate::parts::{Compressor, nesterov, refuse_deadline};

/// The one mean that can be in flight. It is shared, as all state of the fragments is.
const DELTA: &str = "streaming.delta";

settings! {
    /// Streaming DiLoCo (Douillard et al., arXiv 2501.18512). The model is cut into `F` fragments, each
    /// with its own θ and outer state, and one of them is due every `H/F` steps.
    ///
    /// ```text
    /// τ steps before it is due:  start Δ ← mean (θ − θₖ), and train on
    /// when it is due:            θ ← OuterOpt(θ, Δ);  θₖ ← α·θₖ + (1 − α)·θ
    /// ```
    pub struct StreamingDiloco {
        /// Sets H, the steps between two exchanges of one fragment.
        pub sync_every: u64 = 20, check check::at_least_one, tune fragmented_round_lengths();
        /// Sets F.
        fragments: u64 = 4;
        /// Sets how the model is cut.
        pub split: Split = Split::Equal;
        /// Sets τ, the steps that overlap with an exchange.
        pub delay: u64 = 0;
        /// Sets α, the weight of a node's own copy.
        pub mix: f64 = 0.0, check check::share;
        /// Sets the outer optimizer.
        pub outer: OuterOptimizer = nesterov(0.9).into(), takes impl Optimizer + 'static;
        /// Compresses each `θ − θₖ`.
        pub compression: Compression = Compression::default();
        /// Sets what takes the place of the mean.
        pub aggregation: Aggregation = Aggregation::Mean;
    }
}

impl StreamingDiloco {
    /// Each of `fragments` fragments is an equal run, and is due every `sync_every` steps, with τ = 0,
    /// α = 0 and DiLoCo's outer optimizer.
    pub fn new(sync_every: u64, fragments: u64) -> Self {
        Self::default().sync_every(sync_every).fragments(fragments)
    }

    /// The fragment that is due after `step`, if any.
    fn due(&self, step: u64) -> Option<u64> {
        let interval = self.sync_every / self.fragments;
        step.is_multiple_of(interval).then(|| (step / interval - 1) % self.fragments)
    }

    fn parts(&self) -> Fragments {
        Fragments { name: "streaming", count: self.fragments, split: self.split }
    }

    /// Starts `Δ ← mean (θ − θₖ)` for one fragment.
    fn send(&self, index: u64, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let fragment = self.parts().get(index, &fleet.layout());
        let theta = fragment.theta(fleet)?;
        let mut weights = fragment.columns.gather(&fleet.params)?;
        let live = fleet.live_nodes();
        weights.combine(-1.0, 1.0, &theta)?;
        let exchange = Compressor::new(&self.compression, &live, fleet.state.scope(&fragment.name))
            .compress(&mut weights, Exchange::everyone().aggregated(self.aggregation))?;
        network.start_reduced(DELTA, &weights, &exchange, &mut fleet.state)
    }

    /// `θ ← OuterOpt(θ, Δ);  θₖ ← α·θₖ + (1 − α)·θ` for one fragment.
    fn merge(&self, index: u64, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let delta = network.finish_reduced(DELTA, &mut fleet.state)?;
        let fragment = self.parts().get(index, &fleet.layout());
        let round = fleet.step_number().div_ceil(self.sync_every);
        let nodes = Vec::from_iter(fleet.local_nodes());

        fragment.outer_step(fleet, &self.outer, &delta, round)?;
        fragment.mix_into(fleet, &nodes, self.mix)?;
        if self.fragments == 1 && self.mix == 0.0 {
            fleet.note_equal_weights();
        }
        if index + 1 == self.fragments {
            fleet.average_buffers(network, &Exchange::everyone())
        } else {
            Ok(())
        }
    }
}

impl Communication for StreamingDiloco {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")?;
        self.parts().check(self.sync_every, &fleet.layout())?;
        let interval = self.sync_every / self.fragments;
        let allowed = format!("below sync_every / fragments, which is {interval}");
        require(self.delay < interval, "strategy.delay", allowed, self.delay)?;
        self.parts().create(fleet)?;
        refuse_deadline(fleet, "Streaming DiLoCo")
    }

    fn is_due(&self, step: u64) -> bool {
        self.due(step + self.delay).or(self.due(step)).is_some()
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        if let Some(fragment) = self.due(fleet.step_number() + self.delay) {
            self.send(fragment, fleet, network)?;
        }
        self.due(fleet.step_number())
            .map_or(Ok(()), |fragment| self.merge(fragment, fleet, network))
    }

    fn description(&self) -> Description {
        self.describe_settings("streaming-diloco")
    }
}
