//! Takes the searches through their trials, a few of each at a time.
//!
//! A trial is chosen and judged only by those of earlier waves. So its result does not depend on which
//! trials train at the same time, nor on where a search was interrupted.

use std::sync::{Arc, Mutex, PoisonError};

use manynode_base::{Result, listener};
use manynode_experiment::Controls;
use manynode_figures::format::{duration, loss};

use super::journal::Journal;
use super::objective::Objective;
use super::referee;
use super::search::Search;
use super::trial::{Status, Trial, remembered, winner};
use crate::concurrent::map_concurrently;

/// The trials of each strategy in a wave. More would keep more cores busy, and learn less from each other.
const WAVE: usize = 4;

pub(super) struct Waves<'a> {
    pub(super) searches: &'a [Search<'a>],
    pub(super) objective: Objective,
    /// For each strategy.
    pub(super) trials: usize,
    /// How many may train at once.
    pub(super) most_at_once: usize,
    pub(super) controls: Controls,
}

/// A trial that has been chosen and has not ended.
struct Pending<'a> {
    search: &'a Search<'a>,
    number: usize,
    trial: Trial,
    earlier: Arc<[Trial]>,
}

impl<'a> Waves<'a> {
    /// Trains the trials that the journal lacks. Returns whether it got through them without an interrupt.
    pub(super) fn run(&self, journal: &mut Journal) -> Result<bool> {
        for start in (0..self.trials).step_by(WAVE) {
            let end = self.trials.min(start + WAVE);
            let pending = self.choose(journal, start, end)?;
            if pending.is_empty() {
                continue;
            }
            if !self.train(journal, &pending)? {
                return journal.save().map(|()| false);
            }
            self.tell_leaders(journal, end);
        }
        journal.save().map(|()| true)
    }

    fn choose(&self, journal: &mut Journal, start: usize, end: usize) -> Result<Vec<Pending<'a>>> {
        let mut pending = Vec::new();
        for search in self.searches {
            let strategy = search.strategy();
            let trials = journal.trials(strategy, end);
            if trials.len() == end && trials[start..].iter().all(|trial| trial.outcome.is_some()) {
                continue;
            }
            let earlier: Arc<[Trial]> = remembered(journal.trials(strategy, start)).into();
            // A search that has run out of values in an earlier wave stays ended.
            while (start..end).contains(&journal.trials(strategy, end).len()) {
                let trials = journal.trials(strategy, end);
                let Some(trial) = search.next_trial(trials, start, &earlier)? else { break };
                let number = trials.len();
                journal.set_trial(strategy, number, trial)?;
            }
            for (number, trial) in journal.trials(strategy, end).iter().enumerate().skip(start) {
                if trial.outcome.is_none() {
                    pending.push(Pending {
                        search,
                        number,
                        trial: trial.clone(),
                        earlier: earlier.clone(),
                    });
                }
            }
        }
        Ok(pending)
    }

    fn train(&self, journal: &mut Journal, pending: &[Pending]) -> Result<bool> {
        let journal = Mutex::new(journal);
        let train = |Pending { search, number, trial, earlier }: &Pending| {
            let (_, mut run) = search.start(&trial.settings)?;
            let label = format!("{}, trial {}", search.strategy(), number + 1);
            let outcome = referee::train(&mut run, &label, self.objective, earlier, self.controls)?;
            let has_ended = outcome.is_some();
            let mut journal = journal.lock().unwrap_or_else(PoisonError::into_inner);
            let trial = Trial { settings: trial.settings.clone(), outcome };
            journal.set_trial(search.strategy(), *number, trial).map(|()| has_ended)
        };
        let ended = map_concurrently(pending, self.most_at_once, train, |has_ended| !has_ended)?;
        Ok(ended.iter().all(|has_ended| *has_ended == Some(true)))
    }

    fn tell_leaders(&self, journal: &Journal, done: usize) {
        let best = |search: &Search| {
            let leader = winner(journal.trials(search.strategy(), done));
            let result = leader.and_then(Trial::result);
            let figure = match result {
                Some(result) if leader.and_then(Trial::status) == Some(Status::ReachedTarget) => {
                    duration(result.seconds())
                }
                _ => loss(result.map(|result| result.val_loss)),
            };
            format!("{} {figure}", search.strategy())
        };
        let best: Vec<_> = self.searches.iter().map(best).collect();
        listener::status(format!(
            "best after {done} of {} trials: {}",
            self.trials,
            best.join(", ")
        ));
    }
}
