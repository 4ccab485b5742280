//! A strategy with its round and compression chosen, and the choices that a strategy has.

use std::collections::BTreeSet;

use manynode_base::settings::SearchValues;
use manynode_base::settings::table::{lookup, plain};
use manynode_experiment::Planned;
use toml::{Table, Value};

use super::real_run::{Kind, RealRun, with_each};
use crate::tuning::number;

pub(super) const ROUND: &str = "strategy.sync_every";
const COMPRESSION: &str = "strategy.compression.kind";
const FEEDBACK: &str = "strategy.compression.error_feedback";
/// Published runs go up to 500 steps, and a stand-in must take several of the longest.
const ROUNDS: [i64; 5] = [20, 40, 100, 200, 400];
/// No run is planned with fewer rounds, unless they are of the strategy's own length.
const LEAST_ROUNDS: f64 = 50.0;
/// A setting such as a density is also tried at this many times its value, and at as small a part.
const STRIDE: f64 = 4.0;
/// Before anything is trained, each factor of e in harshness is taken to cost this share of tokens.
const USUAL_PENALTY: f64 = 0.12;

/// One way to run the real run.
#[derive(Clone)]
pub(super) struct Candidate<'a> {
    pub(super) kind: &'a Kind,
    /// What was chosen for it, by dotted key.
    pub(super) traffic: Table,
    /// How much of that choice is paid for in loss, as the logarithm of a round's length would be.
    pub(super) harshness: f64,
    /// For the tokens that the user gave.
    pub(super) plan: Planned,
}

/// One value of one of the settings that trade loss against traffic.
#[derive(Clone)]
pub(super) struct Choice {
    /// By dotted key.
    pub(super) settings: Table,
    pub(super) harshness: f64,
}

impl Candidate<'_> {
    /// Its strategy, and the choices that tell it from others.
    pub(super) fn label(&self) -> String {
        let mut words = vec![self.kind.config.strategy_name.to_owned()];
        for (key, value) in &self.traffic {
            match key.as_str() {
                FEEDBACK => {}
                COMPRESSION => words.push(plain(value)),
                key => words.push(format!("{}={}", key.trim_start_matches("strategy."), value)),
            }
        }
        words.join(" ")
    }

    /// Its tables `[strategy]` and `[optimizer]`.
    pub(super) fn settings(&self) -> Table {
        with_each(&self.kind.settings, &self.traffic)
    }

    /// The value that it has of a key, whether that was set or not.
    pub(super) fn value(&self, key: &str) -> Option<&Value> {
        self.traffic.get(key).or_else(|| lookup(&self.kind.config.resolved, key))
    }

    /// The steps between its exchanges.
    pub(super) fn round(&self) -> u64 {
        self.value(ROUND).and_then(Value::as_integer).unwrap_or(1) as u64
    }

    /// The factor on its tokens that is guessed before anything is trained.
    pub(super) fn penalty(&self) -> f64 {
        (USUAL_PENALTY * self.harshness).exp()
    }

    /// The hours that follow from that guess.
    pub(super) fn guessed_hours(&self) -> f64 {
        self.plan.hours * self.penalty()
    }
}

impl Choice {
    fn of(key: &str, value: impl Into<Value>, harshness: f64) -> Self {
        Self { settings: Table::from_iter([(key.into(), value.into())]), harshness }
    }

    fn none() -> Self {
        Self { settings: Table::new(), harshness: 0.0 }
    }
}

/// The choices for each setting of `kind` that the user has left open, in a run of so many steps. A search
/// starts from the first of each.
pub(super) fn choices(kind: &Kind, real: &RealRun, steps: u64) -> Vec<Vec<Choice>> {
    let value = |key: &str| lookup(&kind.config.resolved, key);
    let open = |key: &str| value(key).filter(|_| !real.is_fixed(key));
    let is_set = |key: &str| kind.config.chosen.contains(key);
    let mut choices = Vec::new();
    if let Some(own) = value(ROUND).and_then(Value::as_integer) {
        let rounds =
            if real.is_fixed(ROUND) { vec![own] } else { rounds(own, is_set(ROUND), steps) };
        // Sending every twentieth step costs about as much as five times as seldom again.
        let choice = |round| Choice::of(ROUND, round, (1.0 + round as f64 / 5.0).ln());
        choices.push(rounds.into_iter().map(choice).collect());
    }
    match value(COMPRESSION).and_then(Value::as_str) {
        Some(_) if !is_set(COMPRESSION) => choices.push(compressions(real)),
        None | Some("none") => {}
        Some(own) => choices.push(vec![Choice::of(COMPRESSION, own, 0.0)]),
    }
    for (key, range) in kind.config.ranges.iter().filter(|(_, range)| range.sets_traffic) {
        if let (SearchValues::Log { low, high }, Some(own)) = (&range.values, open(key)) {
            choices.push(amounts(key, own, *low..=*high));
        }
    }
    choices
}

/// The strategy's `own` is among them if it is shorter than all, or if the user's file has it.
fn rounds(own: i64, is_set: bool, steps: u64) -> Vec<i64> {
    let is_possible = |round: &i64| *round as f64 * LEAST_ROUNDS <= steps as f64;
    let mut rounds = BTreeSet::from_iter(ROUNDS.into_iter().filter(is_possible));
    if is_set || rounds.first().is_none_or(|&shortest| own < shortest) {
        rounds.insert(own);
    }
    rounds.into_iter().collect()
}

/// Rounding costs far less loss than a round that saves as many bytes.
fn compressions(real: &RealRun) -> Vec<Choice> {
    let mut four_bits = Choice::of(COMPRESSION, "int4", 0.5);
    if !real.is_fixed(FEEDBACK) {
        four_bits.settings.insert(FEEDBACK.into(), true.into());
    }
    vec![four_bits, Choice::of(COMPRESSION, "int8", 0.2), Choice::none()]
}

/// Of a setting that says how much is sent, such as a density or a rank.
fn amounts(key: &str, own: &Value, range: std::ops::RangeInclusive<f64>) -> Vec<Choice> {
    let amount = number(own).unwrap_or(1.0);
    let mut choices = vec![Choice { harshness: STRIDE.ln(), ..Choice::none() }];
    for factor in [STRIDE, 1.0 / STRIDE].into_iter().filter(|it| range.contains(&(amount * it))) {
        let value = amount * factor;
        let value = if own.is_integer() { Value::from(value.round() as i64) } else { value.into() };
        choices.push(Choice::of(key, value, (STRIDE / factor).ln()));
    }
    choices
}
