//! A policy in a safetensors file, with or without its critic.

use std::path::Path;

use manynode_base::Result;
use manynode_control::Normaliser;
use manynode_train::weights::Weights;

use crate::Networks;

/// What a safetensors file or a run's folder holds of a policy.
pub(crate) struct PolicyFile {
    weights: Weights,
    pub(crate) observations: Option<Normaliser>,
    pub(crate) values: Option<Normaliser>,
}

impl PolicyFile {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let weights = Weights::read(path)?;
        let observations = Normaliser::saved_with(&weights, "observations");
        let values = Normaliser::saved_with(&weights, "values");
        Ok(Self { weights, observations, values })
    }

    /// Gives `networks` its weights. If it has no critic, they keep their own.
    pub(crate) fn load_into<N: Networks>(&self, networks: N) -> Result<N> {
        let mut weights = self.weights.clone();
        if !weights.tensors.keys().any(|name| is_of_critic(name)) {
            let own = Weights::of(&networks)?.tensors;
            weights.tensors.extend(own.into_iter().filter(|(name, _)| is_of_critic(name)));
        }
        weights.load_into(networks)
    }
}

/// The weights without those of the module `critic`.
pub fn without_critic(mut weights: Weights) -> Weights {
    weights.tensors.retain(|name, _| !is_of_critic(name));
    weights
}

fn is_of_critic(tensor: &str) -> bool {
    tensor.starts_with("critic.")
}
