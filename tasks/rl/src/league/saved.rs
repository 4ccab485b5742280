//! Scores the mixtures that a league has saved.

use std::path::Path;

use manynode_base::{Error, Result};
use manynode_train::weights::Weights;

use super::League;

/// How close two mixtures are to an equilibrium.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LeagueScore {
    /// What both seats together would gain by best responses.
    pub nash_conv: f64,
    /// What seat 0 wins.
    pub value: f64,
}

/// One seat's policies, end to end, and their weights.
struct Pool {
    policies: Vec<f64>,
    weights: Vec<f64>,
}

impl League {
    /// Scores the mixtures in the folder of a league of this game, or in its `model.safetensors`.
    pub fn score(&self, path: impl AsRef<Path>) -> Result<LeagueScore> {
        let saved = Weights::read(&path)?;
        let policy_len = self.tree.information_states() * self.tree.actions;
        let pool = |seat: usize| {
            Pool::of(&saved, seat)
                .filter(|pool| pool.policies.len() == pool.weights.len() * policy_len)
                .ok_or_else(|| {
                    Error::input(&path, format!("has no pool of seat {seat} for this game"))
                })
        };
        let pools = [pool(0)?, pool(1)?];
        let [first, second] = pools.each_ref().map(|pool| {
            Vec::from_iter(
                pool.weights.iter().copied().zip(pool.policies.chunks(policy_len.max(1))),
            )
        });
        let nash_conv = self.tree.nash_conv([&first, &second]);
        Ok(LeagueScore { nash_conv, value: self.tree.value([&first, &second]) })
    }
}

impl Pool {
    fn of(saved: &Weights, seat: usize) -> Option<Self> {
        let values = |name: &str| {
            Some(saved.tensors.get(&format!("seats.{seat}.{name}"))?.iter::<f64>().collect())
        };
        Some(Self { policies: values("policies")?, weights: values("weights")? })
    }
}
