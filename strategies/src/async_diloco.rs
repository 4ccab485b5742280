use manynode_engine::{
    Asynchronous, Collectives, Compression, Exchange, Fleet, Result, Rows, Strategy, require,
};

use crate::common::{check_rounds, check_share, check_size, refuse_deadline, setters};

const THETA: &str = "async.theta";
/// The weights that each node's round started from.
const ORIGINS: &str = "async.origins";

/// Asynchronous DiLoCo with delayed Nesterov momentum (Liu et al., arXiv 2401.09135). A node takes `H`
/// steps from the server's weights, and sends how far it has moved, Δₖ. For each one as it arrives:
///
/// ```text
/// B ← B + Δₖ;  θ ← θ − η·Δₖ/N
/// on every N-th arrival also:  m ← μ·m + B/N;  θ ← θ − η·μ·m;  B ← 0
/// ```
///
/// With N = 1 it is the naive method, a Nesterov step for each arrival. In this reading no momentum is
/// applied between the N-th arrivals, and a node restarts at once, with no grace period.
#[derive(Clone, Copy, Debug)]
pub struct AsyncDiloco {
    sync_every: u64,
    lr: f64,
    momentum: f64,
    buffer: Option<u64>,
    scale_steps: bool,
    compression: Compression,
}

impl AsyncDiloco {
    /// Rounds of `sync_every` steps, with η 0.7, μ 0.9, and the number of nodes as N.
    pub fn new(sync_every: u64) -> Self {
        Self {
            sync_every,
            lr: 0.7,
            momentum: 0.9,
            buffer: None,
            scale_steps: false,
            compression: Compression::default(),
        }
    }

    setters! {
        /// Sets η.
        lr: f64,
        /// Sets μ.
        momentum: f64,
        /// Sets N.
        buffer: u64,
        /// Gives slower nodes shorter rounds, in proportion to their speed.
        scale_steps: bool,
        /// Compresses each Δₖ.
        compression: Compression,
    }
}

impl Strategy for AsyncDiloco {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        check_rounds(self.sync_every, &self.compression)?;
        check_size("lr", self.lr).and(check_share("momentum", self.momentum))?;
        require(self.buffer != Some(0), "strategy.buffer", "1 or more", 0)?;
        fleet.state.put(THETA, fleet.initial_params()?);
        fleet.state.put(ORIGINS, fleet.params.clone());
        refuse_deadline(fleet, "asynchronous DiLoCo")
    }

    fn step(&self, fleet: &mut Fleet, _: &mut dyn Collectives) -> Result<()> {
        fleet.local_step()
    }

    fn state_rows(&self, nodes: usize) -> usize {
        3 + nodes + self.compression.state_rows(nodes)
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
        let mut delta = fleet.params.row(node)?;
        delta.combine(-1.0, 1.0, &fleet.state.get(ORIGINS)?.row(node)?)?;
        if !self.compression.is_none() {
            // Residuals have a row for each node, so Δ takes the node's row until the reply overwrites it.
            fleet.params.copy_into(&[node], &delta)?;
            let residuals = fleet.state.scope("async");
            self.compression.apply(&mut fleet.params, &[node], residuals, Exchange::everyone())?;
            delta = fleet.params.row(node)?;
        }

        let count = self.buffer.unwrap_or(fleet.nodes() as u64);
        let [lr, momentum, share] =
            [self.lr, self.momentum, 1.0 / count as f64].map(|it| it as f32);
        let mut state = fleet.state.scope("async");
        let [theta, buffer, velocity] = state.buffers(["theta", "buffer", "velocity"], &delta)?;
        buffer.combine(1.0, 1.0, &delta)?;
        theta.combine(1.0, -lr * share, &delta)?;
        if arrival.is_multiple_of(count) {
            velocity.combine(momentum, share, buffer)?;
            theta.combine(1.0, -lr * momentum, velocity)?;
            buffer.combine(0.0, 0.0, &delta)?;
        }
        fleet.note_outer_update();
        Ok(())
    }

    fn reply(&self, fleet: &mut Fleet, node: usize) -> Result<()> {
        let (theta, mut origins) = (self.server_params(fleet)?, fleet.state.take(ORIGINS)?);
        fleet.params.copy_into(&[node], &theta)?;
        origins.copy_into(&[node], &theta)?;
        fleet.state.put(ORIGINS, origins);
        Ok(())
    }

    fn server_params(&self, fleet: &Fleet) -> Result<Rows> {
        fleet.state.get(THETA).cloned()
    }
}
