use manynode_base::settings::{Description, SearchRange, Settings, check};
use manynode_base::{Result, settings};
use manynode_train::{Collectives, Communication, Compression, Exchange, Fleet, Route, StateKind};

use crate::parts::{Compressor, random_pairs, refuse_deadline, round_lengths};

const NAME: &str = "noloco";
const SLOW: &str = "noloco.slow";
/// The purpose of the key from which pairs are drawn.
const PAIRS: &str = "noloco";

settings! {
    /// NoLoCo (Kolehmainen et al., arXiv 2506.10911). Each node has slow weights φₖ and a momentum δₖ.
    /// Nodes train alone for `H` steps, and then, with means over random pairs:
    ///
    /// ```text
    /// δₖ ← μ·δₖ + η·mean (θⱼ − φⱼ) + γ·(mean φⱼ − φₖ)
    /// φₖ ← φₖ + δₖ;  θₖ ← φₖ
    /// ```
    ///
    /// Both means are linear, so partners send each other one vector, `η·(θⱼ − φⱼ) + γ·φⱼ`.
    #[derive(Copy, Debug)]
    pub struct Noloco {
        /// Sets H, the steps in a round.
        pub sync_every: u64 = 50, check check::at_least_one, tune round_lengths();
        /// Sets η.
        pub lr: f64 = 0.7, check check::non_negative, tune SearchRange::log(0.2, 1.5);
        /// Sets γ.
        pub pull: f64 = 0.7, check check::non_negative, tune SearchRange::linear(0.1, 1.0);
        /// Sets μ.
        pub momentum: f64 = 0.5, check check::share, tune SearchRange::linear(0.0, 0.95);
        /// Compresses the vector that travels. A node keeps what that takes from its own.
        pub compression: Compression = Compression::default(), read Route::Direct.reader();
    }
}

impl Noloco {
    /// Rounds of `sync_every` steps, with η = γ = 0.7 and μ = 0.5.
    pub fn new(sync_every: u64) -> Self {
        Self::default().sync_every(sync_every)
    }
}

impl Communication for Noloco {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")?;
        fleet.state.declare(NAME, StateKind::PerNode);
        fleet.state.put(SLOW, fleet.params.clone());
        refuse_deadline(fleet, "NoLoCo")
    }

    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.sync_every)
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let lr = self.lr as f32;
        let pull = self.pull as f32;
        let live = fleet.live_nodes();
        let partners = random_pairs(fleet.nodes(), &live, fleet.key(PAIRS).at(fleet.step_number()));

        fleet.with_state(SLOW, |fleet, slow| {
            // The nodes' weights start anew below, so their buffer carries the message.
            let message = &mut fleet.params;
            message.combine(lr, pull - lr, slow)?;
            let compressor = Compressor::new(&self.compression, &live, fleet.state.scope(NAME));
            compressor.mix(message, Exchange::everyone(), |rows, exchange| {
                network.gossip(rows, &partners, exchange)
            })?;
            message.combine(1.0, -pull, slow)?;

            let mut state = fleet.state.scope(NAME);
            let [velocity] = state.buffers(["velocity"], slow)?;
            velocity.combine(self.momentum as f32, 1.0, message)?;
            slow.combine(1.0, 1.0, velocity)?;
            Ok(fleet.params.copy_from(slow)?)
        })?;
        fleet.note_outer_update();
        // Two nodes are always each other's partner.
        if fleet.nodes() == 2 && self.compression.is_none() {
            fleet.note_equal_weights();
        }
        Ok(())
    }

    fn description(&self) -> Description {
        self.describe_settings(NAME)
    }
}
