//! One key of a search, whose values lie at positions from 0 to 1.

use manynode_base::settings::SearchValues;
use manynode_base::settings::table::lookup;
use manynode_base::{Error, Result};
use manynode_experiment::{Config, PATH_KEYS, Source, read_value};
use toml::Value;

use super::FLAG;
use super::objective::Objective;
use crate::axis::Axis;

pub(crate) struct Dimension {
    pub(crate) key: String,
    values: SearchValues,
    is_whole: bool,
    /// Whether the user gave its range.
    pub(super) is_given: bool,
}

/// How numbers are spread between two bounds.
#[derive(Clone, Copy, PartialEq)]
enum Scale {
    Linear,
    Log,
    NearOne,
}

struct Interval {
    scale: Scale,
    low: f64,
    high: f64,
}

impl Dimension {
    /// Those that the run's parts declare, unless the command line sets their keys.
    pub(super) fn declared(
        config: &Config,
        source: &Source,
        objective: Objective,
    ) -> Result<Vec<Self>> {
        let mut dimensions = Vec::new();
        for (key, range) in &config.ranges {
            let is_wanted = objective.counts_traffic() || !range.sets_traffic;
            if is_wanted && source.overridden(key).is_none() {
                let dimension = Self::new(key, range.values.clone(), config);
                dimension.check(key)?;
                dimensions.push(dimension);
            }
        }
        Ok(dimensions)
    }

    /// Those that the run's parts declare, and that leave its traffic as it is.
    pub(crate) fn of_loss(config: &Config) -> Vec<Self> {
        let ranges = config.ranges.iter().filter(|(_, range)| !range.sets_traffic);
        let dimensions = ranges.map(|(key, range)| Self::new(key, range.values.clone(), config));
        dimensions.filter(|it| it.check(&it.key).is_ok()).collect()
    }

    /// From `--range`. `config` is one in which the key is set.
    pub(super) fn given(axis: &Axis, config: &Config) -> Result<Self> {
        let declared = config.ranges.get(&axis.key).and_then(|range| Interval::of(&range.values));
        let values = match bounds(axis) {
            Some([low, high]) => match declared.map(|interval| interval.scale) {
                Some(Scale::NearOne) if high < 1.0 => SearchValues::NearOne { low, high },
                Some(Scale::Log) if low > 0.0 => SearchValues::Log { low, high },
                None if low > 0.0 && high >= 10.0 * low => SearchValues::Log { low, high },
                _ => SearchValues::Linear { low, high },
            },
            None => SearchValues::OneOf(axis.values.iter().map(|text| read_value(text)).collect()),
        };
        let dimension = Self { is_given: true, ..Self::new(&axis.key, values, config) };
        dimension.check(&format!("{FLAG} {}", axis.key))?;
        Ok(dimension)
    }

    fn new(key: &str, values: SearchValues, config: &Config) -> Self {
        let is_whole = lookup(&config.resolved, key).is_some_and(Value::is_integer);
        Self { key: key.into(), values, is_whole, is_given: false }
    }

    fn check(&self, name: &str) -> Result<()> {
        let has_values = match Interval::of(&self.values) {
            Some(it) => it.low < it.high && (it.warped(it.high) - it.warped(it.low)).is_finite(),
            None => !self.extremes().is_empty(),
        };
        if has_values {
            return Ok(());
        }
        Err(Error::setting(
            name,
            format!("needs a range that rises between finite bounds, not {self}"),
        ))
    }

    /// Both bounds, or every value of a list.
    pub(super) fn extremes(&self) -> Vec<Value> {
        match &self.values {
            SearchValues::OneOf(values) => values.clone(),
            _ => vec![self.value_at(0.0), self.value_at(1.0)],
        }
    }

    /// The number of its values, if they are no numbers and so have no order.
    pub(super) fn categories(&self) -> Option<usize> {
        let SearchValues::OneOf(values) = &self.values else { return None };
        values.iter().any(|value| number(value).is_none()).then_some(values.len())
    }

    pub(crate) fn value_at(&self, position: f64) -> Value {
        let Some(interval) = Interval::of(&self.values) else {
            let values = self.extremes();
            return values[((position * values.len() as f64) as usize).min(values.len() - 1)]
                .clone();
        };
        let value = interval.value_at(position);
        if self.is_whole { (value.round() as i64).into() } else { interval.tidied(value).into() }
    }

    /// `None` if the value lies outside its range.
    pub(crate) fn position_of(&self, value: &Value) -> Option<f64> {
        let Some(interval) = Interval::of(&self.values) else {
            let values = self.extremes();
            let is_same =
                |it: &Value| it == value || (number(it).is_some() && number(it) == number(value));
            return Some((values.iter().position(is_same)? as f64 + 0.5) / values.len() as f64);
        };
        Some(interval.position_of(number(value)?)).filter(|it| (0.0..=1.0).contains(it))
    }

    /// A change of position that shows in the loss: a quarter of its range, or a doubling if that is less.
    pub(crate) fn stride(&self) -> f64 {
        match self.values {
            SearchValues::Log { low, high } => (high / low).log2().recip().min(0.25),
            _ => 0.25,
        }
    }

    /// The value that a search starts with: the configured one, unless the user's range leaves that out.
    pub(super) fn first_value(&self, config: &Config) -> Value {
        let is_allowed = |value: &&Value| !self.is_given || self.position_of(value).is_some();
        let configured = lookup(&config.resolved, &self.key).filter(is_allowed);
        configured.cloned().unwrap_or_else(|| self.value_at(0.5))
    }

    /// Whether a better value than this one may well lie outside its range.
    pub(super) fn is_at_edge(&self, value: &Value) -> bool {
        let is_open_ended = matches!(self.values, SearchValues::Log { .. }) && !self.is_whole;
        is_open_ended && self.position_of(value).is_some_and(|it| !(0.02..=0.98).contains(&it))
    }
}

impl std::fmt::Display for Dimension {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        if let Some(Interval { low, high, .. }) = Interval::of(&self.values) {
            return write!(formatter, "{}={low}..{high}", self.key);
        }
        let values: Vec<_> = self.extremes().iter().map(Value::to_string).collect();
        write!(formatter, "{}={}", self.key, values.join(","))
    }
}

impl Interval {
    fn of(values: &SearchValues) -> Option<Self> {
        match *values {
            SearchValues::Linear { low, high } => Some(Self { scale: Scale::Linear, low, high }),
            SearchValues::Log { low, high } => Some(Self { scale: Scale::Log, low, high }),
            SearchValues::NearOne { low, high } => Some(Self { scale: Scale::NearOne, low, high }),
            SearchValues::OneOf(_) => None,
        }
    }

    /// The number on whose line values are spread evenly.
    fn warped(&self, value: f64) -> f64 {
        match self.scale {
            Scale::Linear => value,
            Scale::Log => value.ln(),
            Scale::NearOne => (1.0 - value).ln(),
        }
    }

    fn position_of(&self, value: f64) -> f64 {
        let start = self.warped(self.low);
        (self.warped(value) - start) / (self.warped(self.high) - start)
    }

    fn value_at(&self, position: f64) -> f64 {
        let warped = (1.0 - position) * self.warped(self.low) + position * self.warped(self.high);
        match self.scale {
            Scale::Linear => warped,
            Scale::Log => warped.exp(),
            Scale::NearOne => 1.0 - warped.exp(),
        }
    }

    /// With as few digits as tell about a hundred values apart, so that a person can type it.
    fn tidied(&self, value: f64) -> f64 {
        let position = self.position_of(value);
        let with_digits = |digits: usize| format!("{value:.digits$e}").parse().unwrap_or(value);
        let is_close = |rounded: &f64| (self.position_of(*rounded) - position).abs() < 0.004;
        (0..16).map(with_digits).find(is_close).unwrap_or(value).clamp(self.low, self.high)
    }
}

/// The value to try when asking whether a run has the key of `axis`.
pub(super) fn sample_value(axis: &Axis) -> String {
    bounds(axis).map_or_else(|| axis.values[0].clone(), |[low, _]| low.to_string())
}

/// Refuses a key that would give trials different tasks, so that their losses could not be compared.
pub(super) fn require_searchable(axis: &Axis) -> Result<()> {
    let key = axis.key.as_str();
    let table = key.split('.').next().unwrap_or_default();
    let is_searchable =
        ["optimizer", "strategy", "schedule", "model"].contains(&table) || key == "data.batch_size";
    if is_searchable && !PATH_KEYS.contains(&key) {
        return Ok(());
    }
    let problem = format!(
        "cannot be over `{key}`: it takes `data.batch_size` and the keys of `optimizer`, `strategy`, `schedule` and `model`; `compare --sweep` takes any"
    );
    Err(Error::setting(FLAG, problem))
}

/// Those of `LOW..HIGH`.
fn bounds(axis: &Axis) -> Option<[f64; 2]> {
    let [only] = &axis.values[..] else { return None };
    let (low, high) = only.split_once("..")?;
    Some([low.trim().parse().ok()?, high.trim().parse().ok()?])
}

/// A whole number or not.
pub(crate) fn number(value: &Value) -> Option<f64> {
    value.as_float().or(value.as_integer().map(|whole| whole as f64))
}
