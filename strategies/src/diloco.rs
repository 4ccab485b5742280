use manynode_engine::{
    Collectives, Communication, Compression, Exchange, Fleet, Layout, Optimizer, Result, Rows,
    TileCompression, Traffic, Update,
};

use crate::common::{check_rounds, mean_delta, nesterov};

const THETA: &str = "diloco.theta";
const OUTER: &str = "diloco.outer";
const TILE_RESIDUAL: &str = "diloco.tiles.residual";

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
    sync_every: u64,
    outer: Box<dyn Optimizer>,
    compression: Compression,
    /// SparseLoCo's reading of `compression`, which then takes its place.
    tiles: Option<TileCompression>,
}

impl Diloco {
    /// Rounds of `sync_every` steps, with the paper's outer optimizer: SGD at 0.7, with Nesterov
    /// momentum of 0.9.
    pub fn new(sync_every: u64) -> Self {
        let outer = Box::new(nesterov(0.9));
        Self { sync_every, outer, compression: Compression::default(), tiles: None }
    }

    /// Sets the outer optimizer.
    #[must_use]
    pub fn outer(self, outer: impl Optimizer + 'static) -> Self {
        Self { outer: Box::new(outer), ..self }
    }

    /// Compresses each `θ − θₖ`.
    #[must_use]
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, tiles: None, ..self }
    }

    /// Applies a top-k compression as SparseLoCo does.
    pub(crate) fn by_tiles(self) -> Self {
        Self { tiles: self.compression.by_tiles(), ..self }
    }

    /// `mean (θ − θₖ)`, compressed. It overwrites the nodes' weights.
    fn delta(
        &self,
        fleet: &mut Fleet,
        theta: &Rows,
        network: &mut dyn Collectives,
    ) -> Result<Rows> {
        // A checkpoint from before SparseLoCo had tiles lacks their residual, and goes on without them.
        let Some(tiles) = self.tiles.filter(|_| fleet.state.get(TILE_RESIDUAL).is_ok()) else {
            let form = (&self.compression, &*fleet.live_nodes(), fleet.state.scope("diloco"));
            return mean_delta(&mut fleet.params, theta, form, network, Exchange::everyone());
        };
        let layout = fleet.layout();
        let mut residual = fleet.state.take(TILE_RESIDUAL)?;
        fleet.params.combine(-1.0, 1.0, theta)?;
        tiles.apply(&mut fleet.params, &mut residual, &layout)?;
        fleet.state.put(TILE_RESIDUAL, residual);
        network.reduced(&fleet.params, &tiles.exchange(&layout))
    }
}

impl Communication for Diloco {
    fn prepare(&self, fleet: &mut Fleet) -> Result<()> {
        if let Some(tiles) = self.tiles {
            check_rounds(self.sync_every, &Compression::default())?;
            tiles.check("strategy")?;
            self.outer.check("strategy")?;
            fleet.state.put(TILE_RESIDUAL, fleet.params.zeros_like(fleet.params.rows())?);
        } else {
            check_rounds(self.sync_every, &self.compression)?;
            self.outer.check("strategy.outer")?;
        }
        fleet.state.put(THETA, fleet.initial_params()?);
        Ok(())
    }

    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.sync_every)
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let everyone = Exchange::everyone();
        let mut theta = fleet.state.take(THETA)?;

        if let Some(sgd) = self.outer.as_sgd().filter(|_| self.compression.is_none()) {
            // The same three lines as below, in one pass over memory.
            let state = fleet.state.scope(OUTER);
            network.outer_step(&mut fleet.params, &mut theta, sgd, state, &everyone)?;
        } else {
            let delta = self.delta(fleet, &theta, network)?;

            let round = fleet.step() / self.sync_every;
            let layout = fleet.layout();
            let lr = self.outer.learning_rate();
            let update = Update::new(&mut theta, &delta, fleet.state.scope(OUTER), lr, round);
            self.outer.update(update.of_model(&layout))?;

            fleet.params.copy_from(&theta)?;
        }
        fleet.state.put(THETA, theta);
        fleet.note_outer_update();
        fleet.average_buffers(network, &everyone)
    }

    fn exchanges(&self, _: usize, layout: &Layout) -> Option<Traffic> {
        let exchange = match self.tiles {
            Some(tiles) => tiles.exchange(layout),
            None => self.compression.charge(layout.width(), Exchange::everyone()),
        };
        Some(Traffic::reduction(self.sync_every, layout.width(), exchange).with_buffers())
    }

    fn kept_rows(&self, nodes: usize) -> usize {
        let outer_moments = if self.outer.as_sgd().is_some() { 1 } else { 2 };
        1 + outer_moments + self.compression.state_rows(nodes)
    }
}
