//! Small computations that between them use every kernel.

mod layers;
mod operations;
mod training;

use burn::tensor::Device;
use manynode::{Key, Precision, Result};

/// Each list of numbers is compared by itself, so that a large one does not hide a miss in a small one.
pub(super) type Results = Vec<Vec<f32>>;

pub(super) struct Case {
    pub(super) name: &'static str,
    pub(super) compute: fn(&Device, Precision) -> Result<Results>,
}

impl Case {
    /// Whether it shows a product or an attention by itself, for which a GPU has several kernels.
    pub(super) fn has_families(&self) -> bool {
        layers::MULTIPLYING.iter().any(|case| case.name == self.name)
    }
}

/// Every case, with each of `precisions` that makes a difference to it.
pub(super) fn all(precisions: &[Precision]) -> Vec<(&'static Case, Precision)> {
    let mut cases: Vec<_> = operations::CASES.iter().map(|it| (it, Precision::F32)).collect();
    for &precision in precisions {
        let of_layers = layers::MULTIPLYING.iter().chain(&layers::OTHERS);
        cases.extend(of_layers.chain(&training::CASES).map(|it| (it, precision)));
    }
    cases
}

/// Numbers in `[-1, 1)` that depend on `seed` alone.
fn random_values(seed: u64, len: usize) -> Vec<f32> {
    let key = Key::new(seed).with("check");
    (0..len as u64).map(|index| (2.0 * key.at(index).uniform() - 1.0) as f32).collect()
}
