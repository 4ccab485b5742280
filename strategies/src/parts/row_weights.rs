//! Sums in which each node counts by its batch, where no collective takes the mean.

use manynode_base::Result;
use manynode_train::{Fleet, Rows};

/// The [`Fleet::batch_weight`] of each of this process's rows, unless all are 1.
pub(crate) struct RowWeights(Option<Vec<f32>>);

impl RowWeights {
    pub(crate) fn of(fleet: &Fleet) -> Self {
        let weights = fleet.local_nodes().map(|node| fleet.batch_weight(node) as f32);
        Self(fleet.has_unequal_batches().then(|| weights.collect()))
    }

    /// `rows ← keep·rows + add·other`, with the `[keep, add]` that follows from each row's weight.
    pub(crate) fn combine(
        &self,
        rows: &mut Rows,
        factors: impl Fn(f32) -> [f32; 2],
        other: &Rows,
    ) -> Result<()> {
        let Some(weights) = &self.0 else {
            let [keep, add] = factors(1.0);
            return Ok(rows.combine(keep, add, other)?);
        };
        Ok(rows.combine_rows(&Vec::from_iter(weights.iter().copied().map(factors)), other)?)
    }
}
