//! The small runs that stand in for one candidate.

use std::sync::OnceLock;

use manynode_base::Result;
use manynode_base::settings::SearchValues;
use manynode_base::settings::table::{lookup, merge, remove};
use manynode_experiment::Planned;
use toml::{Table, Value};

use super::candidate::Candidate;
use super::lab::Specimen;
use super::real_run::{RealRun, WARM_UP_PARTS, plan, set, with_each};
use super::rungs::Rung;
use crate::tuning::{Dimension, number};

/// A stand-in may send this many times as much for each parameter as the real model.
const MOST_EXCESS: f64 = 3.0;

/// A candidate at all sizes.
pub(super) struct StandIn<'a> {
    pub(super) candidate: &'a Candidate<'a>,
    pub(super) label: String,
    /// The settings that are tuned.
    pub(super) dimensions: Vec<Dimension>,
    real: &'a RealRun,
    rungs: &'a [Rung],
    vocab: usize,
    /// For each rung.
    matches: Vec<OnceLock<Match>>,
}

/// One run of a stand-in, but for its tuned settings.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) rung: usize,
    /// Counted from the user's. Settings are tuned on the first, and judged on the others.
    pub(super) seed: u64,
    /// The run has the rung's steps divided by this.
    pub(super) shortened_by: u64,
}

/// A setting such as a rank compresses a small matrix less than a large one, so it is lowered to match.
#[derive(Default)]
struct Match {
    /// By dotted key.
    settings: Table,
    /// How many times as much as the real model it still sends for each parameter.
    excess: f64,
}

impl<'a> StandIn<'a> {
    pub(super) fn new(
        candidate: &'a Candidate<'a>,
        real: &'a RealRun,
        rungs: &'a [Rung],
        vocab: usize,
    ) -> Self {
        let mut dimensions = Dimension::of_loss(&candidate.kind.config);
        // A rate that the user gives is the real model's.
        dimensions.retain(|it| is_rate(&it.key) || !real.is_fixed(&it.key));
        let matches = rungs.iter().map(|_| OnceLock::new()).collect();
        Self { candidate, label: candidate.label(), dimensions, real, rungs, vocab, matches }
    }

    /// Why it would not show what its candidate loses.
    pub(super) fn flaw(&self) -> Result<Option<String>> {
        let excess = self.matched(0)?.excess;
        Ok((excess > MOST_EXCESS).then(|| {
            format!(
                "has no stand-in: a small model sends {excess:.0} times as much for each parameter"
            )
        }))
    }

    /// `tuned` has dotted keys.
    pub(super) fn specimen(&self, place: Place, tuned: &Table) -> Result<Specimen> {
        let rung = &self.rungs[place.rung];
        let steps = rung.steps.div_ceil(place.shortened_by);
        let tokens = rung.tokens_in(steps);
        let mut settings = rung.settings();
        merge(&mut settings, self.candidate.settings());
        let mut settings =
            with_each(&with_each(&settings, &self.matched(place.rung)?.settings), tuned);

        settings.extend(self.real.get("schedule").map(|it| ("schedule".into(), it.clone())));
        remove(&mut settings, "schedule.decay_steps");
        let seed = self.candidate.kind.config.trainer.seed.wrapping_add(place.seed);
        let counts = [
            ("schedule.warmup_steps", steps / WARM_UP_PARTS),
            ("seed", seed),
            ("log.every", rung.steps),
            ("eval.every", 0),
        ];
        counts.into_iter().for_each(|(key, count)| set(&mut settings, key, count as i64));
        // As in a plan, work that is lost is made up for.
        set(&mut settings, "tokens", tokens);
        if self.real.has_deadlines() || self.candidate.kind.config.strategy.is_asynchronous() {
            settings = self.real.clock_for(settings);
        }
        let label = format!("{}, {} parameters", self.label, rung.params);
        Ok(Specimen { label, settings, operations: tokens * rung.operations_per_token() })
    }

    fn matched(&self, rung: usize) -> Result<&Match> {
        if let Some(known) = self.matches[rung].get() {
            return Ok(known);
        }
        let found = self.find_match(&self.rungs[rung])?;
        Ok(self.matches[rung].get_or_init(|| found))
    }

    fn find_match(&self, rung: &Rung) -> Result<Match> {
        let ranges = self.candidate.kind.config.ranges.iter();
        let mut amounts = ranges
            .filter(|(_, it)| it.sets_traffic && matches!(it.values, SearchValues::Log { .. }));
        let count_of =
            |(key, _): (&'a String, _)| Some((key, self.candidate.value(key)?.as_integer()?));
        let Some((key, count)) = amounts.find_map(count_of) else { return Ok(Match::default()) };

        let own = self.candidate.settings();
        let mut small = rung.settings();
        merge(&mut small, own.clone());
        set(&mut small, "data.vocab", self.vocab as i64);
        let share = |it: Planned| it.estimate.bytes_sent / (it.steps as f64 * it.params as f64);
        let excess = share(plan(&self.real.request, small, None)?)
            / share(self.real.without_cluster().plan(&own)?);
        let lowered = (count as f64 / excess).round().clamp(1.0, count as f64);
        let settings = Table::from_iter([(key.clone(), (lowered as i64).into())]);
        Ok(Match { settings, excess: excess * lowered / count as f64 })
    }

    /// Its own defaults, with these `rates` where it has their keys.
    pub(super) fn untuned(&self, rates: &Table) -> Table {
        let config = &self.candidate.kind.config;
        let first = |it: &Dimension| {
            let value = rates.get(&it.key).or_else(|| lookup(&config.resolved, &it.key))?;
            Some((it.key.clone(), value.clone()))
        };
        self.dimensions.iter().filter_map(first).collect()
    }
}

/// Whether this tuned key is a learning rate of the inner optimizer.
pub(super) fn is_rate(key: &str) -> bool {
    key.starts_with("optimizer.")
}

/// Tuned settings with their rates multiplied by `factor`.
pub(super) fn with_rates_times(tuned: &Table, factor: f64) -> Table {
    let scaled = |(key, value): (&String, &Value)| match number(value).filter(|_| is_rate(key)) {
        Some(rate) => (key.clone(), to_digits(rate * factor, 2).into()),
        None => (key.clone(), value.clone()),
    };
    tuned.iter().map(scaled).collect()
}

/// The factor on a rate when a model's width changes. It takes 0.025 at a width of 16 to 0.0005 at 2,048,
/// which is about what published models use.
pub(super) fn rate_factor(from_width: usize, to_width: usize) -> f64 {
    (from_width as f64 / to_width as f64).powf(0.8)
}

pub(super) fn to_digits(value: f64, digits: usize) -> f64 {
    format!("{value:.*e}", digits - 1).parse().unwrap_or(value)
}
