use manynode_base::settings::{Description, SearchRange, Settings, check};
use manynode_base::{Result, settings};
use manynode_train::{
    Asynchronous, Collectives, Compression, Exchange, Fleet, Route, Rows, StateKind, Strategy,
};

use crate::parts::{refuse_deadline, round_lengths};

const NAME: &str = "async";
const THETA: &str = "async.theta";
/// The weights that each node's round started from.
const ORIGINS: &str = "async.origins";

settings! {
    /// Asynchronous DiLoCo with delayed Nesterov momentum (Liu et al., arXiv 2401.09135). A node takes `H`
    /// steps from the server's weights, and sends how far it has moved, Δₖ. For each one as it arrives:
    ///
    /// ```text
    /// B ← B + Δₖ;  θ ← θ − η·Δₖ/N
    /// on every N-th arrival also:  m ← μ·m + B/N;  θ ← θ − η·μ·m;  B ← 0
    /// ```
    ///
    /// With N = 1 it is the naive method, a Nesterov step for each arrival. In this reading no momentum is
    /// applied between the N-th arrivals, and a node restarts at once, with no grace period. Where batches
    /// differ, each Δₖ is scaled by its own over their mean.
    #[derive(Copy, Debug)]
    pub struct AsyncDiloco {
        /// Sets H, the steps in a round.
        pub sync_every: u64 = 20, check check::at_least_one, tune round_lengths();
        /// Sets η.
        pub lr: f64 = 0.7, check check::non_negative, tune SearchRange::log(0.1, 1.5);
        /// Sets μ.
        pub momentum: f64 = 0.9, check check::share, tune SearchRange::linear(0.0, 0.95);
        /// Gives slower nodes shorter rounds, in proportion to their speed.
        pub scale_steps: bool = false;
        /// Compresses each Δₖ.
        pub compression: Compression = Compression::default(), read Route::Direct.reader();
        /// Sets N.
        pub buffer: Option<u64> = None,
            check |key, arrivals| check::at_least_one(key, arrivals.unwrap_or(1)), takes u64;
    }
}

impl AsyncDiloco {
    /// Rounds of `sync_every` steps, with η 0.7, μ 0.9, and the number of nodes as N.
    pub fn new(sync_every: u64) -> Self {
        Self::default().sync_every(sync_every)
    }

    /// Δₖ of this node, as the server decodes it.
    fn delta(&self, fleet: &mut Fleet, node: usize) -> Result<Rows> {
        let mut delta = fleet.params.row(node)?;
        delta.combine(-1.0, 1.0, &fleet.state.get(ORIGINS)?.row(node)?)?;
        if self.compression.is_none() {
            return Ok(delta);
        }
        // Residuals have a row for each node, so Δ takes the node's row until the reply overwrites it.
        fleet.params.copy_into(&[node], &delta)?;
        let residuals = fleet.state.scope(NAME);
        self.compression.apply(&mut fleet.params, &[node], residuals, Exchange::everyone())?;
        Ok(fleet.params.row(node)?)
    }
}

impl Strategy for AsyncDiloco {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")?;
        fleet.state.declare(NAME, StateKind::Shared);
        fleet.state.put(THETA, fleet.initial_params()?);
        fleet.state.create(ORIGINS, StateKind::PerNode, fleet.params.clone());
        refuse_deadline(fleet, "asynchronous DiLoCo")
    }

    fn step(&self, fleet: &mut Fleet, _: &mut dyn Collectives) -> Result<()> {
        fleet.local_step()
    }

    fn describe(&self) -> Description {
        self.describe_settings("async-diloco")
    }

    fn asynchronous(&self) -> Option<&dyn Asynchronous> {
        Some(self)
    }
}

impl Asynchronous for AsyncDiloco {
    fn round_steps(&self, relative_speed: f64) -> u64 {
        if self.scale_steps {
            (self.sync_every as f64 * relative_speed).round() as u64
        } else {
            self.sync_every
        }
    }

    fn upload_bytes(&self, width: usize) -> usize {
        self.compression.payload_bytes(width)
    }

    fn receive(&self, fleet: &mut Fleet, node: usize, arrival: u64) -> Result<()> {
        let delta = self.delta(fleet, node)?;
        let count = self.buffer.unwrap_or(fleet.nodes() as u64);
        let lr = self.lr as f32;
        let momentum = self.momentum as f32;
        let share = (1.0 / count as f64) as f32;
        let weight = fleet.batch_weight(node) as f32;
        let mut state = fleet.state.scope(NAME);
        let [theta, buffer, velocity] = state.buffers(["theta", "buffer", "velocity"], &delta)?;
        buffer.combine(1.0, weight, &delta)?;
        theta.combine(1.0, -lr * share * weight, &delta)?;
        if arrival.is_multiple_of(count) {
            velocity.combine(momentum, share, buffer)?;
            theta.combine(1.0, -lr * momentum, velocity)?;
            buffer.combine(0.0, 0.0, &delta)?;
        }
        fleet.note_outer_update();
        Ok(())
    }

    fn reply(&self, fleet: &mut Fleet, node: usize) -> Result<()> {
        let theta = self.server_params(fleet)?;
        fleet.params.copy_into(&[node], &theta)?;
        Ok(fleet.state.get_mut(ORIGINS)?.copy_into(&[node], &theta)?)
    }

    fn server_params(&self, fleet: &Fleet) -> Result<Rows> {
        fleet.state.get(THETA).cloned()
    }
}
