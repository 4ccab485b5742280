use burn::tensor::TensorData;
use manynode_engine::weights::Weights;
use manynode_engine::{Result, Rows};
use manynode_tasks::Normaliser;
use rayon::prelude::*;

use crate::Objective;
use crate::problem::{Problem, Scored, Trial};

/// A problem with no environment: a function from parameters to a value for each objective.
pub struct Function<F> {
    initial: Vec<f32>,
    objectives: Vec<Objective>,
    function: F,
}

impl<F: Fn(&[f32]) -> Vec<f64> + Send + Sync> Function<F> {
    /// The search starts from `initial`.
    pub fn new(initial: Vec<f32>, objectives: impl Into<Vec<Objective>>, function: F) -> Self {
        Self { initial, objectives: objectives.into(), function }
    }
}

impl<F: Fn(&[f32]) -> Vec<f64> + Send + Sync> Problem for Function<F> {
    fn objectives(&self) -> Vec<Objective> {
        self.objectives.clone()
    }

    fn initial(&self) -> Result<Vec<f32>> {
        Ok(self.initial.clone())
    }

    fn normaliser(&self) -> Option<Normaliser> {
        None
    }

    fn score(&self, members: &Rows, _: &Trial) -> Result<Vec<Scored>> {
        let score = |params: &[f32]| Scored {
            fitness: (self.function)(params),
            steps: 1,
            ..Scored::default()
        };
        Ok(members.to_vec()?.par_chunks(members.width()).map(score).collect())
    }

    fn weights(&self, params: &[f32]) -> Result<Weights> {
        let mut weights = Weights::default();
        weights.tensors.insert("params".into(), TensorData::new(params.to_vec(), [params.len()]));
        Ok(weights)
    }
}
