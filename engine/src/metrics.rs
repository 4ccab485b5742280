use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};

use crate::Result;

/// The state of a run after one logged step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// The steps that each node has taken.
    pub step: u64,
    /// The mean over nodes of this step's loss, before the update.
    pub train_loss: f64,
    /// The inner optimizer's learning rate in this step.
    pub lr: f64,
    /// The mean over nodes of this step's gradient norm.
    pub grad_norm: f64,
    /// The bytes that all nodes together have sent so far.
    pub bytes_sent: u64,
    /// The simulated time at which the last node finished this step.
    pub sim_seconds: f64,
    /// Present when the step was also evaluated.
    pub evaluation: Option<Evaluation>,
}

/// How good the models are and how far apart. Losses need a validation set, and accuracies also a
/// model that counts its correct answers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The validation loss of the mean of the nodes.
    pub val_loss: Option<f64>,
    /// Its accuracy, from 0 to 1.
    pub val_accuracy: Option<f64>,
    /// The validation loss of node 0's own model.
    pub local_val_loss: Option<f64>,
    /// Its accuracy, from 0 to 1.
    pub local_val_accuracy: Option<f64>,
    /// The root mean square of the nodes' Euclidean distances from their mean.
    pub consensus_distance: f64,
    /// The Pearson correlation between two nodes' parameters, averaged over all pairs.
    pub correlation: Option<f64>,
}

/// Hears of each logged step: a logger, a progress bar or a rule for stopping early.
pub trait Observer {
    /// Takes note of a record. `Break` ends the run after this step.
    fn observe(&mut self, record: &Record) -> Result<ControlFlow<()>>;
}

impl<F: FnMut(&Record) -> Result<ControlFlow<()>>> Observer for F {
    fn observe(&mut self, record: &Record) -> Result<ControlFlow<()>> {
        self(record)
    }
}
