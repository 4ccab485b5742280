use manynode_base::settings::Description;
use manynode_base::{Key, Result};
use manynode_control::Normaliser;
use manynode_train::Rows;
use manynode_train::weights::Weights;

use crate::{Members, Objective};

/// What members are scored by: a [`Function`](crate::Function) or [`Episodes`](crate::Episodes). It is
/// not for implementing.
pub trait Problem: Send + Sync {
    /// What a member is scored on.
    fn objectives(&self) -> Vec<Objective>;
    /// Its settings, under the keys that they have at the top of a configuration.
    fn describe(&self) -> Description;
    /// The parameters to start from.
    fn initial(&self) -> Result<Vec<f64>>;
    /// The normaliser to start from, if it has one.
    fn normaliser(&self) -> Option<Normaliser> {
        None
    }
    /// The episodes that a member plays.
    fn episodes(&self) -> usize {
        0
    }
    /// A member's score must not depend on which others are scored with it.
    fn score(&self, members: Members, trial: &Trial) -> Result<Vec<Scored>>;
    /// The parameters as a file holds them.
    fn weights(&self, params: &[f64]) -> Result<Weights>;
}

/// What all members of a generation are scored under.
pub struct Trial<'a> {
    pub(crate) key: Key,
    /// A row with the width and device of the members.
    pub(crate) like: &'a Rows,
    pub(crate) normaliser: Option<&'a Normaliser>,
    /// In place of the problem's own number.
    pub(crate) episodes: Option<usize>,
}

/// One member's score.
#[derive(Default)]
pub struct Scored {
    pub(crate) fitness: Vec<f64>,
    /// Of its observations, if there is a normaliser.
    pub(crate) tally: Vec<f64>,
    pub(crate) episodes: u64,
    /// A call of a plain function counts as one.
    pub(crate) steps: u64,
    pub(crate) mean_return: Option<f64>,
}
