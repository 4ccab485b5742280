use manynode_base::settings::{Description, Settings, check, no_key};
use manynode_base::{Result, settings};
use manynode_train::{
    Collectives, Communication, Compression, Exchange, Fleet, Optimizer, OuterOptimizer, Rows,
    StateKind, Update,
};

use crate::parts::{RowWeights, nesterov, refuse_deadline, round_lengths};

const NAME: &str = "overlapped";
/// Each node's weights at the start of its round.
const ORIGINS: &str = "overlapped.origins";
/// The mean that is in flight.
const MEAN: &str = "overlapped.mean";

settings! {
    /// DiLoCo whose exchange overlaps with the whole next round (Kale et al., arXiv 2502.12996). Each node
    /// has its own φₖ, which its round starts from, and its own outer state. After round t:
    ///
    /// ```text
    /// Δₖᵗ ← φₖ − θₖ;  wait for Δᵗ⁻¹;  start Δᵗ ← mean Δₖᵗ
    /// delayed:  φₖ ← OuterOpt(φₖ, Δᵗ⁻¹)
    /// eager:    φₖ ← OuterOpt(φₖ, Δᵗ⁻¹ + (Δₖᵗ − Δₖᵗ⁻¹)/K)
    /// θₖ ← φₖ
    /// ```
    ///
    /// In this reading the first round has an outer step too, for which all of round 0 is zero; so one eager
    /// node is DiLoCo. Each Δₖ is divided by the K nodes that were live in its own round, or
    /// where batches differ has its share of theirs.
    ///
    /// Most of an outer gradient is a round old, and DiLoCo's outer optimizer then oscillates. So the
    /// default has a rate of 0.35 and a Nesterov momentum of 0.5.
    pub struct OverlappedDiloco {
        /// Sets H, the steps in a round.
        pub sync_every: u64 = 20, check check::at_least_one, tune round_lengths();
        /// Sets the outer optimizer.
        pub outer: OuterOptimizer = nesterov(0.5).lr(0.35).into(), takes impl Optimizer + 'static;
        /// Compresses each Δₖ.
        pub compression: Compression = Compression::default();
        /// In a file, `kind` says this.
        is_eager: bool = true, read no_key;
    }
}

impl OverlappedDiloco {
    /// Eager updates, with rounds of `sync_every` steps.
    pub fn eager(sync_every: u64) -> Self {
        Self::default().sync_every(sync_every)
    }

    /// Delayed updates, with rounds of `sync_every` steps.
    pub fn delayed(sync_every: u64) -> Self {
        Self::eager(sync_every).is_eager(false)
    }

    /// Each node's outer gradient, given each Δₖᵗ and Δᵗ⁻¹.
    fn outer_gradients(&self, deltas: Rows, last_mean: &Rows, fleet: &mut Fleet) -> Result<Rows> {
        let mut gradients = deltas;
        if !self.is_eager {
            gradients.copy_from(last_mean)?;
            return Ok(gradients);
        }
        let of_live: f64 = fleet.live_nodes().into_iter().map(|it| fleet.batch_weight(it)).sum();
        let share = 1.0 / of_live as f32;
        let weights = RowWeights::of(fleet);
        let mut state = fleet.state.scope(NAME);
        let [last_shares] = state.buffers(["shares"], &gradients)?;
        // Δᵗ⁻¹ − Δₖᵗ⁻¹/K + Δₖᵗ/K is added up where the old shares lie, and the new ones take their place.
        last_shares.combine(-1.0, 1.0, last_mean)?;
        weights.combine(last_shares, |weight| [1.0, weight * share], &gradients)?;
        weights.combine(&mut gradients, |weight| [weight * share, 0.0], last_mean)?;
        Ok(std::mem::replace(last_shares, gradients))
    }

    /// `φₖ ← OuterOpt(φₖ, gradients)`
    fn step_origins(&self, gradients: &Rows, round: u64, fleet: &mut Fleet) -> Result<()> {
        let layout = fleet.layout();
        fleet.note_outer_update();
        fleet.with_state(ORIGINS, |fleet, origins| {
            let state = fleet.state.scope("overlapped.outer");
            let update = Update::new(origins, gradients, state, self.outer.learning_rate(), round);
            self.outer.step(update.of_model(&layout))
        })
    }
}

impl Communication for OverlappedDiloco {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")?;
        fleet.state.declare(NAME, StateKind::PerNode);
        fleet.state.put(ORIGINS, fleet.params.clone());
        fleet.state.create(MEAN, StateKind::Shared, fleet.params.zeros_like(1)?);
        refuse_deadline(fleet, "DiLoCo with eager or delayed updates")
    }

    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.sync_every)
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let round = fleet.step_number() / self.sync_every;
        let live = fleet.live_nodes();

        // Δₖᵗ ← φₖ − θₖ
        let mut deltas = fleet.params.clone();
        deltas.combine(-1.0, 1.0, fleet.state.get(ORIGINS)?)?;
        let residuals = fleet.state.scope(NAME);
        let exchange =
            self.compression.apply(&mut deltas, &live, residuals, Exchange::everyone())?;

        // Wait for Δᵗ⁻¹, and start Δᵗ.
        let state = &mut fleet.state;
        let last_mean =
            if round > 1 { network.finish_reduced(MEAN, state)? } else { state.take(MEAN)? };
        network.start_reduced(MEAN, &deltas, &exchange, state)?;

        // φₖ ← OuterOpt(φₖ, …);  θₖ ← φₖ
        let gradients = self.outer_gradients(deltas, &last_mean, fleet)?;
        if !self.is_eager {
            fleet.note_equal_weights();
        }
        self.step_origins(&gradients, round, fleet)?;
        Ok(fleet.params.copy_from(fleet.state.get(ORIGINS)?)?)
    }

    /// Under delayed updates, no node has anything of the last round yet. Each keeps its steps since.
    fn finish(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let round = fleet.step_number() / self.sync_every;
        if self.is_eager || round == 0 {
            return Ok(());
        }
        let last_mean = network.finish_reduced(MEAN, &mut fleet.state)?;
        let gradients = self.outer_gradients(fleet.params.clone(), &last_mean, fleet)?;
        fleet.params.combine(1.0, -1.0, fleet.state.get(ORIGINS)?)?;
        self.step_origins(&gradients, round + 1, fleet)?;
        Ok(fleet.params.combine(1.0, 1.0, fleet.state.get(ORIGINS)?)?)
    }

    fn description(&self) -> Description {
        self.describe_settings(if self.is_eager { "eager-diloco" } else { "delayed-diloco" })
    }
}
