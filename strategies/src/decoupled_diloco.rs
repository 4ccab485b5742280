use manynode_base::settings::{Description, SearchRange, Settings, check};
use manynode_base::{Result, require, settings};
use manynode_train::{
    Collectives, Compression, Exchange, Fleet, Layout, Optimizer, OuterOptimizer, Route, Rows,
    StateKind, Strategy, Syncer,
};

use crate::Split;
use crate::parts::fragments::{Fragments, fragmented_round_lengths};
use crate::parts::{nesterov, refuse_deadline};

/// Each learner's Δₖ of a fragment, from its answer until the merge.
const ANSWERS: &str = "answers";

settings! {
    /// Decoupled DiLoCo (Douillard et al., arXiv 2604.21428). Learners step at their own pace and never
    /// wait. Every `H/F` steps of the fastest, a syncer calls for the next of `F` fragments:
    ///
    /// ```text
    /// wait for Δₖ = θ − θₖ from a quorum of learners, and then for a grace period
    /// wₖ ∝ tokensₖ²/stepsₖ since learner k received the fragment, with Σwₖ = 1
    /// Δ ← (Σwₖ·‖Δₖ‖) · unit(Σwₖ·unit(Δₖ)), or for an embedding Σwₖ·Δₖ
    /// θ ← OuterOpt(θ, Δ);  and when θ reaches a learner:  θₖ ← α·θₖ + (1 − α)·θ
    /// ```
    ///
    /// This follows Algorithms 1 and 2 and Appendix D of the paper. Where those leave it open, norms are
    /// taken of each tensor, and a learner answers only if it has stepped on the fragment's latest θ. The
    /// paper adapts the grace period to the slack of the links; here it is a setting. A learner keeps its
    /// batch, so wₖ is in proportion to its steps and to the square of that batch.
    pub struct DecoupledDiloco {
        /// Sets H, the steps between two calls for one fragment.
        pub sync_every: u64 = 20, check check::at_least_one, tune fragmented_round_lengths();
        /// Sets F.
        fragments: u64 = 4;
        /// Sets how the model is cut.
        pub split: Split = Split::Equal;
        /// Sets the learners that a call waits for, if so many are live.
        pub quorum: usize = 1;
        /// Sets the grace period, as a multiple of the mean step time.
        pub grace: f64 = 1.5, check check::non_negative;
        /// Sets whether length and direction are averaged apart. Otherwise Δ is always Σwₖ·Δₖ.
        pub radial: bool = true;
        /// Sets α, the weight of a learner's own copy.
        pub mix: f64 = 0.0, check check::share, tune SearchRange::linear(0.0, 0.8);
        /// Sets the outer optimizer.
        pub outer: OuterOptimizer = nesterov(0.9).into(), takes impl Optimizer + 'static;
        /// Compresses each Δₖ.
        pub compression: Compression = Compression::default(), read Route::Direct.reader();
    }
}

impl DecoupledDiloco {
    /// `fragments` equal fragments, each called for every `sync_every` steps, with a quorum of one and
    /// DiLoCo's outer optimizer.
    pub fn new(sync_every: u64, fragments: u64) -> Self {
        Self::default().sync_every(sync_every).fragments(fragments)
    }

    fn parts(&self) -> Fragments {
        Fragments { name: "decoupled", count: self.fragments, split: self.split }
    }
}

impl Syncer for DecoupledDiloco {
    /// `Δₖ ← θ − θₖ`
    fn upload(&self, fleet: &mut Fleet, index: usize, learners: &[usize]) -> Result<()> {
        let fragment = self.parts().get(index as u64, &fleet.layout());
        let mut deltas = fragment.columns.gather(&fleet.params)?;
        deltas.combine(-1.0, 1.0, &fragment.theta(fleet)?)?;
        let residuals = fleet.state.scope(&fragment.name);
        self.compression.apply(&mut deltas, learners, residuals, Exchange::everyone())?;

        let mut state = fleet.state.scope(&fragment.name);
        let [answers] = state.buffers([ANSWERS], &deltas)?;
        Ok(answers.copy_into(learners, &deltas)?)
    }

    /// `Δ ← merge(Δₖ, wₖ);  θ ← OuterOpt(θ, Δ)`
    fn merge(&self, fleet: &mut Fleet, index: usize, steps: &[u64], round: u64) -> Result<()> {
        let layout = fleet.layout();
        let fragment = self.parts().get(index as u64, &layout);
        let deltas = fleet.state.get(&format!("{}.{ANSWERS}", fragment.name))?;
        let weight =
            |(node, &steps): (usize, &u64)| steps as f64 * fleet.batch_weight(node).powi(2);
        let weights: Vec<_> = steps.iter().enumerate().map(weight).collect();

        let mut delta = deltas.weighted_mean(&weights)?;
        for (tensor, columns) in fragment.tensors(&layout) {
            if self.radial && !tensor.is_embedding_table() {
                let mean = radial_mean(deltas.columns(columns.clone())?, &weights)?;
                delta.set_columns(columns.start, &mean)?;
            }
        }
        fragment.outer_step(fleet, &self.outer, &delta, round)
    }

    /// `θₖ ← α·θₖ + (1 − α)·θ`
    fn download(&self, fleet: &mut Fleet, index: usize, learners: &[usize]) -> Result<()> {
        self.parts().get(index as u64, &fleet.layout()).mix_into(fleet, learners, self.mix)
    }

    fn weights(&self, fleet: &Fleet) -> Result<Rows> {
        self.parts().joined_theta(fleet)
    }

    fn fragment_widths(&self, layout: &Layout) -> Vec<usize> {
        self.parts().all(layout).iter().map(|fragment| fragment.columns.width()).collect()
    }

    fn steps_between_calls(&self) -> u64 {
        self.sync_every / self.fragments
    }

    fn least_answers(&self) -> usize {
        self.quorum
    }

    fn grace_steps(&self) -> f64 {
        self.grace
    }

    fn answer_bytes(&self, width: usize) -> usize {
        self.compression.payload_bytes(width)
    }
}

/// `(Σwₖ·‖Δₖ‖) · unit(Σwₖ·unit(Δₖ))`
fn radial_mean(mut deltas: Rows, weights: &[f64]) -> Result<Rows> {
    let length = deltas.norms()?.weighted_mean(weights)?;
    // Any length serves as the unit, as long as all have the same.
    deltas.set_norms(&length)?;
    let mut mean = deltas.weighted_mean(weights)?;
    mean.set_norms(&length)?;
    Ok(mean)
}

impl Strategy for DecoupledDiloco {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")?;
        let nodes = fleet.nodes();
        let allowed = format!("from 1 to the number of nodes, {nodes}");
        require((1..=nodes).contains(&self.quorum), "strategy.quorum", allowed, self.quorum)?;
        self.parts().check(self.sync_every, &fleet.layout())?;
        self.parts().create(fleet)?;
        for fragment in self.parts().all(&fleet.layout()) {
            fleet.state.declare(&format!("{}.{ANSWERS}", fragment.name), StateKind::PerNode);
        }
        refuse_deadline(fleet, "Decoupled DiLoCo, whose own quorum is `strategy.quorum`,")
    }

    fn step(&self, fleet: &mut Fleet, _: &mut dyn Collectives) -> Result<()> {
        fleet.local_step()
    }

    fn describe(&self) -> Description {
        self.describe_settings("decoupled-diloco")
    }

    fn syncer(&self) -> Option<&dyn Syncer> {
        Some(self)
    }
}
