//! The order in which the budget is spent. It may end anywhere, and what is known then is the answer.

use manynode_base::{Error, Result, listener};
use manynode_figures::format::{count, duration};

use super::corpus::Corpus;
use super::evidence::{Evidence, SEEDS, SHORTENINGS};
use super::lab::{Attempt, Lab, Mode, if_done};
use super::rungs::{LEAST_RUNGS, Rung};
use super::stand_in::{Place, StandIn};
use super::trials::{Trials, tuned_on};
use crate::concurrent::map_concurrently;

/// How many candidates get their first run, and how many are tuned.
const GLANCES: Allowance = Allowance { least: 8, share: 0.15 };
const SEARCHES: Allowance = Allowance { least: LAST_CLIMBERS, share: 0.3 };
/// The runs that one search usually takes.
const TRIALS: f64 = 9.0;
/// Besides the baseline, this many climb the first [`LEAST_RUNGS`], and this many the others.
const FIRST_CLIMBERS: usize = 5;
const LAST_CLIMBERS: usize = 3;

/// So many candidates in any case, and more until this share of the time has passed.
#[derive(Clone, Copy)]
struct Allowance {
    least: usize,
    share: f64,
}

pub(super) struct Climb<'a> {
    pub(super) lab: &'a Lab<'a>,
    pub(super) rungs: &'a [Rung],
    /// The baseline, and then the most promising first.
    pub(super) stand_ins: &'a [StandIn<'a>],
}

/// Why a ladder goes no higher.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ceiling {
    Budget,
    Corpus,
    Memory,
    /// Its next rung would be too near the real model.
    Model,
}

impl<'a> Climb<'a> {
    pub(super) fn go(&self) -> Result<Ceiling> {
        let tuned = self.tune_smallest()?;
        let mut ceiling = Ceiling::Model;
        for (rung, size) in self.rungs.iter().enumerate() {
            if rung >= LEAST_RUNGS && Corpus::needed_for(size) > self.lab.corpus.tokens {
                ceiling = Ceiling::Corpus;
                break;
            }
            let climbers = if rung == 0 { tuned.clone() } else { self.climbers(rung)? };
            if self.seconds_for(rung, climbers.len()) > self.lab.seconds_left()
                && !self.pending(&climbers, rung, *SEEDS.start())?.is_empty()
            {
                // What is begun on this rung is kept for the next budget, but adds nothing to this answer.
                self.repeat()?;
            }
            match self.train(&climbers, rung, *SEEDS.start()) {
                Err(Error::Setting { key, .. }) if key == "memory" && rung > 0 => {
                    ceiling = Ceiling::Memory;
                    break;
                }
                trained => trained?,
            }
            if !self.pending(&climbers, rung, *SEEDS.start())?.is_empty() {
                return Ok(Ceiling::Budget);
            }
            // Then more tokens have not helped the baseline, which has learnt the text by heart.
            if rung >= LEAST_RUNGS && !self.evidence(&self.stand_ins[0])?.sizes().contains(&rung) {
                ceiling = Ceiling::Corpus;
                break;
            }
        }
        self.repeat()?;
        Ok(ceiling)
    }

    pub(super) fn trials(&self, mode: Mode) -> Trials<'a> {
        Trials { lab: self.lab, rungs: self.rungs, baseline: &self.stand_ins[0], mode }
    }

    pub(super) fn evidence(&self, stand_in: &'a StandIn<'a>) -> Result<Evidence<'a>> {
        Evidence::of(stand_in, self.trials(Mode::Recall))
    }

    /// About what this rung takes with its tuning, at the best speed so far.
    pub(super) fn seconds_for(&self, rung: usize, climbers: usize) -> f64 {
        let is_tuned_anew = rung == 0 || tuned_on(rung) > 0;
        let searches = if is_tuned_anew { climbers as f64 } else { 0.0 };
        self.seconds_of(rung, climbers as f64 + 0.5)
            + self.seconds_of(tuned_on(rung), TRIALS * searches)
    }

    /// With the baseline.
    pub(super) fn climbers_on(rung: usize) -> usize {
        1 + if rung < LEAST_RUNGS { FIRST_CLIMBERS } else { LAST_CLIMBERS }
    }

    /// Of so many whole runs on this rung.
    fn seconds_of(&self, rung: usize, runs: f64) -> f64 {
        let rung = &self.rungs[rung];
        runs * rung.tokens() * rung.operations_per_token() / self.lab.speed()
    }

    /// Tunes the baseline, makes one run of each candidate, and tunes them from the best down. Gives those for
    /// which the time was enough.
    fn tune_smallest(&self) -> Result<Vec<&'a StandIn<'a>>> {
        let [baseline, others @ ..] = self.stand_ins else { return Ok(Vec::new()) };
        let of_trials = Place::of_trials(0);
        listener::status(format!("trying {} candidates on the smallest stand-in", others.len()));
        self.side_by_side(&SHORTENINGS, usize::MAX, |&shortened_by| {
            self.trials(Mode::Train).loss(baseline, Place { shortened_by, ..of_trials })
        })?;
        let others = Vec::from_iter(others);
        let tried = self.within(GLANCES, &others, |trials, it| trials.untuned_loss(it))?;
        let was_tried = |it: &Evidence| tried.iter().any(|&tried| std::ptr::eq(tried, it.stand_in));
        let tried = self.best(was_tried, usize::MAX)?;
        let tuned = self.within(SEARCHES, &tried[1..], |trials, it| trials.tuned(it, of_trials))?;
        Ok([vec![baseline], tuned].concat())
    }

    /// Works on them in order, and gives those that are done.
    fn within<T>(
        &self,
        allowance: Allowance,
        stand_ins: &[&'a StandIn<'a>],
        work: impl Fn(Trials, &StandIn) -> Attempt<T> + Sync,
    ) -> Result<Vec<&'a StandIn<'a>>> {
        let numbered = Vec::from_iter(stand_ins.iter().copied().enumerate());
        let done = self.side_by_side(&numbered, usize::MAX, |&(at, stand_in)| {
            let has_time = at < allowance.least || self.lab.share_spent() < allowance.share;
            work(self.trials(if has_time { Mode::Train } else { Mode::Recall }), stand_in)
        })?;
        Ok(done.into_iter().map(|at| stand_ins[at]).collect())
    }

    /// The best of those that have all rungs below this one.
    fn climbers(&self, rung: usize) -> Result<Vec<&'a StandIn<'a>>> {
        self.best(|it| it.height >= rung && it.diverged_at().is_none(), Self::climbers_on(rung) - 1)
    }

    /// The baseline, and at most this many others.
    fn best(
        &self,
        is_eligible: impl Fn(&Evidence) -> bool,
        most: usize,
    ) -> Result<Vec<&'a StandIn<'a>>> {
        let others = self.stand_ins[1..].iter().map(|it| self.evidence(it));
        let mut others = others.collect::<Result<Vec<_>>>()?;
        others.retain(is_eligible);
        others.sort_by(|a, b| a.hours().total_cmp(&b.hours()));
        let best = others.iter().take(most).map(|it| it.stand_in);
        Ok([&self.stand_ins[0]].into_iter().chain(best).collect())
    }

    /// Adds seeds for those that have climbed highest, from the smallest rung up, while the time lasts.
    fn repeat(&self) -> Result<()> {
        let height = self.evidence(&self.stand_ins[0])?.height;
        let climbers = self.climbers(height)?;
        for rung in 0..height {
            for seed in SEEDS.skip(1) {
                if self.seconds_of(rung, climbers.len() as f64) < self.lab.seconds_left() {
                    self.train(&climbers, rung, seed)?;
                }
            }
        }
        Ok(())
    }

    /// The runs on this rung and seed that are still to be made. The first of `climbers` is the baseline.
    fn pending(
        &self,
        climbers: &[&'a StandIn<'a>],
        rung: usize,
        seed: u64,
    ) -> Result<Vec<(&'a StandIn<'a>, Place)>> {
        let mut pending = Vec::new();
        for (at, &stand_in) in climbers.iter().enumerate() {
            for &shortened_by in if at == 0 { &SHORTENINGS } else { &SHORTENINGS[..1] } {
                let place = Place { rung, seed, shortened_by };
                if if_done(self.trials(Mode::Recall).loss(stand_in, place))?.is_none() {
                    pending.push((stand_in, place));
                }
            }
        }
        Ok(pending)
    }

    fn train(&self, climbers: &[&'a StandIn<'a>], rung: usize, seed: u64) -> Result<()> {
        let runs = self.pending(climbers, rung, seed)?;
        if runs.is_empty() || self.lab.seconds_left() == 0.0 {
            return Ok(());
        }
        let mut most = usize::MAX;
        for (stand_in, place) in runs.iter().filter(|(_, place)| place.shortened_by == 1) {
            let specimen = stand_in.specimen(*place, &toml::Table::new())?;
            most = most.min(self.lab.start(&specimen)?.fitting_runs);
        }
        listener::status(format!(
            "training {} stand-ins of {} parameters, seed {seed}; {} left",
            climbers.len(),
            count(self.rungs[rung].params),
            duration(self.lab.seconds_left())
        ));
        let trials = self.trials(Mode::Train);
        // Each run has a search of its own, which it makes first if need be.
        self.side_by_side(&runs, most, |&(stand_in, place)| trials.loss(stand_in, place)).map(drop)
    }

    /// Gives the places of the items that are done.
    fn side_by_side<Item: Sync, T>(
        &self,
        items: &[Item],
        most: usize,
        work: impl Fn(&Item) -> Attempt<T> + Sync,
    ) -> Result<Vec<usize>> {
        let is_done = |item: &Item| Ok(if_done(work(item))?.is_some());
        let done = map_concurrently(items, most.min(self.lab.most_at_once), is_done, |_| false)?;
        Ok((0..items.len()).filter(|&at| done[at] == Some(true)).collect())
    }
}
