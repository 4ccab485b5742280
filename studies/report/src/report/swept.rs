//! The keys that were swept. A folder does not record them, so they are found from how its runs differ.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashSet};

use manynode_base::settings::{Quantity, Rate, Setting, Time};

use super::sizes::STEP_TIME;
use super::{Group, Report};

/// The keys that can say what a run is, the most telling first.
pub(super) const KINDS: [&str; 3] = ["strategy.kind", "optimizer.kind", "command"];

/// The value of one key, or with no key the strategy.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Choice<'a> {
    pub(super) key: Option<&'a str>,
    pub(super) value: &'a str,
}

impl Choice<'_> {
    /// Several as a label has them.
    pub(super) fn words(choices: &[Self]) -> String {
        let word = |it: &Self| match it.key {
            Some(key) => format!("{}={}", short(key), it.value),
            None => it.value.to_owned(),
        };
        Vec::from_iter(choices.iter().map(word)).join(" ")
    }
}

impl PartialOrd for Choice<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Choice<'_> {
    /// By the amount of their values, or else by the alphabet.
    fn cmp(&self, other: &Self) -> Ordering {
        let [own, theirs] = [self, other].map(|it| amount(it.value).unwrap_or(f64::MAX));
        self.key.cmp(&other.key).then(own.total_cmp(&theirs)).then(self.value.cmp(other.value))
    }
}

fn short(key: &str) -> &str {
    key.strip_prefix("strategy.").unwrap_or(key)
}

/// The number in a setting, in its base unit.
pub(super) fn amount(value: &str) -> Option<f64> {
    let text = toml::Value::from(value);
    let rate = || Some(Quantity::<Rate>::from_toml(&text)?.value);
    let time = || Some(Quantity::<Time>::from_toml(&text)?.value);
    value.parse().ok().or_else(rate).or_else(time).filter(|amount| f64::is_finite(*amount))
}

impl Group {
    pub(super) fn setting(&self, key: &str) -> Option<&str> {
        self.runs[0].settings.get(key).map(String::as_str)
    }

    pub(super) fn strategy(&self) -> &str {
        KINDS.into_iter().find_map(|key| self.setting(key)).unwrap_or("run")
    }

    /// Its strategy, and its value of each of those `keys` that it has.
    pub(super) fn choices<'a>(&'a self, keys: &[&'a str]) -> Vec<Choice<'a>> {
        let choice = |&key: &&'a str| Some(Choice { key: Some(key), value: self.setting(key)? });
        let strategy = Choice { key: None, value: self.strategy() };
        [strategy].into_iter().chain(keys.iter().filter_map(choice)).collect()
    }
}

impl Report {
    /// The rows of the table, and then the rest of the grids.
    pub(super) fn all_groups(&self) -> impl Iterator<Item = &Group> + Clone {
        self.groups.iter().chain(&self.beaten)
    }

    /// The keys that labels name, in their order, and then those that it takes to tell a strategy's rows
    /// apart. That leaves out a key that only follows from another, as a step's time does from the width.
    pub(super) fn swept_keys(&self) -> Vec<&str> {
        let mut places = BTreeMap::<&str, Option<usize>>::new();
        for group in self.all_groups() {
            for key in group.runs[0].settings.keys() {
                let place = group.label.find(&format!(" {}=", short(key)));
                let known = places.entry(key).or_default();
                *known = place.max(*known);
            }
        }
        let mut keys: Vec<_> = places.keys().copied().filter(|key| places[key].is_some()).collect();
        keys.sort_by_key(|key| places[key]);

        let mut others: Vec<_> =
            places.keys().copied().filter(|key| places[key].is_none()).collect();
        let sets_others = |key: &str| key.ends_with(".kind") || key.ends_with(".preset");
        others
            .sort_by_key(|&key| (key == STEP_TIME, !sets_others(key), !key.starts_with("model.")));
        let mut told_apart = variants(self.all_groups(), &keys);
        for key in others {
            keys.push(key);
            let now = variants(self.all_groups(), &keys);
            if now == told_apart {
                keys.pop();
            }
            told_apart = now;
        }
        keys
    }
}

/// How many of `groups` their strategies and these keys tell apart.
pub(super) fn variants<'a>(groups: impl Iterator<Item = &'a Group>, keys: &[&'a str]) -> usize {
    groups.map(|group| group.choices(keys)).collect::<HashSet<_>>().len()
}
