//! Parts of a model that are exchanged in turn, each with its own θ and outer state.

use std::ops::Range;

use manynode_base::settings::SearchRange;
use manynode_base::{Result, choices, require};
use manynode_train::{Columns, Fleet, Layout, OuterOptimizer, Rows, Span, StateKind, Update};

/// How a model is cut into fragments.
///
/// A layer is a numbered block, such as `blocks.3`, or else a module with a matrix, such as an
/// embedding. Vectors outside those, such as a final norm's, go with the last layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split {
    /// Equal runs of the parameters, matrices first, which may end inside a tensor.
    Equal,
    /// Runs of whole layers, as equal in number as they can be.
    Sequential,
    /// Layer `i` goes to fragment `i mod F`.
    Strided,
}

choices!(Split { "equal" => Equal, "sequential" => Sequential, "strided" => Strided });

/// The steps in a round that `tune` searches. The default of four fragments divides each.
pub(crate) fn fragmented_round_lengths() -> SearchRange {
    SearchRange::one_of([4_u64, 8, 20, 40, 100]).sets_traffic()
}

/// The fragments of one strategy.
#[derive(Clone, Copy)]
pub(crate) struct Fragments {
    /// The start of the names of their buffers.
    pub(crate) name: &'static str,
    pub(crate) count: u64,
    pub(crate) split: Split,
}

/// One of them.
pub(crate) struct Fragment {
    /// The scope of its buffers.
    pub(crate) name: String,
    pub(crate) columns: Columns,
}

impl Fragments {
    /// Refuses fragments that do not fit the model, or that cannot take turns in a round.
    pub(crate) fn check(self, sync_every: u64, layout: &Layout) -> Result<()> {
        let Self { count, split, .. } = self;
        let fits = sync_every.is_multiple_of(count) && count <= layout.width() as u64;
        let allowed = format!(
            "a divisor of `strategy.sync_every`, which is {sync_every}, and at most the parameters"
        );
        require(fits, "strategy.fragments", allowed, count)?;
        if split == Split::Equal {
            return Ok(());
        }
        let layers = layout.layers().len();
        let allowed = format!("at most the model's {layers} layers under this `strategy.split`");
        require(count <= layers as u64, "strategy.fragments", allowed, count)
    }

    /// Creates each one's θ from the initial weights.
    pub(crate) fn create(self, fleet: &mut Fleet) -> Result<()> {
        fleet.state.declare(self.name, StateKind::Shared);
        let initial = fleet.initial_params()?;
        for fragment in self.all(&fleet.layout()) {
            fleet.state.put(&fragment.theta_name(), fragment.columns.gather(&initial)?);
        }
        Ok(())
    }

    /// The θ of all of them, as one row of the model.
    pub(crate) fn joined_theta(self, fleet: &Fleet) -> Result<Rows> {
        let mut whole = fleet.params.zeros_like(1)?;
        for fragment in self.all(&fleet.layout()) {
            fragment.columns.scatter(&fragment.theta(fleet)?, &mut whole)?;
        }
        Ok(whole)
    }

    pub(crate) fn all(self, layout: &Layout) -> Vec<Fragment> {
        (0..self.count).map(|index| self.get(index, layout)).collect()
    }

    pub(crate) fn get(self, index: u64, layout: &Layout) -> Fragment {
        Fragment { name: format!("{}.{index}", self.name), columns: self.columns(index, layout) }
    }

    fn columns(self, index: u64, layout: &Layout) -> Columns {
        let share = |len: usize| {
            let edge = |index: u64| (len as u64 * index / self.count) as usize;
            edge(index)..edge(index + 1)
        };
        let layers = match self.split {
            Split::Equal => return share(layout.width()).into(),
            Split::Sequential => {
                let layers = layout.layers();
                layers[share(layers.len())].to_vec()
            }
            Split::Strided => {
                let from_first = layout.layers().into_iter().skip(index as usize);
                from_first.step_by(self.count as usize).collect()
            }
        };
        let mut spans = layers.concat();
        spans.sort_by_key(|span| span.columns.start);
        Columns::of(spans)
    }
}

impl Fragment {
    /// Its shared weights θ.
    pub(crate) fn theta(&self, fleet: &Fleet) -> Result<Rows> {
        fleet.state.get(&self.theta_name()).cloned()
    }

    /// The tensors that it has a part of, each with the place of that part in the fragment.
    pub(crate) fn tensors<'a>(&self, layout: &'a Layout) -> Vec<(&'a Span, Range<usize>)> {
        let place = |span: &Span| {
            self.columns.count_below(span.columns.start)..self.columns.count_below(span.columns.end)
        };
        let places = layout.spans().iter().map(|span| (span, place(span)));
        places.filter(|(_, place)| !place.is_empty()).collect()
    }

    /// `θ ← OuterOpt(θ, Δ)` in its round number `round`, counted from 1.
    pub(crate) fn outer_step(
        &self,
        fleet: &mut Fleet,
        outer: &OuterOptimizer,
        delta: &Rows,
        round: u64,
    ) -> Result<()> {
        let matrix_columns = self.columns.count_below(fleet.layout().matrix_columns());
        let scope = format!("{}.outer", self.name);
        fleet.note_outer_update();
        fleet.with_state(&self.theta_name(), |fleet, theta| {
            let state = fleet.state.scope(&scope);
            let mut update = Update::new(theta, delta, state, outer.learning_rate(), round);
            update.matrix_columns = matrix_columns;
            outer.step(update)
        })
    }

    /// `θₖ ← α·θₖ + (1 − α)·θ` on these nodes, where α is `mix`.
    pub(crate) fn mix_into(&self, fleet: &mut Fleet, nodes: &[usize], mix: f64) -> Result<()> {
        let mut factors = vec![[1.0, 0.0]; fleet.params.rows()];
        for row in fleet.rows_of(nodes) {
            factors[row] = [mix as f32, (1.0 - mix) as f32];
        }
        let mut weights = self.columns.gather(&fleet.params)?;
        weights.combine_rows(&factors, &self.theta(fleet)?)?;
        self.columns.scatter(&weights, &mut fleet.params)
    }

    fn theta_name(&self) -> String {
        format!("{}.theta", self.name)
    }
}
