//! The weights θ that all nodes start a round from, and the outer step that changes them.

use manynode_base::Result;
use manynode_base::settings::{Description, Field, Section};
use manynode_train::{
    Aggregation, Collectives, Compression, Exchange, Fleet, OuterOptimizer, Rows, Sgd, StateKind,
    TileCompression, Update,
};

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

    /// Whether values travel as they are.
    pub(crate) fn is_none(self) -> bool {
        self.flat.is_none()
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
        fleet.state.declare(name, StateKind::Shared);
        if compression.into().tiles.is_some() {
            fleet.state.create(
                &tile_residual_of(name),
                StateKind::Residual,
                fleet.params.zeros_like(fleet.params.rows())?,
            );
        }
        fleet.state.put(&theta_of(name), fleet.initial_params()?);
        Ok(())
    }

    /// Those that were created under `name`.
    pub fn of(name: &'a str, fleet: &'a mut Fleet, network: &'a mut dyn Collectives) -> Self {
        Self { name, fleet, network }
    }

    /// `Δ ← mean (θ − θₖ)`, with each `θ − θₖ` compressed. The nodes' own weights are unspecified
    /// afterwards, until [`copy_to_nodes`](Self::copy_to_nodes).
    pub fn mean_delta(
        &mut self,
        compression: impl Into<DeltaCompression>,
        aggregation: Aggregation,
    ) -> Result<Rows> {
        let Self { name, fleet, network } = self;
        let DeltaCompression { flat, tiles } = compression.into();
        fleet.params.combine(-1.0, 1.0, fleet.state.get(&theta_of(name))?)?;
        // A checkpoint of version 0.1.0 has no residual of tiles, and goes on without them.
        let residual = fleet.state.get(&tile_residual_of(name)).ok();
        let exchange = if let Some(tiles) = tiles.filter(|_| residual.is_some()) {
            let layout = fleet.layout();
            tiles.apply(
                &mut fleet.params,
                fleet.state.get_mut(&tile_residual_of(name))?,
                &layout,
            )?;
            tiles.exchange(&layout).aggregated(aggregation)
        } else {
            let live = fleet.live_nodes();
            let everyone = Exchange::everyone().aggregated(aggregation);
            flat.apply(&mut fleet.params, &live, fleet.state.scope(name), everyone)?
        };
        network.reduced(&fleet.params, &exchange)
    }

    /// `θ ← OuterOpt(θ, Δ)` in round number `round`, counted from 1.
    pub fn outer_step(&mut self, outer: &OuterOptimizer, delta: &Rows, round: u64) -> Result<()> {
        let scope = outer_scope_of(self.name);
        let layout = self.fleet.layout();
        self.fleet.note_outer_update();
        self.fleet.with_state(&theta_of(self.name), |fleet, theta| {
            let state = fleet.state.scope(&scope);
            let update = Update::new(theta, delta, state, outer.learning_rate(), round);
            outer.step(update.of_model(&layout))
        })
    }

    /// `θₖ ← θ`. Running statistics, such as BatchNorm's, are averaged with it.
    pub fn copy_to_nodes(self) -> Result<()> {
        self.fleet.params.copy_from(self.fleet.state.get(&theta_of(self.name))?)?;
        self.end_round()
    }

    /// All three in one pass over memory, for a plain mean of whole values and an outer SGD.
    pub fn fused_round(self, sgd: &Sgd) -> Result<()> {
        let scope = outer_scope_of(self.name);
        let network = &mut *self.network;
        self.fleet.note_outer_update();
        self.fleet.with_state(&theta_of(self.name), |fleet, theta| {
            let state = fleet.state.scope(&scope);
            network.outer_step(
                &mut fleet.params,
                theta,
                sgd.as_outer(),
                state,
                &Exchange::everyone(),
            )
        })?;
        self.end_round()
    }

    fn end_round(self) -> Result<()> {
        self.fleet.note_equal_weights();
        self.fleet.average_buffers(self.network, &Exchange::everyone())
    }
}

fn outer_scope_of(name: &str) -> String {
    format!("{name}.outer")
}

fn theta_of(name: &str) -> String {
    format!("{name}.theta")
}

fn tile_residual_of(name: &str) -> String {
    format!("{name}.tiles.residual")
}
