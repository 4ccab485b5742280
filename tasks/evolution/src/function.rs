use burn::tensor::TensorData;
use manynode_base::Result;
use manynode_base::settings::Description;
use manynode_train::weights::Weights;
use rayon::prelude::*;

use crate::problem::{Problem, Scored, Trial};
use crate::{Members, Objective};

/// A problem with no environment: a function from parameters to a value for each objective.
pub struct Function<F> {
    initial: Vec<f64>,
    objectives: Vec<Objective>,
    function: F,
}

impl<F: Fn(&[f64]) -> Vec<f64> + Send + Sync> Function<F> {
    /// The search starts from `initial`.
    pub fn new(initial: Vec<f64>, objectives: impl Into<Vec<Objective>>, function: F) -> Self {
        Self { initial, objectives: objectives.into(), function }
    }
}

impl<F: Fn(&[f64]) -> Vec<f64> + Send + Sync> Problem for Function<F> {
    fn describe(&self) -> Description {
        Description::default().part("function", Description::unknown())
    }

    fn objectives(&self) -> Vec<Objective> {
        self.objectives.clone()
    }

    fn initial(&self) -> Result<Vec<f64>> {
        Ok(self.initial.clone())
    }

    fn score(&self, members: Members, _: &Trial) -> Result<Vec<Scored>> {
        let score = |params: &[f64]| Scored {
            fitness: (self.function)(params),
            steps: 1,
            ..Scored::default()
        };
        Ok(members.values()?.par_chunks(self.initial.len()).map(score).collect())
    }

    fn weights(&self, params: &[f64]) -> Result<Weights> {
        let mut weights = Weights::default();
        weights.tensors.insert("params".into(), TensorData::new(params.to_vec(), [params.len()]));
        Ok(weights)
    }
}
