//! Trains a trial, and stops it once it has reached the target or has fallen behind.

use std::ops::ControlFlow;

use manynode_base::{Error, Result};
use manynode_experiment::{Controls, Notice};
use manynode_train::{Observer, Record, Resumed, TrainingRun};

use super::objective::Objective;
use super::trial::{Outcome, Reading, Status, Trial, winner};

/// No trial is judged by its loss before this share of its steps, since a high rate often starts badly.
const GRACE: f64 = 1.0 / 3.0;

/// Trains `run`, and judges it by the `earlier` trials of its search. `None` if it was interrupted.
pub(super) fn train(
    run: &mut TrainingRun,
    label: &str,
    objective: Objective,
    earlier: &[Trial],
    controls: Controls,
) -> Result<Option<Outcome>> {
    let steps = run.workflow.steps_in_all();
    let mut listener = controls.listener(label);
    listener(Notice::Started { resumed: &Resumed::default(), steps });
    let mut referee = Referee {
        objective,
        earlier,
        leader: winner(earlier),
        steps,
        controls,
        listener,
        curve: Vec::new(),
        quickest: None,
        verdict: None,
    };
    let status = match run.train(&mut [&mut referee]) {
        // A run that makes up for lost work has more steps than it began with.
        Ok(summary) if summary.steps == run.workflow.steps_in_all() => {
            referee.verdict.filter(|it| *it != Status::StoppedEarly).or(Some(Status::Finished))
        }
        Ok(_) => referee.verdict,
        Err(Error::Diverged { .. }) => Some(Status::Diverged),
        Err(Error::NoNodeLeft { .. }) => Some(Status::Failed),
        Err(error) => return Err(error),
    };
    Ok(status.map(|status| referee.outcome(status)))
}

struct Referee<'a> {
    objective: Objective,
    earlier: &'a [Trial],
    leader: Option<&'a Trial>,
    steps: u64,
    controls: Controls,
    listener: Box<dyn FnMut(Notice)>,
    curve: Vec<Reading>,
    /// The place in the curve of the model that reaches the target and is there soonest.
    quickest: Option<usize>,
    verdict: Option<Status>,
}

impl Referee<'_> {
    /// While a model that reaches the target would be collected, a later one may need no collection.
    fn judge(&mut self, reading: Reading) -> Option<Status> {
        let is_sooner = self.quickest.is_none_or(|at| reading.seconds() < self.curve[at].seconds());
        if is_sooner
            && matches!(self.objective, Objective::TimeTo(target) if reading.val_loss <= target)
        {
            self.quickest = Some(self.curve.len());
        }
        self.curve.push(reading);
        match self.quickest {
            Some(at) => {
                (reading.sim_seconds >= self.curve[at].seconds()).then_some(Status::ReachedTarget)
            }
            None => self.is_behind(&reading).then_some(Status::StoppedEarly),
        }
    }

    /// A trial that has reached the target ends there, whatever became of it afterwards.
    fn outcome(mut self, status: Status) -> Outcome {
        let Some(at) = self.quickest else { return Outcome { status, curve: self.curve } };
        self.curve.truncate(at + 1);
        Outcome { status: Status::ReachedTarget, curve: self.curve }
    }

    /// Whether it can no longer be the quickest, or has a higher loss than both the leader and the
    /// median trial had at this point.
    fn is_behind(&self, reading: &Reading) -> bool {
        let Some(leader) = self.leader else { return false };
        if leader.status() == Some(Status::ReachedTarget) {
            return leader.result().is_some_and(|best| reading.sim_seconds > best.seconds());
        }
        let mut losses: Vec<_> =
            self.earlier.iter().filter_map(|trial| trial.loss_at(reading.progress)).collect();
        losses.sort_by(f64::total_cmp);
        let is_above = |loss: Option<f64>| loss.is_some_and(|loss| reading.val_loss > loss);
        reading.progress >= GRACE
            && is_above(leader.loss_at(reading.progress))
            && is_above(losses.get(losses.len() / 2).copied())
    }
}

impl Observer for Referee<'_> {
    fn observe(&mut self, record: &Record) -> Result<ControlFlow<()>> {
        let Record { step, sim_seconds, bytes_sent, collection_seconds, collection_bytes, .. } =
            *record;
        match record.evaluation.as_ref().and_then(|evaluation| evaluation.val_loss) {
            Some(val_loss) if val_loss.is_finite() => {
                let progress = step as f64 / self.steps as f64;
                let reading = Reading {
                    step,
                    progress,
                    val_loss,
                    sim_seconds,
                    bytes_sent,
                    collection_seconds,
                    collection_bytes,
                };
                self.verdict = self.judge(reading);
            }
            Some(_) => self.verdict = Some(Status::Diverged),
            None => {}
        }
        Ok(ControlFlow::Continue(()))
    }

    fn after_step(&mut self, step: u64) -> ControlFlow<()> {
        (self.listener)(Notice::Stepped(step));
        if self.controls.is_interrupted() || self.verdict.is_some() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}
