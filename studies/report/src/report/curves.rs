//! How the runs went: their loss against time, bytes, steps and tokens.

use std::collections::HashSet;

use manynode_figures::plots::{Chart, HUNDREDFOLD, Line, Unit};

use super::panels::MOST_LINES;
use super::{Group, Point, Report, Saved};

/// The large plots of a large sweep show at least this many rows.
const LEAST_LEADERS: usize = 5;

/// The mean `[x, y]`, followed by the least and greatest `y`.
pub(super) fn band(seeds: impl ExactSizeIterator<Item = [f64; 2]>) -> [f64; 4] {
    let count = seeds.len() as f64;
    let add = |sum: [f64; 4], [x, y]: [f64; 2]| {
        [sum[0] + x / count, sum[1] + y / count, sum[2].min(y), sum[3].max(y)]
    };
    seeds.fold([0.0, 0.0, f64::INFINITY, f64::NEG_INFINITY], add)
}

/// One kind of plot.
pub(super) struct Curve {
    pub(super) file: &'static str,
    x_name: &'static str,
    x_unit: Unit<'static>,
    /// In its place where one run goes a hundred times as far as another.
    wide_unit: Unit<'static>,
    /// If it is not what the runs are ranked by.
    y_name: Option<&'static str>,
    pick: fn(&Saved, &Point) -> [f64; 2],
}

pub(super) const CURVES: [Curve; 5] = [
    Curve {
        file: "loss-time",
        x_name: "simulated time",
        x_unit: Unit::Seconds,
        wide_unit: Unit::Duration,
        y_name: None,
        pick: |_, it| [it.seconds, it.measure],
    },
    Curve {
        file: "loss-bytes",
        x_name: "bytes sent by all nodes",
        x_unit: Unit::Bytes,
        wide_unit: Unit::Bytes,
        y_name: None,
        pick: |_, it| [it.bytes, it.measure],
    },
    Curve {
        file: "loss-tokens",
        x_name: "tokens",
        x_unit: Unit::Tokens,
        wide_unit: Unit::Size,
        y_name: None,
        pick: |run, it| [it.step * tokens_in_a_step(run).unwrap_or(f64::NAN), it.measure],
    },
    Curve {
        file: "loss-steps",
        x_name: "steps",
        x_unit: Unit::Count,
        wide_unit: Unit::Size,
        y_name: None,
        pick: |_, it| [it.step, it.measure],
    },
    Curve {
        file: "consensus",
        x_name: "steps",
        x_unit: Unit::Count,
        wide_unit: Unit::Size,
        y_name: Some("distance between nodes"),
        pick: |_, it| [it.step, it.distance],
    },
];

/// On average, since only a run's summary counts them.
fn tokens_in_a_step(run: &Saved) -> Option<f64> {
    Some(run.summary["tokens"].as_f64()? / run.summary["steps"].as_f64()?)
}

impl Curve {
    /// With a line for each of `groups`, whose style is its place there.
    pub(super) fn chart<'a>(&self, measure: &'a str, groups: &[&Group]) -> Chart<'a> {
        let line = |(style, group): (usize, &&Group)| Line {
            label: group.label.clone(),
            style,
            points: self.points(group),
        };
        let lines: Vec<_> = groups.iter().enumerate().map(line).collect();
        let sound = lines.iter().zip(groups).filter(|(_, group)| group.sound().count() > 0);
        let ends =
            sound.filter_map(|(line, _)| Some(line.points.last()?[0])).filter(|end| *end > 0.0);
        let span = ends.clone().fold(0.0, f64::max) / ends.fold(f64::INFINITY, f64::min);
        let x_unit = if span >= HUNDREDFOLD { self.wide_unit } else { self.x_unit };
        let axes = [(self.x_name, x_unit), (self.y_name.unwrap_or(measure), Unit::Level)];
        Chart { axes, lines, is_scatter: false }
    }

    fn points(&self, group: &Group) -> Vec<[f64; 4]> {
        // Where all seeds have failed, their start is still worth seeing.
        let runs: Vec<_> = if group.sound().count() > 0 {
            group.sound().collect()
        } else {
            group.runs.iter().collect()
        };
        let shared = runs.iter().map(|run| run.points.len()).min().unwrap_or(0);
        let starts: Option<Vec<_>> =
            runs.iter().map(|run| Some((self.pick)(run, &run.start?))).collect();
        let start = starts.map(|starts| band(starts.into_iter()));
        let at_step = |at: usize| band(runs.iter().map(|run| (self.pick)(run, &run.points[at])));
        start.into_iter().chain((0..shared).map(at_step)).collect()
    }
}

impl Report {
    /// The places of the rows that the large plots show. If all are too many, these are the quickest to the
    /// target, the best of each strategy, and the next best.
    pub(super) fn leaders(&self) -> Vec<usize> {
        let all = 0..self.groups.len();
        if all.len() <= MOST_LINES {
            return all.collect();
        }
        let standings = self.standings();
        let sound = all.clone().filter(|&at| !self.groups[at].has_failure());
        let timed = sound.filter_map(|at| Some((at, standings[at].seconds_to_target?)));
        let mut leaders = Vec::from_iter(timed.min_by(|a, b| a.1.total_cmp(&b.1)).map(|it| it.0));
        let mut strategies = HashSet::new();
        let firsts = all.clone().filter(|&at| strategies.insert(self.groups[at].strategy()));
        let candidates = firsts.map(|at| (at, MOST_LINES)).chain(all.map(|at| (at, LEAST_LEADERS)));
        for (at, room) in candidates {
            if leaders.len() < room && !leaders.contains(&at) {
                leaders.push(at);
            }
        }
        leaders.sort_unstable();
        leaders
    }
}
