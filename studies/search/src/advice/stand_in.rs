//! The small runs that stand in for one candidate.

use std::sync::OnceLock;

use manynode_base::Result;
use manynode_base::settings::table::{lookup, merge, remove};
use toml::{Table, Value};

use super::candidate::Candidate;
use super::lab::Specimen;
use super::real_run::{RealRun, WARM_UP_PARTS, set, with_each};
use super::rungs::Rung;
use super::thrift::Thrift;
use crate::tuning::{Dimension, number};

/// Their rates do not fall with the width as Adam's do.
const OPTIMIZERS_WITH_STEADY_RATE: [&str; 2] = ["muon", "sgd"];
const RATE: &str = "optimizer.lr";

/// A candidate at all sizes.
pub(super) struct StandIn<'a> {
    pub(super) candidate: &'a Candidate<'a>,
    pub(super) label: String,
    /// The settings that are tuned.
    pub(super) dimensions: Vec<Dimension>,
    real: &'a RealRun,
    rungs: &'a [Rung],
    /// For each rung.
    thrifts: Vec<OnceLock<Thrift>>,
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

impl<'a> StandIn<'a> {
    pub(super) fn new(candidate: &'a Candidate<'a>, real: &'a RealRun, rungs: &'a [Rung]) -> Self {
        let mut dimensions = Dimension::of_loss(&candidate.kind.config);
        // A rate that the user gives is the real model's.
        dimensions.retain(|it| is_rate(&it.key) || !real.is_fixed(&it.key));
        let thrifts = rungs.iter().map(|_| OnceLock::new()).collect();
        Self { candidate, label: candidate.label(), dimensions, real, rungs, thrifts }
    }

    /// `tuned` has dotted keys.
    pub(super) fn specimen(&self, place: Place, tuned: &Table) -> Result<Specimen> {
        let rung = &self.rungs[place.rung];
        let steps = rung.steps.div_ceil(place.shortened_by);
        let tokens = rung.tokens_in(steps);
        let mut settings = rung.settings();
        merge(&mut settings, self.candidate.settings());
        let mut settings =
            with_each(&with_each(&settings, &self.thrift(place.rung)?.settings), tuned);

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

    /// Whether its optimizer gets the mean gradient of all nodes in every step.
    pub(super) fn steps_as_ddp(&self) -> bool {
        let config = &self.candidate.kind.config;
        let is_synchronous_server =
            config.strategy_name == "parameter-server" && !config.strategy.is_asynchronous();
        config.strategy.steps_with_mean() || is_synchronous_server
    }

    fn thrift(&self, rung: usize) -> Result<&Thrift> {
        if let Some(known) = self.thrifts[rung].get() {
            return Ok(known);
        }
        let found = Thrift::of(self.candidate, self.real, &self.rungs[rung])?;
        Ok(self.thrifts[rung].get_or_init(|| found))
    }

    /// Settings that were tuned at one width, for another. It takes Adam's rate of 0.025 at a width of 16 to
    /// 0.0005 at 2,048, which is about what published models use.
    pub(super) fn carried(&self, tuned: &Table, from_width: usize, to_width: usize) -> Table {
        let optimizer = self.candidate.value("optimizer.kind").and_then(Value::as_str);
        let mut carried = with_rates_times(tuned, (from_width as f64 / to_width as f64).powf(0.8));
        if optimizer.is_some_and(|kind| OPTIMIZERS_WITH_STEADY_RATE.contains(&kind)) {
            carried.extend(tuned.get(RATE).map(|rate| (RATE.into(), rate.clone())));
        }
        carried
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

pub(super) fn to_digits(value: f64, digits: usize) -> f64 {
    format!("{value:.*e}", digits - 1).parse().unwrap_or(value)
}
