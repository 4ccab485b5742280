//! Exchanges of compressed values.

use manynode_base::Result;
use manynode_train::{Collectives, Compression, Exchange, Fleet, Rows, Scope};

/// A compression in use in one exchange.
pub struct Compressor<'a> {
    compression: &'a Compression,
    senders: &'a [usize],
    residuals: Scope<'a>,
}

impl<'a> Compressor<'a> {
    /// Compresses the rows of `senders`. With error feedback, what they fail to send stays in `residuals`.
    pub fn new(compression: &'a Compression, senders: &'a [usize], residuals: Scope<'a>) -> Self {
        Self { compression, senders, residuals }
    }

    /// Turns `values` into what a receiver would decode, and returns `exchange` with their cost.
    pub fn compress(self, values: &mut Rows, exchange: Exchange) -> Result<Exchange> {
        self.compression.apply(values, self.senders, self.residuals, exchange)
    }

    /// `mean (θ − θₖ)`, with each `θ − θₖ` compressed. It leaves those in `weights`.
    pub fn mean_delta(
        self,
        weights: &mut Rows,
        theta: &Rows,
        network: &mut dyn Collectives,
        exchange: Exchange,
    ) -> Result<Rows> {
        weights.combine(-1.0, 1.0, theta)?;
        let exchange = self.compress(weights, exchange)?;
        network.reduced(weights, &exchange)
    }

    /// Lets `mix` average weights that have no common origin to take a difference from. Each node keeps
    /// what compression takes from its own, `x ← x − C(x) + mix(C(x))`, so the mean of all stays as it was.
    pub fn mix(
        self,
        weights: &mut Rows,
        exchange: Exchange,
        mix: impl FnOnce(&mut Rows, &Exchange) -> Result<()>,
    ) -> Result<()> {
        if self.compression.is_none() {
            return mix(weights, &exchange);
        }
        let mut sent = weights.clone();
        let exchange = self.compress(&mut sent, exchange)?;
        weights.combine(1.0, -1.0, &sent)?;
        mix(&mut sent, &exchange)?;
        Ok(weights.combine(1.0, 1.0, &sent)?)
    }
}

/// Compresses the live nodes' gradients, and returns `exchange` with their cost.
pub(crate) fn compress_gradients(
    fleet: &mut Fleet,
    compression: &Compression,
    exchange: Exchange,
) -> Result<Exchange> {
    // In a skipped step, a residual would be sent and then thrown away.
    let keeps_residuals = compression.has_error_feedback() && fleet.is_step_skipped()?;
    let senders = if keeps_residuals { Vec::new() } else { fleet.live_nodes() };
    compression.apply(&mut fleet.gradients, &senders, fleet.state.scope("gradients"), exchange)
}
