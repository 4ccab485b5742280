use manynode_control::Normaliser;
use serde::Serialize;

/// A member with its score.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Member {
    /// A value for each objective.
    pub fitness: Vec<f64>,
    /// The generation in which it was the best, or which it survived, counted from 1.
    pub generation: u64,
    /// Its number in that generation.
    pub index: usize,
    /// Its parameters.
    #[serde(skip)]
    pub params: Vec<f64>,
    /// What its observations were standardised by.
    #[serde(skip)]
    pub normaliser: Option<Normaliser>,
}
