//! How good a saved model is.

use std::collections::BTreeMap;

use manynode_train::Spread;
use serde::Serialize;

/// How good a saved model is.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Scores {
    /// Of a run of `train` or a published model, on a validation set.
    #[non_exhaustive]
    Training {
        /// The size of that set.
        examples: usize,
        /// The mean loss.
        val_loss: Option<f64>,
        /// For a classifier or a language model, the share of right answers.
        val_accuracy: Option<f64>,
        /// That share on each client's examples, if the set has clients.
        #[serde(skip_serializing_if = "Option::is_none")]
        client_accuracy: Option<Spread>,
        /// Further ones, such as `val_loss_NAME` for each source.
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        metrics: BTreeMap<String, f64>,
    },
    /// Of a run of `evolve` or `rl`, in fresh episodes that follow from `seed`.
    #[non_exhaustive]
    Policy {
        /// The number of those.
        episodes: usize,
        /// A player's mean return.
        eval_return: f64,
    },
    /// Of a run of `league`.
    #[non_exhaustive]
    League {
        /// What both seats together would gain by best responses.
        nash_conv: f64,
        /// What seat 0 wins.
        value: f64,
    },
}
