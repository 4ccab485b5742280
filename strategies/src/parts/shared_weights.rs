//! The weights θ that all nodes start a round from, and the outer step that changes them.

use manynode_base::Result;
use manynode_base::settings::{Description, Field, Section};
use manynode_train::{
    Aggregation, Collectives, Compression, Exchange, Fleet, Optimizer, OuterOptimizer, Rows,
    TileCompression, Update,
};

use super::Compressor;

/// The form in which each `θ − θₖ` travels. A [`Compression`] converts into it.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeltaCompression {
    flat: Compression,
    /// SparseLoCo's reading of `flat`, which then takes its place.
    tiles: Option<TileCompression>,
}

/// The weights θ, during one exchange. Between exchanges they lie in the fleet's state.
pub struct SharedWeights<'a> {
    name: &'a str,
    fleet: &'a mut Fleet,
    network: &'a mut dyn Collectives,
    is_on_nodes: bool,
}

impl From<Compression> for DeltaCompression {
    fn from(flat: Compression) -> Self {
        Self { flat, tiles: None }
    }
}

impl DeltaCompression {
    /// Applies a top-k compression to each tensor's tiles, as SparseLoCo does.
    pub(crate) fn by_tiles(flat: Compression) -> Self {
        Self { flat, tiles: TileCompression::of(&flat) }
    }

    /// `mean (θ − θₖ)`, with each part in this form. It overwrites the nodes' weights.
    fn mean_delta(
        self,
        aggregation: Aggregation,
        name: &str,
        theta: &Rows,
        fleet: &mut Fleet,
        network: &mut dyn Collectives,
    ) -> Result<Rows> {
        let Self { flat, tiles } = self;
        let residual = tile_residual_of(name);
        // A checkpoint of version 0.1.0 has no residual of tiles, and goes on without them.
        let Some(tiles) = tiles.filter(|_| fleet.state.get(&residual).is_ok()) else {
            let live = fleet.live_nodes();
            let compressor = Compressor::new(&flat, &live, fleet.state.scope(name));
            let everyone = Exchange::everyone().aggregated(aggregation);
            return compressor.mean_delta(&mut fleet.params, theta, network, everyone);
        };
        let layout = fleet.layout();
        fleet.params.combine(-1.0, 1.0, theta)?;
        tiles.apply(&mut fleet.params, fleet.state.get_mut(&residual)?, &layout)?;
        network.reduced(&fleet.params, &tiles.exchange(&layout).aggregated(aggregation))
    }
}

impl Field for DeltaCompression {
    fn read(self, section: &mut Section, key: &'static str) -> Self {
        let flat = section.field(key, self.flat);
        if self.tiles.is_some() { Self::by_tiles(flat) } else { flat.into() }
    }

    fn describe(&self) -> Description {
        self.flat.describe().with("by_tiles", &self.tiles.is_some())
    }

    fn check(&self, key: &str) -> Result<()> {
        match self.tiles {
            // SparseLoCo has these keys in `[strategy]` itself.
            Some(tiles) => tiles.check("strategy"),
            None => self.flat.check(key),
        }
    }
}

impl<'a> SharedWeights<'a> {
    /// Creates θ from the initial weights, with the state that `compression` needs. The names of its
    /// buffers start with `name`.
    pub fn create(
        name: &str,
        fleet: &mut Fleet,
        compression: impl Into<DeltaCompression>,
    ) -> Result<()> {
        if compression.into().tiles.is_some() {
            fleet.state.put(&tile_residual_of(name), fleet.params.zeros_like(fleet.params.rows())?);
        }
        fleet.state.put(&theta_of(name), fleet.initial_params()?);
        Ok(())
    }

    /// The rows of state that they take with this outer optimizer and compression.
    pub fn state_rows(
        outer: &dyn Optimizer,
        compression: impl Into<DeltaCompression>,
        nodes: usize,
    ) -> usize {
        let outer_moments = if outer.as_sgd().is_some() { 1 } else { 2 };
        1 + outer_moments + compression.into().flat.state_rows(nodes)
    }

    /// Those that were created under `name`.
    pub fn of(name: &'a str, fleet: &'a mut Fleet, network: &'a mut dyn Collectives) -> Self {
        Self { name, fleet, network, is_on_nodes: false }
    }

    /// `θ ← OuterOpt(θ, mean (θ − θₖ))` in round number `round`, counted from 1. The nodes' own weights
    /// are unspecified afterwards, until [`copy_to_nodes`](Self::copy_to_nodes).
    pub fn step_with_mean_delta(
        &mut self,
        outer: &OuterOptimizer,
        compression: impl Into<DeltaCompression>,
        aggregation: Aggregation,
        round: u64,
    ) -> Result<()> {
        let compression = compression.into();
        let name = self.name;
        let network = &mut *self.network;
        let scope = format!("{name}.outer");
        // Under plain SGD, one pass over memory takes the mean, steps θ and copies it to the nodes.
        let fused = outer.as_sgd().filter(|_| compression.flat.is_none() && aggregation.is_mean());
        self.fleet.with_state(&theta_of(name), |fleet, theta| {
            if let Some(sgd) = fused {
                let state = fleet.state.scope(&scope);
                let everyone = Exchange::everyone();
                return network.outer_step(
                    &mut fleet.params,
                    theta,
                    sgd.as_outer(),
                    state,
                    &everyone,
                );
            }
            let delta = compression.mean_delta(aggregation, name, theta, fleet, network)?;
            let layout = fleet.layout();
            let state = fleet.state.scope(&scope);
            let update = Update::new(theta, &delta, state, outer.learning_rate(), round);
            outer.step(update.of_model(&layout))
        })?;
        self.is_on_nodes = fused.is_some();
        self.fleet.note_outer_update();
        Ok(())
    }

    /// `θₖ ← θ`. Running statistics, such as BatchNorm's, are averaged with it.
    pub fn copy_to_nodes(self) -> Result<()> {
        let Self { name, fleet, network, is_on_nodes } = self;
        if !is_on_nodes {
            fleet.params.copy_from(fleet.state.get(&theta_of(name))?)?;
        }
        fleet.note_equal_weights();
        fleet.average_buffers(network, &Exchange::everyone())
    }
}

fn theta_of(name: &str) -> String {
    format!("{name}.theta")
}

fn tile_residual_of(name: &str) -> String {
    format!("{name}.tiles.residual")
}
