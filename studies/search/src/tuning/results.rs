//! What a search has come to.

use std::path::{Path, PathBuf};

use manynode_report::{Report, Standing};
use serde::Serialize;
use toml::Table;

use super::files;
use super::trial::{Reading, Status, Trial, winner};

/// What a [`Tuning`](crate::Tuning) has come to.
#[non_exhaustive]
pub struct Tuned {
    /// One for each strategy, the best first; none if it was interrupted.
    pub strategies: Vec<TunedStrategy>,
    /// The runs that confirm the best settings, side by side, if any strategy has some.
    pub report: Option<Report>,
    /// Where its files are.
    pub folder: PathBuf,
    /// Whether it got to its end.
    pub is_complete: bool,
}

/// The best settings of one strategy. Its figures are means over seeds that the search did not see,
/// unless they say otherwise.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TunedStrategy {
    /// Its `strategy.kind`.
    pub strategy: &'static str,
    /// `finished`, or else what became of some of the confirming runs, or of the trials if none ended well.
    pub status: String,
    /// The values that the search chose, under dotted keys.
    pub settings: Table,
    /// The file with which `train` takes them.
    pub config: Option<PathBuf>,
    /// The final validation loss.
    pub val_loss: Option<f64>,
    /// Its sample standard deviation.
    pub val_loss_deviation: Option<f64>,
    /// The simulated time of a whole run.
    pub sim_seconds: Option<f64>,
    /// By all nodes together.
    pub bytes_sent: Option<f64>,
    /// What forming the final model adds to `sim_seconds`.
    pub collection_seconds: Option<f64>,
    /// What it adds to `bytes_sent`.
    pub collection_bytes: Option<f64>,
    /// Until the cluster holds a model with the report's target loss, if every seed reaches that.
    pub seconds_to_target: Option<f64>,
    /// The seeds of those runs.
    pub seeds: Vec<u64>,
    /// The trials of the search. They are fewer than its budget only if its ranges have no more values.
    pub trials: usize,
    /// Those of them that fell behind, and were stopped.
    pub stopped_early: usize,
    /// Those of them that diverged.
    pub diverged: usize,
    /// The last validation loss of the first trial, which has the configured settings.
    pub first_trial_val_loss: Option<f64>,
    /// That of the best trial.
    pub best_trial_val_loss: Option<f64>,
    /// The simulated time at which the first trial ended or reached the target, with the collection.
    pub first_trial_seconds: Option<f64>,
    /// That of the best trial.
    pub best_trial_seconds: Option<f64>,
}

impl TunedStrategy {
    /// `settings` and `standing` are those of the confirming runs.
    pub(super) fn new(
        strategy: &'static str,
        trials: &[Trial],
        settings: Option<Table>,
        standing: Option<&Standing>,
        seeds: &[u64],
        root: &Path,
    ) -> Self {
        let best = winner(trials);
        let count = |status| trials.iter().filter(|trial| trial.status() == Some(status)).count();
        let [first_result, best_result] = [trials.first(), best].map(|trial| trial?.result());
        let of_trials = trials.iter().filter_map(Trial::status).min().unwrap_or(Status::Failed);
        Self {
            strategy,
            status: standing.map_or_else(|| of_trials.name().into(), |it| it.status.clone()),
            settings: settings.unwrap_or_default(),
            config: best.map(|_| files::config_path(root, strategy)),
            val_loss: standing.and_then(|it| it.loss),
            val_loss_deviation: standing.and_then(|it| it.loss_deviation),
            sim_seconds: standing.and_then(|it| it.sim_seconds),
            bytes_sent: standing.and_then(|it| it.bytes_sent),
            collection_seconds: standing.and_then(|it| it.collection_seconds),
            collection_bytes: standing.and_then(|it| it.collection_bytes),
            seconds_to_target: standing.and_then(|it| it.seconds_to_target),
            seeds: best.map(|_| seeds.to_vec()).unwrap_or_default(),
            trials: trials.len(),
            stopped_early: count(Status::StoppedEarly),
            diverged: count(Status::Diverged),
            first_trial_val_loss: first_result.map(|it| it.val_loss),
            best_trial_val_loss: best_result.map(|it| it.val_loss),
            first_trial_seconds: first_result.map(Reading::seconds),
            best_trial_seconds: best_result.map(Reading::seconds),
        }
    }

    /// Less is better.
    pub(super) fn rank(&self, counts_time: bool) -> (bool, f64, f64) {
        let seconds = self.seconds_to_target.filter(|_| counts_time);
        let loss = self.val_loss.filter(|loss| !loss.is_nan());
        (self.status != "finished", seconds.unwrap_or(f64::INFINITY), loss.unwrap_or(f64::INFINITY))
    }
}
