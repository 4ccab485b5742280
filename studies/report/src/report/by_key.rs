//! What the runs ended with, against the values of a swept key.

use std::collections::{BTreeMap, BTreeSet};

use manynode_figures::plots::{Chart, HUNDREDFOLD, Line, Tick, Unit};

use super::curves::band;
use super::swept::{Choice, amount, variants};
use super::{Group, Report, Saved};

/// A key that has several values for one strategy, as an axis.
pub(super) struct Across<'a> {
    pub(super) key: &'a str,
    /// In their order.
    values: Vec<&'a str>,
    /// One for each of those.
    ticks: Vec<Tick>,
    /// The rows of each line, by what else tells them from others.
    series: BTreeMap<Vec<Choice<'a>>, Vec<&'a Group>>,
}

impl Report {
    /// One for each swept key that has several values on some line.
    pub(super) fn across_keys(&self) -> Vec<Across<'_>> {
        let keys = self.swept_keys();
        let groups: Vec<_> = self.all_groups().filter(|it| it.sound().count() > 0).collect();
        keys.iter().filter_map(|key| Across::new(key, &keys, &groups)).collect()
    }
}

impl<'a> Across<'a> {
    fn new(key: &'a str, keys: &[&'a str], groups: &[&'a Group]) -> Option<Self> {
        // A key that changes along with this one, as a tuned rate does with the size, parts no line.
        let count = |keys: &[&'a str]| variants(groups.iter().copied(), keys);
        let others = keys.iter().copied().filter(|&other| count(&[key, other]) > count(&[key]));
        let others: Vec<_> = others.collect();
        let mut series = BTreeMap::<_, Vec<_>>::new();
        for &group in groups {
            series.entry(group.choices(&others)).or_default().push(group);
        }
        let values_of = |groups: &[&'a Group]| {
            BTreeSet::from_iter(groups.iter().filter_map(|group| group.setting(key)))
        };
        series.values().find(|groups| values_of(groups).len() > 1)?;

        let mut values = Vec::from_iter(values_of(groups));
        values.sort_by_key(|&value| Choice { key: None, value });
        Some(Self { key, ticks: ticks(&values), values, series })
    }

    /// Its key, of which a program may have made any text.
    pub(super) fn file_name(&self) -> String {
        let is_safe = |letter: char| letter.is_alphanumeric() || matches!(letter, '.' | '_');
        self.key.chars().take(50).map(|it| if is_safe(it) { it } else { '_' }).collect()
    }

    /// What the numbers on its axis stand for, if its values are too long to stand there.
    pub(super) fn footnote(&self) -> Option<String> {
        let pairs = self.ticks.iter().zip(&self.values);
        let meanings = pairs.map(|(tick, value)| format!("{} is {value}", tick.name));
        let is_numbered = self.ticks[0].name != self.values[0];
        is_numbered.then(|| format!("For {}, {}.", self.key, Vec::from_iter(meanings).join("; ")))
    }

    /// What tells each line of its charts from the others.
    pub(super) fn choices(&self) -> Vec<Vec<Choice<'a>>> {
        self.series.keys().cloned().collect()
    }

    /// Of one `figure` of each run, with that name and unit.
    pub(super) fn chart<'b>(
        &'b self,
        (name, unit): (&'b str, Unit<'b>),
        figure: impl Fn(&Saved) -> Option<f64>,
    ) -> Chart<'b> {
        let line = |(style, (choices, groups)): (usize, (&Vec<Choice>, &Vec<&Group>))| {
            // A strategy without the key is level, as something to hold the others against.
            let lacks_key = groups.iter().all(|group| group.setting(self.key).is_none());
            let point = |(tick, &value): (&Tick, &&str)| {
                let here =
                    groups.iter().filter(|it| lacks_key || it.setting(self.key) == Some(value));
                let figures = here.flat_map(|group| group.sound()).filter_map(&figure);
                let seeds: Vec<_> = figures.map(|figure| [tick.value, figure]).collect();
                (!seeds.is_empty()).then(|| band(seeds.into_iter()))
            };
            let points = self.ticks.iter().zip(&self.values).filter_map(point).collect();
            Line { label: Choice::words(choices), style, points }
        };
        let lines: Vec<_> = self.series.iter().enumerate().map(line).collect();
        let heights = lines.iter().flat_map(|line| &line.points).map(|point| point[1]);
        let span = heights.clone().fold(0.0, f64::max) / heights.fold(f64::INFINITY, f64::min);
        let unit = if unit == Unit::Seconds && span >= HUNDREDFOLD { Unit::Duration } else { unit };
        let axes = [(self.key, Unit::Marked(&self.ticks)), (name, unit)];
        Chart { axes, lines, is_scatter: false }
    }
}

/// Values stand at their amounts if all have one, and else evenly apart.
fn ticks(values: &[&str]) -> Vec<Tick> {
    let tick = |value, name: &str| Tick { value, name: name.into() };
    let amounts: Option<Vec<_>> = values.iter().map(|it| Some(tick(amount(it)?, it))).collect();
    let are_rising = |ticks: &Vec<Tick>| ticks.is_sorted_by(|a, b| a.value < b.value);
    amounts.filter(are_rising).unwrap_or_else(|| {
        let named: Vec<_> = (0..).zip(values).map(|(at, it)| tick(f64::from(at), it)).collect();
        let numbered = |it: &Tick| tick(it.value, &format!("#{}", it.value + 1.0));
        if Tick::all_fit(&named) { named } else { named.iter().map(numbered).collect() }
    })
}
