use manynode_engine::{
    Adam, Collectives, Communication, Compression, Fleet, Layout, Optimizer, Result, Traffic,
    Update,
};

use crate::common::{Participation, check_rounds, mean_delta, setters, weighted_by_shard};

const THETA: &str = "fedadam.theta";
/// After this many steps Adam's own bias corrections are 1. FedAdam's, if it has any, scale the rate.
const UNCORRECTED: u64 = u64::MAX;

/// FedAdam (Reddi et al., arXiv 2003.00295). Nodes train alone for `H` steps, and then:
///
/// ```text
/// d ← mean (θₖ − θ), weighted by the sizes of the shards
/// m ← β₁·m + (1 − β₁)·d;  v ← β₂·v + (1 − β₂)·d²
/// θ ← θ + η·c·m / (√v + τ);  θₖ ← θ
/// ```
///
/// In the paper c is 1. With bias correction, as in the authors' code, it is `√(1 − β₂ᵗ)/(1 − β₁ᵗ)` in
/// round t.
#[derive(Clone, Copy, Debug)]
pub struct FedAdam {
    sync_every: u64,
    server: Adam,
    bias_correction: bool,
    participation: Participation,
    compression: Compression,
}

impl FedAdam {
    /// Rounds of `sync_every` steps, with η 0.01, betas 0.9 and 0.99, and τ 1e-3.
    pub fn new(sync_every: u64) -> Self {
        let server = Adam::new(0.01).betas([0.9, 0.99]).eps(1e-3);
        Self {
            sync_every,
            server,
            bias_correction: false,
            participation: Participation(1.0),
            compression: Compression::default(),
        }
    }

    setters! {
        /// Sets η, the betas, and τ as its `eps`.
        server: Adam,
        /// Sets whether c corrects for the moments' start at zero; by default it does not.
        bias_correction: bool,
        /// Lets only this share of the nodes, drawn anew each round, work and report.
        participation: f64,
        /// Compresses each `θₖ − θ`.
        compression: Compression,
    }
}

impl Communication for FedAdam {
    fn prepare(&self, fleet: &mut Fleet) -> Result<()> {
        check_rounds(self.sync_every, &self.compression)?;
        self.server.check("strategy")?;
        fleet.state.put(THETA, fleet.initial_params()?);
        self.participation.sample(fleet)
    }

    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.sync_every)
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let exchange = weighted_by_shard(self.participation.exchange(fleet), fleet);
        let mut theta = fleet.state.take(THETA)?;

        let form = (&self.compression, &*fleet.working_nodes(), fleet.state.scope("fedadam"));
        let delta = mean_delta(&mut fleet.params, &theta, form, network, exchange.clone())?;
        let mut lr = self.server.learning_rate();
        if self.bias_correction {
            lr *= self.server.bias_correction(fleet.step() / self.sync_every);
        }
        let state = fleet.state.scope("fedadam.server");
        self.server.update(Update::new(&mut theta, &delta, state, lr, UNCORRECTED))?;
        fleet.params.copy_from(&theta)?;

        fleet.state.put(THETA, theta);
        fleet.note_outer_update();
        fleet.average_buffers(network, &exchange)?;
        self.participation.sample(fleet)
    }

    fn exchanges(&self, nodes: usize, layout: &Layout) -> Option<Traffic> {
        Some(self.participation.traffic(nodes, self.sync_every, layout.width(), &self.compression))
    }

    fn kept_rows(&self, nodes: usize) -> usize {
        3 + self.compression.state_rows(nodes)
    }
}
