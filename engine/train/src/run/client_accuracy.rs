//! The accuracy of one model on each client's validation examples.

use std::collections::HashMap;

use burn::tensor::{Int, Tensor};
use manynode_base::{Error, Result};

use crate::Spread;

/// Each client's answers so far.
#[derive(Default)]
pub(super) struct ClientTally(HashMap<usize, Answers>);

#[derive(Default)]
struct Answers {
    correct: f64,
    all: usize,
}

impl ClientTally {
    /// Adds a batch whose examples have these `clients`, or none, and in which `hits` of `guesses` guesses
    /// were right. Unless all are of one client, there must be `marks` for each example.
    pub(super) fn add(
        &mut self,
        clients: &[usize],
        hits: f64,
        guesses: usize,
        marks: Option<Tensor<1, Int>>,
    ) -> Result<()> {
        let Some(&first) = clients.first() else { return Ok(()) };
        if clients.iter().all(|&client| client == first) {
            self.count(first, hits, guesses);
            return Ok(());
        }
        let problem = "the model scored one row for one example, but not one for each of several";
        let marks = marks.filter(|marks| marks.dims() == [clients.len()]);
        let marks = marks.ok_or_else(|| Error::Contract(problem.into()))?;
        let marks: Vec<f32> = marks.float().try_into_vec_as().map_err(Error::device)?;
        clients.iter().zip(marks).for_each(|(&client, mark)| self.count(client, mark.into(), 1));
        Ok(())
    }

    fn count(&mut self, client: usize, correct: f64, all: usize) {
        let answers = self.0.entry(client).or_default();
        answers.correct += correct;
        answers.all += all;
    }

    pub(super) fn spread(self) -> Option<Spread> {
        let answered = self.0.into_values().filter(|answers| answers.all > 0);
        Spread::of(answered.map(|answers| answers.correct / answers.all as f64).collect())
    }
}
