use manynode_engine::{
    Collectives, Communication, Compression, Exchange, Fleet, Layout, Result, Traffic, Transfer,
};

use crate::common::{
    check_rounds, check_share, check_size, mix_compressed, mixing_rows, random_pairs,
    refuse_deadline, setters,
};

const SLOW: &str = "noloco.slow";
/// The purpose of the key from which pairs are drawn.
const PAIRS: &str = "noloco";

/// NoLoCo (Kolehmainen et al., arXiv 2506.10911). Each node has slow weights φₖ and a momentum δₖ.
/// Nodes train alone for `H` steps, and then, with means over random pairs:
///
/// ```text
/// δₖ ← μ·δₖ + η·mean (θⱼ − φⱼ) + γ·(mean φⱼ − φₖ)
/// φₖ ← φₖ + δₖ;  θₖ ← φₖ
/// ```
///
/// Both means are linear, so partners send each other one vector, `η·(θⱼ − φⱼ) + γ·φⱼ`.
#[derive(Clone, Copy, Debug)]
pub struct Noloco {
    sync_every: u64,
    lr: f64,
    pull: f64,
    momentum: f64,
    compression: Compression,
}

impl Noloco {
    /// Rounds of `sync_every` steps, with η = γ = 0.7 and μ = 0.5.
    pub fn new(sync_every: u64) -> Self {
        Self { sync_every, lr: 0.7, pull: 0.7, momentum: 0.5, compression: Compression::default() }
    }

    setters! {
        /// Sets η.
        lr: f64,
        /// Sets γ.
        pull: f64,
        /// Sets μ.
        momentum: f64,
        /// Compresses the vector that travels. A node keeps what that takes from its own.
        compression: Compression,
    }
}

impl Communication for Noloco {
    fn prepare(&self, fleet: &mut Fleet) -> Result<()> {
        check_rounds(self.sync_every, &self.compression)?;
        check_size("lr", self.lr)
            .and(check_size("pull", self.pull))
            .and(check_share("momentum", self.momentum))?;
        fleet.state.put(SLOW, fleet.params.clone());
        refuse_deadline(fleet, "NoLoCo")
    }

    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.sync_every)
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let [lr, pull, momentum] = [self.lr, self.pull, self.momentum].map(|it| it as f32);
        let live = fleet.live_nodes();
        let partners = random_pairs(fleet.nodes(), &live, fleet.key(PAIRS).at(fleet.step()));
        let (mut slow, message) = (fleet.state.take(SLOW)?, &mut fleet.params);

        message.combine(lr, pull - lr, &slow)?;
        let form = (&self.compression, &*live, fleet.state.scope("noloco"));
        mix_compressed(message, form, Exchange::everyone(), |rows, exchange| {
            network.gossip(rows, &partners, exchange)
        })?;
        message.combine(1.0, -pull, &slow)?;

        let mut state = fleet.state.scope("noloco");
        let [velocity] = state.buffers(["velocity"], &slow)?;
        velocity.combine(momentum, 1.0, message)?;
        slow.combine(1.0, 1.0, velocity)?;

        fleet.params.copy_from(&slow)?;
        fleet.state.put(SLOW, slow);
        fleet.note_outer_update();
        Ok(())
    }

    fn exchanges(&self, nodes: usize, layout: &Layout) -> Option<Traffic> {
        let width = layout.width();
        let exchange = self.compression.charge(width, Exchange::everyone());
        Some(Traffic::varying(self.sync_every, move |step, key| {
            let partners = random_pairs(nodes, &Vec::from_iter(0..nodes), key.with(PAIRS).at(step));
            Transfer::gossip(width, exchange.clone(), partners)
        }))
    }

    fn kept_rows(&self, nodes: usize) -> usize {
        3 * nodes + mixing_rows(&self.compression, nodes)
    }
}
