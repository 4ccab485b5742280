//! How evenly a mixture of experts spreads a validation set.

use burn::tensor::Tensor;
use manynode_base::{Error, Result};

use crate::metrics::EXPERT_LOAD;

/// Sums the loads of batches.
#[derive(Default)]
pub(super) struct ExpertLoad {
    /// For each expert of each layer, its load in even shares, times the tokens.
    sums: Vec<f64>,
    tokens: usize,
}

impl ExpertLoad {
    /// Adds the [shares](crate::Score::with_expert_load) of a batch of this many tokens.
    pub(super) fn add(&mut self, shares: Tensor<2>, tokens: usize) -> Result<()> {
        let [_, experts] = shares.dims();
        let shares: Vec<f32> = shares.try_into_vec_as().map_err(Error::device)?;
        self.sums.resize(shares.len(), 0.0);
        for (sum, share) in self.sums.iter_mut().zip(shares) {
            *sum += f64::from(share) * (experts * tokens) as f64;
        }
        self.tokens += tokens;
        Ok(())
    }

    /// The loads of the busiest and the idlest expert, by the names of their columns. None if nothing was added.
    pub(super) fn figures(&self) -> impl Iterator<Item = (String, f64)> {
        let loads = || self.sums.iter().map(|sum| sum / self.tokens as f64);
        let extremes = [("max", loads().reduce(f64::max)), ("min", loads().reduce(f64::min))];
        extremes
            .into_iter()
            .filter_map(|(name, load)| Some((format!("{EXPERT_LOAD}{name}"), load?)))
    }
}
